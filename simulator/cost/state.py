"""The bytes that a rank holds for its parameters: weights, gradients and the optimizer's state.

There are three ways of keeping them, named by `Framework.data_parallel`:

- `buffers`, as in Megatron: 16-bit weights and a gradient buffer that last, and a master copy in the optimizer.
- `pytorch`: the optimizer updates the model's own weights, so there is no other copy at rest. Gradients have the
  weights' type, are made by the backward and are freed after the step.
- `deepspeed`: like `buffers`, but whether its gradients last depends on the ZeRO stage.
"""

from typing import NamedTuple

from simulator.arithmetic import Amount
from simulator.layers.habits import QUANTISED_WIDTHS
from simulator.layers.shard import FP8, FP32, NVFP4, WORD
from simulator.scenario import Scenario
from simulator.spec import Framework, Job

ADAM_8BIT_MOMENT = 1 + FP32 / 256  # bitsandbytes keeps a scale for each 256 values


class ParameterGroup(NamedTuple):
    """Parameters that are sharded alike: a layer's dense ones, or its routed experts."""

    stored: float  # on one rank, before ZeRO
    trained: float  # of those
    zero: int
    shards: int  # ranks among which ZeRO splits them
    stays_whole: bool  # in a pipeline, some frameworks keep the unsharded copy from one micro-batch to the next
    copies: int = 1  # ranks that hold them, or shards of them
    vocabulary: float = 0  # of `stored`: the embedding's and the head's, which are never quantised
    routed: bool = False
    accumulates: bool = False  # a step has several micro-batches, so the later ones find gradients already there

    @property
    def owned(self) -> float:
        """The parameters that this rank's optimizer updates."""
        return self.trained / self.shards

    @property
    def frozen(self) -> float:
        return self.stored - self.trained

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
    update_bytes: float = 0.0
    late_gradient_bytes: float = 0.0
    host_bytes: float = 0.0
    gathered_bytes: float = 0.0
    scattered_bytes: float = 0.0
    resume_bytes: float = 0.0


def compute_width(job: Job) -> int:
    """Bytes of one weight as the layers read it, before any cast to fp8."""
    return FP32 if job.precision == "fp32" else WORD


def gradient_width(job: Job) -> int:
    """Bytes of one accumulated gradient."""
    return FP32 if job.grad_dtype == "fp32" else compute_width(job)


def reduction_width(scenario: Scenario, zero: int) -> int:
    """Bytes of one gradient as the replicas add it up."""
    # DeepSpeed's stages send the weights' type, whatever they accumulate in. Stage 0 has no sums of its own, so there
    # fp32 can only mean the type that is sent.
    if scenario.framework.deepspeed_zero and zero > 0:
        return compute_width(scenario.job)
    # Accelerate's mixed precision gives FSDP one type for weights and sums alike. Only the shards are fp32.
    if scenario.framework.hugging_face and zero >= 2:
        return compute_width(scenario.job)
    return FP32 if scenario.framework.reduces_in_fp32 else gradient_width(scenario.job)


def optimizer_width(job: Job) -> float:
    """Bytes of one parameter's master weight and moments."""
    return _master_width(job) + _moments_width(job, _moment_width(job))


def _moment_width(job: Job) -> int:
    return FP32 if job.optimizer_dtype == "fp32" else WORD


def _moments_width(job: Job, moment_width: float) -> float:
    if job.optimizer == "adam8bit":
        return 2 * ADAM_8BIT_MOMENT
    return moment_width if job.optimizer == "muon" else 2 * moment_width


def gathers_quantised_weights(job: Job, framework: Framework, zero: int) -> bool:
    """Whether Megatron stores and gathers the weights in fp8 or fp4. That takes a sharded optimizer on the device."""
    if not job.is_quantised or not job.fp8_param_gather or zero == 0 or job.optimizer_offload:
        return False
    if job.optimizer != "muon":
        return True
    # Its ranks own whole matrices, and can hand on only scales that belong to blocks of one.
    has_block_scales = job.precision == "fp8" and job.fp8_recipe in ("mxfp8", "blockwise")
    return has_block_scales and not framework.is_before("0.21")


def _adam_reads_16_bits(job: Job) -> bool:
    """Megatron's precision-aware Adam does, unless an fp8 recipe's scales have to be worked out around it."""
    return job.precision != "fp8" or job.fp8_recipe == "delayed"


