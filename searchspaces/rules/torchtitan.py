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
)
from simulator.scenario import Scenario
from simulator.spec import Model, Strategy

FIRST_WITHOUT_TOML = "0.3"


def _is_qwen3_or_gpt_oss(model: Model) -> bool:
    return model.qk_norm == "head" or model.attention_sinks


def _check_job(scenario: Scenario) -> Iterator[str]:
    model = scenario.model
    job = scenario.job
    yield from check_kernels(scenario)
    yield from check_dispatcher(scenario)
    if not scenario.framework.is_before(FIRST_WITHOUT_TOML):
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


def _check_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_whole_kv_heads(scenario, s)
    if not scenario.framework.is_before(FIRST_WITHOUT_TOML):
        return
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


def _falls_back_to_fp32(scenario: Scenario, s: Strategy, shards: int) -> bool:
    """Its `maybe_enable_amp` only warns of that."""
    job = scenario.job
    is_mixed = job.precision != "fp32" and job.master_weights != "none"
    return is_mixed and shards == 1 and s.tp * s.pp > 1 and scenario.framework.is_before(FIRST_WITHOUT_TOML)


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    job = scenario.job
    shards = s.zero_group or s.dp * s.cp
    if s.pp > 1:
        yield from _check_pipeline(scenario, s)
    if shards % s.cp:
        yield f"CP ranks always share shards, so cp {s.cp} must divide zero_group {shards}"
    if not s.overlap_dp and s.dp * s.cp > 1:
        yield "FSDP always has overlap_dp"
    if s.overlap_tp and s.tp > 1 and job.lora_rank:
        yield "overlap_tp excludes LoRA"
    if _falls_back_to_fp32(scenario, s, shards):
        yield "in 0.2.2 only FSDP casts the weights, so TP or PP with one rank to a shard group would train in fp32"
    if not scenario.model.moe:
        return
    yield from check_experts(scenario, s)
    if s.ep < s.tp:
        yield f"MoE needs ep {s.ep} to be at least tp {s.tp}"
    if shards * s.tp % s.ep:
        yield f"ep {s.ep} does not divide the ranks that share shards"
    yield from check_dispatch_group(scenario, s)
    if job.moe_dispatcher == "hybridep" and s.ep == 1:
        yield "the hybridep dispatcher needs ep above 1"
    if job.moe_dispatcher == "deepep" and s.ep == 1 and scenario.framework.is_before(FIRST_WITHOUT_TOML):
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
