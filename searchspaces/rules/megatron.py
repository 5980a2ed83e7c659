"""What megatron-core 0.21.0 and Transformer Engine accept, with the rules that apply only once a job is running."""

from collections.abc import Iterator

from searchspaces.rules.rules import Rules, check_experts, check_interleaving, check_widths, parts_of, recomputes_layers
from simulator.scenario import Scenario
from simulator.spec import Model, Strategy

FP8_MULTIPLE = 16  # Transformer Engine's assert_dim_for_fp8_exec
_GPT_KINDS = {f"{mixer}+{mlp}" for mixer in ("attention", "window", "linear") for mlp in ("mlp", "moe")}


def is_hybrid(model: Model) -> bool:
    """Whether it takes Megatron's HybridModel, in which each mixer and each MLP is a layer of its own."""
    return not _GPT_KINDS.issuperset(model.layer_pattern)


def _check_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_widths(scenario, s)
    model = scenario.model
    if not model.mla and model.kv_heads % s.tp:
        if s.tp % model.kv_heads:
            yield f"tp {s.tp} is neither a divisor nor a multiple of the {model.kv_heads} KV heads"
        elif (width := 2 * model.kv_heads * model.head_dim) % s.tp:
            yield f"tp {s.tp} does not divide the width {width} of the keys and values"
    if s.overlap_tp and s.tp > 1 and (s.tp > scenario.cluster.nvlink_domain or scenario.device.topology == "pcie"):
        yield "overlap_tp needs the TP group on one NVLink fabric"
    if s.tp > 1 and "mlp" in parts_of(model):
        yield from _check_fp8_shard(scenario, "tp", s.tp, model.ffn_hidden)
    if s.cp == 1:
        return
    if model.attention_sinks and s.cp_mode != "a2a":
        yield "attention sinks need cp_mode a2a"
    if model.linear_attention and model.linear_attention.key_heads % (s.tp * s.cp):
        yield f"tp {s.tp} x cp {s.cp} does not divide the {model.linear_attention.key_heads} linear-attention key heads"
    if (mamba := model.mamba) and mamba.heads % (s.tp * s.cp):
        yield f"tp {s.tp} x cp {s.cp} does not divide the {mamba.heads} Mamba heads"
    if mamba and mamba.groups % (s.tp * s.cp) and s.tp * s.cp % mamba.groups:
        yield f"tp {s.tp} x cp {s.cp} is neither a divisor nor a multiple of the {mamba.groups} Mamba groups"


def _check_fp8_shard(scenario: Scenario, name: str, degree: int, width: int) -> Iterator[str]:
    if scenario.job.precision == "fp8" and width % degree == 0 and width // degree % FP8_MULTIPLE:
        yield f"fp8 needs widths in multiples of {FP8_MULTIPLE}, and {name} {degree} leaves {width // degree}"


def _check_experts(scenario: Scenario, s: Strategy) -> Iterator[str]:
    model, job = scenario.model, scenario.job
    if model.moe:
        yield from check_experts(scenario, s)
        if s.etp > 1:
            yield from _check_fp8_shard(scenario, "etp", s.etp, model.moe.expert_ffn_hidden)
            if model.moe.bias:
                yield "experts with biases need etp 1"
        if job.moe_dispatcher == "deepep" and s.ep * s.etp == 1:
            yield "the deepep dispatcher needs ep or etp above 1"
    if not s.overlap_ep:
        return
    if s.ep == 1 or (s.pp > 1 and s.vpp == 1):
        yield "overlap_ep needs ep above 1, and vpp above 1 in a pipeline"
    if is_hybrid(model):
        yield "overlap_ep does not run on a hybrid model"
    if "moe" in s.recompute_modules:
        yield "overlap_ep cannot recompute the module moe"
    if (model.dropout or model.mtp_layers > 1) and recomputes_layers(s):
        yield "overlap_ep recomputes whole layers only without dropout, and with at most one MTP layer"
    if s.zero >= 2 and job.cuda_graphs:
        yield "overlap_ep under Megatron FSDP excludes CUDA graphs"


def _check_sharding(scenario: Scenario, s: Strategy) -> Iterator[str]:
    job = scenario.job
    if s.zero >= 2:
        if s.pp > 1:  # its device mesh has no pipeline axis
            yield f"zero {s.zero} is Megatron FSDP, which runs without a pipeline"
        if not s.overlap_dp and s.dp * s.cp > 1:
            yield "Megatron FSDP always has overlap_dp"
    if s.zero == 0 and (job.optimizer_offload or job.optimizer_dtype != "fp32"):
        yield "an offloaded or 16-bit optimizer needs zero 1 or more"
    if s.zero and s.zero_group and scenario.model.moe and s.zero_group * s.tp % (s.ep * s.etp):
        yield f"ep {s.ep} x etp {s.etp} does not divide zero_group {s.zero_group} x tp {s.tp}"


def _check_recompute(scenario: Scenario, s: Strategy) -> Iterator[str]:
    model, job, modules = scenario.model, scenario.job, s.recompute_modules
    if job.activation_offload and (s.pp > 1 or modules or recomputes_layers(s)):
        yield "activation offload excludes a pipeline and any recompute"
    if job.cuda_graphs:
        if recomputes_layers(s) or "moe" in modules:
            yield "CUDA graphs exclude recomputing whole layers or the module moe"
        if model.dropout and ("core_attn" in modules or "mlp" in modules):
            yield "CUDA graphs with dropout exclude recomputing core_attn or mlp"
    if "mla_up_proj" in modules and not model.mla:
        yield "the module mla_up_proj needs latent attention"
    if not model.moe and not {"moe", "moe_act", "shared_experts"}.isdisjoint(modules):
        yield "the modules moe, moe_act and shared_experts need a model with experts"


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_interleaving(scenario, s)
    yield from _check_experts(scenario, s)
    yield from _check_sharding(scenario, s)
    yield from _check_recompute(scenario, s)


RULES = Rules(
    _check_dense,
    _check_rest,
    schedules=("1f1b", "interleaved"),
    most_pipeline_zero=1,
    finest_recompute="rank",
    mixes_recompute=False,
)
