"""What a rank needs beyond its allocated tensors, and the margin that `safe` asks for on top."""

from typing import NamedTuple

from simulator.cost.grid import Grid
from simulator.layers.loss import loss_kernel
from simulator.layers.shard import WORD
from simulator.scenario import Scenario
from simulator.spec import GIB, Strategy
from simulator.step.runtime import communicators, runtime_bytes
from simulator.step.trust import unvalidated

# The margin of `safe`; docs/memory.md gives the reasons.
COMMUNICATOR_MARGIN_GIB = 0.6  # for each; older releases of NCCL connect every algorithm at once
UNKNOWN_FRAMEWORK_MARGIN_GIB = 0.5
DROPLESS_MARGIN = 0.05  # a hot expert's rank saves more than its share
USUAL_LOAD_SPREAD = 1  # for which that margin is sized; the excess is in proportion to the spread
UNVALIDATED_MARGIN = 0.05
STEP_GRAPH_MARGIN = 0.05  # a whole step's graph has a pool of its own, which nothing else can use
LOGIT_MARGIN_BYTES = 1  # frameworks differ most in how many copies of the logits they make
HUGGING_FACE_LOGIT_MARGIN_BYTES = 2  # older releases keep the 16-bit logits beside the fp32 ones

# In dry runs, what fixed segments pin of a full device is up to twice the 16-bit embedding's size, and typically once.
PINNED_BYTES_PER_VOCABULARY_WEIGHT = 2
# With expandable segments, dry runs leave this share of the idle memory: each stream still has its own pool.
EXPANDABLE_IDLE_SHARE = 0.75


class Headroom(NamedTuple):
    """Each quantity is linear in a rank's allocated bytes, so that it comes down to a limit on them."""

    capacity_bytes: float
    fragmentation: float
    overhead_bytes: float  # outside the allocator: the context, communicators and dispatchers' buffers
    pinned_bytes: float = 0  # idle parts of large segments, which a small tensor keeps from being returned
    margin_share: float = 0
    margin_bytes: float = 0
    head_margin_bytes: float = 0  # more, on the rank that holds the logits

    def needed_bytes(self, allocated_bytes: float) -> float:
        return allocated_bytes * (1 + self.fragmentation) + self.pinned_bytes + self.overhead_bytes

    def margin(self, allocated_bytes: float, *, has_head: bool) -> float:
        margin_bytes = self.margin_share * allocated_bytes + self.margin_bytes
        if has_head:
            margin_bytes += self.head_margin_bytes
        return margin_bytes

    def safe_limit_bytes(self, *, has_head: bool) -> float:
        """The most allocated bytes with which the rank is safe."""
        room_bytes = self.capacity_bytes - self.needed_bytes(0) - self.margin(0, has_head=has_head)
        return room_bytes / (1 + self.fragmentation + self.margin_share)


def headroom(scenario: Scenario, grid: Grid, pp: int) -> Headroom:
    constants = scenario.constants
    job = scenario.job
    physical = Headroom(
        capacity_bytes=GIB * scenario.device.memory_gib,
        fragmentation=constants.fragmentation,
        overhead_bytes=runtime_bytes(scenario, grid, pp),
        pinned_bytes=_pinned_bytes(scenario, grid),
    )
    if scenario.margin_gib is not None:
        return physical._replace(margin_bytes=GIB * scenario.margin_gib)

    margin_share = constants.margin_share
    if unvalidated(scenario):
        margin_share += UNVALIDATED_MARGIN
    if grid.experts.ep > 1 and job.moe_routing == "dropless":
        margin_share += DROPLESS_MARGIN * max(1, (job.expert_load_spread or 0) / USUAL_LOAD_SPREAD)
    if job.has_step_graph:
        margin_share += STEP_GRAPH_MARGIN
    margin_gib = COMMUNICATOR_MARGIN_GIB * communicators(scenario, grid, pp)
    if grid.dense.cp > 1 and grid.dense.cp_mode == "ring":
        margin_gib += constants.ring_margin_gib
    if not scenario.framework.known:
        margin_gib += UNKNOWN_FRAMEWORK_MARGIN_GIB
    return physical._replace(
        margin_share=margin_share,
        margin_bytes=GIB * margin_gib + physical.pinned_bytes + _adapter_margin_bytes(scenario, grid),
        head_margin_bytes=_logit_margin_bytes(scenario, grid),
    )


def _pinned_bytes(scenario: Scenario, grid: Grid) -> float:
    """Where large tensors come and go, later small ones settle in their blocks. The largest are the vocabulary's."""
    if scenario.framework.data_parallel == "buffers" or scenario.job.expandable_segments:
        return 0.0
    if scenario.cluster.gpus == 1 and scenario.job.lora_rank:  # nothing of that size is gathered, or has a gradient
        return 0.0
    return PINNED_BYTES_PER_VOCABULARY_WEIGHT * scenario.model.vocab * scenario.model.hidden / grid.dense.tp


def _adapter_margin_bytes(scenario: Scenario, grid: Grid) -> float:
    """What `pins_recomputed_inputs` would add under an old release. Other losses' peaks hide most of it."""
    job = scenario.job
    is_sharded = scenario.framework.data_parallel == "pytorch" and scenario.cluster.gpus > 1
    is_linear = loss_kernel(job, scenario.framework) == "linear"
    if not (job.lora_rank and is_linear and is_sharded) or scenario.framework.pins_recomputed_inputs:
        return 0.0
    tokens = grid.dense.micro_batch * job.seq_len / grid.dense.cp
    return WORD * tokens * scenario.model.hidden * scenario.model.layers


def _logit_margin_bytes(scenario: Scenario, grid: Grid) -> float:
    job = scenario.job
    kernel = loss_kernel(job, scenario.framework)
    if kernel == "linear":
        return 0.0
    tokens = grid.dense.micro_batch * job.seq_len / grid.dense.cp
    logits = tokens * scenario.model.vocab / grid.dense.tp / job.cross_entropy_chunks
    return logits * (HUGGING_FACE_LOGIT_MARGIN_BYTES if scenario.framework.hugging_face else LOGIT_MARGIN_BYTES)


def outside_allocator_bytes(scenario: Scenario, strategy: Strategy) -> float:
    return runtime_bytes(scenario, Grid.of(strategy), strategy.pp)


def reserved_bytes(scenario: Scenario, room: Headroom, allocated_bytes: float, idle_bytes: float) -> float:
    """The allocator caches what it has room for, and gives it back before it fails.

    `idle_bytes` are the cached blocks that can be named. Without any, a fitted share stands for the small ones.
    """
    if scenario.job.expandable_segments:
        idle_bytes *= EXPANDABLE_IDLE_SHARE
    cached_bytes = allocated_bytes + max(idle_bytes, scenario.constants.cache_slack * allocated_bytes)
    least_bytes = room.needed_bytes(allocated_bytes) - room.overhead_bytes
    return max(least_bytes, min(room.capacity_bytes - room.overhead_bytes, cached_bytes))
