"""Attention that reads only some of the keys: MiniMax's sparse attention, and DeepSeek-V4's compressed attention.

Both are priced as a fused kernel whose window is as long as the keys that a query reads. No published training run
tests that. An indexer only picks keys, and passes no gradient back through the scores by which it does.
"""

from simulator.arithmetic import ceil_div
from simulator.layers.attention import attention
from simulator.layers.attention_core import attention_core
from simulator.layers.op import Op
from simulator.layers.shard import FP32, WORD, Shard


def sparse_attention(shard: Shard) -> list[Op]:
    model = shard.model
    spec = model.sparse_attention
    assert spec
    norm, *rest = attention(shard, window=spec.selected_keys)
    query_width = spec.index_heads * spec.index_head_dim
    return [
        norm,
        shard.linear("index_qk", model.hidden, query_width + spec.index_head_dim, saves_input=False),
        shard.norm("index_q_norm", spec.index_head_dim, rows=shard.own_tokens * spec.index_heads),
        shard.norm("index_k_norm", spec.index_head_dim),
        _index_scores(shard, spec.index_heads, spec.index_head_dim, keys=shard.seq_len),
        *rest,
    ]


def window_only_attention(shard: Shard) -> list[Op]:
    """DeepSeek-V4's first layers, which have no summaries."""
    return _shared_head_attention(shard, [], summaries_seen=0)


def compressed_sparse_attention(shard: Shard) -> list[Op]:
    """Short summaries, of which an indexer picks the best."""
    model = shard.model
    spec = model.compressed_attention
    assert spec
    summaries = ceil_div(shard.seq_len, spec.sparse_ratio)
    ops = [
        *_summarise(shard, "summary", model.head_dim, spec.sparse_ratio, overlapping=True),
        *_summarise(shard, "index_summary", spec.index_head_dim, spec.sparse_ratio, overlapping=True),
        shard.linear("index_q", spec.q_lora_rank, spec.index_heads * spec.index_head_dim, saves_input=False),
        shard.linear("index_weights", model.hidden, spec.index_heads, saves_input=False),
        _index_scores(shard, spec.index_heads, spec.index_head_dim, keys=summaries),
    ]
    return _shared_head_attention(shard, ops, summaries_seen=min(spec.selected_keys, summaries // 2))


def heavily_compressed_attention(shard: Shard) -> list[Op]:
    """Long summaries, so few that a query reads all the earlier ones."""
    spec = shard.model.compressed_attention
    assert spec
    ops = _summarise(shard, "summary", shard.model.head_dim, spec.heavy_ratio, overlapping=False)
    return _shared_head_attention(shard, ops, summaries_seen=shard.seq_len // spec.heavy_ratio // 2)


def _shared_head_attention(shard: Shard, summary_ops: list[Op], summaries_seen: int) -> list[Op]:
    """All query heads share one head, whose keys are also its values. `summaries_seen` is by the mean query."""
    model = shard.model
    spec = model.compressed_attention
    assert spec
    heads = ceil_div(model.heads, shard.tp)
    width = model.heads * model.head_dim
    core = attention_core(
        shard,
        keys=shard.seq_len,
        window=model.sliding_window + summaries_seen,
        kv_heads=1,
        qk_dim=model.head_dim,
        v_dim=model.head_dim,
    )
    query_bytes = WORD * shard.tokens * heads * model.head_dim
    grouped_width = spec.output_groups * spec.output_rank
    return [
        shard.norm("attention_norm", model.hidden, rerun_by=("layernorm",)),
        shard.linear("latent_down", model.hidden, spec.q_lora_rank + model.head_dim, dropped_by=("layernorm",)),
        shard.norm("q_latent_norm", spec.q_lora_rank),
        shard.linear("q_up", spec.q_lora_rank, width, "column"),
        shard.norm("q_norm", model.head_dim, rows=shard.tokens * heads)._replace(parameters=0, trainable=0),
        shard.norm("kv_latent_norm", model.head_dim),
        *summary_ops,
        Op("rotary", moved_bytes=2 * query_bytes, launches=3),
        *core,
        Op("output_rotary", moved_bytes=2 * query_bytes),  # the values were rotated as keys, and this undoes it
        _grouped_output(shard, width // spec.output_groups, grouped_width, spec.output_groups),
        shard.linear("attention_out", grouped_width, model.hidden, "row"),
        shard.residual("attention_residual"),
    ]


def _grouped_output(shard: Shard, group_inputs: int, outputs: int, groups: int) -> Op:
    """A block-diagonal matmul. Each TP rank has its own heads' groups, so there is no traffic."""
    alone = shard._replace(tp=1, sequence_parallel=False)
    matmul = alone.linear("attention_group_out", group_inputs, ceil_div(outputs, shard.tp))
    return matmul._replace(saved_bytes=matmul.saved_bytes * groups / shard.tp)  # each group has inputs of its own


def _summarise(shard: Shard, name: str, width: int, ratio: int, *, overlapping: bool) -> list[Op]:
    """A softmax-weighted mean of each `ratio` tokens. An overlapping one also covers the `ratio` tokens before."""
    projected = 2 * width if overlapping else width
    value_bytes = FP32 * shard.own_tokens * projected
    position_weights = ratio * projected
    return [
        shard.linear(f"{name}_in", shard.model.hidden, 2 * projected, saves_input=False),  # the values and their gates
        Op(
            f"{name}_pool",
            moved_bytes=3 * value_bytes,
            backward_factor=2,
            parameters=position_weights,
            trainable=shard.trained(position_weights),
            saved_bytes=2 * value_bytes,
            launches=4,
        ),
        shard.norm(f"{name}_norm", width, rows=ceil_div(shard.own_tokens, ratio)),
    ]


def _index_scores(shard: Shard, heads: int, head_dim: int, keys: int) -> Op:
    """Every query against the earlier half of `keys`, then the choice of the best."""
    scores = shard.own_tokens * keys / 2
    return Op(
        "index_scores",
        flops=2 * scores * heads * head_dim,
        moved_bytes=2 * FP32 * scores,  # written once, and read by the top-k
        backward_factor=0,
        launches=3,
    )
