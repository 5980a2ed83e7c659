"""What data parallelism does with a layer's parameters: their shards, their traffic and their update."""

from operator import add
from typing import NamedTuple

from simulator.arithmetic import round_up
from simulator.cost.state import (
    ParameterGroup,
    accumulated_gradient_bytes,
    calls_for_bf16_optimizer,
    compute_width,
    defers_reduction,
    gradient_width,
    held_bytes,
    optimizer_width,
    reduction_width,
)
from simulator.cost.totals import Parameters
from simulator.hardware.host import HOST_MEMORY_BYTES_PER_S, host_copy_rate
from simulator.hardware.kernels import matmul_rate, memory_rate
from simulator.hardware.network import Network, Placement
from simulator.layers.shard import FP32, WORD
from simulator.scenario import Scenario
from simulator.spec import Framework, Model

# Muon orthogonalises each matrix in five Newton-Schulz steps. For sides m <= n, one takes 4 m m n + 2 m m m FLOPs,
# which is 4 to 6 times m for each parameter.
MUON_FLOPS_PER_PARAMETER_AND_ROW = 5 * 5
FOREACH_EXTRA_PASSES = 13  # the eight kernels of PyTorch's foreach Adam read or write 20 tensors, and a fused one 7
# For each fp32 weight under autocast: its cast to 16 bits, its gradient's cast back, and the sum of two gradients.
AUTOCAST_TRAFFIC_BYTES = 2 * (FP32 + WORD) + 3 * FP32


class Replicas(NamedTuple):
    """The part of a strategy that sharding depends on."""

    tp: int
    expert_ranks: int  # ep * etp
    pp: int
    zero: int
    zero_group: int | None = None
    # Whether a step has several micro-batches. Where that is open, as in the search's bounds, a state has the least
    # bytes and the least times of both cases.
    accumulates: bool | None = None


class State(NamedTuple):
    """One layer on one rank."""

    weight_bytes: float
    gradient_bytes: float
    optimizer_bytes: float
    update_bytes: float  # alive only during the optimizer step, or at another moment without activations
    late_gradient_bytes: float  # not among `gradient_bytes`: made by the step's only backward, and freed after it
    host_bytes: float
    gathered_bytes: float  # whole weights that ZeRO-3 holds while the layer runs
    scattered_bytes: float  # whole gradients that ZeRO-2 and 3 hold until they are reduced
    resume_bytes: float  # alive only while a checkpoint is loaded
    gather_s: float  # before each forward
    regather_s: float  # before each backward
    scatter_s: float  # after each backward
    reduce_s: float  # once a step, after the last backward
    broadcast_s: float  # once a step, for the updated weights
    optimizer_s: float
    copy_s: float  # in each pass, for casting weights and gradients, or for copying them out of and into FSDP's buffers

    @property
    def static_bytes(self) -> float:
        return self.weight_bytes + self.gradient_bytes + self.optimizer_bytes


class _Traffic(NamedTuple):
    gather_s: float
    regather_s: float
    scatter_s: float
    reduce_s: float
    broadcast_s: float


def can_overlap_dp(scenario: Scenario, zero: int) -> bool:
    """DeepSpeed's stage 0, and its stage 1 with fp32 gradients, are other optimizers that reduce after the backward."""
    if not scenario.framework.deepspeed_zero:
        return True
    return zero > 0 and not calls_for_bf16_optimizer(scenario.job, zero)


def with_padded_experts(
    model: Model, framework: Framework, replicas: Replicas, parameters: Parameters, shards: int
) -> Parameters:
    """FSDP2 cuts a tensor along its first axis, which it first pads to a multiple of the shards.

    In a stack that axis counts the experts. So 8 experts on 32 ranks are stored, gathered and reduced as 32.
    """
    if not (model.moe and framework.shards_by_expert and replicas.zero >= 2 and replicas.expert_ranks == 1):
        return parameters
    factor = round_up(model.moe.experts, shards) / model.moe.experts
    frozen = parameters.routed - parameters.routed_trained
    trained = parameters.routed_trained
    if not frozen:  # or else they are adapters, which are plain matrices
        trained *= factor
    return parameters._replace(routed=factor * frozen + trained, routed_trained=trained)


