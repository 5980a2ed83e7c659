"""Small departures from the standard block that a few families make, as edits of its operators."""

from simulator.layers.op import Op
from simulator.layers.shard import Shard
from simulator.spec import Model


def vary(ops: list[Op], shard: Shard) -> list[Op]:
    model = shard.model
    if model.embedding_norm or model.head_bias or (model.mla and model.mla.index_heads):
        ops = [each for op in ops for each in (op, *_followers(op, shard))]
    if model.parallel_block:  # the MLP reads, and so saves, the same tensor as attention
        ops = [op for op in ops if op.name not in ("mlp_norm", "moe_norm")]
        ops = [op._replace(saved_bytes=0) if op.name in ("mlp_up", "router") else op for op in ops]
    if model.norm_weights != "all":
        ops = [_with_fewer_weights(op, model) if op.name.endswith("_norm") else op for op in ops]
    return ops


def _with_fewer_weights(norm: Op, model: Model) -> Op:
    if model.norm_weights == "none":
        return norm._replace(parameters=0, trainable=0)
    if model.norm == "layernorm":  # the scale stays, and the bias goes
        return norm._replace(parameters=norm.parameters / 2, trainable=norm.trainable / 2)
    return norm


def _followers(op: Op, shard: Shard) -> list[Op]:
    """The operators that this model adds after `op`."""
    model = shard.model
    mla = model.mla
    if op.name == "embedding" and model.embedding_norm:
        return [shard.norm("embedding_norm", model.hidden)]
    if op.name == "head" and model.head_bias:
        _, outputs, _, _ = op.shape
        return [Op("head_bias", parameters=outputs, trainable=shard.trained(outputs), launches=0)]
    if op.name == "latent_down" and mla and mla.index_heads:
        width = 2 * mla.index_head_dim  # a LayerNorm, whatever the model's other norms are
        queries = mla.index_heads * mla.index_head_dim
        return [
            shard.linear("index_q", mla.q_lora_rank or model.hidden, queries, saves_input=False),
            shard.linear("index_k", model.hidden, mla.index_head_dim + mla.index_heads, saves_input=False),
            Op("index_k_norm", parameters=width, trainable=shard.trained(width)),
        ]
    return []
