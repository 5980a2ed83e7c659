"""What torchtitan 0.4.0 and 0.2.2 accept."""

from collections.abc import Iterator

from searchspaces.rules.devices import check_dispatch_group, check_dispatcher, check_kernels
from searchspaces.rules.rules import (
    Rules,
    check_experts,
    check_inner_stages,
    check_interleaving,
    check_whole_kv_heads,
    micro_batches,
    parts_of,
)
from simulator.scenario import Scenario
from simulator.spec import Job, Model, Strategy

FIRST_WITHOUT_TOML = "0.3"
# In 0.4.0 both sides of a rank's part of a quantised matrix must be multiples of these, and for nvfp4 its tokens too.
_WIDTH_MULTIPLES = {"mxfp8": 32, "nvfp4": 128}


def _is_qwen3_or_gpt_oss(model: Model) -> bool:
    return model.qk_norm == "head" or model.attention_sinks


def _matmul_format(job: Job) -> str:
    """The precision, or for fp8 its recipe."""
    return job.fp8_recipe if job.precision == "fp8" else job.precision


def _whole_widths(model: Model) -> list[int]:
    """The sides of quantised matrices that TP does not split."""
    widths = [model.hidden]
    if model.mla:
        widths += [model.mla.q_lora_rank, model.mla.kv_lora_rank]
    if model.moe:
        widths.append(model.moe.expert_ffn_hidden)
    return widths


def _split_widths(model: Model) -> list[int]:
    """Those that it does split. The gate and the up-projection count each for itself."""
    if mla := model.mla:
        head_widths = (mla.qk_nope_head_dim + mla.qk_rope_head_dim, mla.qk_nope_head_dim + mla.v_head_dim)
        widths = [model.heads * width for width in (*head_widths, mla.v_head_dim)]
    else:
        widths = [(model.heads + 2 * model.kv_heads) * model.head_dim, model.heads * model.head_dim]
    if "mlp" in parts_of(model):
        widths.append(model.ffn_hidden)
    if model.moe:
        widths.append(model.moe.shared_ffn_hidden)
    return widths


