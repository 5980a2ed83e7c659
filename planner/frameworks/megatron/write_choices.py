"""How a plan maps onto Megatron-Core, whether flags or Megatron-Bridge's config then spell it."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from planner.frameworks.megatron import write_numerics as numerics
from planner.frameworks.megatron.write_model import symbols_per_layer
from planner.frameworks.writing.target import Run
from planner.frameworks.writing.text import routing_notes
from searchspaces.rules.megatron import fp8_recipe, is_hybrid
from searchspaces.rules.rules import parts_of
from simulator.cost.state import gathers_quantised_weights
from simulator.scenario import Scenario

JOB_KEYS = frozenset(
    {
        *("seq_len", "global_batch", "document_tokens", "precision", "grad_dtype"),
        *("fp8_recipe", "fp8_attention", "fp8_param_gather"),
        *("attention", "attention_kernel", "fused_cross_entropy", "loss_kernel", "fused_activation"),
        *("moe_routing", "moe_dispatcher"),
        *("cuda_graphs", "cuda_graph_scope", "activation_offload", "expandable_segments", "dataloader_mask"),
        *("optimizer", "master_weights", "optimizer_dtype", "optimizer_offload"),
        *("meta_device_init", "fsdp_double_buffer"),
    }
)
JOB_VALUES = {
    "precision": ("bf16", "fp16", "fp32", "fp8", "nvfp4"),
    "grad_dtype": ("fp32", "bf16"),
    "fp8_recipe": ("tensorwise", "delayed", "blockwise", "mxfp8"),
    "attention": ("flash", "unfused"),
    "attention_kernel": ("flash2", "flash3", "flash4", "cudnn"),
    "loss_kernel": ("best", "native"),
    "moe_routing": ("dropless", "balanced"),
    "moe_dispatcher": ("alltoall", "deepep", "hybridep"),
    "cuda_graph_scope": ("layers", "step"),
    "optimizer": ("adam", "muon"),
    "master_weights": ("fp32", "remainders"),
    "optimizer_dtype": ("fp32", "bf16"),
}
REASONS = {
    "job.attention": "Transformer Engine no longer runs FlashAttention 1",
    "job.compile": "it does not put layers through torch.compile",
    "job.lora_rank": "its training scripts have no LoRA; try --to megatron-bridge",
    "job.cross_entropy_chunks": "it does not run the head and loss in pieces",
    "job.fused_kernels": "Liger's kernels are for Hugging Face modules, and Transformer Engine has its own",
    "job.fp8_dispatch": "its DeepEP and HybridEP send tokens in bf16",
    "job.expert_kernel": "it is exported with the grouped matmul",
    "job.base_weights": "it does not quantize frozen weights",
    "job.weight_offload": "it keeps the weights on the device",
}
HYBRIDEP_SMS = 32  # as in Megatron-Bridge's recipes
# A graph of the step needs fixed buffers for the experts. These are sized for this many times the even load, and a
# step that overflows them is run again, so no token is dropped.
GRAPHED_EXPERT_FIELDS = {
    "moe_expert_rank_capacity_factor": 1.5,
    "moe_paged_stash": True,
    "use_transformer_engine_op_fuser": True,
    "moe_mlp_glu_interleave_size": 32,
}
FLASH_VERSIONS: dict[str | None, int] = {"flash2": 2, "flash3": 3, "flash4": 4}
CP_COMM = {"ring": "p2p", "a2a": "a2a", "all_gather": "all_gather"}
FSDP_SHARDING = {2: "optim_grads", 3: "optim_grads_params"}


class Recompute(NamedTuple):
    """One process's setting, in the order of Megatron's `recompute_*` fields."""

    granularity: str | None = None
    method: str | None = None
    num_layers: int | None = None
    modules: tuple[str, ...] | None = None


def limits(scenario: Scenario) -> Iterator[str]:
    model, job = scenario.model, scenario.job
    if job.precision == "fp32" and job.grad_dtype != "fp32":
        yield "job.grad_dtype: fp32 weights have fp32 gradients"
    if job.activation_offload and model.layers == 1:
        yield "job.activation_offload: it never offloads the last layer"
    yield from position_limits(scenario)


def position_limits(scenario: Scenario) -> Iterator[str]:
    model, job = scenario.model, scenario.job
    if 0 < model.learned_positions < job.seq_len:
        yield f"job.seq_len: {job.seq_len} exceeds the model's {model.learned_positions} learned positions"


def notes(run: Run) -> list[str]:
    job = run.job
    lines = [*routing_notes(run), *numerics.notes(run.model)]
    if job.precision == "fp8" and job.fp8_param_gather and not gathers_quantized(run):
        lines.append("with this optimizer Megatron keeps 16-bit weights beside the fp8 ones, as the figures do")
    if job.master_weights == "remainders" and (job.optimizer_offload or fp8_recipe(job) not in (None, "delayed")):
        lines.append("under optimizer offload, or fp8 that is not delayed, Megatron keeps whole fp32 master weights")
    if fp8_recipe(job) == "delayed":
        lines.append(
            "the plan does not hold delayed scaling's history, which is 1 step unless you set it; "
            "NVIDIA's recipes take the maximum over 1024"
        )
    if run.strategy.zero >= 2 and not job.meta_device_init:
        lines.append("each rank first builds the unsharded model; --meta-device-init builds only its shards")
    return lines


def gathers_quantized(run: Run) -> bool:
    """Whether the weights are stored, and gathered, in fp8 or fp4."""
    return gathers_quantised_weights(run.job, run.scenario.framework, run.strategy.zero)


def shards_muon(run: Run) -> bool:
    """By default Megatron then pads every rank's matrices to the fullest rank's, which can double the buffers."""
    return run.job.optimizer == "muon" and run.strategy.zero == 1


def reuses_gradient_buffer(run: Run) -> bool:
    """MXFP8 weights cannot lie in the buffer that the optimizer gathers into. FSDP has buffers of its own."""
    return gathers_quantized(run) and fp8_recipe(run.job) == "mxfp8" and run.strategy.zero == 1


def fp8_format(run: Run) -> str:
    """Fine-grained scales leave gradients enough range in e4m3."""
    return "hybrid" if run.job.fp8_recipe in ("tensorwise", "delayed") else "e4m3"


def attention_backend(run: Run) -> str:
    job = run.job
    if job.attention == "unfused":
        return "unfused"
    if job.attention_kernel is None:
        return "auto"
    return "fused" if job.attention_kernel == "cudnn" else "flash"


def flash_version(run: Run) -> int | None:
    return FLASH_VERSIONS.get(run.job.attention_kernel)


def loss_fusion(run: Run) -> str:
    """Transformer Engine's works in place, but 0.19 refuses it."""
    return "native" if run.job.loss_kernel == "native" or run.scenario.framework.is_before("0.20") else "te"


