"""What a measured run or a timed collective says about the constants."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from planner.evidence.fit import Observation
from planner.plan import Measured, Plan
from simulator.cost.costing import Costing
from simulator.cost.passes import Passes
from simulator.cost.table import split_of, stage_runs
from simulator.hardware.network import Network, Placement
from simulator.scenario import Scenario
from simulator.soundness import checked_strategy
from simulator.spec import GIB, Cluster, Constants, Device
from simulator.step.estimate import Step
from simulator.step.headroom import headroom, reserved_bytes
from simulator.step.memory import peaks
from simulator.step.pipeline import Path
from simulator.step.timing import Timing, time_step

MEMORY = ("cache_slack", "fragmentation", "context_gib", "communicator_gib", "memory_scale")
MARGINS = ("margin_share", "ring_margin_gib")
NOT_TIME = (*MEMORY, *MARGINS, "time_spread", "time_lopsidedness", "ring_stall_share")
TIME = tuple(name for name in Constants._fields if name not in NOT_TIME)
LINKS = ("link_efficiency", "link_latency_s", "network_efficiency", "network_latency_s")
STEP_NOISE = 0.035
FINISHED_WEIGHT = 2  # a run that finished did fit, while a failure may have had another cause
ALLOCATED_NOISE = 0.01
RESERVED_NOISE = 0.03
VERDICT_NOISE = 0.01
MARGIN_NOISE = 0.03
VERDICT_CLEARANCE = 1.005  # a verdict is asked to hold by this much


def measured_of(run: Plan) -> Measured:
    known = {key: value for key, value in run.measured.items() if key in Measured.model_fields}
    return Measured.parse(known, "measured")


class _Repricer:
    """One run's step time and memory under other constants. Its operators do not depend on them, and are built once."""

    def __init__(self, run: Plan, scenario: Scenario) -> None:
        self._scenario = scenario
        self._strategy = checked_strategy(scenario, run.chosen)
        self._step = Step(replace(scenario, constants=scenario.constants._replace(memory_scale=1)), self._strategy)
        by_rank = peaks(self._step.table, self._step.stages)
        self._unscaled_bytes = max(peak.allocated_bytes for peak in by_rank)
        self._pools = [(peak.allocated_bytes, self._step.idle_bytes(rank, peak)) for rank, peak in enumerate(by_rank)]

    def _timing(self, constants: Constants, path: Path | None = None) -> Timing:
        passes = Passes(replace(self._scenario, constants=constants), like=self._step.costing.passes)
        table = Costing.of(passes, self._strategy).table(self._step.table.shape, self._strategy.recompute_modules)
        return time_step(table, stage_runs(table, split_of(self._strategy)), path)

    def step_s(self, constants: Constants) -> float:
        return self._timing(constants).step_s

    def step_s_near(self, constants: Constants) -> Callable[[Constants], float]:
        """A small change of the constants leaves the pipeline's critical path where it is."""
        path = self._timing(constants).path
        return lambda nearby: self._timing(nearby, path).step_s

    def allocated_gib(self, constants: Constants) -> float:
        return constants.memory_scale * self._unscaled_bytes / GIB

    def reserved_gib(self, constants: Constants) -> float:
        scenario = replace(self._scenario, constants=constants)
        room = headroom(scenario, self._step.costing.grid, self._strategy.pp)
        scale = constants.memory_scale
        return max(reserved_bytes(scenario, room, scale * used, scale * idle) for used, idle in self._pools) / GIB

    def needed_gib(self, constants: Constants, *, with_margin: bool = False) -> float:
        scenario = replace(self._scenario, constants=constants, margin_gib=None)
        room = headroom(scenario, self._step.costing.grid, self._strategy.pp)
        allocated_bytes = GIB * self.allocated_gib(constants)
        needed_bytes = room.needed_bytes(allocated_bytes)
        if with_margin:
            needed_bytes += room.margin(allocated_bytes, has_head=self._strategy.pp == 1)
        return needed_bytes / GIB


def run_observations(run: Plan, scenario: Scenario, scopes: tuple[str, ...]) -> Iterator[tuple[str, Observation]]:
    """Each with the key of `measured` that it comes from. The scenario's constants are the base."""
    measured = measured_of(run)
    priced = _Repricer(run, scenario)
    capacity_gib = scenario.device.memory_gib
    observation = partial(Observation, base=scenario.constants, scopes=scopes)
    verdict = partial(observation, priced.needed_gib, informs=MEMORY, noise=VERDICT_NOISE)

    if measured.oom:
        yield "oom", verdict(capacity_gib * VERDICT_CLEARANCE, side="at least")
        # What the physical terms cannot explain must at least fall inside the margin.
        with_margin = partial(priced.needed_gib, with_margin=True)
        unsafe = observation(with_margin, capacity_gib, informs=MARGINS, noise=MARGIN_NOISE, side="at least")
        yield "oom", unsafe
        return
    yield "oom", verdict(capacity_gib / VERDICT_CLEARANCE, weight=FINISHED_WEIGHT, side="at most")
    if time_s := measured.step_time_s:
        yield "step_time_s", observation(priced.step_s, time_s, informs=TIME, noise=STEP_NOISE, near=priced.step_s_near)
    if gib := measured.peak_allocated_gib:
        yield "peak_allocated_gib", observation(priced.allocated_gib, gib, informs=MEMORY, noise=ALLOCATED_NOISE)
    if gib := measured.peak_reserved_gib:
        yield "peak_reserved_gib", observation(priced.reserved_gib, gib, informs=MEMORY, noise=RESERVED_NOISE)


def collective_s(
    cluster: Cluster, device: Device, kind: str, ranks: int, nodes: int, size_bytes: float, constants: Constants
) -> float:
    """The ranks are spread evenly over the nodes."""
    on_one_fabric = nodes * cluster.gpus_per_node <= cluster.nvlink_domain
    placement = Placement(ranks, ranks if on_one_fabric else max(1, ranks // nodes))
    return Network(cluster, device, constants).collective_s(kind, placement, size_bytes)
