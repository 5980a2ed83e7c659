"""Sets each piece of evidence beside its prediction, without a calibration and with it."""

import math
from collections.abc import Iterator, Mapping, Sequence
from statistics import mean
from typing import NamedTuple

from planner.evidence.fit import Observation
from planner.evidence.fitting.measured_run import MeasuredRun
from planner.plan import Plan
from simulator.step.prediction import Prediction

# A reading that stays this many times above or below its prediction was all but ignored by the robust loss.
OUTLIER_RATIOS = {"step_time_s": 1.25, "peak_allocated_gib": 1.1, "peak_reserved_gib": 1.2}


class Appraisal(NamedTuple):
    """One reading. For `oom` the three values are truths; a timing of a kernel or a collective is in seconds."""

    source: str
    key: str  # of `measured`, or else `collectives` or `kernels`
    measured: float
    before: float  # predicted without the new factors
    after: float
    subject: Plan | str  # the run, or words for what was timed

    def error(self, predicted: float) -> float:
        if self.key == "oom":
            return float(predicted != self.measured)
        return abs(predicted / self.measured - 1)


class Timed(NamedTuple):
    """A timing of a kernel or a collective, ready to be fitted."""

    source: str
    key: str
    subject: str
    observation: Observation


class Error(NamedTuple):
    """The mean relative error on the evidence, or for `oom` the share of verdicts that are wrong."""

    readings: int
    before: float
    after: float


class Outlier(NamedTuple):
    run: str
    key: str  # of `measured`
    measured: float
    predicted: float  # with the calibration's factors


def compare_runs(runs: Sequence[MeasuredRun], factors: Mapping[str, float]) -> list[Appraisal]:
    return [found for run in runs for found in _compare_run(run, run.predicted({}), run.predicted(factors))]


def _compare_run(run: MeasuredRun, before: Prediction, after: Prediction) -> Iterator[Appraisal]:
    if not run.measured.oom:
        for key in OUTLIER_RATIOS:
            if value := getattr(run.measured, key):
                yield Appraisal(run.name, key, value, getattr(before, key), getattr(after, key), run.plan)
    if not run.is_traced:
        yield Appraisal(run.name, "oom", run.measured.oom, not before.fits, not after.fits, run.plan)


def compare_timings(timings: Sequence[Timed], factors: Mapping[str, float]) -> list[Appraisal]:
    comparisons = []
    for source, key, subject, seen in timings:
        before_s = seen.predict(seen.base)
        after_s = seen.predict(seen.base.scaled(factors))
        comparisons.append(Appraisal(source, key, seen.measured, before_s, after_s, subject))
    return comparisons


def errors_of(comparisons: Sequence[Appraisal]) -> dict[str, Error]:
    errors = {}
    for key in (*OUTLIER_RATIOS, "oom", "collectives", "kernels"):
        if own := [one for one in comparisons if one.key == key]:
            before = mean(one.error(one.before) for one in own)
            after = mean(one.error(one.after) for one in own)
            errors[key] = Error(len(own), before, after)
    return errors


def outliers_of(comparisons: Sequence[Appraisal]) -> list[Outlier]:
    outliers = []
    for one in comparisons:
        if one.key in OUTLIER_RATIOS:
            is_outlier = abs(math.log(one.after / one.measured)) > math.log(OUTLIER_RATIOS[one.key])
        else:
            is_outlier = one.key == "oom" and one.after != one.measured
        if is_outlier:
            outliers.append(Outlier(one.source, one.key, one.measured, one.after))
    return outliers
