"""Small departures from the standard block that a few families make, as edits of its operators."""

from collections.abc import Callable

from simulator.layers.op import Op
from simulator.layers.shard import WORD, Shard
from simulator.spec import Model

Addition = Callable[[Op, Shard], list[Op]]  # the operators that follow a given one


def vary(ops: list[Op], shard: Shard) -> list[Op]:
    model = shard.model
    for adds_to in _additions(model):
        ops = [each for op in ops for each in (op, *adds_to(op, shard))]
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


def _additions(model: Model) -> list[Addition]:
    wanted = {
        _embedding_norm: model.embedding_norm,
        _head_bias: model.head_bias,
        _latent_indexer: model.mla and model.mla.index_heads,
        _latent_experts: model.moe and model.moe.latent_hidden,
        _branch_norms: model.moe and model.moe.branch_norms,
        _hyper_connections: model.residual_streams > 1,
        _per_layer_input: model.per_layer_input,
        _outer_weights: model.traced and model.traced.outer_parameters,
    }
    return [addition for addition, applies in wanted.items() if applies]


def _weights_only(name: str, count: float, shard: Shard) -> Op:
    return Op(name, parameters=count, trainable=shard.trained(count), launches=0)


def _embedding_norm(op: Op, shard: Shard) -> list[Op]:
    return [shard.norm("embedding_norm", shard.model.hidden)] if op.name == "embedding" else []


def _outer_weights(op: Op, shard: Shard) -> list[Op]:
    traced = shard.model.traced
    if op.name != "embedding" or not traced:
        return []
    return [_weights_only("outer_weights", traced.outer_parameters, shard)]


def _head_bias(op: Op, shard: Shard) -> list[Op]:
    if op.name != "head":
        return []
    _, outputs, _, _ = op.shape
    return [_weights_only("head_bias", outputs, shard)]


def _latent_indexer(op: Op, shard: Shard) -> list[Op]:
    model = shard.model
    mla = model.mla
    if op.name != "latent_down" or not mla:
        return []
    norm_weights = 2 * mla.index_head_dim  # a LayerNorm, whatever the model's other norms are
    queries = mla.index_heads * mla.index_head_dim
    return [
        shard.linear("index_q", mla.q_lora_rank or model.hidden, queries, saves_input=False),
        shard.linear("index_k", model.hidden, mla.index_head_dim + mla.index_heads, saves_input=False),
        Op("index_k_norm", parameters=norm_weights, trainable=shard.trained(norm_weights)),
    ]


def _latent_experts(op: Op, shard: Shard) -> list[Op]:
    """The matmuls before the dispatch and after the combine. They are dense, so they stand with the router."""
    model = shard.model
    if op.name != "top_k" or not (model.moe and model.moe.latent_hidden):
        return []
    latent = model.moe.latent_hidden
    whole = ("moe",)
    return [
        shard.linear("experts_narrow", model.hidden, latent, bias=model.mlp_bias, saves_input=False, rerun_by=whole),
        shard.linear("experts_widen", latent, model.hidden, bias=model.mlp_bias, rerun_by=whole, dropped_by=whole),
    ]


def _branch_norms(op: Op, shard: Shard) -> list[Op]:
    """Gemma 4's, which also learns a scale for each expert."""
    model = shard.model
    if op.name != "top_k" or not model.moe:
        return []
    names = ("router_norm", "experts_norm", "experts_post_norm", "shared_post_norm")
    norms = [shard.norm(name, model.hidden) for name in names]
    return [*norms, _weights_only("expert_scales", model.moe.experts, shard)]


def _hyper_connections(op: Op, shard: Shard) -> list[Op]:
    """Each block reads a learned mix of the residual streams, and writes to all of them. The head reads one mix too."""
    streams = shard.model.residual_streams
    if op.name.endswith("_residual"):
        name = op.name.replace("_residual", "_streams")
        mixes = (2 + streams) * streams  # into the block, out of it, and between the streams
        scales = 3
    elif op.name == "final_norm":
        name = "head_streams"
        mixes = streams
        scales = 1
    else:
        return []
    weights = mixes * (streams * shard.model.hidden + 1) + scales
    return [
        Op(
            name,
            moved_bytes=4
            * shard.carried_bytes,  # read for the mixes, for the block's input and for the update; written
            backward_factor=2,
            parameters=weights,
            trainable=shard.trained(weights),
            saved_bytes=shard.carried_bytes + shard.hidden_bytes,
            temp_bytes=2 * shard.carried_bytes,
            launches=4,
        )
    ]


def _per_layer_input(op: Op, shard: Shard) -> list[Op]:
    """All layers' inputs are looked up beside the embedding. Each layer ends by gating its own into the residual."""
    model = shard.model
    spec = model.per_layer_input
    assert spec
    if op.name == "embedding":
        width = model.layers * spec.width
        weights = spec.vocab * width / shard.tp
        trainable = shard.trained(weights)
        looked_up_bytes = WORD * shard.own_tokens * width
        lookup = op._replace(
            name="layer_embedding", parameters=weights, trainable=trainable, temp_bytes=WORD * trainable
        )
        return [
            lookup._replace(moved_bytes=2 * looked_up_bytes, saved_bytes=looked_up_bytes),
            shard.linear("layer_embedding_in", model.hidden, width, low_precision=False),
            shard.norm("layer_embedding_norm", spec.width, rows=shard.own_tokens * model.layers),
        ]
    if op.name != "mlp_residual":
        return []
    return [
        shard.linear("layer_input_gate", model.hidden, spec.width, low_precision=False),
        shard.activation("layer_input_act", shard.own_tokens, spec.width),
        shard.linear("layer_input_out", spec.width, model.hidden, low_precision=False),
        shard.norm("layer_input_norm", model.hidden),
    ]
