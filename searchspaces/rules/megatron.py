"""What megatron-core 0.19 to 0.21 and Transformer Engine accept, with the rules that apply only to a running job."""

from collections.abc import Iterator

from searchspaces.rules.devices import BEFORE_BLACKWELL, check_dispatch_group, check_dispatcher, check_kernels
from searchspaces.rules.rules import Rules, check_experts, check_interleaving, check_widths, parts_of, recomputes_layers
from simulator.layers.recurrent import delta_projection_width, mamba_projection_width
from simulator.scenario import Scenario
from simulator.spec import Job, Model, Strategy

FP8_MULTIPLE = 16  # Transformer Engine's assert_dim_for_fp8_exec
MXFP8_MULTIPLE = 32  # the values that share one scale
MXFP8_OVERLAP_TOKENS = 128  # the overlapped all-gather moves scales in tiles of this many rows
_GPT_KINDS = {f"{mixer}+{mlp}" for mixer in ("attention", "window", "linear") for mlp in ("mlp", "moe")}


def is_hybrid(model: Model) -> bool:
    """Whether it takes Megatron's HybridModel, in which each mixer and each MLP is a layer of its own."""
    return not _GPT_KINDS.issuperset(model.layer_pattern)


def fp8_recipe(job: Job) -> str | None:
    """The recipe that is in force, if any is."""
    return job.fp8_recipe if job.precision == "fp8" else None


def is_precision_aware(job: Job) -> bool:
    """Whether the job needs Megatron's precision-aware optimizer."""
    return job.optimizer_offload or job.optimizer_dtype != "fp32" or job.master_weights == "remainders"


