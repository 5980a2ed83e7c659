"""What stands before and after the layers: embeddings, the output head and the loss."""

import math

from simulator.arithmetic import ceil_div, round_up
from simulator.layers.loss import loss, loss_kernel, loss_pieces
from simulator.layers.op import Collective, Op
from simulator.layers.shard import Shard, Traffic


def padded_vocab(shard: Shard) -> int:
    return round_up(shard.model.vocab, shard.framework.vocab_multiple * shard.tp)


def embedding(shard: Shard) -> list[Op]:
    model = shard.model
    weights = (padded_vocab(shard) // shard.tp + model.learned_positions) * model.hidden
    trainable = shard.trained(weights)
    output_bytes = shard.value_bytes * shard.tokens * model.hidden
    gradient_bytes = shard.value_bytes * trainable
    if shard.framework.whole_embedding_gradient and shard.tp > 1:  # and then this rank's rows are copied out of it
        gradient_bytes *= shard.tp + 1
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
            backward_factor=(output_bytes + 2 * shard.value_bytes * trainable)
            / output_bytes,  # it fills and adds a dense gradient
            parameters=weights,
            trainable=trainable,
            temp_bytes=gradient_bytes,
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
    return [shard.norm("final_norm", shard.model.hidden), _projection(shard), loss(shard, padded_vocab(shard))]


def _projection(shard: Shard) -> Op:
    """From the hidden state to this rank's share of the logits."""
    vocab = padded_vocab(shard)
    chunks = loss_pieces(shard)
    plain = shard._replace(overlap_tp=False)  # TP overlap has no buffers for the head
    matmul = plain.linear("head", shard.model.hidden, vocab, "column", low_precision=False)
    logit_bytes = shard.value_bytes * shard.tokens * vocab / shard.tp
    temp_bytes = matmul.temp_bytes - logit_bytes * (1 - 1 / chunks)  # only one chunk's gradient exists at a time
    if shard.sequence_parallel:
        temp_bytes += shard.hidden_bytes  # the input's gradient, once it is scattered
    return matmul._replace(temp_bytes=temp_bytes, launches=chunks, pieces=_matmul_pieces(shard))


def _matmul_pieces(shard: Shard) -> int:
    """A chunked loss cuts up the finished logits. Liger rounds a piece's rows up to a power of two."""
    kernel = loss_kernel(shard.job, shard.framework)
    if kernel == "chunked":
        return 1
    if kernel != "linear" or shard.job.cross_entropy_chunks > 1:
        return loss_pieces(shard)
    rows = ceil_div(shard.tokens, loss_pieces(shard))
    return ceil_div(shard.tokens, 2 ** math.ceil(math.log2(rows)))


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
