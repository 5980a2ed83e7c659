"""What data parallelism does with a layer's parameters: their shards, their traffic and their update."""

from operator import add
from typing import NamedTuple

from simulator.cost.state import ParameterGroup, accumulated_gradient_bytes, gradient_width, held_bytes, optimizer_width
from simulator.cost.totals import Parameters
from simulator.hardware.kernels import memory_rate
from simulator.hardware.network import Network
from simulator.layers.shard import WORD
from simulator.scenario import Scenario

# Adam on a host is bound by its memory: a two-socket node streams about this much, shared by its devices.
HOST_MEMORY_BYTES_PER_S = 150e9


class Replicas(NamedTuple):
    """The part of a strategy that sharding depends on."""

    tp: int
    expert_ranks: int  # ep * etp
    pp: int
    zero: int
    zero_group: int | None = None


class State(NamedTuple):
    """One layer on one rank."""

    weight_bytes: float
    gradient_bytes: float
    optimizer_bytes: float
    update_bytes: float  # alive only during the optimizer step
    host_bytes: float
    gathered_bytes: float  # whole weights that ZeRO-3 holds while the layer runs
    scattered_bytes: float  # whole gradients that ZeRO-2 and 3 hold until they are reduced
    gather_s: float  # before each forward and each backward
    scatter_s: float  # after each backward
    reduce_s: float  # once a step, after the last backward
    broadcast_s: float  # once a step, for the updated weights
    optimizer_s: float
    copy_s: float  # in each pass, FSDP copies weights out of its gather buffer and gradients into its reduce buffer

    @property
    def static_bytes(self) -> float:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes


class _Traffic(NamedTuple):
    gather_s: float
    scatter_s: float
    reduce_s: float
    broadcast_s: float


def layer_state(scenario: Scenario, network: Network, replicas: Replicas, parameters: Parameters) -> State:
    """The sum of the dense parameters' state and the experts', which have fewer replicas, farther apart."""
    dense = _group_state(scenario, network, replicas, replicas.tp, parameters.dense, parameters.dense_trained)
    if not parameters.routed:
        return dense
    stride = replicas.expert_ranks
    routed = _group_state(scenario, network, replicas, stride, parameters.routed, parameters.routed_trained)
    return State._make(map(add, dense, routed))


def _group_state(
    scenario: Scenario, network: Network, replicas: Replicas, stride: int, stored: float, trained: float
) -> State:
    """For parameters of which `stride` consecutive ranks hold one copy."""
    stage_ranks = scenario.cluster.gpus // replicas.pp
    copies = max(1, stage_ranks // stride)
    if replicas.zero == 0:
        shards = 1
    elif replicas.zero_group:  # it counts copies of the dense weights
        shards = max(1, min(copies, replicas.zero_group * replicas.tp // stride))
    else:
        shards = copies
    stays_whole = replicas.zero >= 2 and replicas.pp > 1 and scenario.framework.unsharded_in_pipeline
    group = ParameterGroup(stored, trained, replicas.zero, shards, stays_whole)
    return State(
        **held_bytes(scenario, group)._asdict(),
        **_traffic(scenario, network, group, stride, copies)._asdict(),
        optimizer_s=_optimizer_s(scenario, group),
        copy_s=_copy_s(scenario, group),
    )


def _traffic(scenario: Scenario, network: Network, group: ParameterGroup, stride: int, copies: int) -> _Traffic:
    """Shards are exchanged within their group. Under HSDP, equal shards of different groups are then all-reduced."""
    within = network.place(group.shards, stride)
    across = network.place(max(1, copies // group.shards), stride * group.shards)
    width = gradient_width(scenario.job)

    gathered = group.stored if group.zero == 3 else group.trained  # below stage 3, frozen weights are never sharded
    weights_s = network.collective_s("all_gather", within, WORD * gathered)
    all_reduces = group.zero == 1 and scenario.framework.all_reduces_gradients
    reduction = "all_reduce" if all_reduces else "reduce_scatter"
    gradients_s = network.collective_s(reduction, within, width * group.trained)

    gather_s = scatter_s = broadcast_s = 0.0
    reduce_s = network.collective_s("all_reduce", across, width * group.owned)
    if group.gathers_each_pass:
        gather_s = weights_s + network.ring_s(within)
    else:
        broadcast_s = weights_s
    if not group.scatters_each_pass:
        reduce_s += gradients_s
    elif group.trained:
        scatter_s = gradients_s + network.ring_s(within)
    return _Traffic(gather_s, scatter_s, reduce_s, broadcast_s)


def _optimizer_s(scenario: Scenario, group: ParameterGroup) -> float:
    job = scenario.job
    # The step reads and rewrites the state, reads the gradient twice (for its norm too), and writes the 16-bit weight.
    step_bytes = (2 * optimizer_width(job) + 2 * gradient_width(job) + WORD) * group.owned
    if job.optimizer_offload:
        link_bytes = (gradient_width(job) + WORD) * group.owned  # gradients go out, and weights come back
        link_s = link_bytes / (1e9 * scenario.device.host_gb_per_s)
        return link_s + step_bytes * scenario.cluster.gpus_per_node / HOST_MEMORY_BYTES_PER_S
    zeroed_bytes = accumulated_gradient_bytes(job, group)
    moved_bytes = (step_bytes + zeroed_bytes) * scenario.constants.optimizer_factor
    return moved_bytes / memory_rate(scenario.device, scenario.constants)


def _copy_s(scenario: Scenario, group: ParameterGroup) -> float:
    """PyTorch's FSDP exchanges flat buffers, and the layer works on tensors of their own."""
    if not (group.gathers_each_pass and scenario.framework.master_is_weight):
        return 0.0
    weight_bytes = 2 * 2 * WORD * group.stored  # read and written, for the forward and again for the backward
    gradient_bytes = (WORD + gradient_width(scenario.job)) * group.trained
    return (weight_bytes + gradient_bytes) / memory_rate(scenario.device, scenario.constants)
