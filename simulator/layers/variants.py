"""Small departures from the standard block that a few families make, as edits of its operators."""

from simulator.layers.op import Op
from simulator.layers.shard import Shard


def vary(ops: list[Op], shard: Shard) -> list[Op]:
    model = shard.model
    if model.embedding_norm or model.head_bias or (model.mla and model.mla.index_heads):
        ops = [each for op in ops for each in (op, *_followers(op, shard))]
    if model.parallel_block:  # the MLP reads, and so saves, the same tensor as attention
        ops = [op for op in ops if op.name not in ("mlp_norm", "moe_norm")]
        ops = [op._replace(saved_bytes=0) if op.name in ("mlp_up", "router") else op for op in ops]
    if model.norm_weights != "all":
        share = 0 if model.norm_weights == "none" else 0.5 if model.norm == "layernorm" else 1
        ops = [
            op._replace(parameters=share * op.parameters, trainable=share * op.trainable)
            if op.name.endswith("_norm")
            else op
            for op in ops
        ]
    return ops


def _followers(op: Op, shard: Shard) -> list[Op]:
    model, mla = shard.model, shard.model.mla
    if op.name == "embedding" and model.embedding_norm:
        return [shard.norm("embedding_norm", model.hidden)]
    if op.name == "head" and model.head_bias:
        return [Op("head_bias", parameters=op.shape[1], trainable=shard.trained(op.shape[1]), launches=0)]
    if op.name == "latent_down" and mla and mla.index_heads:
        width = 2 * mla.index_head_dim  # a LayerNorm, whatever the model's other norms are
        queries = mla.index_heads * mla.index_head_dim
        return [
            shard.linear("index_q", mla.q_lora_rank or model.hidden, queries, saves_input=False),
            shard.linear("index_k", model.hidden, mla.index_head_dim + mla.index_heads, saves_input=False),
            Op("index_k_norm", parameters=width, trainable=shard.trained(width)),
        ]
    return []
