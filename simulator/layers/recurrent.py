"""Mixers whose cost is linear in the sequence: Mamba-2 and the gated delta rule. Both scan chunk by chunk.

Their saved tensors are those of Hugging Face's modules or else of Megatron's, on the kernels of mamba-ssm,
causal-conv1d and flash-linear-attention.
"""

from typing import NamedTuple

from simulator.layers.op import Collective, Op
from simulator.layers.shard import EAGER_NORM_TEMPORARIES, FP32, WORD, Shard
from simulator.spec.model import LinearAttention, Mamba

DELTA_RULE_CHUNK = 64  # as in flash-linear-attention and transformers


class TokenMemory(NamedTuple):
    """What a mixer holds for one token, before TP."""

    conv_saved_bytes: float
    scan_saved_bytes: float
    gate_saved_bytes: float
    scan_temp_bytes: float
    gate_temp_bytes: float = 0
    saves_output: bool = True  # the input of the last projection


def mamba_projection_width(spec: Mamba) -> int:
    """The gate, the values, B, C and a time step for each head."""
    return 2 * spec.heads * spec.head_dim + 2 * spec.groups * spec.state_dim + spec.heads


def delta_projection_width(spec: LinearAttention) -> int:
    """The queries, keys, values and gate, and a decay and a strength for each head."""
    return 2 * spec.key_heads * spec.key_head_dim + 2 * spec.value_heads * (spec.value_head_dim + 1)


def mamba(shard: Shard) -> list[Op]:
    spec = shard.model.mamba
    assert spec
    inner = spec.heads * spec.head_dim
    conv_channels = inner + 2 * spec.groups * spec.state_dim
    groups = max(spec.groups, shard.tp * shard.cp)  # ranks that split a group's heads each get a copy of its B and C
    shared = groups * spec.state_dim  # the width of each of B and C
    # Dao and Gu 2024, section 6: two products inside a chunk, one to build its state and one to read the last.
    flops = 2 * spec.chunk * (shared + inner) + 4 * inner * spec.state_dim
    mixed = inner + 2 * shared
    received = mixed + inner + spec.heads
    token_state = inner * spec.state_dim / spec.chunk
    return _mixer(
        shard,
        "mamba",
        projected=mamba_projection_width(spec),
        received=received,
        mixed=mixed,
        inner=inner,
        small_parameters=(conv_channels * (spec.conv_kernel + 1) + 3 * spec.heads + inner) / shard.tp,
        token_flops=flops,
        token_state=token_state,
        memory=_mamba_memory(shard, received, mixed, inner, token_state),
    )


def _mamba_memory(shard: Shard, received: int, mixed: int, inner: int, token_state: float) -> TokenMemory:
    """`mamba_split_conv1d_scan_combined` saves its input and the scan's output, and runs the convolution again.

    Hugging Face hands it the norm and the last projection too. Megatron runs those apart, and each saves its input.
    """
    value_bytes = shard.value_bytes
    fuses_the_end = shard.framework.hugging_face
    # The backward holds the input's gradient, the convolution's output and its gradient, and the output's gradient
    # on both sides of the gate.
    temp_values = received + 2 * mixed + 2 * inner
    if fuses_the_end:
        temp_values += inner  # the last projection's input, computed again
    state_bytes = 2 * (FP32 + value_bytes) * token_state  # the chunks' states and their gradients, each also cast
    return TokenMemory(
        conv_saved_bytes=value_bytes * received,
        scan_saved_bytes=value_bytes * inner,
        gate_saved_bytes=0 if fuses_the_end else value_bytes * inner,
        scan_temp_bytes=value_bytes * temp_values + state_bytes,
        saves_output=not fuses_the_end,
    )


