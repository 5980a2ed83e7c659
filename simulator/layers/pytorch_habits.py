"""The kernels that plain PyTorch and peft add to a layer, and those that PyTorch's checkpoint leaves out."""

from typing import NamedTuple

from simulator.layers.op import Op
from simulator.layers.shard import Shard


class AdapterTraffic(NamedTuple):
    """For each value of an adapter's input and of its output."""

    input_bytes: int
    output_bytes: int


# From peft's lora/layer.py. The input is cast to the adapter's fp32, cast back by autocast, and read. The output is
# written, scaled, and added to the base's.
PEFT_FORWARD = AdapterTraffic(input_bytes=6 + 6 + 2, output_bytes=2 + 4 + 6)
# The output's gradient is scaled and read. The input's is written, cast twice, and added to the base's.
PEFT_BACKWARD = AdapterTraffic(input_bytes=2 + 6 + 6 + 6, output_bytes=4 + 2)
PEFT_LAUNCHES = 2  # beside the two matmuls: four casts, the scaling and the sum, each a third of a plain operator


def with_pytorch_habits(ops: list[Op], shard: Shard) -> list[Op]:
    if shard.framework.hugging_face and shard.lora_rank and not shard.job.compile:
        ops = [each for op in ops for each in (op, *_adapter_traffic(op))]
    if _reorders_for_tp(shard):
        ops = [each for op in ops for each in _with_reordering(op)]
    if _recompute_skips_the_end(ops, shard):
        ops = _with_skipped_end(ops)
    return ops


def _adapter_traffic(op: Op) -> list[Op]:
    """peft runs each adapter as separate kernels on whole activations, which takes far longer than its arithmetic."""
    if not op.adapters:
        return []
    rows, outputs, inputs, _ = op.shape
    input_values = rows * inputs * len(op.adapters)
    output_values = rows * outputs * sum(op.adapters)
    forward_bytes, backward_bytes = (
        way.input_bytes * input_values + way.output_bytes * output_values for way in (PEFT_FORWARD, PEFT_BACKWARD)
    )
    traffic = Op(
        f"{op.name}_adapters",
        "counted",
        moved_bytes=forward_bytes,
        backward_factor=backward_bytes / forward_bytes,
        rerun_by=op.rerun_by,
        launches=PEFT_LAUNCHES * len(op.adapters),
    )
    return [traffic]


def _reorders_for_tp(shard: Shard) -> bool:
    """PyTorch's collectives join and split along the first axis, so a batch of sequences is copied into that order.

    Compiled, the copy is part of a neighbouring kernel.
    """
    splits_second_axis = shard.framework.batch_major_sp and shard.sequence_parallel and shard.micro_batch > 1
    return splits_second_axis and not shard.job.compile


def _with_reordering(op: Op) -> list[Op]:
    if op.kernel != "matmul":
        return [op]
    size_bytes = sum(each.size_bytes for each in op.forward_comm if each.kind in ("all_gather", "reduce_scatter"))
    if not size_bytes:
        return [op]
    return [op, Op(f"{op.name}_reorder", "counted", moved_bytes=2 * size_bytes, rerun_by=op.rerun_by)]


def _recompute_skips_the_end(ops: list[Op], shard: Shard) -> bool:
    """Whether the last tensor that a layer saves is the input of its last matmul.

    PyTorch's checkpoint then stops before that matmul, unless it is told not to. A compiler drops it in any case.
    """
    if len(ops) < 2 or shard.model.dropout:
        return False
    if not (ops[-2].name.startswith("mlp_down") and ops[-1].name == "mlp_residual"):
        return False
    if shard.job.compile and shard.framework.data_parallel == "pytorch":
        return True
    has_adapter = shard.lora_rank > 0 and "down" in shard.job.lora_targets  # which runs after the matmul, and saves
    return shard.framework.recompute_stops_early and not has_adapter


def _with_skipped_end(ops: list[Op]) -> list[Op]:
    end = [op.name for op in ops].index("mlp_down")
    return [*ops[:end], *(op._replace(skipped_in_recompute=True) for op in ops[end:])]
