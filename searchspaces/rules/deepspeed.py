"""What DeepSpeed 0.20.3's JSON config can express. Its pipeline is built in Python, so a config has none."""

from collections.abc import Iterator

from searchspaces.rules.rules import Rules, check_whole_kv_heads
from simulator.scenario import Scenario
from simulator.spec import Strategy


def _check_dense(scenario: Scenario, s: Strategy) -> Iterator[str]:
    yield from check_whole_kv_heads(scenario, s)
    if s.tp > 1 and s.sequence_parallel:
        yield "AutoTP has no sequence parallelism; give --no-sequence-parallel"


def _check_rest(scenario: Scenario, s: Strategy) -> Iterator[str]:
    job = scenario.job
    if s.zero == 0 and job.grad_dtype == "fp32":
        yield "fp32 gradients need zero 1 or more"
    if s.zero == 0 and job.optimizer_offload:
        yield "an offloaded optimizer needs zero 1 or more"
    if scenario.model.moe and job.moe_dispatcher != "alltoall" and s.ep == 1:
        yield f"the {job.moe_dispatcher} dispatcher needs ep above 1"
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
