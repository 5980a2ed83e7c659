"""What stands before and after the layers: embeddings, the output head and the loss."""

from simulator.arithmetic import round_up
from simulator.layers.op import Collective, Op
from simulator.layers.shard import FP32, WORD, Shard, Traffic

# Forward traffic for each logit. A fused loss reads the 16-bit logits twice and writes their gradient over them.
# A plain one casts them to fp32, and makes several passes for the maximum, the exponential, the sum and the division.
FUSED_LOSS_TRAFFIC_BYTES = 6
PLAIN_LOSS_TRAFFIC_BYTES = 30
LOSS_BACKWARD_FACTOR = 0.6  # the forward has done most of the gradient's work
FUSED_LOSS_LAUNCHES = 3
PLAIN_LOSS_LAUNCHES = 8
SHARDED_LOSS_REDUCTIONS = 3  # over TP: each row's maximum, its sum of exponentials, and its target's logit


def padded_vocab(shard: Shard) -> int:
    return round_up(shard.model.vocab, shard.framework.vocab_multiple * shard.tp)


def embedding(shard: Shard) -> list[Op]:
    model = shard.model
    weights = (padded_vocab(shard) // shard.tp + model.learned_positions) * model.hidden
    trainable = shard.trained(weights)
    output_bytes = WORD * shard.tokens * model.hidden
    traffic = Traffic()  # each TP rank looks up its own share of the vocabulary, and the ranks add their results
    if shard.tp > 1 and shard.sequence_parallel:
        scatter = Collective("reduce_scatter", "tp", output_bytes)
        traffic = Traffic(forward=(scatter,), backward=(Collective("all_gather", "tp", output_bytes),))
    elif shard.tp > 1:
        traffic = Traffic(forward=(Collective("all_reduce", "tp", output_bytes),))
    return [
        Op(
            "embedding",
            moved_bytes=2 * output_bytes,
            backward_factor=(output_bytes + 2 * WORD * trainable) / output_bytes,  # it fills and adds a dense gradient
            parameters=weights,
            trainable=trainable,
            temp_bytes=WORD * trainable,
            forward_comm=traffic.forward,
            backward_comm=traffic.backward,
            launches=3,
        )
    ]


def patches(shard: Shard) -> list[Op]:
    """A sub-model's own parameters outside its layers: the patch embedding, positions and the last norm."""
    model = shard.model
    encoder = model.encoders[0]
    positions = encoder.learned_positions * model.hidden
    ops = [
        Op("positions", parameters=positions, trainable=shard.trained(positions)),
        shard.norm("encoder_norm", model.hidden),
    ]
    if encoder.input_width:
        ops.insert(0, shard.linear("patches", encoder.input_width, model.hidden, low_precision=False))
    return ops


def head(shard: Shard) -> list[Op]:
    return [shard.norm("final_norm", shard.model.hidden), _projection(shard), _loss(shard)]


def _projection(shard: Shard) -> Op:
    """From the hidden state to this rank's share of the logits."""
    vocab = padded_vocab(shard)
    chunks = shard.job.cross_entropy_chunks
    plain = shard._replace(overlap_tp=False)  # TP overlap has no buffers for the head
    matmul = plain.linear("head", shard.model.hidden, vocab, "column", low_precision=False)
    logit_bytes = WORD * shard.tokens * vocab / shard.tp
    temp_bytes = matmul.temp_bytes - logit_bytes * (1 - 1 / chunks)  # only one chunk's gradient exists at a time
    if shard.sequence_parallel:
        temp_bytes += shard.hidden_bytes  # the input's gradient, once it is scattered
    return matmul._replace(temp_bytes=temp_bytes, launches=chunks)


def _loss(shard: Shard) -> Op:
    job = shard.job
    chunks = job.cross_entropy_chunks
    # Bytes of each logit: those that wait for the backward, and the most that exist at once.
    kept_width: float = WORD
    peak_width: float = WORD
    if not job.fused_cross_entropy:  # it keeps fp32 probabilities, and makes further copies on the way back
        kept_width = FP32
        peak_width = shard.framework.plain_loss_bytes
    if chunks > 1:  # each chunk's gradient is taken at once, and its logits are dropped
        kept_width = 0

    logits: float = shard.tokens * padded_vocab(shard)
    exchange: tuple[Collective, ...] = ()
    if shard.tp > 1 and shard.framework.sharded_logits:
        logits /= shard.tp
        exchange = (Collective("all_reduce", "tp", FP32 * shard.tokens, calls=SHARDED_LOSS_REDUCTIONS),)
    elif shard.tp > 1:
        exchange = (Collective("all_gather", "tp", WORD * logits),)
        peak_width += 3 * WORD  # the gathered pieces, their concatenation, and its gradient
        peak_width += 2 * WORD / shard.tp  # this rank's own piece, and its gradient

    one_kernel = job.fused_cross_entropy or job.compile
    return Op(
        "loss",
        "loss",
        moved_bytes=logits * (FUSED_LOSS_TRAFFIC_BYTES if one_kernel else PLAIN_LOSS_TRAFFIC_BYTES),
        backward_factor=LOSS_BACKWARD_FACTOR,
        saved_bytes=kept_width * logits,
        temp_bytes=(peak_width - kept_width) * logits / chunks,
        forward_comm=exchange,
        launches=chunks * (FUSED_LOSS_LAUNCHES if job.fused_cross_entropy else PLAIN_LOSS_LAUNCHES),
    )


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
