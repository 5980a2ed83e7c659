"""Packed documents make micro-batches uneven: one that holds a long document has far more attention to do."""

import math

from simulator.routing import expected_maximum
from simulator.spec import Job

# For exponential lengths, the token-weighted mean of a length's cube is 3 times the cube of the weighted mean length.
LENGTH_TAIL = 3


def attention_spread(job: Job, micro_batch: int) -> float:
    """The standard deviation of a micro-batch's attention work, over its mean.

    A document's work is its length squared, and a micro-batch adds up independent documents. As they grow to fill
    a sequence, all micro-batches become alike again.
    """
    if job.document_tokens is None or job.attention == "unfused":
        return 0.0
    filled = min(1, job.document_tokens / job.seq_len)  # the share of a sequence that one document takes
    return math.sqrt(LENGTH_TAIL * filled * (1 - filled) / micro_batch)


def attention_wait_share(job: Job, micro_batch: int, *, in_step: int, apart: int, micro_batches: int) -> float:
    """The waiting that uneven micro-batches cause, as a share of the mean attention time.

    `in_step` micro-batches run at once and wait for each other all the time, as those in a pipeline do. `apart` such
    sets meet only at the end of the step, by when their `micro_batches` have evened out much of the difference.
    """
    spread = attention_spread(job, micro_batch)
    if not spread:
        return 0.0
    assert job.document_tokens
    deviations = expected_maximum(in_step) + expected_maximum(apart) / math.sqrt(in_step * micro_batches)
    unmasked = job.seq_len / job.document_tokens  # no micro-batch has more work than this
    return min(spread * deviations, unmasked - 1)
