"""What a rank needs beyond its allocated tensors, and how far the memory estimate is trusted."""

from typing import NamedTuple

from simulator.cost.passes import Grid
from simulator.scenario import Scenario
from simulator.spec import GIB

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
    margin_share: float
    margin_bytes: float
    head_margin_bytes: float  # more, on the rank that holds the logits

    def needed_bytes(self, allocated_bytes: float) -> float:
        return allocated_bytes * (1 + self.fragmentation) + self.overhead_bytes

    def margin(self, allocated_bytes: float, *, has_head: bool) -> float:
        return self.margin_share * allocated_bytes + self.margin_bytes + has_head * self.head_margin_bytes

    def safe_limit_bytes(self, *, has_head: bool) -> float:
        room = self.capacity_bytes - self.overhead_bytes - self.margin(0, has_head=has_head)
        return room / (1 + self.fragmentation + self.margin_share)


def unvalidated(scenario: Scenario) -> tuple[str, ...]:
    """The parts of a scenario that no published run has tested."""
    model, job = scenario.model, scenario.job
    parts = {
        f"device {scenario.device.name}": not scenario.device_validated,
        f"framework {scenario.framework.name}": not scenario.framework_validated,
        "sub-models": model.encoders,
        "recurrent layers": model.mamba or model.linear_attention,
        "custom layers": model.measured_layers or scenario.hook.name,
        "frozen weights": model.frozen or job.lora_rank,
        "offloading": job.optimizer_offload or job.activation_offload,
        "bf16 optimizer state": job.optimizer_dtype == "bf16",
        "chunked cross-entropy": job.cross_entropy_chunks > 1,
    }
    return tuple(name for name, applies in parts.items() if applies)


def headroom(scenario: Scenario, grid: Grid, pp: int) -> Headroom:
    constants, model, job = scenario.constants, scenario.model, scenario.job
    replicas = scenario.cluster.gpus // (grid.tp * pp)  # gradients are summed over DP and CP together
    # A pipeline rank has two neighbours. CP and EP each add their own group, and regroup the replicas.
    communicators = (grid.tp > 1) + 2 * (pp > 1) + (replicas > 1) + 2 * (grid.cp > 1) + 2 * (grid.ep > 1)
    overhead = GIB * (constants.context_gib + constants.communicator_gib * communicators)
    physical = GIB * scenario.device.memory_gib, constants.fragmentation, overhead
    if scenario.margin_gib is not None:
        return Headroom(*physical, 0, GIB * scenario.margin_gib, 0)
    share = constants.margin_share + UNVALIDATED_MARGIN * bool(unvalidated(scenario))
    share += DROPLESS_MARGIN * (grid.ep > 1 and job.moe_routing == "dropless")
    logits = grid.micro_batch * job.seq_len / grid.cp * model.vocab / grid.tp / job.cross_entropy_chunks
    fixed = GIB * (
        UNKNOWN_FRAMEWORK_MARGIN_GIB * (not scenario.framework.known)
        + COMMUNICATOR_MARGIN_GIB * max(0, communicators - 1)
    )
    return Headroom(*physical, share, fixed, LOGIT_MARGIN_BYTES * logits)
