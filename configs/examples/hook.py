"""Your own layer and formula: planner estimate hooked.yaml --hook hook.py"""

from planner import Collective, Hook, Op, Shard

TAPS = 7


def short_conv(shard: Shard) -> list[Op]:
    """A gated convolution along the sequence, in place of attention. Figures are one rank's, for one micro-batch."""
    hidden = shard.model.hidden
    channels = hidden / shard.tp
    size_bytes = 2 * shard.tokens * channels
    weights = TAPS * channels
    # Under context parallelism each rank needs the last few tokens of its neighbour.
    edge = (Collective("send_recv", "cp", 2 * shard.micro_batch * (TAPS - 1) * channels),) if shard.cp > 1 else ()
    return [
        shard.norm("conv_norm", hidden),
        shard.linear("conv_in", hidden, 2 * hidden, "column"),  # it knows about TP, fp8, LoRA and frozen weights
        Op(
            "conv",
            flops=2 * TAPS * shard.tokens * channels,
            moved_bytes=3 * size_bytes,
            backward_factor=2,
            parameters=weights,
            trainable=shard.trained(weights),
            saved_bytes=2 * size_bytes,
            forward_comm=edge,
            backward_comm=edge,
        ),
        shard.linear("conv_out", hidden, hidden, "row"),
        shard.residual("conv_residual"),
    ]


def fp8_activation(op: Op, shard: Shard) -> Op:
    """Our activation kernel saves its input in 8 bits."""
    return op._replace(saved_bytes=op.saved_bytes / 2)


hook = Hook(layers={"conv": short_conv}, operators={"mlp_act": fp8_activation})
