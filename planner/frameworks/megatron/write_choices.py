"""How a plan maps onto Megatron-Core, whether flags or Megatron-Bridge's config then spell it."""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

from planner.frameworks.megatron.write_model import symbols_per_layer
from planner.frameworks.writing.target import Run
from planner.frameworks.writing.text import routing_notes
from searchspaces.rules.megatron import is_hybrid
from searchspaces.rules.rules import parts_of
from simulator.scenario import Scenario

JOB_KEYS = frozenset(
    {
        *("seq_len", "global_batch", "precision", "fp8_recipe", "attention", "grad_dtype", "fused_cross_entropy"),
        *("moe_routing", "moe_dispatcher", "cuda_graphs", "optimizer_dtype", "optimizer_offload", "activation_offload"),
    }
)
REASONS = {
    "job.compile": "it does not put layers through torch.compile",
    "job.lora_rank": "its training scripts have no LoRA; try --to megatron-bridge",
    "job.cross_entropy_chunks": "it does not run the head and loss in pieces",
}
CP_COMM = {"ring": "p2p", "a2a": "a2a", "all_gather": "all_gather"}
FSDP_SHARDING = {2: "optim_grads", 3: "optim_grads_params"}
CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"


class Recompute(NamedTuple):
    """One process's setting, in the order of Megatron's `recompute_*` fields."""

    granularity: str | None = None
    method: str | None = None
    num_layers: int | None = None
    modules: tuple[str, ...] | None = None


def limits(scenario: Scenario) -> Iterator[str]:
    model, job, device = scenario.model, scenario.job, scenario.device
    if job.attention == "flash1":
        yield "job.attention: Transformer Engine no longer runs FlashAttention 1"
    if job.precision == "fp8" and job.fp8_recipe == "mxfp8" and device.generation in ("hopper", "ada"):
        yield f"job.fp8_recipe: mxfp8 needs Blackwell, not {device.name}"
    if job.activation_offload and job.cuda_graphs:
        yield "job.activation_offload: it excludes CUDA graphs"
    if job.activation_offload and model.layers == 1:
        yield "job.activation_offload: it never offloads the last layer"
    yield from position_limits(scenario)


def position_limits(scenario: Scenario) -> Iterator[str]:
    model, job = scenario.model, scenario.job
    if 0 < model.learned_positions < job.seq_len:
        yield f"job.seq_len: {job.seq_len} exceeds the model's {model.learned_positions} learned positions"


def notes(run: Run) -> list[str]:
    lines = routing_notes(run)
    if run.job.precision == "fp8" and not gathers_fp8(run):
        lines.append(
            "without a sharded optimizer on the device, Megatron keeps 16-bit weights beside the fp8 ones: "
            "allow up to 2 more bytes a parameter than the figures say"
        )
    return lines


def gathers_fp8(run: Run) -> bool:
    return run.job.precision == "fp8" and run.strategy.zero > 0 and not run.job.optimizer_offload


def fp8_format(run: Run) -> str:
    """Fine-grained scales leave gradients enough range in e4m3."""
    return "hybrid" if run.job.fp8_recipe == "tensorwise" else "e4m3"


def optimizer_instances(run: Run) -> int:
    s = run.strategy
    return s.dp * s.cp // s.zero_group if s.zero and s.zero_group else 1


def offloaded_layers(run: Run) -> int | None:
    """Megatron requires the last layer's activations to stay."""
    return run.model.layers * symbols_per_layer(run.model) - 1 if run.job.activation_offload else None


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


def environment(run: Run) -> dict[str, str]:
    s = run.strategy
    if s.zero >= 2 or s.overlap_ep:  # these need kernels on several streams at once, and FSDP refuses 1
        return {CONNECTIONS: "32"}
    # Before Blackwell, one queue is what makes a collective start ahead of the matmul that it overlaps.
    return {CONNECTIONS: "1"} if s.tp * s.cp > 1 and run.scenario.device.generation != "blackwell" else {}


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
