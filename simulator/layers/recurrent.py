"""Mixers whose cost is linear in the sequence: Mamba-2 and the gated delta rule. Both scan chunk by chunk."""

from simulator.layers.op import Collective, Op
from simulator.layers.shard import FP32, WORD, Shard

DELTA_RULE_CHUNK = 64  # as in flash-linear-attention and transformers


def mamba(shard: Shard) -> list[Op]:
    spec = shard.model.mamba
    assert spec
    inner = spec.heads * spec.head_dim
    shared = spec.groups * spec.state_dim  # the width of each of B and C, which the heads of a group share
    # Dao and Gu 2024, section 6: two products inside a chunk, one to build its state and one to read the last.
    flops = 2 * spec.chunk * (shared + inner) + 4 * inner * spec.state_dim
    mixed = inner + 2 * shared
    return _mixer(
        shard,
        "mamba",
        projected=mixed + inner + spec.heads,
        mixed=mixed,
        inner=inner,
        small_parameters=(mixed * (spec.conv_kernel + 1) + 3 * spec.heads + inner) / shard.tp,
        token_flops=flops,
        token_state=inner * spec.state_dim / spec.chunk,
    )


def linear_attention(shard: Shard) -> list[Op]:
    spec = shard.model.linear_attention
    assert spec
    keys = spec.key_heads * spec.key_head_dim
    inner = spec.value_heads * spec.value_head_dim
    # Yang et al. 2024: three products of key width and two of value width inside a chunk, three with the state.
    within = 2 * DELTA_RULE_CHUNK * (3 * spec.value_heads * spec.key_head_dim + 2 * inner)
    mixed = 2 * keys + inner
    return _mixer(
        shard,
        "linear",
        projected=mixed + inner + 2 * spec.value_heads,
        mixed=mixed,
        inner=inner,
        small_parameters=(mixed * spec.conv_kernel + 2 * spec.value_heads) / shard.tp + spec.value_head_dim,
        token_flops=within + 6 * inner * spec.key_head_dim,
        token_state=inner * spec.key_head_dim / DELTA_RULE_CHUNK,
        # flash-linear-attention keeps the normed queries and keys, the same repeated to the value heads, the values and
        # a chunk's triangular solve. Mamba's fused kernel keeps nothing of the kind: it runs the convolution again.
        scan_saves=2 * keys + spec.value_heads * (2 * spec.key_head_dim + DELTA_RULE_CHUNK) + inner,
    )


def _mixer(
    shard: Shard,
    name: str,
    *,
    projected: int,
    mixed: int,
    inner: int,
    small_parameters: float,
    token_flops: float,
    token_state: float,
    scan_saves: int = 0,
) -> list[Op]:
    """Project, convolve the `mixed` columns, scan, gate and norm, project back. Widths are before TP."""
    rows = shard.tokens / shard.tp
    swap: tuple[Collective, ...] = ()
    if shard.cp > 1:  # a scan cannot be split along the sequence, so CP trades tokens for heads and back
        swap = (Collective("all_to_all", "cp", WORD * rows * (projected + inner) / 2, calls=2),)
    return [
        shard.norm(f"{name}_norm", shard.model.hidden, rerun_by=("layernorm",)),
        shard.linear(f"{name}_in", shard.model.hidden, projected, "column", dropped_by=("layernorm",)),
        Op(f"{name}_conv", moved_bytes=2 * WORD * rows * mixed, backward_factor=2, saved_bytes=WORD * rows * projected),
        Op(
            f"{name}_scan",  # priced by its traffic: the chunks' fp32 states are written, passed on and read
            "scan",
            flops=rows * token_flops,
            moved_bytes=rows * (WORD * (mixed + inner) + 3 * FP32 * token_state),
            backward_factor=3,
            parameters=small_parameters,
            trainable=shard.trained(small_parameters),
            saved_bytes=WORD * rows * scan_saves,
            temp_bytes=rows * (2 * WORD * projected + 2 * FP32 * token_state),
            forward_comm=swap,
            backward_comm=swap,
            launches=6,
        ),
        Op(f"{name}_gate", moved_bytes=3 * WORD * rows * inner, backward_factor=2, saved_bytes=WORD * rows * inner),
        shard.linear(f"{name}_out", inner, shard.model.hidden, "row"),
        shard.residual(f"{name}_residual"),
    ]
