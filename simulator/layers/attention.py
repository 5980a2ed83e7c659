"""Self-attention (multi-head, grouped, latent, windowed) and cross-attention."""

from simulator.layers.op import Collective, Op
from simulator.layers.shard import WORD, Shard


def attention(shard: Shard, window: int = 0) -> list[Op]:
    model = shard.model
    project = _latent_qkv if model.mla else _grouped_qkv
    ops = [shard.norm("attention_norm", model.hidden, rerun_by=("layernorm",)), *project(shard, window)]
    if model.attention_gate:
        size = WORD * shard.tokens * model.heads * model.head_dim / shard.tp
        ops.append(Op("attention_gate", moved_bytes=3 * size, backward_factor=1.7, saved_bytes=2 * size))
    # The attention kernel's saved output is this matmul's input, unless something rewrites it in between.
    copied = shard.job.precision == "fp8" or model.attention_gate or (shard.cp > 1 and shard.cp_mode == "a2a")
    width = model.heads * (model.mla.v_head_dim if model.mla else model.head_dim)
    ops.append(
        shard.linear("attention_out", width, model.hidden, "row", bias=model.attention_out_bias, saves_input=copied)
    )
    if model.post_norms:
        ops.append(shard.norm("attention_post_norm", model.hidden))
    return [*ops, shard.residual("attention_residual")]


def windowed_attention(shard: Shard) -> list[Op]:
    return attention(shard, shard.model.sliding_window)


