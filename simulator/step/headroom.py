"""What a rank needs beyond its allocated tensors, and the margin that `safe` asks for on top."""

from typing import NamedTuple

from simulator.cost.grid import Grid
from simulator.scenario import Scenario
from simulator.spec import GIB, Strategy
from simulator.step.trust import unvalidated

# The margin of `safe`. docs/accuracy.md shows how it holds on sources left out of the fit.
COMMUNICATOR_MARGIN_GIB = 0.4  # for each after the first
UNKNOWN_FRAMEWORK_MARGIN_GIB = 0.5
DROPLESS_MARGIN = 0.05  # a hot expert's rank saves more than its share
UNVALIDATED_MARGIN = 0.05
LOGIT_MARGIN_BYTES = 1  # frameworks differ most in how many copies of the logits they make


class Headroom(NamedTuple):
    """Each quantity is linear in a rank's allocated bytes, so that it comes down to a limit on them."""

    capacity_bytes: float
    fragmentation: float
    overhead_bytes: float  # the context and communicators
    margin_share: float = 0
    margin_bytes: float = 0
    head_margin_bytes: float = 0  # more, on the rank that holds the logits

    def needed_bytes(self, allocated_bytes: float) -> float:
        return allocated_bytes * (1 + self.fragmentation) + self.overhead_bytes

    def margin(self, allocated_bytes: float, *, has_head: bool) -> float:
        margin_bytes = self.margin_share * allocated_bytes + self.margin_bytes
        if has_head:
            margin_bytes += self.head_margin_bytes
        return margin_bytes

    def safe_limit_bytes(self, *, has_head: bool) -> float:
        """The most allocated bytes with which the rank is safe."""
        room_bytes = self.capacity_bytes - self.overhead_bytes - self.margin(0, has_head=has_head)
        return room_bytes / (1 + self.fragmentation + self.margin_share)


def headroom(scenario: Scenario, grid: Grid, pp: int) -> Headroom:
    constants = scenario.constants
    job = scenario.job
    communicators = _communicators(scenario, grid, pp)
    physical = Headroom(
        capacity_bytes=GIB * scenario.device.memory_gib,
        fragmentation=constants.fragmentation,
        overhead_bytes=GIB * (constants.context_gib + constants.communicator_gib * communicators),
    )
    if scenario.margin_gib is not None:
        return physical._replace(margin_bytes=GIB * scenario.margin_gib)

    margin_share = constants.margin_share
    if unvalidated(scenario):
        margin_share += UNVALIDATED_MARGIN
    if grid.experts.ep > 1 and job.moe_routing == "dropless":
        margin_share += DROPLESS_MARGIN
    margin_gib = COMMUNICATOR_MARGIN_GIB * max(0, communicators - 1)
    if not scenario.framework.known:
        margin_gib += UNKNOWN_FRAMEWORK_MARGIN_GIB
    tokens = grid.dense.micro_batch * job.seq_len / grid.dense.cp
    logits = tokens * scenario.model.vocab / grid.dense.tp / job.cross_entropy_chunks
    return physical._replace(
        margin_share=margin_share, margin_bytes=GIB * margin_gib, head_margin_bytes=LOGIT_MARGIN_BYTES * logits
    )


def outside_allocator_bytes(scenario: Scenario, strategy: Strategy) -> float:
    return headroom(scenario, Grid.of(strategy), strategy.pp).overhead_bytes


def _communicators(scenario: Scenario, grid: Grid, pp: int) -> int:
    """The groups with which one rank exchanges data. NCCL allocates buffers for each."""
    replicas = scenario.cluster.gpus // (grid.dense.tp * pp)  # gradients are summed over DP and CP together
    count = 0
    if grid.dense.tp > 1:
        count += 1
    if replicas > 1:
        count += 1
    if pp > 1:  # a neighbour on each side
        count += 2
    if grid.dense.cp > 1:  # its own group, and the replicas regrouped without it
        count += 2
    if grid.experts.ep > 1:  # likewise
        count += 2
    return count


def reserved_gib(scenario: Scenario, allocated_gib: float, needed_gib: float) -> float:
    """The allocator caches what it has room for, and gives it back before it fails."""
    least_gib = allocated_gib * (1 + scenario.constants.fragmentation)
    outside_allocator_gib = needed_gib - least_gib
    room_gib = scenario.device.memory_gib - outside_allocator_gib
    cached_gib = allocated_gib * (1 + scenario.constants.cache_slack)
    return max(least_gib, min(room_gib, cached_gib))
