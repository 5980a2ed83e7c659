"""The gated or plain MLP, and the projector between two sub-models."""

from simulator.layers.op import Op
from simulator.layers.shard import Shard


def mlp(shard: Shard) -> list[Op]:
    up, *rest = feed_forward(shard, "mlp", shard.model.ffn_hidden, ("mlp",), bias=shard.model.mlp_bias)
    norm = shard.norm("mlp_norm", shard.model.hidden, rerun_by=("layernorm",))
    return [norm, up._replace(dropped_by=("layernorm",)), *rest, *mlp_exit(shard)]


def feed_forward(
    shard: Shard, name: str, width: int, modules: tuple[str, ...], *, bias: bool, saves_input: bool = True
) -> list[Op]:
    hidden, halves = shard.model.hidden, 2 if shard.model.gated_mlp else 1
    return [
        shard.linear(
            f"{name}_up", hidden, halves * width, "column", bias=bias, saves_input=saves_input, rerun_by=modules
        ),
        shard.activation(f"{name}_act", shard.tokens, -(-width // shard.tp), rerun_by=modules, dropped_by=modules),
        shard.linear(f"{name}_down", width, hidden, "row", bias=bias, rerun_by=modules, dropped_by=modules),
    ]


def mlp_exit(shard: Shard) -> list[Op]:
    norm = [shard.norm("mlp_post_norm", shard.model.hidden)] if shard.model.post_norms else []
    return [*norm, shard.residual("mlp_residual")]


def projector(shard: Shard) -> list[Op]:
    model, inputs = shard.model, shard.model.encoders[0].input_width
    return [
        shard.linear("projector_up", inputs, model.ffn_hidden * (1 + model.gated_mlp), "column", bias=model.mlp_bias),
        shard.activation("projector_act", shard.tokens, -(-model.ffn_hidden // shard.tp)),
        shard.linear("projector_down", model.ffn_hidden, model.hidden, "row", bias=model.mlp_bias),
    ]