def cross_attention(shard: Shard) -> list[Op]:
    """Queries from the decoder; keys and values from the last encoder's output."""
    model = shard.model
    source = shard._replace(seq_len=model.encoders[-1].tokens or shard.seq_len)
    width, kv_heads = model.heads * model.head_dim, -(-model.kv_heads // shard.tp)
    return [
        shard.norm("cross_norm", model.hidden),
        shard.linear("cross_q", model.hidden, width, "column", bias=model.qkv_bias),
        source.linear("cross_kv", model.encoders[-1].hidden, 2 * model.kv_heads * model.head_dim, "column"),
        *_core(shard._replace(causal=False), source.seq_len, 0, kv_heads, model.head_dim, model.head_dim),
        shard.linear("cross_out", width, model.hidden, "row", bias=model.attention_out_bias, saves_input=False),
        shard.residual("cross_residual"),
    ]


def _grouped_qkv(shard: Shard, window: int) -> list[Op]:
    model, tokens = shard.model, shard.tokens
    width = (model.heads * (1 + model.attention_gate) + 2 * model.kv_heads) * model.head_dim
    qkv = shard.linear("qkv", model.hidden, width, "column", bias=model.qkv_bias, dropped_by=("layernorm",))
    heads, kv_heads = -(-model.heads // shard.tp), -(-model.kv_heads // shard.tp)
    if shard.tp > model.kv_heads:  # ranks that share a KV head gather the whole projection
        size = WORD * tokens * width
        qkv = qkv._replace(
            forward_comm=(*qkv.forward_comm, Collective("all_gather", "tp", size)),
            backward_comm=(*qkv.backward_comm, Collective("reduce_scatter", "tp", size)),
        )
    ops = [qkv]
    if model.qk_norm != "none":
        for name, count in (("q_norm", heads), ("k_norm", kv_heads)):
            per_head = model.qk_norm == "head"
            ops.append(
                shard.norm(name, model.head_dim * (1 if per_head else count), tokens * (count if per_head else 1))
            )
    if not model.learned_positions:
        ops.append(
            Op("rotary", moved_bytes=2 * WORD * tokens * (heads + kv_heads) * model.head_dim * shard.eager_traffic)
        )
    return [*ops, *_core(shard, shard.seq_len, window, kv_heads, model.head_dim, model.head_dim)]


def _latent_qkv(shard: Shard, window: int) -> list[Op]:
    model, mla = shard.model, shard.model.mla
    assert mla
    heads, qk_dim = -(-model.heads // shard.tp), mla.qk_nope_head_dim + mla.qk_rope_head_dim
    up = ("mla_up_proj",)
    down_width = mla.q_lora_rank + mla.kv_lora_rank + mla.qk_rope_head_dim
    ops = [shard.linear("latent_down", model.hidden, down_width, dropped_by=("layernorm",))]
    if mla.q_lora_rank:
        ops.append(shard.norm("q_latent_norm", mla.q_lora_rank))
    q_inputs, kv_width = mla.q_lora_rank or model.hidden, model.heads * (mla.qk_nope_head_dim + mla.v_head_dim)
    return [
        *ops,
        shard.linear("q_up", q_inputs, model.heads * qk_dim, "column", saves_input=mla.q_lora_rank > 0, rerun_by=up),
        shard.norm("kv_latent_norm", mla.kv_lora_rank),
        shard.linear("kv_up", mla.kv_lora_rank, kv_width, "column", rerun_by=up),
        # Rotating a slice of each head means rebuilding the queries and keys.
        Op("rotary", moved_bytes=2 * WORD * shard.tokens * heads * 2 * qk_dim, rerun_by=up, launches=3),
        *_core(shard, shard.seq_len, window, heads, qk_dim, mla.v_head_dim),
    ]


def _core(shard: Shard, keys: int, window: int, kv_heads: int, qk_dim: int, v_dim: int) -> list[Op]:
    model, tokens, cp = shard.model, shard.tokens, shard.cp
    heads = -(-model.heads // shard.tp)
    unfused = shard.job.attention == "unfused"
    span = min(window or keys, keys)
    # A causal query sees half the keys on average; with a window, all of it once the sequence has filled it.
    seen = keys if unfused else span * (1 - span / (2 * keys)) if shard.causal else span
    q_bytes, out_bytes = WORD * tokens * heads * qk_dim, WORD * tokens * heads * v_dim
    kv_bytes = WORD * shard.micro_batch * -(-keys // cp) * kv_heads * (qk_dim + v_dim)
    ring = cp > 1 and shard.cp_mode == "ring"
    forward, backward = _cp_traffic(shard, q_bytes + out_bytes, kv_bytes)
    sinks = heads * model.attention_sinks
    ops = [
        Op("qkv_heads", saved_bytes=q_bytes + kv_bytes, dropped_by=("mla_up_proj",) if model.mla else (), launches=0),
        Op(
            "attention",
            "attention",
            flops=2 * tokens * seen * heads * (qk_dim + v_dim),
            moved_bytes=q_bytes + kv_bytes + out_bytes,
            shape=(tokens, min(span, -(-keys // cp)) if ring else span, heads, qk_dim),
            parameters=sinks,
            trainable=shard.trained(sinks),
            saved_bytes=out_bytes + 4 * tokens * heads,  # and each row's log-sum-exp
            temp_bytes=out_bytes
            + q_bytes
            + kv_bytes * (1 if cp == 1 else 2 * cp if shard.cp_mode == "all_gather" else 3),
            forward_comm=forward,
            backward_comm=backward,
            rerun_by=("core_attn",),
            launches=2 + 4 * (cp - 1) * ring,
        ),
    ]
    if ring:  # each step's partial output, or partial gradient, is added to the running one
        ops.append(
            Op("ring_merge", moved_bytes=(cp - 1) * 2 * (out_bytes + kv_bytes), rerun_by=("core_attn",), launches=0)
        )
    if unfused:
        scores = tokens * keys * heads
        ops.append(
            Op(
                "scores",
                "scores",
                moved_bytes=scores * (1 if model.dropout else 0.65),  # in units of `score_bytes`
                backward_factor=1.7,
                shape=(tokens, keys, heads, qk_dim),
                saved_bytes=scores * (5 if model.dropout else 2),  # Korthikanti et al. 2022, section 4.1
                temp_bytes=2 * WORD * scores,
                rerun_by=("core_attn",),
                dropped_by=("core_attn",),
                launches=3,
            )
        )
    return ops


def _cp_traffic(shard: Shard, q_and_out_bytes: int, kv_bytes: int) -> tuple[tuple[Collective, ...], ...]:
    cp = shard.cp
    if cp == 1:
        return (), ()
    if shard.cp_mode == "a2a":
        swap = (Collective("all_to_all", "cp", (q_and_out_bytes + kv_bytes) / 4, calls=4),)
        return swap, swap
    if shard.cp_mode == "all_gather":
        gather = Collective("all_gather", "cp", cp * kv_bytes)
        return (gather,), (gather, Collective("reduce_scatter", "cp", cp * kv_bytes))
    # In backward the gradients of the keys and values go round with them.
    return tuple((Collective("send_recv", "cp", size, True, cp - 1),) for size in (kv_bytes, 2 * kv_bytes))
