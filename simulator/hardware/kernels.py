"""How long a kernel takes on a device: a roofline, with the effects of shape that benchmarks show."""

import math
from typing import NamedTuple

from simulator.arithmetic import ceil_div, round_up
from simulator.layers.op import Op
from simulator.layers.shard import FP8, FP32, WORD
from simulator.spec import Constants, Device, Framework, Job

TILE = 128  # a compute unit works on this many rows and columns of a matmul's output at a time
WEIGHT_GRADIENT_BYTES = {"fp32": 2 * FP32, "bf16": 2 * WORD}  # the gradient buffer is read and written
FP8_CAST_BYTES = WORD + 2 * FP8  # a cast reads a value, and writes it in both layouts
HEAD_WIDTH_MULTIPLE = 32  # attention kernels pad a head to this
FULL_RATE_HEAD_WIDTH = 128
TENSOR_CORE_ALIGNMENT = 8  # values; unaligned rows fall back to slower kernels
TF32_SHARE = 0.5  # of the 16-bit rate, for fp32 on devices that have bf16, and with it TensorFloat-32
PLAIN_FP32_SHARE = 0.125  # on older devices, which run it without tensor cores
# FlashAttention-1 and 2 were written for the A100, and gain only the root of a faster device's peak: the second runs
# at 182, 333 and 430 TFLOP/s on devices of 312, 989 and 2,250.
FLASH2_DESIGN_TFLOPS = 312
# FlashAttention-2 runs at a third of the rate of newer kernels here, so no framework's default is built on it.
PAST_FLASH2_GENERATIONS = ("blackwell",)


def matmul_s(device: Device, constants: Constants, shape: tuple[int, ...], rate: float, moved_bytes: float) -> float:
    """One product of (rows, outputs, inputs, groups) at `rate` FLOP/s for large shapes.

    The output is computed in waves of one tile for each compute unit. A part-filled tile or wave wastes some of its
    time, and so does each tile's prologue and epilogue.
    """
    rows, outputs, inputs, groups = shape
    tiles = ceil_div(rows, TILE) * ceil_div(outputs, TILE) * groups
    useful_area = rows * outputs * groups
    idle_area = round_up(tiles, device.compute_units) * TILE * TILE - useful_area
    area = useful_area + constants.idle_tile_weight * idle_area
    flops = 2 * area * (inputs + constants.matmul_ramp_depth)
    return constants.kernel_floor_s + max(flops / rate, moved_bytes / memory_rate(device, constants))


def matmul_rate(device: Device, constants: Constants, recipe: str | None = None) -> float:
    """FLOP/s of a large matmul in a short benchmark: in 16 bits, under an fp8 recipe, or under "nvfp4"."""
    if recipe is None:
        return 1e12 * device.bf16_tflops * constants.matmul_efficiency
    if recipe == "nvfp4" and device.fp4_tflops:
        return 1e12 * device.fp4_tflops * constants.matmul_efficiency * constants.fp4_share
    share = constants.fp8_share
    if recipe in ("blockwise", "mxfp8"):
        share *= constants.block_fp8_share
    return 1e12 * device.fp8_tflops * constants.matmul_efficiency * share


def grouped_share(constants: Constants, rows: int) -> float:
    """Of a plain matmul's rate, for a grouped one with so many rows an expert.

    Each expert ends in a ragged tile and starts on weights that no cache holds, which few rows cannot make up for.
    """
    return constants.grouped_share * rows / (rows + constants.expert_ramp_rows)


def attention_kernel(device: Device, framework: Framework, job: Job) -> str:
    """Unfused, flash1, flash2, or vendor: cuDNN and FlashAttention-3 and 4, which are about as fast as each other."""
    if job.attention != "flash":
        return job.attention
    if job.attention_kernel:
        return "flash2" if job.attention_kernel == "flash2" else "vendor"
    if device.generation in PAST_FLASH2_GENERATIONS:
        return "vendor"
    return framework.attention_kernel


