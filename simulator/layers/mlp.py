"""The gated or plain MLP, and the projector between two sub-models."""

from simulator.arithmetic import ceil_div
from simulator.layers.op import Op
from simulator.layers.shard import Shard
from simulator.spec import Model


def up_width(model: Model, width: int) -> int:
    """The outputs of an MLP's first matmul, which also computes the gate if there is one."""
    return 2 * width if model.gated_mlp else width


def mlp(shard: Shard) -> list[Op]:
    model = shard.model
    norm = shard.norm("mlp_norm", model.hidden, rerun_by=("layernorm",))
    up, *rest = feed_forward(shard, "mlp", model.ffn_hidden, ("mlp",), bias=model.mlp_bias)
    up = up._replace(dropped_by=("layernorm",))  # what it saves is the norm's output
    return [norm, up, *rest, *mlp_exit(shard)]


def wide_mlp(shard: Shard) -> list[Op]:
    """Twice the model's width."""
    return mlp(shard._replace(model=shard.model.replace(ffn_hidden=2 * shard.model.ffn_hidden)))


def feed_forward(
    shard: Shard, name: str, width: int, modules: tuple[str, ...], *, bias: bool, saves_input: bool = True
) -> list[Op]:
    """Recomputing any of `modules` reruns all three operators, and keeps only the first one's input."""
    hidden = shard.model.hidden
    outputs = up_width(shard.model, width)
    own_width = ceil_div(width, shard.tp)
    matrices = {"gate": 0.5, "up": 0.5} if shard.model.gated_mlp else {"up": 1.0}
    up = shard.linear(
        f"{name}_up", hidden, outputs, "column", bias=bias, saves_input=saves_input, matrices=matrices, rerun_by=modules
    )
    activation = shard.activation(f"{name}_act", shard.tokens, own_width, rerun_by=modules, dropped_by=modules)
    down = shard.linear(
        f"{name}_down", width, hidden, "row", bias=bias, matrices={"down": 1}, rerun_by=modules, dropped_by=modules
    )
    return [up, activation, down]


def mlp_exit(shard: Shard) -> list[Op]:
    """What follows a dense MLP or the experts."""
    residual = shard.residual("mlp_residual")
    if shard.model.post_norms:
        return [shard.norm("mlp_post_norm", shard.model.hidden), residual]
    return [residual]


def projector(shard: Shard) -> list[Op]:
    model = shard.model
    inputs = model.encoders[0].input_width
    return [
        shard.linear("projector_up", inputs, up_width(model, model.ffn_hidden), "column", bias=model.mlp_bias),
        shard.activation("projector_act", shard.tokens, ceil_div(model.ffn_hidden, shard.tp)),
        shard.linear("projector_down", model.ffn_hidden, model.hidden, "row", bias=model.mlp_bias),
    ]
