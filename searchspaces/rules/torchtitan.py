"""What torchtitan 0.4.0 accepts."""

from collections.abc import Iterator

from searchspaces.rules.rules import (
    Rules,
    check_experts,
    check_inner_stages,
    check_interleaving,
    check_whole_kv_heads,
    micro_batches,
)
from simulator.scenario import Scenario
from simulator.spec import Strategy


def _check_pipeline(scenario: Scenario, s: Strategy) -> Iterator[str]:
    model = scenario.model
    if model.tied_embeddings or model.mtp_layers:
        yield "a pipeline cannot have tied embeddings or MTP"
    if model.encoders:
        yield "its pipeline stages are planned only for a language model alone"
    least = {"gpipe": 1, "zbv": 1, "dualpipev": 2 * s.pp}.get(s.schedule, s.pp)
    if (count := micro_batches(scenario, s)) < least:
        yield f"the {s.schedule} schedule needs {least} micro-batches, not {count}"
    yield from check_interleaving(scenario, s)
    yield from check_inner_stages(s)


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    job, shards = scenario.job, s.zero_group or s.dp * s.cp
    if s.pp > 1:
        yield from _check_pipeline(scenario, s)
    if shards % s.cp:
        yield f"CP ranks always share shards, so cp {s.cp} must divide zero_group {shards}"
    if not s.overlap_dp and s.dp * s.cp > 1:
        yield "FSDP always has overlap_dp"
    if s.overlap_tp and s.tp > 1 and job.lora_rank:
        yield "overlap_tp excludes LoRA"
    if not scenario.model.moe:
        return
    yield from check_experts(scenario, s)
    if s.ep < s.tp:
        yield f"MoE needs ep {s.ep} to be at least tp {s.tp}"
    if shards * s.tp % s.ep:
        yield f"ep {s.ep} does not divide the ranks that share shards"
    if job.moe_dispatcher != "alltoall" and s.ep == 1:
        yield f"the {job.moe_dispatcher} dispatcher needs ep above 1"
    if job.cuda_graphs and s.ep > 1:
        yield "CUDA graphs with ep need a dispatcher that drops tokens"


RULES = Rules(
    check_whole_kv_heads,
    _check_rest,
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