def _master_width(job: Job) -> int:
    if job.master_weights == "none" or job.precision == "fp32":
        return 0
    # A bf16 weight is the upper half of its fp32 master, so only the lower half needs storing.
    stores_quantised = job.is_quantised and job.fp8_param_gather
    has_bf16_weights = job.precision != "fp16" and not stores_quantised
    if job.master_weights == "remainders" and has_bf16_weights and _adam_reads_16_bits(job):
        return WORD
    return FP32


def accumulated_gradient_bytes(job: Job, group: ParameterGroup) -> float:
    """The gradients that the optimizer reads. ZeRO shards them from stage 2."""
    count = group.owned if group.zero >= 2 else group.trained
    return gradient_width(job) * count


def sharding_buffer_bytes(framework: Framework, gathered_bytes: Amount, scattered_bytes: Amount) -> Amount:
    """What a rank keeps for good, given the largest layer's whole weights and gradients.

    Megatron's FSDP holds the running layer and the prefetched one, and one gradient waits while the next is computed.
    The others allocate as they go, which `transients` follows.
    """
    buffers = 2 if framework.data_parallel == "buffers" else 0
    return buffers * (gathered_bytes + scattered_bytes)


def unsharded_weight_bytes(job: Job, stored: float, trained: float, unquantised: float) -> float:
    """As the layers read them. Under LoRA the frozen ones have a type of their own."""
    if not job.lora_rank or job.base_weights == "bf16":
        return compute_width(job) * stored
    if job.base_weights == "fp32":
        return FP32 * stored
    quantised = max(0, stored - trained - unquantised)
    return QUANTISED_WIDTHS[job.base_weights] * quantised + WORD * (stored - quantised)


def held_bytes(scenario: Scenario, group: ParameterGroup) -> Held:
    job = scenario.job
    unquantised = group.stored if group.routed and not scenario.framework.quantises_experts else group.vocabulary
    whole_bytes = unsharded_weight_bytes(job, group.stored, group.trained, unquantised)
    if scenario.framework.data_parallel == "pytorch":
        held = _under_pytorch(scenario, group, whole_bytes)
    else:
        held = _with_master_copy(scenario, group, whole_bytes)
    if job.objective == "dpo" and not job.lora_rank:  # a frozen reference model; with LoRA it is the base itself
        is_sharded = group.zero == 3 or (group.zero == 2 and scenario.framework.data_parallel == "pytorch")
        reference_bytes = whole_bytes / group.shards if is_sharded else whole_bytes
        held = held._replace(weight_bytes=held.weight_bytes + reference_bytes)
    return held._replace(gathered_bytes=whole_bytes) if group.gathers_each_pass else held


def _moment_bytes(job: Job, group: ParameterGroup, moment_width: float) -> float:
    """Muon and 8-bit Adam leave the embedding and the head to plain Adam."""
    plain = 0.0 if job.lora_rank else min(group.vocabulary, group.trained) / group.shards
    return 2 * moment_width * plain + _moments_width(job, moment_width) * (group.owned - plain)


def calls_for_bf16_optimizer(job: Job, zero: int) -> bool:
    """For these types at stage 1, DeepSpeed has BF16_Optimizer in place of ZeRO's own, unless it offloads."""
    return zero == 1 and job.precision == "bf16" and job.grad_dtype == "fp32" and not job.optimizer_offload


def offloads_shards(job: Job) -> bool:
    """FSDP has one switch, which moves the shards of weights, gradients and moments to the host."""
    return job.optimizer_offload or job.weight_offload


def defers_reduction(scenario: Scenario, group: ParameterGroup) -> bool:
    """Under FSDP's `no_sync`, only a step's last backward reduces the gradients."""
    is_off = scenario.framework.data_parallel == "pytorch" and not scenario.job.sync_each_batch
    return is_off and group.scatters_each_pass and group.accumulates


