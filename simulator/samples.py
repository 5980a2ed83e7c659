"""Fine-tuning data: samples vary in length, and a run lasts some epochs.

Memory must hold the longest micro-batch, whose sequences all have `seq_len` tokens. Time follows the mean one.
"""

import math

from simulator.spec import Job

# The standard deviation of samples' lengths over their mean. Assumed: it only sets how much padding there is.
LENGTH_SPREAD = 0.6
_EULER_GAMMA = 0.5772


def sequences_per_sample(job: Job) -> int:
    """A preference pair is a chosen and a rejected sequence, which run in one micro-batch."""
    return 1 if job.objective == "sft" else 2


def real_tokens(job: Job) -> int:
    """The tokens of a mean sequence that are not padding."""
    if job.packing or job.sample_tokens is None:
        return job.seq_len
    return min(job.sample_tokens, job.seq_len)


def timed_tokens(job: Job, micro_batch: int) -> int:
    """The length, with its padding, of the sequences in a mean micro-batch.

    Lengths are taken to have an exponential tail. The longest of n then exceeds the mean by (H(n) - 1) standard
    deviations, where H is the harmonic number.
    """
    if job.padding == "max_length":
        return job.seq_len
    mean_tokens = real_tokens(job)
    if job.padding == "none" or micro_batch == 1:
        return mean_tokens
    harmonic = math.log(micro_batch) + _EULER_GAMMA + 1 / (2 * micro_batch)
    return min(job.seq_len, round(mean_tokens * (1 + LENGTH_SPREAD * (harmonic - 1))))


def run_steps(job: Job) -> int | None:
    """The optimizer steps of the whole run, or None if the job does not say how long it is."""
    if job.max_steps or job.samples is None:
        return job.max_steps
    sequences = float(job.samples * sequences_per_sample(job))
    if job.packing and job.sample_tokens:
        sequences *= min(job.sample_tokens, job.seq_len) / job.seq_len
    steps_per_epoch = math.ceil(sequences / job.global_batch)
    return math.ceil(steps_per_epoch * job.epochs)
