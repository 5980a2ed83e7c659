"""How long a kernel takes on a device: a roofline, with the effects of shape that benchmarks show."""

import math
from typing import NamedTuple

from simulator.layers.op import Op
from simulator.spec import Constants, Device, Framework, Job

TILE = 128
WEIGHT_GRADIENT_BYTES = {"fp32": 8, "bf16": 4}  # the gradient buffer is read and written


def matmul_s(device: Device, constants: Constants, shape: tuple[int, ...], rate: float, moved_bytes: float) -> float:
    """One product of (rows, outputs, inputs, groups) at `rate` FLOP/s for large shapes."""
    rows, outputs, inputs, groups = shape
    tiles = -(-rows // TILE) * -(-outputs // TILE) * groups
    area = rows * outputs * groups
    covered = -(-tiles // device.compute_units) * device.compute_units * TILE * TILE
    flops = 2 * (area + constants.idle_tile_weight * (covered - area)) * (inputs + constants.matmul_ramp_depth)
    return constants.kernel_floor_s + max(flops / rate, moved_bytes / memory_rate(device, constants))


def matmul_rate(device: Device, constants: Constants, fp8_recipe: str | None = None) -> float:
    if fp8_recipe is None:
        return 1e12 * device.bf16_tflops * constants.matmul_efficiency
    share = constants.fp8_share * (1 if fp8_recipe == "tensorwise" else constants.block_fp8_share)
    return 1e12 * device.fp8_tflops * constants.matmul_efficiency * share


def attention_rate(device: Device, constants: Constants, kernel: str, span: int, width: int) -> float:
    """Forward FLOP/s of a fused kernel: vendor, flash2 or flash1."""
    efficiency = {
        "vendor": constants.vendor_attention_efficiency,
        "flash2": constants.flash2_efficiency,
        "flash1": constants.flash1_efficiency,
    }[kernel]
    # Softmax costs the same for a narrow head as for a wide one, and kernels pad the width to a multiple of 32.
    padded = -(-width // 32) * 32
    efficiency *= width / padded * math.pow(min(1, padded / 128), constants.narrow_head_power)
    return 1e12 * device.bf16_tflops * efficiency * span / (span + constants.attention_ramp_tokens)


def sustained_share(device: Device, constants: Constants, *, fp8: bool = False) -> float:
    """Of the rate of a short burst on an uncapped device."""
    share = constants.fp8_sustained_share if fp8 else constants.sustained_share
    return share * math.pow(device.power_share, constants.power_exponent)


def memory_rate(device: Device, constants: Constants) -> float:
    return 1e9 * device.memory_gb_per_s * constants.memory_efficiency


class KernelTimes(NamedTuple):
    forward_s: float
    backward_s: float  # the input's gradient
    weight_s: float = 0  # the weight's gradient


class Kernels:
    """Prices operators for one job on one device."""

    def __init__(self, device: Device, constants: Constants, framework: Framework, job: Job) -> None:
        self._device, self._constants = device, constants
        self._sustained = sustained_share(device, constants)
        self._rate = self._sustained * matmul_rate(device, constants)
        self._fp8_rate = sustained_share(device, constants, fp8=True) * matmul_rate(device, constants, job.fp8_recipe)
        self._attention = framework.attention_kernel if job.attention == "flash" else job.attention
        self._gradient_bytes = WEIGHT_GRADIENT_BYTES[job.grad_dtype]
        self._byte_s = 1 / memory_rate(device, constants)
        self._traffic = {
            "elementwise": constants.elementwise_factor * (constants.compile_share if job.compile else 1),
            "scores": constants.score_bytes,
            "permute": constants.permute_factor,
            "loss": constants.loss_factor,
        }

    def times(self, op: Op) -> KernelTimes:
        if op.kernel == "matmul":
            return self._matmul(op)
        if op.kernel == "attention":
            return self._attention_times(op)
        if op.kernel == "measured":
            return KernelTimes(*op.measured_s)
        streamed = op.moved_bytes * self._traffic[op.kernel] * self._byte_s
        if op.kernel == "scores" and op.shape[3] % 8:  # unaligned rows lose the tensor cores
            streamed *= self._constants.unaligned_factor
        busy, floor = max(streamed, op.flops / self._rate), self._constants.kernel_floor_s * op.launches
        return KernelTimes(floor + busy, floor + busy * op.backward_factor)

    def _matmul(self, op: Op) -> KernelTimes:
        device, constants = self._device, self._constants
        rows, outputs, inputs, groups = op.shape
        rate = (self._fp8_rate if op.fp8 else self._rate) * (constants.grouped_share if groups > 1 else 1)
        rate *= 2 * rows * outputs * inputs * groups / op.flops  # adapters, or a hook, add work to the shape's
        forward = matmul_s(device, constants, op.shape, rate, op.moved_bytes)
        backward = matmul_s(device, constants, (rows, inputs, outputs, groups), rate, op.moved_bytes)
        weights = inputs * outputs * groups
        weight = 0.0
        if op.trainable >= weights:
            moved = op.moved_bytes + (self._gradient_bytes - 2) * weights
            weight = matmul_s(device, constants, (outputs, inputs, rows, groups), rate, moved)
        elif op.trainable:  # adapters read the input and the output's gradient once more
            weight = (op.moved_bytes - 2 * weights) * self._byte_s
        if op.fp8:  # a cast reads two bytes, and writes one for each layout
            cast_s = 4 * rows * groups * self._byte_s * constants.fp8_cast_factor
            forward, backward = forward + inputs * cast_s, backward + outputs * cast_s
        return KernelTimes(forward, backward, weight)

    def _attention_times(self, op: Op) -> KernelTimes:
        constants = self._constants
        _, span, _, width = op.shape
        if self._attention == "unfused":
            forward = op.flops / self._rate * (1 + constants.matmul_ramp_depth / (2 * width))
            return KernelTimes(forward, 2 * forward)
        rate = self._sustained * attention_rate(self._device, constants, self._attention, span, width)
        forward = constants.kernel_floor_s + max(op.flops / rate, op.moved_bytes * self._byte_s)
        return KernelTimes(forward, constants.attention_backward_factor * forward)