def _under_pytorch(scenario: Scenario, group: ParameterGroup, whole_bytes: float) -> Held:
    job = scenario.job
    hugging_face = scenario.framework.hugging_face
    # peft keeps adapters in fp32, whatever the base is.
    is_fp32 = job.master_weights != "none" or (hugging_face and job.lora_rank > 0)
    width = FP32 if is_fp32 else compute_width(job)
    frozen_bytes = whole_bytes - unsharded_weight_bytes(job, group.trained, group.trained, 0)
    if scenario.framework.one_weight_dtype and job.base_weights not in QUANTISED_WIDTHS:
        frozen_bytes = width * group.frozen
    weight_shards = group.shards if group.zero >= 2 else 1
    weight_bytes = (width * group.trained + frozen_bytes) / weight_shards
    gradient_bytes = width * group.trained / weight_shards
    moment_width = min(width, _moment_width(job))
    optimizer_bytes = _moment_bytes(job, group, moment_width)
    held = Held(weight_bytes, 0.0, optimizer_bytes, late_gradient_bytes=gradient_bytes)
    if offloads_shards(job):
        held = Held(0.0, 0.0, 0.0, host_bytes=weight_bytes + gradient_bytes + optimizer_bytes)
    elif not job.fused_optimizer and job.optimizer == "adam":  # it takes the root of all second moments at once
        held = held._replace(update_bytes=moment_width * group.owned)

    reduced_bytes = reduction_width(scenario, group.zero) * group.trained
    # With one rank and no cast to make, the shard itself serves as the whole weight, unless it is on the host.
    has_whole_copy = group.shards > 1 or (is_fp32 and not hugging_face) or offloads_shards(job)
    if has_whole_copy and (group.zero == 2 or group.stays_whole):
        held = held._replace(weight_bytes=held.weight_bytes + whole_bytes)
    if group.stays_whole or defers_reduction(scenario, group):
        # Whole gradients add up until the last micro-batch, and are freed as their shards are made.
        return held._replace(gradient_bytes=reduced_bytes, late_gradient_bytes=0.0)
    if group.zero < 2 and group.copies > 1:  # DDP's buckets
        held = held._replace(gradient_bytes=gradient_bytes)
    # Even a lone rank copies its gradients into a buffer as if to reduce them.
    is_reduced = group.zero >= 2 and has_whole_copy
    return _accumulated(held, group)._replace(scattered_bytes=reduced_bytes if is_reduced else 0.0)


def _accumulated(held: Held, group: ParameterGroup) -> Held:
    if not group.accumulates:
        return held
    return held._replace(gradient_bytes=held.gradient_bytes + held.late_gradient_bytes, late_gradient_bytes=0.0)


def _with_master_copy(scenario: Scenario, group: ParameterGroup, whole_bytes: float) -> Held:
    job = scenario.job
    framework = scenario.framework
    master_width = _master_width(job)
    # Megatron's 16-bit moments come with its precision-aware optimizer, which reads 16-bit gradients as they are.
    is_precision_aware = job.master_weights == "remainders"
    if framework.transformer_engine and job.optimizer_dtype == "bf16" and job.master_weights == "fp32":
        is_precision_aware = True
        master_width = _master_width(job.replace(master_weights="remainders"))
    if framework.transformer_engine and group.zero >= 2 and master_width:
        master_width = FP32  # Megatron FSDP keeps its own main weights, in place of the optimizer's remainders
    whole_gradient_bytes = gradient_width(job) * group.trained
    held = Held(
        weight_bytes=_weight_bytes(scenario, group, whole_bytes),
        gradient_bytes=accumulated_gradient_bytes(job, group) + (whole_gradient_bytes if group.stays_whole else 0),
        optimizer_bytes=master_width * group.owned + _moment_bytes(job, group, _moment_width(job)),
        scattered_bytes=whole_gradient_bytes if group.scatters_each_pass else 0.0,
    )
    if gradient_width(job) < FP32 and master_width and not is_precision_aware and group.zero < 3:
        held = held._replace(update_bytes=FP32 * group.owned)  # the step works on an fp32 copy of the gradients
    if framework.transformer_engine and job.optimizer == "adam" and group.zero < 2 and not job.optimizer_offload:
        held = _with_checkpoints(job, group, held, master_width)
    if framework.data_parallel == "deepspeed":
        held = _with_deepspeed_gradients(job, group, held)
    if job.optimizer_offload:
        host_bytes = held.optimizer_bytes + FP32 * group.owned
        held = held._replace(optimizer_bytes=0.0, update_bytes=0.0, host_bytes=host_bytes)
    if job.weight_offload:
        held = held._replace(weight_bytes=0.0, host_bytes=held.host_bytes + held.weight_bytes)
    if not job.meta_device_init and group.zero >= 2:
        # The whole weights are built first, and their shards beside them. Like the update, that has no activations.
        at_rest_bytes = held.weight_bytes + held.gradient_bytes + held.optimizer_bytes
        start_up_bytes = whole_bytes + whole_bytes / group.shards
        held = held._replace(update_bytes=max(held.update_bytes, start_up_bytes - at_rest_bytes))
    return held


