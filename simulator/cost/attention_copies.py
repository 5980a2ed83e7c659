"""The second copy of attention's output that Transformer Engine keeps with FlashAttention.

Which kernel runs depends on the device, so the copy belongs to the layer and to none of its operators.
"""

from simulator.arithmetic import ceil_div
from simulator.layers.shard import Shard
from simulator.layers.stack import LayerKind
from simulator.spec import Device

FLASH_FIRST_GENERATIONS = ("ampere", "ada")  # from Hopper on it prefers cuDNN's kernel


def attention_copy_bytes(shard: Shard, device: Device, kind: LayerKind) -> float:
    """The kernel saves its output by sequence, and the next matmul a copy by position. For one sequence they are one.

    Megatron's golden values show it: one test takes that much more on an A100 than on an H100.
    """
    model = shard.model
    if not shard.framework.transformer_engine or shard.micro_batch == 1 or shard.cp > 1:
        return 0.0
    is_counted_twice = shard.matmul_input_bytes < shard.value_bytes or model.attention_gate
    if is_counted_twice or not (_runs_flash_attention(shard, device) and kind.has_self_attention):
        return 0.0
    return shard.value_bytes * shard.tokens * ceil_div(model.heads, shard.tp) * model.head_dim


def _runs_flash_attention(shard: Shard, device: Device) -> bool:
    job = shard.job
    if job.attention != "flash" or shard.model.mla:  # FlashAttention-2 needs values as wide as the keys
        return False
    if job.attention_kernel:
        return job.attention_kernel != "cudnn"
    return device.generation in FLASH_FIRST_GENERATIONS
