"""What mindformers 2.1.0 accepts in graph mode."""

from collections.abc import Iterator

from searchspaces.rules.rules import Rules, check_experts, check_whole_kv_heads, micro_batches
from simulator.scenario import Scenario
from simulator.spec import Strategy


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_experts(scenario, s)
    if (count := micro_batches(scenario, s)) < s.pp:
        yield f"{count} micro-batches are fewer than pp {s.pp}"


RULES = Rules(
    check_whole_kv_heads,
    _check_rest,
    schedules=("1f1b", "interleaved"),
    zeros=(0, 1),
    cp_modes=("ring", "a2a"),
    modules=(),
    overlaps=("dp",),
    degrees=("tp", "pp", "cp", "ep"),
    hybrid_sharding=False,
    recompute="stage",
)