def attention_rate(device: Device, constants: Constants, kernel: str, span: int, width: int) -> float:
    """Forward FLOP/s of a fused kernel: vendor, flash2 or flash1."""
    efficiency = {
        "vendor": constants.vendor_attention_efficiency,
        "flash2": constants.flash2_efficiency,
        "flash1": constants.flash1_efficiency,
    }[kernel]
    if kernel != "vendor":
        efficiency *= math.sqrt(min(1, FLASH2_DESIGN_TFLOPS / device.bf16_tflops))
    padded_width = round_up(width, HEAD_WIDTH_MULTIPLE)
    # Softmax costs the same for a narrow head as for a wide one.
    narrow_share = math.pow(min(1, padded_width / FULL_RATE_HEAD_WIDTH), constants.narrow_head_power)
    efficiency *= width / padded_width * narrow_share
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

    def __init__(
        self, device: Device, constants: Constants, framework: Framework, job: Job, *, dropout: bool = False
    ) -> None:
        self._device = device
        self._constants = constants
        self._sustained = sustained_share(device, constants)
        wide_share = 1.0
        if job.precision == "fp32":
            wide_share = TF32_SHARE if device.has_bf16 else PLAIN_FP32_SHARE
        self._rate = self._sustained * wide_share * matmul_rate(device, constants)
        recipe = "nvfp4" if job.precision == "nvfp4" else job.fp8_recipe
        self._fp8_rate = sustained_share(device, constants, fp8=True) * matmul_rate(device, constants, recipe)

        self._attention = attention_kernel(device, framework, job)
        self._attention_share = self._sustained * wide_share  # of a benchmark's rate
        if job.fp8_attention and device.fp8_tflops:
            self._attention_share *= constants.fp8_attention_speedup
        if dropout:
            self._attention_share /= constants.attention_dropout_factor
        self._gradient_bytes = WEIGHT_GRADIENT_BYTES[job.grad_dtype]
        self._byte_s = 1 / memory_rate(device, constants)
        # Real traffic for each of an operator's `moved_bytes`, by its kernel.
        self._traffic = {
            "elementwise": constants.elementwise_factor * (constants.compile_share if job.compile else 1),
            "scores": constants.score_bytes,
            "permute": constants.permute_factor,
            "counted": 1,  # its bytes were counted kernel by kernel, from the library's source
            "traced": 1,  # a trace counts what the real kernels move
            "scan": constants.scan_factor,
            "loss": constants.loss_factor,
        }

    def times(self, op: Op) -> KernelTimes:
        if op.kernel == "matmul":
            return self._matmul_times(op)
        if op.kernel == "attention":
            return self._attention_times(op)
        if op.kernel == "measured":
            return KernelTimes(*op.measured_s)
        return self._streaming_times(op)

    def _streaming_times(self, op: Op) -> KernelTimes:
        """For kernels that memory bandwidth bounds."""
        streamed_s = op.moved_bytes * self._traffic[op.kernel] * self._byte_s
        if op.kernel == "scores":
            *_, head_width = op.shape
            if head_width % TENSOR_CORE_ALIGNMENT:
                streamed_s *= self._constants.unaligned_factor
        busy_s = max(streamed_s, op.flops / self._rate)
        floor_s = self._constants.kernel_floor_s * op.launches
        return KernelTimes(floor_s + busy_s, floor_s + busy_s * op.backward_factor)

    def _matmul_times(self, op: Op) -> KernelTimes:
        """Each of the two gradients is a matmul of the same three sizes, in another order."""
        device = self._device
        constants = self._constants
        rows, outputs, inputs, groups = op.shape
        rate = self._fp8_rate if op.fp8 else self._rate
        if groups > 1:
            rate *= grouped_share(constants, rows)
        rate *= 2 * rows * outputs * inputs * groups / op.flops  # adapters, or a hook, add work to the shape's
        weights = inputs * outputs * groups
        moved_bytes = op.moved_bytes + (op.pieces - 1) * WORD * weights
        forward_s = matmul_s(device, constants, op.shape, rate, moved_bytes)
        backward_s = matmul_s(device, constants, (rows, inputs, outputs, groups), rate, moved_bytes)

        weight_s = 0.0
        if op.trainable >= weights:  # the gradient buffer takes the place of the weights
            moved_bytes += op.pieces * (self._gradient_bytes - WORD) * weights
            weight_s = matmul_s(device, constants, (outputs, inputs, rows, groups), rate, moved_bytes)
        elif op.trainable:  # adapters read the input and the output's gradient once more
            weight_s = (op.moved_bytes - WORD * weights) * self._byte_s

        if op.fp8:  # the forward casts the input, and the backward the output's gradient
            column_cast_s = FP8_CAST_BYTES * rows * groups * self._byte_s * constants.fp8_cast_factor
            forward_s += inputs * column_cast_s
            backward_s += outputs * column_cast_s
        return KernelTimes(forward_s, backward_s, weight_s)

    def _attention_times(self, op: Op) -> KernelTimes:
        constants = self._constants
        _, span, _, width = op.shape
        if self._attention == "unfused":  # two batched matmuls, one of which is only as deep as a head is wide
            forward_s = op.flops / self._rate * (1 + constants.matmul_ramp_depth / (2 * width))
            return KernelTimes(forward_s, 2 * forward_s)
        rate = self._attention_share * attention_rate(self._device, constants, self._attention, span, width)
        forward_s = constants.kernel_floor_s + max(op.flops / rate, op.moved_bytes * self._byte_s)
        return KernelTimes(forward_s, constants.attention_backward_factor * forward_s)
