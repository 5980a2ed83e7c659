"""What torchtitan 0.4.0 accepts."""

from collections.abc import Iterator

from searchspaces.rules.rules import Rules, check_experts, check_whole_kv_heads, micro_batches
from simulator.scenario import Scenario
from simulator.spec import Strategy


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_experts(scenario, s)
    model, count = scenario.model, micro_batches(scenario, s)
    if s.pp > 1 and (model.tied_embeddings or model.mtp_layers):
        yield "a pipeline cannot have tied embeddings or MTP"
    if model.moe and s.ep < s.tp:
        yield f"MoE needs ep {s.ep} to be at least tp {s.tp}"
    if model.moe and (s.zero_group or s.dp * s.cp) * s.tp % s.ep:
        yield f"ep {s.ep} does not divide the ranks that share shards"
    least = {"1f1b": s.pp, "dualpipev": 2 * s.pp}.get(s.schedule, 1)
    if count < least:
        yield f"the {s.schedule} schedule needs {least} micro-batches, not {count}"
    if s.schedule == "interleaved" and count % s.pp:
        yield f"interleaving is planned only where pp {s.pp} divides the {count} micro-batches"


RULES = Rules(
    check_whole_kv_heads,
    _check_rest,
    schedules=("1f1b", "interleaved", "gpipe", "zbv", "dualpipev"),
    zeros=(3,),
    cp_modes=("all_gather",),
    modules=("per_op",),
    overlaps=("dp", "tp"),
    degrees=("tp", "pp", "cp", "ep"),
    recompute="all",
    finest_recompute="all",
    mixes_recompute=False,
)
