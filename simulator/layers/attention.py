"""Self-attention (multi-head, grouped, latent, windowed) and cross-attention."""

from simulator.arithmetic import ceil_div
from simulator.layers.attention_core import attention_core, pads_values, saves_gathered_keys
from simulator.layers.op import Collective, Op
from simulator.layers.shard import Shard
from simulator.spec import Model

GATE_BACKWARD_FACTOR = 1.7  # a product's backward moves five tensors where its forward moves three
EAGER_ROTARY_LAUNCHES = 5  # ten small kernels: for queries and for keys, a negation, a join, two products and a sum


def attention(shard: Shard, window: int = 0, *, borrows_kv: bool = False) -> list[Op]:
    """With `borrows_kv` the layer projects only queries, and reads an earlier layer's keys and values."""
    model = shard.model
    ops = [shard.norm("attention_norm", model.hidden, rerun_by=("layernorm",))]
    ops += _latent_attention(shard, window) if model.mla else _grouped_attention(shard, window, borrows_kv)
    gated = model.attention_gate or model.head_gate
    if gated:
        tensor_bytes = shard.value_bytes * shard.tokens * model.heads * model.head_dim / shard.tp
        ops.append(
            Op(
                "attention_gate",
                moved_bytes=3 * tensor_bytes,
                backward_factor=GATE_BACKWARD_FACTOR,
                saved_bytes=2 * tensor_bytes,
            )
        )
    # The attention kernel's saved output is this matmul's input, unless something rewrites it in between.
    swaps_heads = shard.cp > 1 and shard.cp_mode == "a2a"
    joins_halves = shard.cp > 1 and shard.cp_mode == "all_gather" and shard.framework.transformer_engine
    is_cast = shard.matmul_input_bytes < shard.value_bytes
    rewritten = is_cast or gated or swaps_heads or joins_halves or pads_values(shard)
    width = model.heads * (model.mla.v_head_dim if model.mla else model.value_head_dim or model.head_dim)
    bias = model.attention_out_bias
    ops.append(
        shard.linear("attention_out", width, model.hidden, "row", bias=bias, saves_input=rewritten, matrices={"o": 1})
    )
    if model.post_norms:
        ops.append(shard.norm("attention_post_norm", model.hidden))
    ops.append(shard.residual("attention_residual"))
    return ops


def windowed_attention(shard: Shard, *, borrows_kv: bool = False) -> list[Op]:
    model = shard.model.in_windowed_layers()
    return attention(shard._replace(model=model), model.sliding_window, borrows_kv=borrows_kv)


def cross_attention(shard: Shard) -> list[Op]:
    """Queries from the decoder; keys and values from the last encoder's output."""
    model = shard.model
    encoder = model.encoders[-1]
    source = shard._replace(seq_len=encoder.tokens or shard.seq_len)
    width = model.heads * model.head_dim
    core = attention_core(
        shard._replace(causal=False),
        keys=source.seq_len,
        window=0,
        kv_heads=ceil_div(model.kv_heads, shard.tp),
        qk_dim=model.head_dim,
        v_dim=model.head_dim,
    )
    return [
        shard.norm("cross_norm", model.hidden),
        shard.linear("cross_q", model.hidden, width, "column", bias=model.qkv_bias),
        source.linear("cross_kv", encoder.hidden, 2 * model.kv_heads * model.head_dim, "column"),
        *core,
        shard.linear("cross_out", width, model.hidden, "row", bias=model.attention_out_bias, saves_input=False),
        shard.residual("cross_residual"),
    ]


def _grouped_attention(shard: Shard, window: int, borrows_kv: bool) -> list[Op]:
    """From the normed input to the attention kernel's output, for multi-head and grouped-query attention."""
    model = shard.model
    heads = ceil_div(model.heads, shard.tp)
    kv_heads = ceil_div(model.kv_heads, shard.tp)
    ops = [_qkv_projection(shard, borrows_kv)]
    normed_heads = {"q_norm": heads} if borrows_kv else {"q_norm": heads, "k_norm": kv_heads}
    for name, count in normed_heads.items():
        if model.qk_norm == "head":
            ops.append(shard.norm(name, model.head_dim, rows=shard.tokens * count))
        elif model.qk_norm == "full":
            ops.append(shard.norm(name, model.head_dim * count, rows=shard.tokens))
    if not model.learned_positions:
        rotated_bytes = shard.value_bytes * shard.tokens * (heads + kv_heads) * model.head_dim
        launches = EAGER_ROTARY_LAUNCHES if shard.is_eager else 1
        ops.append(Op("rotary", moved_bytes=2 * rotated_bytes * shard.eager_traffic, launches=launches))
    v_dim = model.value_head_dim or model.head_dim
    return ops + attention_core(
        shard, keys=shard.seq_len, window=window, kv_heads=kv_heads, qk_dim=model.head_dim, v_dim=v_dim
    )