def layer_state(scenario: Scenario, network: Network, replicas: Replicas, parameters: Parameters) -> State:
    """The sum of the dense parameters' state and the experts', which have fewer replicas, farther apart."""
    dense = _group_state(scenario, network, replicas, parameters, routed=False)
    if not parameters.routed:
        return dense
    routed = _group_state(scenario, network, replicas, parameters, routed=True)
    return State._make(map(add, dense, routed))


def _group_state(
    scenario: Scenario, network: Network, replicas: Replicas, parameters: Parameters, *, routed: bool
) -> State:
    stride = replicas.expert_ranks if routed else replicas.tp  # so many consecutive ranks hold one copy
    stage_ranks = scenario.cluster.gpus // replicas.pp
    copies = max(1, stage_ranks // stride)
    if replicas.zero == 0:
        shards = 1
    elif replicas.zero_group:  # it counts copies of the dense weights
        shards = max(1, min(copies, replicas.zero_group * replicas.tp // stride))
    else:
        shards = copies
    if routed:
        parameters = with_padded_experts(scenario.model, scenario.framework, replicas, parameters, shards)
    stays_whole = replicas.zero >= 2 and replicas.pp > 1 and scenario.framework.unsharded_in_pipeline
    group = ParameterGroup(
        stored=parameters.routed if routed else parameters.dense,
        trained=parameters.routed_trained if routed else parameters.dense_trained,
        zero=replicas.zero,
        shards=shards,
        stays_whole=stays_whole,
        copies=copies,
        vocabulary=0 if routed else parameters.vocabulary,
        routed=routed,
        accumulates=bool(replicas.accumulates),
    )
    optimizer_s = _optimizer_s(scenario, group) + _muon_s(scenario, group, routed=routed)
    traffic = _traffic(scenario, network, group, stride, copies)
    if replicas.accumulates is None and scenario.framework.data_parallel == "pytorch":
        accumulating = _traffic(scenario, network, group._replace(accumulates=True), stride, copies)
        traffic = _Traffic._make(map(min, traffic, accumulating))
    return State(
        **held_bytes(scenario, group)._asdict(),
        **traffic._asdict(),
        optimizer_s=optimizer_s,
        copy_s=_copy_s(scenario, group),
    )


def _traffic(scenario: Scenario, network: Network, group: ParameterGroup, stride: int, copies: int) -> _Traffic:
    """Shards are exchanged within their group. Under HSDP, equal shards of different groups are then all-reduced."""
    within = network.place(group.shards, stride)
    across = network.place(max(1, copies // group.shards), stride * group.shards)

    is_fsdp = group.zero >= 2 and scenario.framework.data_parallel == "pytorch"
    gathered = group.stored if group.zero == 3 or is_fsdp else group.trained  # elsewhere frozen weights stay whole
    weights_s = network.collective_s("all_gather", within, compute_width(scenario.job) * gathered)
    gradients_s = _reduction_s(scenario, network, group, within)

    gather_s = scatter_s = broadcast_s = 0.0
    reduce_s = network.collective_s("all_reduce", across, reduction_width(scenario, group.zero) * group.owned)
    if not group.gathers_each_pass:
        broadcast_s = weights_s
    elif group.stored:
        gather_s = weights_s + network.ring_s(within)
    if scenario.job.weight_offload:  # each pass first fetches this rank's shard
        shard_bytes = compute_width(scenario.job) * group.stored / group.shards
        gather_s += shard_bytes / host_copy_rate(scenario.device, scenario.cluster)
    regather_s = gather_s
    if is_fsdp and group.zero == 2 and group.scatters_each_pass and group.accumulates and group.stored:
        # FSDP keeps whole weights only from a forward to its backward, so each micro-batch gathers them anew.
        gather_s += weights_s + network.ring_s(within)
        broadcast_s = 0.0
    if not group.scatters_each_pass:
        reduce_s += gradients_s
    elif group.trained:
        scatter_s = gradients_s + network.ring_s(within)
        reduce_s += 2 * network.ring_s(across)  # layer by layer too, and twice round
        if defers_reduction(scenario, group):
            reduce_s += scatter_s
            scatter_s = 0.0
        elif _all_reduces_each_pass(scenario, group):
            scatter_s += reduce_s
            reduce_s = 0.0
    return _Traffic(gather_s, regather_s, scatter_s + _host_sum_s(scenario, group), reduce_s, broadcast_s)


def _all_reduces_each_pass(scenario: Scenario, group: ParameterGroup) -> bool:
    """In PyTorch's HSDP an all-reduce follows every reduce-scatter, unless the trainer turns it off.

    With a single micro-batch that is the same as once a step.
    """
    framework = scenario.framework
    return group.accumulates and framework.data_parallel == "pytorch" and not framework.defers_hybrid_all_reduce


def _host_sum_s(scenario: Scenario, group: ParameterGroup) -> float:
    """Where DeepSpeed keeps the gradients' running sum on the host, each backward fetches it and sends it back."""
    job = scenario.job
    if not (scenario.framework.deepspeed_zero and job.optimizer_offload and group.accumulates):
        return 0.0
    if group.zero < 2 or (group.zero == 2 and gradient_width(job) > compute_width(job)):  # it is on the device
        return 0.0
    return 2 * gradient_width(job) * group.owned / host_copy_rate(scenario.device, scenario.cluster)


def _reduction_s(scenario: Scenario, network: Network, group: ParameterGroup, within: Placement) -> float:
    """A reduce-scatter is all that it takes, but some frameworks all-reduce, and then drop the others' shares."""
    framework = scenario.framework
    size_bytes = reduction_width(scenario, group.zero) * group.trained
    if group.zero < 3 and framework.deepspeed_zero:
        return network.collective_s("all_reduce", within, size_bytes)
    owns_whole_matrices = framework.transformer_engine and scenario.job.optimizer == "muon"
    if group.zero == 1 and (framework.all_reduces_gradients or owns_whole_matrices):
        return network.collective_s("all_reduce", within, size_bytes)
    return network.collective_s("reduce_scatter", within, size_bytes)


def _muon_s(scenario: Scenario, group: ParameterGroup, *, routed: bool) -> float:
    if scenario.job.optimizer != "muon":
        return 0.0
    model = scenario.model
    shorter_side = model.hidden
    if routed and model.moe:
        shorter_side = min(model.hidden, model.moe.expert_ffn_hidden)
    flops = MUON_FLOPS_PER_PARAMETER_AND_ROW * shorter_side * group.owned
    return flops / matmul_rate(scenario.device, scenario.constants)


def _optimizer_s(scenario: Scenario, group: ParameterGroup) -> float:
    job = scenario.job
    # The step reads and rewrites the state, reads the gradient twice (for its norm too), and writes the 16-bit weight.
    step_bytes = (2 * optimizer_width(job) + 2 * gradient_width(job) + WORD) * group.owned
    if job.optimizer_offload:
        link_bytes = (gradient_width(job) + WORD) * group.owned  # gradients go out, and weights come back
        link_s = link_bytes / host_copy_rate(scenario.device, scenario.cluster)
        sharing = min(scenario.cluster.gpus, scenario.cluster.gpus_per_node)  # Adam on a host is bound by its memory
        return link_s + step_bytes * sharing / HOST_MEMORY_BYTES_PER_S
    if not job.fused_optimizer and job.optimizer == "adam":
        step_bytes += FOREACH_EXTRA_PASSES * (WORD if job.master_weights == "none" else FP32) * group.owned
    zeroed_bytes = accumulated_gradient_bytes(job, group)
    moved_bytes = (step_bytes + zeroed_bytes) * scenario.constants.optimizer_factor
    return moved_bytes / memory_rate(scenario.device, scenario.constants)


def _is_under_autocast(scenario: Scenario, group: ParameterGroup) -> bool:
    """Without FSDP, the layers read the fp32 weights themselves."""
    job = scenario.job
    has_fp32_weights = job.master_weights != "none" and job.precision != "fp32"
    return scenario.framework.master_is_weight and has_fp32_weights and group.zero < 2


def _copy_s(scenario: Scenario, group: ParameterGroup) -> float:
    """PyTorch's FSDP exchanges flat buffers, and the layer works on tensors of their own."""
    if _is_under_autocast(scenario, group):
        return AUTOCAST_TRAFFIC_BYTES * group.trained / memory_rate(scenario.device, scenario.constants)
    if not (group.gathers_each_pass and scenario.framework.master_is_weight):
        return 0.0
    weight_bytes = 2 * 2 * WORD * group.stored  # read and written, for the forward and again for the backward
    gradient_bytes = (WORD + reduction_width(scenario, group.zero)) * group.trained
    return (weight_bytes + gradient_bytes) / memory_rate(scenario.device, scenario.constants)
