"""What data parallelism does with a layer's parameters: what each rank stores, and what it exchanges."""

from typing import NamedTuple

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


def layer_state(scenario: Scenario, network: Network, replicas: Replicas, parameters: list[float]) -> State:
    """`parameters` is as in `Totals`. Experts have fewer replicas, farther apart."""
    dense = _state(scenario, network, replicas, replicas.tp, *parameters[:2])
    if not parameters[2]:
        return dense
    routed = _state(scenario, network, replicas, replicas.expert_ranks, *parameters[2:])
    return State(*map(float.__add__, dense, routed))


def _state(
    scenario: Scenario, network: Network, replicas: Replicas, stride: int, stored: float, trained: float
) -> State:
    job, framework, zero = scenario.job, scenario.framework, replicas.zero
    stage_ranks = scenario.cluster.gpus // replicas.pp
    copies = max(1, stage_ranks // stride)
    shards = 1 if zero == 0 else max(1, min(copies, (replicas.zero_group or stage_ranks) * replicas.tp // stride))
    group, across = network.place(shards, stride), network.place(max(1, copies // shards), stride * shards)
    gradient = 4.0 if job.grad_dtype == "fp32" else 2.0
    moments = 8 if job.optimizer_dtype == "fp32" else 4
    own = trained / shards
    whole = zero >= 2 and replicas.pp > 1 and framework.unsharded_in_pipeline
    weights = WORD * (stored / shards if zero == 3 else float(stored))
    if zero == 3 and framework.master_is_weight and not job.optimizer_offload:
        weights -= WORD * own
    gradients = gradient * (own if zero >= 2 else trained)
    gather_s = network.collective_s("all_gather", group, WORD * (stored if zero == 3 else trained))
    all_reduces = zero == 1 and framework.all_reduces_gradients
    scatter_s = network.collective_s("all_reduce" if all_reduces else "reduce_scatter", group, gradient * trained)
    across_s = network.collective_s("all_reduce", across, gradient * own)
    each_gather, each_scatter = zero == 3 and not whole and shards > 1, zero >= 2 and not whole and shards > 1
    # The step reads the gradient twice (for its norm too), rewrites the state, and writes the 16-bit weight.
    state = (4 + moments) * own
    step_bytes = 2 * state + (2 * gradient + WORD) * own
    optimizer_s = (
        (step_bytes + gradients)
        * scenario.constants.optimizer_factor
        / memory_rate(scenario.device, scenario.constants)
    )
    if job.optimizer_offload:
        optimizer_s = (gradient + WORD) * own / (1e9 * scenario.device.host_gb_per_s)
        optimizer_s += step_bytes * scenario.cluster.gpus_per_node / HOST_MEMORY_BYTES_PER_S
    copy_s = 0.0
    if each_gather and framework.master_is_weight:
        copy_s = (2 * 2 * WORD * stored + (WORD + gradient) * trained) / memory_rate(
            scenario.device, scenario.constants
        )
    return State(
        weight_bytes=weights + (whole and zero == 3) * WORD * stored,
        gradient_bytes=gradients + whole * gradient * trained,
        optimizer_bytes=0.0 if job.optimizer_offload else state,
        update_bytes=4 * own if gradient < 4 and zero < 3 and not job.optimizer_offload else 0.0,  # an fp32 copy
        host_bytes=state + 4 * own if job.optimizer_offload else 0.0,
        gathered_bytes=float(each_gather * WORD * stored),
        scattered_bytes=each_scatter * gradient * trained,
        gather_s=float(each_gather * (gather_s + network.ring_s(group))),
        scatter_s=float(each_scatter * (scatter_s + network.ring_s(group)) * bool(trained)),
        reduce_s=float(across_s + (not each_scatter) * scatter_s),
        broadcast_s=float((not each_gather) * gather_s),
        optimizer_s=optimizer_s,
        copy_s=copy_s,
    )