def _check_recipe_job(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    if job.cuda_graphs and scenario.device.generation == "cdna":
        yield f"it ignores CUDA graphs under ROCm, and so on {scenario.device.name}"
    name = _matmul_format(job)
    if multiple := _WIDTH_MULTIPLES.get(name):
        uneven = [width for width in (*_whole_widths(model), *_split_widths(model)) if width % multiple]
        if uneven:
            yield f"{name} needs widths that are multiples of {multiple}, and the model has {uneven[0]}"


def _check_job(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    yield from check_kernels(scenario)
    yield from check_dispatcher(scenario)
    if not scenario.framework.is_before(FIRST_WITHOUT_TOML):
        yield from _check_recipe_job(scenario)
        return
    if model.moe and job.moe_dispatcher == "hybridep":
        yield "0.2.2 has no hybridep"
    if model.moe and job.moe_dispatcher == "deepep" and _is_qwen3_or_gpt_oss(model):
        yield "0.2.2 ignores deepep for Qwen3 and gpt-oss, its models with a QK norm or attention sinks"
    if job.compile and model.attention_sinks:
        yield "0.2.2 does not compile gpt-oss, its model with attention sinks"
    if model.mtp_layers:
        yield "0.2.2 has no MTP"
    if job.cuda_graphs:
        yield "0.2.2 has no CUDA graphs"


def _check_recipe_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    model = scenario.model
    if s.cp > 1 and s.cp_mode == "a2a" and model.attention_sinks:
        yield "cp_mode a2a does not split attention sinks; use all_gather"
    name = _matmul_format(scenario.job)
    multiple = _WIDTH_MULTIPLES.get(name)
    if multiple is None or s.tp == 1:
        return
    if s.overlap_tp:
        yield f"it ignores overlap_tp in {name} layers"
    # A width that is uneven already when whole is the job's fault, and is named there.
    uneven = [width for width in _split_widths(model) if width % (multiple * s.tp) and not width % multiple]
    if uneven:
        yield f"{name} needs widths that are multiples of {multiple}, and tp {s.tp} leaves {uneven[0] // s.tp}"


def _check_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_whole_kv_heads(scenario, s)
    if not scenario.framework.is_before(FIRST_WITHOUT_TOML):
        yield from _check_recipe_dense(scenario, s)
        return
    if s.tp > 1 and scenario.job.compile and _matmul_format(scenario.job) == "mxfp8":
        yield "0.2.2 does not compile mxfp8 layers under TP"
    if s.tp > 1 and not s.sequence_parallel:
        yield "in 0.2.2 TP always has sequence parallelism"
    if s.tp > 1 and s.overlap_tp and not scenario.job.compile:
        yield "in 0.2.2 overlap_tp needs --compile"
    if s.cp > 1 and s.cp_mode == "a2a":
        yield "0.2.2 has no cp_mode a2a"
    if s.cp > 1 and (scenario.model.mla or scenario.model.attention_sinks):  # its DeepSeek and gpt-oss
        yield "0.2.2 has no CP for latent attention or attention sinks"


def _check_pipeline(scenario: Scenario, s: Strategy) -> Iterator[str]:
    model = scenario.model
    if model.tied_embeddings or model.mtp_layers:
        yield "a pipeline cannot have tied embeddings or MTP"
    if scenario.framework.is_before(FIRST_WITHOUT_TOML) and _is_qwen3_or_gpt_oss(model):
        yield "0.2.2 has no pipeline for Qwen3 or gpt-oss, its models with a QK norm or attention sinks"
    if model.encoders:
        yield "its pipeline stages are planned only for a language model alone"
    least = {"gpipe": 1, "zbv": 1, "dualpipev": 2 * s.pp}.get(s.schedule, s.pp)
    if (count := micro_batches(scenario, s)) < least:
        yield f"the {s.schedule} schedule needs {least} micro-batches, not {count}"
    yield from check_interleaving(scenario, s)
    yield from check_inner_stages(s)


def _check_without_fsdp(scenario: Scenario, s: Strategy) -> Iterator[str]:
    """With one rank to a shard group 0.2.2 applies no FSDP, but DDP or nothing."""
    job = scenario.job
    splits_model = s.tp * s.pp > 1
    is_mixed = job.precision != "fp32" and job.master_weights != "none"
    if splits_model and is_mixed:  # its `maybe_enable_amp` only warns of that
        yield "in 0.2.2 only FSDP casts the weights, so TP or PP with one rank to a shard group would train in fp32"
    if splits_model and s.dp > 1:
        yield "in 0.2.2 one rank to a shard group means DDP, which it does not combine with TP or PP"
    if s.ep > 1 and scenario.model.qk_norm != "head":  # only its Qwen3 does not ask for FSDP's mesh
        yield "in 0.2.2 EP needs FSDP, and so two or more ranks to a shard group"
    if job.optimizer_offload:  # the model would be built on the host, and stay there
        yield "in 0.2.2 only FSDP fetches offloaded weights, so offloading needs two or more ranks to a shard group"


def _check_quantised_tokens(scenario: Scenario, s: Strategy) -> Iterator[str]:
    """Its mxfp8 layers pad their rows, and its nvfp4 layers do not."""
    tokens = s.micro_batch * scenario.job.seq_len // s.cp
    multiple = _WIDTH_MULTIPLES["nvfp4"]
    if scenario.job.precision == "nvfp4" and tokens % multiple:
        yield f"nvfp4 needs a multiple of {multiple} tokens in a rank's micro-batch, not {tokens}"


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    job = scenario.job
    shards = s.zero_group or s.dp * s.cp
    has_toml = scenario.framework.is_before(FIRST_WITHOUT_TOML)
    if s.pp > 1:
        yield from _check_pipeline(scenario, s)
    if shards % s.cp:
        yield f"CP ranks always share shards, so cp {s.cp} must divide zero_group {shards}"
    if not s.overlap_dp and s.dp * s.cp > 1:
        yield "FSDP always has overlap_dp"
    if s.overlap_tp and s.tp > 1 and job.lora_rank:
        yield "overlap_tp excludes LoRA"
    if shards == 1 and has_toml:
        yield from _check_without_fsdp(scenario, s)
    yield from _check_quantised_tokens(scenario, s)
    if not scenario.model.moe:
        return
    if has_toml and _matmul_format(job) == "tensorwise" and s.pp * s.cp > 1:
        yield "0.2.2 has no PP or CP for experts in tensorwise fp8"
    yield from check_experts(scenario, s)
    if s.ep < s.tp:
        yield f"MoE needs ep {s.ep} to be at least tp {s.tp}"
    if shards * s.tp % s.ep:
        yield f"ep {s.ep} does not divide the ranks that share shards"
    yield from check_dispatch_group(scenario, s)
    if job.moe_dispatcher == "hybridep" and s.ep == 1:
        yield "the hybridep dispatcher needs ep above 1"
    if job.moe_dispatcher == "deepep" and s.ep == 1 and has_toml:
        yield "in 0.2.2 the deepep dispatcher needs ep above 1"
    if job.cuda_graphs and s.ep > 1:
        yield "CUDA graphs with ep need a dispatcher that drops tokens"


RULES = Rules(
    _check_dense,
    _check_rest,
    check_job=_check_job,
    schedules=("1f1b", "interleaved", "gpipe", "zbv", "dualpipev"),
    zeros=(3,),
    cp_modes=("all_gather", "a2a"),
    modules=("per_op",),
    overlaps=("dp", "tp"),
    degrees=("tp", "pp", "cp", "ep"),
    recompute="all",
    finest_recompute="all",
    mixes_recompute=False,
)