def _with_checkpoints(job: Job, group: ParameterGroup, held: Held, master_width: int) -> Held:
    """The copies that Megatron's checkpoints make of the state in Transformer Engine's FusedAdam.

    A checkpoint holds fp32 moments, so to save 16-bit ones it widens them all at once. To load, it reads into one
    such set of tensors. `load_state_dict` then takes a second, and allocates the whole state anew while both are held.
    """
    widened_width = 2 * FP32 if job.optimizer_dtype == "bf16" else 0
    remainder_width = WORD if master_width == WORD else 0  # whole master weights lie outside FusedAdam
    state_width = 2 * _moment_width(job) + remainder_width
    return held._replace(
        update_bytes=max(held.update_bytes, widened_width * group.owned),  # like the update, a save has no activations
        resume_bytes=(2 * widened_width + state_width) * group.owned,
    )


def _with_deepspeed_gradients(job: Job, group: ParameterGroup, held: Held) -> Held:
    """From its stage_1_and_2.py, stage3.py and bf16_optimizer.py."""
    whole_bytes = compute_width(job) * group.trained
    if job.optimizer_offload:
        return _with_offloaded_gradients(job, group, held)
    if group.zero == 3:
        return held
    if calls_for_bf16_optimizer(job, group.zero):
        # It has a lasting fp32 buffer, which it casts whole to 16 bits for the all-reduce.
        kept_bytes = 0.0 if job.immediate_grad_update else whole_bytes
        return held._replace(gradient_bytes=held.gradient_bytes + kept_bytes, update_bytes=whole_bytes)

    # The step flattens this rank's share of the gradients, and makes an fp32 copy of that.
    late_bytes = accumulated_gradient_bytes(job, group)
    step_bytes = FP32 * group.owned
    if job.grad_dtype != "fp32":
        step_bytes += 2 * WORD * group.owned if group.zero else whole_bytes
    update_bytes = max(step_bytes - late_bytes, compute_width(job) * group.owned)
    held = held._replace(gradient_bytes=0.0, late_gradient_bytes=late_bytes, update_bytes=update_bytes)
    return _accumulated(held, group)


def _with_offloaded_gradients(job: Job, group: ParameterGroup, held: Held) -> Held:
    """What DeepSpeed leaves on the device.

    A reduced bucket goes to the host at once. But below stage 3, sums that are wider than the weights first add up in
    this rank's share on the device. Stage 1 reduces only in the last backward, and has whole gradients until then.
    """
    has_wider_sums = gradient_width(job) > compute_width(job)
    share_bytes = FP32 * group.owned if has_wider_sums and group.zero < 3 else 0.0
    if group.zero >= 2:
        return _accumulated(held._replace(gradient_bytes=0.0, late_gradient_bytes=share_bytes), group)
    whole_bytes = gradient_width(job) * group.trained
    held = _accumulated(held._replace(gradient_bytes=0.0, late_gradient_bytes=whole_bytes), group)
    return held._replace(late_gradient_bytes=held.late_gradient_bytes + share_bytes)


def _weight_bytes(scenario: Scenario, group: ParameterGroup, whole_bytes: float) -> float:
    job = scenario.job
    cached_bytes = 0.0
    if scenario.framework.transformer_engine and job.is_quantised:
        matrices = group.stored - group.vocabulary
        cached_bytes = _quantised_width(scenario) * matrices
        is_gathered = gathers_quantised_weights(job, scenario.framework, group.zero)
        if is_gathered and group.zero < 3:  # they take the place of the 16-bit weights
            whole_bytes -= WORD * matrices
        elif is_gathered:
            cached_bytes = 0.0
    if group.zero < 3:
        return whole_bytes + cached_bytes
    return whole_bytes / group.shards + (whole_bytes if group.stays_whole else 0) + cached_bytes


def _quantised_width(scenario: Scenario) -> float:
    """A weight and its transpose. Only with one scale for the whole tensor can Blackwell do without the second."""
    job = scenario.job
    if job.precision == "nvfp4":
        return 2 * NVFP4
    if scenario.device.generation == "blackwell" and job.fp8_recipe in ("tensorwise", "delayed"):
        return FP8
    return 2 * FP8