def _qkv_width(model: Model, borrows_kv: bool) -> int:
    width = model.heads * model.head_dim
    if model.attention_gate:
        width *= 2  # the gate is as wide as the queries
    if model.head_gate:
        width += model.heads
    if borrows_kv:
        return width
    width += model.kv_heads * model.head_dim
    if not model.keys_are_values:
        width += model.kv_heads * (model.value_head_dim or model.head_dim)
    return width


def _qkv_projection(shard: Shard, borrows_kv: bool) -> Op:
    model = shard.model
    width = _qkv_width(model, borrows_kv)
    key_share = model.kv_heads * model.head_dim / width
    matrices = {"q": 1.0} if borrows_kv else {"q": 1 - 2 * key_share, "k": key_share, "v": key_share}
    qkv = shard.linear(
        "qkv", model.hidden, width, "column", bias=model.qkv_bias, matrices=matrices, dropped_by=("layernorm",)
    )
    if shard.tp <= model.kv_heads:
        return qkv
    # Ranks that share a KV head gather the whole projection.
    size_bytes = shard.value_bytes * shard.tokens * width
    return qkv._replace(
        forward_comm=(*qkv.forward_comm, Collective("all_gather", "tp", size_bytes)),
        backward_comm=(*qkv.backward_comm, Collective("reduce_scatter", "tp", size_bytes)),
    )


def _latent_attention(shard: Shard, window: int) -> list[Op]:
    """The same for DeepSeek's MLA, which projects down to a latent and up again."""
    model = shard.model
    mla = model.mla
    assert mla
    heads = ceil_div(model.heads, shard.tp)
    qk_dim = mla.qk_nope_head_dim + mla.qk_rope_head_dim
    latent_width = mla.q_lora_rank + mla.kv_lora_rank + mla.qk_rope_head_dim
    shares_input = shard.framework.gathers_before_latents
    latents = shard._replace(sequence_parallel=False) if shares_input else shard
    ops = [latents.linear("latent_down", model.hidden, latent_width, dropped_by=("layernorm",))]
    if mla.q_lora_rank:
        ops.append(latents.norm("q_latent_norm", mla.q_lora_rank))

    up = ("mla_up_proj",)
    q_inputs = mla.q_lora_rank or model.hidden
    kv_width = model.heads * (mla.qk_nope_head_dim + mla.v_head_dim)
    # Rotating a slice of each head means rebuilding the queries and keys.
    rebuilt_bytes = shard.value_bytes * shard.tokens * heads * 2 * qk_dim
    v_dim = qk_dim if pads_values(shard) else mla.v_head_dim
    keys = latents._replace(cp=1) if saves_gathered_keys(shard) else latents  # CP gathers the latents
    ops += [
        latents.linear("q_up", q_inputs, model.heads * qk_dim, "column", saves_input=mla.q_lora_rank > 0, rerun_by=up),
        latents.norm("kv_latent_norm", mla.kv_lora_rank),
        keys.linear("kv_up", mla.kv_lora_rank, kv_width, "column", rerun_by=up),
    ]
    if shares_input:
        ops = _with_shared_input(ops, shard)
    return [
        *ops,
        Op("rotary", moved_bytes=2 * rebuilt_bytes, rerun_by=up, launches=8),
        *attention_core(shard, keys=shard.seq_len, window=window, kv_heads=heads, qk_dim=qk_dim, v_dim=v_dim),
    ]


def _with_shared_input(projections: list[Op], shard: Shard) -> list[Op]:
    """TP ranks exchange the input of the first projection, as for a column-parallel one, and nothing in between."""
    down, *others = projections
    column = shard._replace(overlap_tp=False).linear(down.name, shard.model.hidden, shard.model.hidden, "column")
    down = down._replace(forward_comm=column.forward_comm, backward_comm=column.backward_comm)
    return [down, *(op._replace(forward_comm=(), backward_comm=()) for op in others)]
