"""The bytes that a rank holds for its parameters: weights, gradients and the optimizer's state."""

from typing import NamedTuple

from simulator.arithmetic import Amount
from simulator.layers.shard import FP32, WORD
from simulator.scenario import Scenario
from simulator.spec import Job


class ParameterGroup(NamedTuple):
    """Parameters that are sharded alike: a layer's dense ones, or its routed experts."""

    stored: float  # on one rank, before ZeRO
    trained: float  # of those
    zero: int
    shards: int  # ranks among which ZeRO splits them
    stays_whole: bool  # in a pipeline, some frameworks keep the unsharded copy from one micro-batch to the next

    @property
    def owned(self) -> float:
        """The parameters that this rank's optimizer updates."""
        return self.trained / self.shards

    @property
    def gathers_each_pass(self) -> bool:
        return self.zero == 3 and self.shards > 1 and not self.stays_whole

    @property
    def scatters_each_pass(self) -> bool:
        return self.zero >= 2 and self.shards > 1 and not self.stays_whole


class Held(NamedTuple):
    """`sharding.State` explains the fields."""

    weight_bytes: float
    gradient_bytes: float
    optimizer_bytes: float
    update_bytes: float
    host_bytes: float
    gathered_bytes: float
    scattered_bytes: float


def gradient_width(job: Job) -> int:
    """Bytes of one accumulated gradient."""
    return FP32 if job.grad_dtype == "fp32" else WORD


def optimizer_width(job: Job) -> int:
    """Bytes of one parameter's master weight and Adam's two moments."""
    moment = FP32 if job.optimizer_dtype == "fp32" else WORD
    return FP32 + 2 * moment


def accumulated_gradient_bytes(job: Job, group: ParameterGroup) -> float:
    """The gradients that the optimizer reads. ZeRO shards them from stage 2."""
    count = group.owned if group.zero >= 2 else group.trained
    return gradient_width(job) * count


def sharding_buffer_bytes(gathered_bytes: Amount, scattered_bytes: Amount) -> Amount:
    """For the largest layer's whole weights and gradients.

    ZeRO-3 holds the running layer and the prefetched one, and one gradient waits while the next is computed.
    """
    return 2 * (gathered_bytes + scattered_bytes)


def held_bytes(scenario: Scenario, group: ParameterGroup) -> Held:
    job = scenario.job
    whole_gradient_bytes = gradient_width(job) * group.trained
    gradient_bytes = accumulated_gradient_bytes(job, group)
    if group.stays_whole:
        gradient_bytes += whole_gradient_bytes

    optimizer_bytes = optimizer_width(job) * group.owned
    fp32_gradient_bytes = FP32 * group.owned
    update_bytes = 0.0
    host_bytes = 0.0
    if job.optimizer_offload:
        host_bytes = optimizer_bytes + fp32_gradient_bytes
        optimizer_bytes = 0.0
    elif job.grad_dtype != "fp32" and group.zero < 3:  # the step works on an fp32 copy of the gradients
        update_bytes = fp32_gradient_bytes

    return Held(
        weight_bytes=_weight_bytes(scenario, group),
        gradient_bytes=gradient_bytes,
        optimizer_bytes=optimizer_bytes,
        update_bytes=update_bytes,
        host_bytes=host_bytes,
        gathered_bytes=WORD * group.stored if group.gathers_each_pass else 0.0,
        scattered_bytes=whole_gradient_bytes if group.scatters_each_pass else 0.0,
    )


def _weight_bytes(scenario: Scenario, group: ParameterGroup) -> float:
    """The 16-bit weights."""
    if group.zero < 3:
        return WORD * group.stored
    weight_bytes = WORD * group.stored / group.shards
    if scenario.framework.master_is_weight and not scenario.job.optimizer_offload:
        weight_bytes -= WORD * group.owned  # they are cast from the master weights as they are gathered
    if group.stays_whole:
        weight_bytes += WORD * group.stored
    return weight_bytes
