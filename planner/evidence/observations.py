"""What a measured run or a timed collective says about the constants."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from planner.evidence.fit import Observation
from planner.plan import Measured, Plan
from simulator.hardware.network import Network, Placement
from simulator.scenario import Scenario
from simulator.soundness import settle
from simulator.spec import GIB, Cluster, Constants, Device
from simulator.step.estimate import Step
from simulator.step.headroom import headroom, reserved_gib
from simulator.step.memory import peaks

MEMORY = ("cache_slack", "fragmentation", "context_gib", "communicator_gib", "memory_scale")
TIME = tuple(name for name in Constants._fields if name not in (*MEMORY, "margin_share", "time_spread"))
LINKS = ("link_efficiency", "link_latency_s", "network_efficiency", "network_latency_s")
STEP_NOISE = 0.035
FINISHED_WEIGHT = 2  # a run that finished did fit, while a failure may have had another cause
VERDICT_NOISE = 0.01
VERDICT_CLEARANCE = 1.005  # a verdict is asked to hold by this much


def measured_of(run: Plan) -> Measured:
    known = {key: value for key, value in run.measured.items() if key in Measured.model_fields}
    return Measured.parse(known, "measured")


def run_observations(run: Plan, scenario: Scenario, scopes: tuple[str, ...]) -> Iterator[tuple[str, Observation]]:
    """Each with the key of `measured` that it comes from. The scenario's constants are the base."""
    strategy, measured, base = settle(scenario, run.chosen), measured_of(run), scenario.constants
    step = Step(replace(scenario, constants=base._replace(memory_scale=1)), strategy)
    unscaled, grid = max(peak.allocated_bytes for peak in peaks(step.table, step.stages)), step.costing.grid

    def step_s(constants: Constants) -> float:
        return Step(replace(scenario, constants=constants), strategy).timing.step_s

    def allocated(constants: Constants) -> float:
        return constants.memory_scale * unscaled / GIB

    def reserved(constants: Constants) -> float:
        return reserved_gib(replace(scenario, constants=constants), allocated(constants), needed(constants))

    def needed(constants: Constants, *, margin: bool = False) -> float:
        room = headroom(replace(scenario, constants=constants, margin_gib=None), grid, strategy.pp)
        size = GIB * allocated(constants)
        return (room.needed_bytes(size) + margin * room.margin(size, has_head=strategy.pp == 1)) / GIB

    capacity = scenario.device.memory_gib
    if measured.oom:
        yield (
            "oom",
            Observation(needed, capacity * VERDICT_CLEARANCE, base, scopes, MEMORY, VERDICT_NOISE, side="at least"),
        )
        # What the physical terms cannot explain must at least fall inside the margin.
        unsafe = partial(needed, margin=True)
        yield "oom", Observation(unsafe, capacity, base, scopes, ("margin_share",), 3 * VERDICT_NOISE, side="at least")
        return
    yield (
        "oom",
        Observation(
            needed, capacity / VERDICT_CLEARANCE, base, scopes, MEMORY, VERDICT_NOISE, FINISHED_WEIGHT, "at most"
        ),
    )
    if measured.step_time_s:
        yield "step_time_s", Observation(step_s, measured.step_time_s, base, scopes, TIME, STEP_NOISE)
    if measured.peak_allocated_gib:
        yield "peak_allocated_gib", Observation(allocated, measured.peak_allocated_gib, base, scopes, MEMORY, 0.01)
    if measured.peak_reserved_gib:
        yield "peak_reserved_gib", Observation(reserved, measured.peak_reserved_gib, base, scopes, MEMORY, 0.03)


def collective_s(
    cluster: Cluster, device: Device, kind: str, ranks: int, nodes: int, size_bytes: float, constants: Constants
) -> float:
    """The ranks are spread evenly over the nodes."""
    on_one_fabric = nodes * cluster.gpus_per_node <= cluster.nvlink_domain
    placement = Placement(ranks, ranks if on_one_fabric else max(1, ranks // nodes))
    return Network(cluster, device, constants).collective_s(kind, placement, size_bytes)
