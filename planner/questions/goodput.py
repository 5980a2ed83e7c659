"""The share of a run's time that is left for training, after failures, restarts and checkpoints.

The job saves a checkpoint after every T seconds of training, and pauses W seconds to do so. Failures come at random,
M seconds apart on average. Each costs a restart of R seconds and the work since the last checkpoint, and may strike
during a restart too. One interval then takes M e^(R/M) (e^((T + W)/M) - 1) on average (Daly 2006). Where failures are
rare, the best T comes down to Young's sqrt(2 W M). Unlike that approximation, this form holds on the largest clusters.
"""

import math
from typing import NamedTuple

HOUR_S = 3600
BISECTIONS = 60
HOPELESS_FAILURES = 30  # within one restart and checkpoint; the run then takes over 10^13 times its training time


class Reliability(NamedTuple):
    # Llama 3 had 419 unplanned interruptions in 54 days on up to 16,384 H100 (arXiv 2407.21783).
    gpu_hours_per_failure: float = 51_000
    checkpoint_pause_s: float = 10  # an asynchronous save; MegaScale reports a few seconds (arXiv 2402.15627)
    restart_s: float = 600  # to notice the failure, replace the node and load; MegaScale detects in under 10 minutes


class Goodput(NamedTuple):
    share: float
    checkpoint_interval_s: float | None  # the best one; None where nothing ever fails


def goodput(reliability: Reliability, gpus: int) -> Goodput | None:
    """None if the job fails so often that it makes no progress."""
    between_failures_s = HOUR_S * reliability.gpu_hours_per_failure / gpus
    if between_failures_s == math.inf:
        return Goodput(1.0, None)
    # From here on, times are in units of the time between failures.
    pause = reliability.checkpoint_pause_s / between_failures_s
    restart = reliability.restart_s / between_failures_s
    if pause + restart > HOPELESS_FAILURES:
        return None
    interval = _best_interval(pause)
    elapsed = math.exp(restart) * math.expm1(interval + pause)
    return Goodput(interval / elapsed, interval * between_failures_s)


def _best_interval(pause: float) -> float:
    """The goodput t / (e^(t + pause) - 1) is largest where -ln(1 - t) - t = pause. That side grows with t."""
    low = 0.0
    high = 1.0
    for _ in range(BISECTIONS):
        middle = (low + high) / 2
        if middle < 1 and -math.log1p(-middle) - middle < pause:
            low = middle
        else:
            high = middle
    return high
