"""The cross-entropy. Its kernels differ most in how many copies of the logits they make."""

from typing import NamedTuple

from simulator.arithmetic import ceil_div
from simulator.layers.op import Collective, Op
from simulator.layers.shard import FP32, WORD, Shard
from simulator.spec import Framework, Job

# Forward traffic for each logit. A fused loss reads the 16-bit logits twice and writes their gradient over them.
# A plain one casts them to fp32, and makes several passes for the maximum, the exponential, the sum and the division.
FUSED_LOSS_TRAFFIC_BYTES = 6
NATIVE_LOSS_TRAFFIC_BYTES = 18  # it writes fp32 logits, and reads and writes their exponentials twice
PLAIN_LOSS_TRAFFIC_BYTES = 30
LOSS_BACKWARD_FACTOR = 0.6  # the forward has done most of the gradient's work
FUSED_LOSS_LAUNCHES = 3
PLAIN_LOSS_LAUNCHES = 8
SHARDED_LOSS_REDUCTIONS = 3  # over TP: each row's maximum, its sum of exponentials, and its target's logit
USUAL_CHUNKS = 8  # torchtune's and torchtitan's default


class LogitBytes(NamedTuple):
    """For each logit."""

    saved: float  # from the forward to the backward
    peak: float  # the most at once


def loss_kernel(job: Job, framework: Framework) -> str:
    """One of plain, in_place, compiled, native, linear, chunked and upcast."""
    if not job.fused_cross_entropy or framework.best_loss == "plain":
        return "plain"
    if framework.hugging_face and job.loss_kernel == "chunked" and job.cross_entropy_chunks == 1:
        return "upcast"  # Liger's kernel, to which transformers hands all the logits in fp32
    return framework.best_loss if job.loss_kernel == "best" else job.loss_kernel


def loss_pieces(shard: Shard) -> int:
    """In how many pieces the head's backward and the loss run."""
    kernel = loss_kernel(shard.job, shard.framework)
    if shard.job.cross_entropy_chunks > 1:
        return shard.job.cross_entropy_chunks
    if kernel == "linear":  # Liger makes a piece of the logits about as large as the hidden states
        return ceil_div(shard.model.vocab, shard.model.hidden)
    return USUAL_CHUNKS if kernel == "chunked" else 1


def _whole_logit_bytes(shard: Shard, kernel: str) -> LogitBytes:
    """Were the loss taken in one piece."""
    framework = shard.framework
    if kernel == "plain" or (kernel == "chunked" and not shard.job.compile):
        peak = framework.plain_loss_bytes
        if shard.tp > 1 and framework.data_parallel == "pytorch":
            peak += FP32  # the backward of PyTorch's sharded loss makes one more fp32 tensor
        return LogitBytes(framework.plain_loss_saved_bytes, peak)
    if kernel == "native":  # the 16-bit logits, their fp32 copy, and the exponentials, which it keeps
        return LogitBytes(FP32, WORD + 2 * FP32)
    if kernel == "upcast":  # the 16-bit logits, and the fp32 copy over which it writes their gradient
        peak = WORD + FP32
        if framework.data_parallel == "pytorch":  # Accelerate's mixed precision returns one more fp32 copy
            peak += FP32
        return LogitBytes(FP32, peak)
    if kernel in ("compiled", "chunked"):  # the logits, and their gradient beside them
        return LogitBytes(shard.value_bytes, 2 * shard.value_bytes)
    return LogitBytes(shard.value_bytes, shard.value_bytes)


def _logit_bytes(shard: Shard, kernel: str) -> LogitBytes:
    saved, peak = _whole_logit_bytes(shard, kernel)
    if shard.tp > 1 and not shard.framework.sharded_logits:
        peak += 3 * WORD  # the gathered pieces, their concatenation, and its gradient
        peak += 2 * WORD / shard.tp  # this rank's own piece, and its gradient
    numerics = shard.model.numerics
    if numerics and numerics.logit_softcap and kernel == "plain":  # tanh saves its output
        saved += shard.value_bytes
        peak += shard.value_bytes

    pieces = loss_pieces(shard)
    if pieces == 1:
        return LogitBytes(saved, peak)
    if kernel == "chunked":  # all the logits wait, and only the loss's own copies come piece by piece
        return LogitBytes(shard.value_bytes, shard.value_bytes + (peak - shard.value_bytes) / pieces)
    return LogitBytes(0, peak / pieces)  # each piece's gradient is taken at once, and its logits are dropped


def loss(shard: Shard, vocab: int) -> Op:
    kernel = loss_kernel(shard.job, shard.framework)
    logits: float = shard.tokens * vocab
    exchange: tuple[Collective, ...] = ()
    if shard.tp > 1 and shard.framework.sharded_logits:
        logits /= shard.tp
        exchange = (Collective("all_reduce", "tp", FP32 * shard.tokens, calls=SHARDED_LOSS_REDUCTIONS),)
    elif shard.tp > 1:
        exchange = (Collective("all_gather", "tp", WORD * logits),)

    traffic_bytes = FUSED_LOSS_TRAFFIC_BYTES
    if kernel in ("native", "upcast"):
        traffic_bytes = NATIVE_LOSS_TRAFFIC_BYTES
    elif kernel in ("plain", "chunked") and not shard.job.compile:
        traffic_bytes = PLAIN_LOSS_TRAFFIC_BYTES
    widths = _logit_bytes(shard, kernel)
    return Op(
        "loss",
        "loss",
        moved_bytes=logits * traffic_bytes,
        backward_factor=LOSS_BACKWARD_FACTOR,
        saved_bytes=widths.saved * logits,
        temp_bytes=(widths.peak - widths.saved) * logits,
        forward_comm=exchange,
        launches=loss_pieces(shard) * (PLAIN_LOSS_LAUNCHES if kernel == "plain" else FUSED_LOSS_LAUNCHES),
    )