def linear_attention(shard: Shard) -> list[Op]:
    spec = shard.model.linear_attention
    assert spec
    inner = spec.value_heads * spec.value_head_dim
    # Yang et al. 2024: three products of key width and two of value width inside a chunk, three with the state.
    within = 2 * DELTA_RULE_CHUNK * (3 * spec.value_heads * spec.key_head_dim + 2 * inner)
    mixed = 2 * spec.key_heads * spec.key_head_dim + inner
    projected = delta_projection_width(spec)
    token_state = inner * spec.key_head_dim / DELTA_RULE_CHUNK
    return _mixer(
        shard,
        "linear",
        projected=projected,
        received=projected,
        mixed=mixed,
        inner=inner,
        small_parameters=(mixed * spec.conv_kernel + 2 * spec.value_heads) / shard.tp + spec.value_head_dim,
        token_flops=within + 6 * inner * spec.key_head_dim,
        token_state=token_state,
        memory=_delta_memory(shard, spec, mixed, inner, token_state),
    )


def _delta_memory(shard: Shard, spec: LinearAttention, mixed: int, inner: int, token_state: float) -> TokenMemory:
    value_bytes = shard.value_bytes
    projected = delta_projection_width(spec)
    # The scan saves the normed queries and keys, the values, and a chunk's triangular solve.
    scan_values = mixed + spec.value_heads * DELTA_RULE_CHUNK
    scan_temp_bytes = 2 * value_bytes * projected + 2 * FP32 * token_state
    compiled_gate_bytes = 3 * value_bytes * inner  # the norm's input and output, and the gate
    if not shard.framework.hugging_face:
        scan_values += 2 * spec.value_heads * spec.key_head_dim  # Megatron copies queries and keys for each value head
        # The convolution's input is a view, which keeps the whole projection alive.
        return TokenMemory(value_bytes * projected, value_bytes * scan_values, compiled_gate_bytes, scan_temp_bytes)

    memory = TokenMemory(value_bytes * mixed, value_bytes * scan_values, compiled_gate_bytes, scan_temp_bytes)
    if shard.job.compile:
        return memory
    # The gated norm is plain tensor operations, which Liger does not replace. They save the input, the gate and the
    # activated gate in fp32, and the norm's output.
    gate_width = 3 * FP32 + value_bytes
    if shard.trained(spec.value_head_dim):
        gate_width += value_bytes  # the normed values, for the weight's gradient
    return memory._replace(gate_saved_bytes=gate_width * inner, gate_temp_bytes=EAGER_NORM_TEMPORARIES * FP32 * inner)


def _mixer(
    shard: Shard,
    name: str,
    *,
    projected: int,
    received: int,
    mixed: int,
    inner: int,
    small_parameters: float,
    token_flops: float,
    token_state: float,
    memory: TokenMemory,
) -> list[Op]:
    """Project, convolve the `mixed` columns, scan, gate and norm, project back. Widths are before TP.

    `received` is the projection's width with the copies that CP makes.
    """
    rows = shard.tokens / shard.tp
    swap: tuple[Collective, ...] = ()
    if shard.cp > 1:  # a scan cannot be split along the sequence, so CP trades tokens for heads and back
        swap = (Collective("all_to_all", "cp", WORD * rows * (received + inner) / 2, calls=2),)
    return [
        shard.norm(f"{name}_norm", shard.model.hidden, rerun_by=("layernorm",)),
        shard.linear(f"{name}_in", shard.model.hidden, projected, "column", dropped_by=("layernorm",)),
        Op(
            f"{name}_conv",
            moved_bytes=2 * WORD * rows * mixed,
            backward_factor=2,
            saved_bytes=rows * memory.conv_saved_bytes,
        ),
        Op(
            f"{name}_scan",  # priced by its traffic: the chunks' fp32 states are written, passed on and read
            "scan",
            flops=rows * token_flops,
            moved_bytes=rows * (WORD * (mixed + inner) + 3 * FP32 * token_state),
            backward_factor=3,
            parameters=small_parameters,
            trainable=shard.trained(small_parameters),
            saved_bytes=rows * memory.scan_saved_bytes,
            temp_bytes=rows * memory.scan_temp_bytes,
            forward_comm=swap,
            backward_comm=swap,
            launches=6,
        ),
        Op(
            f"{name}_gate",
            moved_bytes=3 * WORD * rows * inner,
            backward_factor=2,
            saved_bytes=rows * memory.gate_saved_bytes,
            temp_bytes=rows * memory.gate_temp_bytes,
        ),
        shard.linear(f"{name}_out", inner, shard.model.hidden, "row", saves_input=memory.saves_output),
        shard.residual(f"{name}_residual"),
    ]
