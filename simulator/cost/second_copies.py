"""Second copies of a layer's tensors that Megatron keeps, for each micro-batch in flight.

They depend on the device or on the schedule, which an operator does not know, so they belong to the layer.
"""

from simulator.arithmetic import ceil_div
from simulator.cost.grid import Grid
from simulator.layers.shard import Shard
from simulator.layers.stack import LayerKind
from simulator.spec import Device

FLASH_FIRST_GENERATIONS = ("ampere", "ada")  # from Hopper on it prefers cuDNN's kernel


def attention_output_bytes(shard: Shard, device: Device, kind: LayerKind) -> float:
    """FlashAttention saves its output by sequence, and the next matmul a copy by position, if those differ.

    Megatron's golden values show it: one test takes that much more on an A100 than on an H100.
    """
    model = shard.model
    if not shard.framework.transformer_engine or shard.micro_batch == 1 or shard.cp > 1:
        return 0.0
    is_counted_twice = shard.matmul_input_bytes < shard.value_bytes or model.attention_gate
    if is_counted_twice or not (_runs_flash_attention(shard, device) and kind.has_self_attention):
        return 0.0
    return shard.value_bytes * shard.tokens * ceil_div(model.heads, shard.tp) * model.head_dim


def shared_output_bytes(shard: Shard, grid: Grid, kind: LayerKind) -> float:
    """The schedule of EP overlap cuts a layer after its shared expert, and keeps that output for the backward."""
    moe = shard.model.moe
    if not (grid.experts.overlap_ep and moe and moe.shared_ffn_hidden and kind.routes):
        return 0.0
    return 0.0 if shard.job.has_layer_graphs else shard.hidden_bytes  # a graph's fixed tensors include it


def _runs_flash_attention(shard: Shard, device: Device) -> bool:
    job = shard.job
    if job.attention != "flash" or shard.model.mla:  # FlashAttention-2 needs values as wide as the keys
        return False
    if job.attention_kernel:
        return job.attention_kernel != "cudnn"
    return device.generation in FLASH_FIRST_GENERATIONS