def graph_impl(run: Run) -> str | None:
    if not run.job.cuda_graphs:
        return None
    return "full_iteration" if run.job.cuda_graph_scope == "step" else "transformer_engine"


def unfuses_activation(run: Run) -> bool:
    return run.job.fused_activation is False or numerics.lacks_fused_activation(run.model)


def has_fp32_router(run: Run) -> bool:
    """The fused dispatchers take only fp32 probabilities, and a bias's small steps are lost in 16 bits."""
    if run.model.numerics.router_fp32:
        return True
    return run.job.moe_dispatcher != "alltoall" or numerics.router_score(run.model) == "sigmoid"


def pads_in_router(run: Run) -> bool:
    """It spares two copies of the routed rows. HybridEP pads by itself, and an all-to-all would send the gaps."""
    return run.job.is_quantised and run.job.moe_dispatcher == "deepep"


def optimizer_instances(run: Run) -> int:
    s = run.strategy
    return s.dp * s.cp // s.zero_group if s.zero and s.zero_group else 1


def offloaded_layers(run: Run) -> int | None:
    """Megatron requires the last layer's activations to stay."""
    if not run.job.activation_offload:
        return None
    wanted = round(run.strategy.activation_offload_share * run.model.layers)
    return max(1, min(wanted, run.model.layers - 1))


def graphed_modules(run: Run) -> tuple[str, ...]:
    """All that has static shapes. Dropless experts do not, and EP overlap runs dense MLPs eagerly."""
    parts = parts_of(run.model)
    if "moe" in parts and is_hybrid(run.model):  # its check for dense layers does not read the pattern
        parts.discard("mlp")
    wanted = {
        "attn": bool(parts & {"attention", "window", "linear"}),
        "mamba": "mamba" in parts,
        "mlp": "mlp" in parts and not run.strategy.overlap_ep,
        "moe_router": "moe" in parts,
        "moe_preprocess": "moe" in parts,
    }
    return tuple(module for module, present in wanted.items() if present)


def is_even(run: Run) -> bool:
    return len(set(run.layers)) == 1


def layout(run: Run) -> str:
    """Every stage's layers, in the language of `--pipeline-model-parallel-layout`."""
    first, *inner, last = ("t" * size if size < 2 else f"t*{size}" for size in run.layers)
    runs = [(stage, len(list(same))) for stage, same in groupby(inner)]
    middle = "".join(f"({stage}|)*{count}" if count > 2 and stage else f"{stage}|" * count for stage, count in runs)
    return f"E{first}|{middle}{last}{'m' * run.model.mtp_layers}L"


def recompute_by_rank(run: Run) -> list[Recompute]:
    """A setting for each pipeline rank, or a single one if that serves them all."""
    s, layers, full = run.strategy, run.layers, run.recomputed
    scale = symbols_per_layer(run.model)
    if run.recomputes_all and (s.recompute_layers == "all" or not run.model.mtp_layers):
        return [Recompute("full", "uniform", 1)]

    def setting(count: int) -> Recompute:
        if count:
            return Recompute("full", "block", count * scale)
        return Recompute("selective", modules=s.recompute_modules) if s.recompute_modules else Recompute()

    if full == tuple(min(max(full), size) for size in layers):
        return [setting(max(full))]
    return [setting(max(full[rank :: s.pp])) for rank in range(s.pp)]
