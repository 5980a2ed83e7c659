"""Fits the constants of one device's kernels, memory and host to the timings of `planner measure`."""

import math
from collections.abc import Sequence
from functools import partial
from statistics import median
from typing import NamedTuple

import numpy as np

from planner.evidence.fit import Fit, Observation
from planner.evidence.fitting.appraisal import Timed
from planner.evidence.fitting.run_factors import SCOPE
from planner.evidence.fitting.setting import Files
from planner.evidence.records import KernelKind
from simulator.spec import Constants, Device

RATE_SPREAD = 1.0  # wide, since a timing measures the rate itself
PASSES = 3


class _Kind(NamedTuple):
    rate: str  # the constant that such a kernel's time follows
    noise: float  # how well a timing stands for such kernels in training, as a log ratio
    is_time: bool = False  # the constant is a time, and not a rate


# In the order in which they are fitted: a matmul's time also depends on the memory, and a grouped one's on both.
KINDS: dict[KernelKind, _Kind] = {
    "memory": _Kind("memory_efficiency", 0.05),
    "matmul": _Kind("matmul_efficiency", 0.08),
    "grouped": _Kind("grouped_share", 0.1),
    "flash2": _Kind("flash2_efficiency", 0.1),
    "vendor": _Kind("vendor_attention_efficiency", 0.1),
    "launch": _Kind("launch_s", 0.7, is_time=True),  # a stand-in for the framework's own layer, so only a hint
}


def timed_kernels(files: Files, device: Device, base: Constants) -> list[Timed]:
    timed = []
    for path, evidence in files:
        for timing in evidence.kernels:
            kind = KINDS[timing.kind]
            predict = partial(timing.predict, device)
            seen = Observation(predict, timing.time_s, base, (SCOPE,), (kind.rate,), kind.noise)
            timed.append(Timed(str(path), "kernels", timing.subject, seen))
    return timed


def fit_kernels(timings: Sequence[Timed]) -> dict[str, float]:
    factors: dict[str, float] = {}
    for kind in KINDS.values():
        own = [timing.observation for timing in timings if timing.observation.informs == (kind.rate,)]
        if not own:
            continue
        own = [seen._replace(base=seen.base.scaled(factors)) for seen in own]
        fit = Fit(own, {(SCOPE, kind.rate): RATE_SPREAD})
        # From the median, since a robust loss hardly pulls from afar.
        slowdown = median(math.log(seen.measured / seen.predict(seen.base)) for seen in own)
        logs = fit.solve(PASSES, start=np.array([slowdown if kind.is_time else -slowdown]))
        factors |= fit.factors(logs).get(SCOPE, {})
    return factors
