"""What stands before and after the layers: embeddings, the output head and the loss."""

from simulator.layers.op import Collective, Op
from simulator.layers.shard import WORD, Shard


def padded_vocab(shard: Shard) -> int:
    multiple = shard.framework.vocab_multiple * shard.tp
    return -(-shard.model.vocab // multiple) * multiple


def embedding(shard: Shard) -> list[Op]:
    model = shard.model
    weights = (padded_vocab(shard) // shard.tp + model.learned_positions) * model.hidden
    size = WORD * shard.tokens * model.hidden
    forward: tuple[Collective, ...] = ()
    backward: tuple[Collective, ...] = ()
    if shard.tp > 1:
        forward = (Collective("reduce_scatter" if shard.sequence_parallel else "all_reduce", "tp", size),)
        backward = (Collective("all_gather", "tp", size),) if shard.sequence_parallel else ()
    trainable = shard.trained(weights)
    return [
        Op(
            "embedding",
            moved_bytes=2 * size,
            backward_factor=(size + 2 * WORD * trainable) / size,  # it fills and adds a dense gradient
            parameters=weights,
            trainable=trainable,
            temp_bytes=WORD * trainable,
            forward_comm=forward,
            backward_comm=backward,
            launches=3,
        )
    ]


def patches(shard: Shard) -> list[Op]:
    """A sub-model's own parameters outside its layers: the patch embedding, positions and the last norm."""
    model, encoder = shard.model, shard.model.encoders[0]
    positions = encoder.learned_positions * model.hidden
    ops = [
        Op("positions", parameters=positions, trainable=shard.trained(positions)),
        shard.norm("encoder_norm", model.hidden),
    ]
    if encoder.input_width:
        ops.insert(0, shard.linear("patches", encoder.input_width, model.hidden, low_precision=False))
    return ops


def head(shard: Shard) -> list[Op]:
    model, job = shard.model, shard.job
    vocab, chunks = padded_vocab(shard), job.cross_entropy_chunks
    project = shard._replace(overlap_tp=False).linear("head", model.hidden, vocab, "column", low_precision=False)
    own_logits = shard.tokens * vocab / shard.tp
    logits = own_logits if shard.framework.sharded_logits else shard.tokens * vocab
    exchange: tuple[Collective, ...] = ()
    if shard.tp > 1 and shard.framework.sharded_logits:
        exchange = (Collective("all_reduce", "tp", 4 * shard.tokens, calls=3),)
    elif shard.tp > 1:
        exchange = (Collective("all_gather", "tp", WORD * logits),)
    # A plain loss keeps fp32 probabilities, and makes further copies on the way back.
    kept, peak = (WORD, WORD) if job.fused_cross_entropy else (4, shard.framework.plain_loss_bytes)
    if (
        logits > own_logits
    ):  # the gathered pieces, their concatenation, and the gradient; and this rank's own piece with its gradient
        peak += 3 * WORD + 2 * WORD / shard.tp
    if chunks > 1:  # each piece's gradient is taken at once, and its logits are dropped
        kept = 0
    temp = project.temp_bytes - WORD * own_logits * (1 - 1 / chunks) + shard.hidden_bytes * shard.sequence_parallel
    return [
        shard.norm("final_norm", model.hidden),
        project._replace(temp_bytes=temp, launches=chunks),
        Op(
            "loss",
            "loss",
            moved_bytes=logits * (6 if job.fused_cross_entropy or job.compile else 30),
            backward_factor=0.6,
            saved_bytes=kept * logits,
            temp_bytes=(peak - kept) * logits / chunks,
            forward_comm=exchange,
            launches=chunks * (3 if job.fused_cross_entropy else 8),
        ),
    ]


def mtp_entry(shard: Shard) -> list[Op]:
    """A multi-token-prediction module joins the hidden state with the next token's embedding."""
    hidden = shard.model.hidden
    return [
        shard.norm("mtp_hidden_norm", hidden),
        shard.norm("mtp_token_norm", hidden),
        shard.linear("mtp_join", 2 * hidden, hidden, "column"),
    ]


def mtp_head(shard: Shard) -> list[Op]:
    """It shares the main head's weights."""
    return [op._replace(parameters=0) if op.name == "head" else op for op in head(shard)]