def _check_job(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    yield from check_kernels(scenario)
    yield from check_dispatcher(scenario)
    yield from _check_graphs(scenario)
    if job.precision == "fp32" and job.attention != "unfused":
        yield "fp32 needs unfused attention"
    if job.activation_offload and is_hybrid(model):
        yield "a hybrid model ignores activation offload"
    if job.optimizer == "muon" and is_precision_aware(job):
        yield "muon excludes an offloaded or 16-bit optimizer, and remainders as master weights"
    if job.master_weights == "remainders" and job.precision in ("fp16", "fp32"):
        yield "remainders as master weights need bf16 weights"


def _check_graphs(scenario: Scenario) -> Iterator[str]:
    job = scenario.job
    if not job.cuda_graphs:
        return
    if job.activation_offload and (job.cuda_graph_scope == "layers" or scenario.model.moe):
        yield "activation offload excludes CUDA graphs of layers, and a graph of a step with experts"
    if job.cuda_graph_scope == "layers":
        yield from _check_layer_graphs(scenario)
    # Only these kernels take the experts' row counts from the device, so that the host never waits for the router.
    has_static_experts = job.moe_dispatcher == "hybridep" and fp8_recipe(job) == "mxfp8" and scenario.model.gated_mlp
    if job.cuda_graph_scope == "step" and scenario.model.moe and not has_static_experts:
        yield "a CUDA graph of the step holds only gated experts in mxfp8, with the hybridep dispatcher"


def _check_layer_graphs(scenario: Scenario) -> Iterator[str]:
    """Megatron's validation lets both pass. They go wrong at the capture, in `cuda_graphs.py`."""
    model = scenario.model
    remedy = "give --no-cuda-graphs"
    if scenario.job.precision in ("fp16", "fp32"):
        yield f"CUDA graphs of layers are captured on bf16 inputs, which fails in {scenario.job.precision}; {remedy}"
    scaling = model.numerics.rotary_scaling
    if scaling and scaling.kind == "yarn" and not model.mla:
        yield f"CUDA graphs of layers capture attention without YaRN's rotary, and train another model; {remedy}"


def _check_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_widths(scenario, s)
    model = scenario.model
    if not model.mla and model.kv_heads % s.tp:
        if s.tp % model.kv_heads:
            yield f"tp {s.tp} is neither a divisor nor a multiple of the {model.kv_heads} KV heads"
        elif (width := 2 * model.kv_heads * model.head_dim) % s.tp:
            yield f"tp {s.tp} does not divide the width {width} of the keys and values"
    if scenario.job.is_quantised:
        for part, width in _split_widths(model).items():
            yield from _check_quantized_shard(scenario.job, "tp", s.tp, part, width)
    if s.tp > 1 and s.overlap_tp:
        yield from _check_tp_overlap(scenario, s)
    if s.cp > 1:
        yield from _check_context(model, s)


def _split_widths(model: Model) -> dict[str, int]:
    """The sides of matrices that TP splits, apart from attention's, which it splits by whole heads."""
    widths = {}
    if "mlp" in parts_of(model):
        widths["the MLP"] = model.ffn_hidden
    if model.moe:
        widths["the shared experts"] = model.moe.shared_ffn_hidden
    if model.mamba:
        widths["Mamba's input projection"] = mamba_projection_width(model.mamba)
    if model.linear_attention:
        widths["linear attention's input projection"] = delta_projection_width(model.linear_attention)
    return widths


def _check_quantized_shard(job: Job, name: str, degree: int, part: str, width: int) -> Iterator[str]:
    if not job.is_quantised or width % degree:
        return
    is_mxfp8 = fp8_recipe(job) == "mxfp8"
    kind = "mxfp8" if is_mxfp8 else job.precision
    multiple = MXFP8_MULTIPLE if is_mxfp8 else FP8_MULTIPLE
    if width // degree % multiple:
        yield f"{kind} needs widths in multiples of {multiple}, and {name} {degree} leaves {width // degree} of {part}"


def _check_tp_overlap(scenario: Scenario, s: Strategy) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    if s.tp > scenario.cluster.nvlink_domain or scenario.device.topology == "pcie":
        yield "overlap_tp needs the TP group on one NVLink fabric"
    if model.mla:
        yield "latent attention turns overlap_tp off"
    if model.mtp_layers and is_hybrid(model):
        yield "overlap_tp does not run on a hybrid model with MTP"
    if fp8_recipe(job) == "blockwise":
        yield "overlap_tp cannot gather blockwise fp8"
    if job.precision in ("fp32", "nvfp4"):
        yield f"overlap_tp cannot gather {job.precision}"
    if fp8_recipe(job) == "mxfp8" and s.micro_batch * job.seq_len % (MXFP8_OVERLAP_TOKENS * s.tp * s.cp):
        yield f"overlap_tp with mxfp8 needs a multiple of {MXFP8_OVERLAP_TOKENS} tokens on each rank"


def _check_context(model: Model, s: Strategy) -> Iterator[str]:
    ranks = s.tp * s.cp
    if model.attention_sinks and s.cp_mode != "a2a":
        yield "attention sinks need cp_mode a2a"
    if model.linear_attention and model.linear_attention.key_heads % ranks:
        yield f"tp {s.tp} x cp {s.cp} does not divide the {model.linear_attention.key_heads} linear-attention key heads"
    if (mamba := model.mamba) and mamba.heads % ranks:
        yield f"tp {s.tp} x cp {s.cp} does not divide the {mamba.heads} Mamba heads"
    if mamba and mamba.groups % ranks and ranks % mamba.groups:
        yield f"tp {s.tp} x cp {s.cp} is neither a divisor nor a multiple of the {mamba.groups} Mamba groups"


def _check_experts(scenario: Scenario, s: Strategy) -> Iterator[str]:
    moe = scenario.model.moe
    if not moe:
        return
    yield from check_experts(scenario, s)
    yield from check_dispatch_group(scenario, s)
    yield from _check_quantized_shard(scenario.job, "etp", s.etp, "an expert", moe.expert_ffn_hidden)
    if s.etp > 1 and moe.bias:
        yield "experts with biases need etp 1"


def _check_ep_overlap(scenario: Scenario, s: Strategy) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    if s.ep == 1 or (s.pp > 1 and s.vpp == 1):
        yield "overlap_ep needs ep above 1, and vpp above 1 in a pipeline"
    if is_hybrid(model):
        yield "overlap_ep does not run on a hybrid model"
    if job.precision == "fp32":
        yield "overlap_ep does not run in fp32"
    if job.activation_offload:
        yield "the schedule of overlap_ep bypasses activation offload"
    if "moe" in s.recompute_modules:
        yield "overlap_ep cannot recompute the module moe"
    if s.zero >= 2 and job.cuda_graphs:
        yield "overlap_ep under Megatron FSDP excludes CUDA graphs"
    if s.zero >= 2 and job.fsdp_double_buffer:
        yield "overlap_ep excludes Megatron FSDP's double buffer"
    if model.mtp_layers > 1 and scenario.framework.is_before("0.21"):
        yield f"in {scenario.framework.version}, overlap_ep takes at most one MTP layer"
    if model.mtp_layers and job.document_tokens:
        yield "overlap_ep with MTP excludes masking by document"
    if not recomputes_layers(s):
        return
    if s.zero >= 2:
        yield "overlap_ep under Megatron FSDP excludes recomputing whole layers"
    if scenario.framework.is_before("0.21"):
        yield f"in {scenario.framework.version}, overlap_ep excludes recomputing whole layers"
    elif model.dropout or model.mtp_layers > 1 or fp8_recipe(job) == "delayed":
        yield "overlap_ep recomputes whole layers only without dropout or delayed fp8, and with at most one MTP layer"


def _check_sharding(scenario: Scenario, s: Strategy) -> Iterator[str]:
    job = scenario.job
    if s.zero >= 2:
        if s.pp > 1:  # its device mesh has no pipeline axis
            yield f"zero {s.zero} is Megatron FSDP, which runs without a pipeline"
        if not s.overlap_dp and s.dp * s.cp > 1:
            yield "Megatron FSDP always has overlap_dp"
        if job.has_layer_graphs:
            yield "Megatron FSDP puts hooks on the layers, so Transformer Engine refuses to capture their CUDA graphs"
        if job.optimizer == "muon":
            yield "muon shards by whole matrices, so it excludes Megatron FSDP"
    if job.optimizer == "muon" and s.zero and (s.zero_group or s.dp * s.cp) < s.dp * s.cp:
        yield "muon shards over all replicas, so it excludes a smaller zero_group"
    if s.zero == 0 and is_precision_aware(job):
        yield "an offloaded or 16-bit optimizer needs zero 1 or more"
    if s.zero and s.zero_group and scenario.model.moe and s.zero_group * s.tp % (s.ep * s.etp):
        yield f"ep {s.ep} x etp {s.etp} does not divide zero_group {s.zero_group} x tp {s.tp}"


def _check_recompute(scenario: Scenario, s: Strategy) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    modules = set(s.recompute_modules)
    if job.activation_offload and (s.pp > 1 or modules or recomputes_layers(s)):
        yield "activation offload excludes a pipeline and any recompute"
    if job.has_layer_graphs and (recomputes_layers(s) or "moe" in modules):
        yield "CUDA graphs exclude recomputing whole layers or the module moe"
    if job.cuda_graphs and model.dropout and modules & {"core_attn", "mlp", "moe"}:
        yield "CUDA graphs with dropout exclude recomputing core_attn, mlp or moe"
    if fp8_recipe(job) == "delayed" and modules & {"layernorm", "moe_act"}:
        yield "delayed fp8 excludes recomputing layernorm or moe_act"
    if "mla_up_proj" in modules and not model.mla:
        yield "the module mla_up_proj needs latent attention"
    if not model.moe and modules & {"moe", "moe_act", "shared_experts"}:
        yield "the modules moe, moe_act and shared_experts need a model with experts"


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_interleaving(scenario, s)
    yield from _check_experts(scenario, s)
    if s.overlap_ep:
        yield from _check_ep_overlap(scenario, s)
    yield from _check_sharding(scenario, s)
    yield from _check_recompute(scenario, s)


def _idle_overlaps(scenario: Scenario, s: Strategy) -> dict[str, str]:
    """Before Blackwell, TP overlap needs one queue of kernels, and FSDP and EP overlap need several."""
    if s.tp > 1 and (s.zero >= 2 or s.overlap_ep) and scenario.device.generation in BEFORE_BLACKWELL:
        rival = "Megatron FSDP" if s.zero >= 2 else "overlap_ep"
        return {"overlap_tp": f"before Blackwell it needs CUDA_DEVICE_MAX_CONNECTIONS=1, and {rival} needs more"}
    return {}


RULES = Rules(
    _check_dense,
    _check_rest,
    check_job=_check_job,
    idle_overlaps=_idle_overlaps,
    schedules=("1f1b", "interleaved"),
    most_pipeline_zero=1,
    finest_recompute="rank",
    mixes_recompute=False,
)
