"""What DeepSpeed 0.20.3's JSON config can express. Its pipeline is built in Python, so a config has none."""

from collections.abc import Iterator

from searchspaces.rules.rules import Rules, check_whole_kv_heads
from simulator.scenario import Scenario
from simulator.spec import Strategy


def _check_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_whole_kv_heads(scenario, s)
    if s.tp > 1 and s.sequence_parallel:
        yield "AutoTP has no sequence parallelism"


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    if s.zero == 3 and (s.tp > 1 or s.ep > 1):
        yield "AutoTP and AutoEP are planned only with zero 0 to 2"
    if s.tp > 1 and scenario.model.moe:
        yield "AutoTP is planned only for dense models"


RULES = Rules(
    _check_dense,
    _check_rest,
    modules=(),
    overlaps=("dp",),
    degrees=("tp", "ep"),
    hybrid_sharding=False,
    recompute="all",
    finest_recompute="all",
)
