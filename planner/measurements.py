"""Lets the runs that a calibration keeps outrank the simulator.

A calibration's factors explain part of what was measured. What they leave is each run's *residual*: the log of its
measured over its simulated step time. A plan that was run takes its own measurement. Any other plan inherits part of
the residuals, the more the nearer it is to those runs, since a simulator errs alike on plans that are alike. That is
the mean of a Gaussian process whose kernel is `similarity.likeness`.
"""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from statistics import mean, median
from typing import NamedTuple

import numpy as np

from planner import similarity
from planner.plan import Measured, MeasuredJob, Plan
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.soundness import checked_strategy
from simulator.spec import GIB, Strategy
from simulator.step.estimate import Step, predict
from simulator.step.headroom import outside_allocator_bytes
from simulator.step.prediction import Prediction

MOST_RUNS_CONSULTED = 48  # of other jobs, the nearest first; each costs one simulation
NOISE_VARIANCE = 0.1  # of a residual, as a share of the variance that like plans have in common
STALL_RESIDUAL = 0.35  # the further a residual is beyond this, the likelier a stall, and the less is passed on
REPEAT_SPREAD = 1.02  # of a step time, when one plan is run again
LEAST_SAVING = 0.05  # of its memory, that a switch must save for a plan that ran out of it to get another chance
# Published runs reserve 0.72 to 1.32 times their prediction. One that is further off is more often of another config.
MISFIT_RATIO = 1.45
CLEARANCE = 1.005  # by which a plan that ran out of memory is shown to be over


class _Residual(NamedTuple):
    layout: similarity.LayoutTraits
    job: int  # its place among the jobs
    job_distance: float  # from the job that is being planned
    is_variant: bool  # of that job, or that job itself
    log_ratio: float
    heritable: float  # the part of it that other layouts may inherit


def memory_ratio(measured: Measured, predicted: Prediction) -> float:
    """Measured over predicted, of the surest peak that a finished run has. 1 without any."""
    if measured.oom:
        return 1.0
    if measured.peak_allocated_gib:
        return measured.peak_allocated_gib / predicted.peak_allocated_gib
    return (measured.peak_reserved_gib or predicted.peak_reserved_gib) / predicted.peak_reserved_gib


def is_misfit(ratio: float) -> bool:
    """For a `memory_ratio`."""
    return not 1 / MISFIT_RATIO <= ratio <= MISFIT_RATIO


class Measurements:
    """What a calibration's runs say about the strategies of one job."""

    def __init__(self, plan: Plan, hook: Hook | None, jobs: Sequence[MeasuredJob]) -> None:
        self._plan = plan
        self._hook = hook
        self._jobs = sorted(((similarity.job_distance(plan, job), job) for job in jobs), key=lambda pair: pair[0])
        self._own_runs = [run for distance, job in self._jobs if distance == 0 for run in job.runs]
        self._variants = {place for place, (_, job) in enumerate(self._jobs) if similarity.is_variant(plan, job)}
        self._factors: dict[similarity.LayoutTraits, float] = {}

    @classmethod
    def of(cls, plan: Plan, hook: Hook | None = None) -> "Measurements":
        """Only runs on the plan's device, with its framework and hook, count."""
        calibration = plan.calibration
        if calibration is None or not calibration.is_for(plan.cluster.device_name):
            return cls(plan, hook, ())
        hook_name = hook.name if hook else None
        jobs = [job for job in calibration.jobs if job.framework == plan.framework and job.hook == hook_name]
        return cls(plan, hook, jobs)

    def __bool__(self) -> bool:
        return bool(self._jobs)

    @property
    def finished(self) -> list[tuple[Strategy, float]]:
        """This job's strategies that were timed and never ran out of memory, with their step times, fastest first."""
        found = {}
        for run in self._own_runs:
            outcomes = self.outcomes(run.strategy)
            times_s = _times_s(outcomes)
            if times_s and not any(outcome.oom for outcome in outcomes):
                found[similarity.identity(run.strategy)] = (run.strategy, median(times_s))
        return sorted(found.values(), key=lambda pair: pair[1])

    def outcomes(self, strategy: Strategy) -> list[Measured]:
        """Of the runs of this very plan."""
        wanted = similarity.identity(strategy)
        return [run.measured for run in self._own_runs if similarity.identity(run.strategy) == wanted]

    def ran_out(self, strategy: Strategy) -> bool:
        """Whether this plan ran out of memory, or else one that is all but the same and needs no more of it.

        A failure does not count if the same plan also finished.
        """
        if outcomes := self.outcomes(strategy):
            return all(outcome.oom for outcome in outcomes)
        for place in self._variants:
            distance, job = self._jobs[place]
            for run in job.runs:
                if run.measured.oom and similarity.recomputes_no_more(strategy, run.strategy):
                    if self._also_finished(job, run.strategy):
                        continue
                    failed = self._plan.replace(job=job.job)
                    least_gib = (1 - LEAST_SAVING) * self._allocated_gib(failed, run.strategy)
                    if distance == 0 or self._allocated_gib(self._plan, strategy) >= least_gib:
                        return True
        return False

    def _also_finished(self, job: MeasuredJob, strategy: Strategy) -> bool:
        wanted = similarity.identity(strategy)
        runs = (run for _, other in self._jobs if similarity.job_distance(job, other) == 0 for run in other.runs)
        return any(similarity.identity(run.strategy) == wanted for run in runs if not run.measured.oom)

    def _allocated_gib(self, plan: Plan, strategy: Strategy) -> float:
        return predict(scenario_of(plan, self._hook), strategy).peak_allocated_gib

    def time_factor(self, strategy: Strategy) -> float:
        """On the simulator's step time. It depends on the layout alone, so it scales that layout's bound too."""
        if not self._residuals:
            return 1.0
        layout = similarity.layout_traits(strategy)
        if layout not in self._factors:
            self._factors[layout] = math.exp(self._log_factor(layout))
        return self._factors[layout]

    @property
    def least_time_factor(self) -> float:
        """No `time_factor` is smaller."""
        return math.exp(self._log_factor_limits[0])

    def corrected(self, strategy: Strategy, predicted: Prediction) -> Prediction:
        """The simulator's prediction for a settled strategy, with what was measured put in its place."""
        outcomes = self.outcomes(strategy)
        if times_s := _times_s(outcomes):
            predicted = _retimed(predicted, median(times_s)).replace(
                step_time_range_s=(min(times_s) / REPEAT_SPREAD, max(times_s) * REPEAT_SPREAD),
                measured=("step_time_s",),
            )
        elif (factor := self.time_factor(strategy)) != 1:
            predicted = _retimed(predicted, factor * predicted.step_time_s)
        finished = [outcome for outcome in outcomes if not outcome.oom]
        peaks = {}
        for key in ("peak_allocated_gib", "peak_reserved_gib"):
            if readings := [peak for outcome in finished if (peak := getattr(outcome, key))]:
                peaks[key] = max(readings)
        if peaks:
            outside_gib = outside_allocator_bytes(scenario_of(self._plan, self._hook), strategy) / GIB
            predicted = _resized(predicted, Measured.parse(peaks), outside_gib)
            predicted = predicted.replace(**peaks, measured=(*predicted.measured, *peaks))
        if outcomes:
            predicted = predicted.replace(measured=(*predicted.measured, "fits"))
        if finished:
            has_failed_too = len(finished) < len(outcomes)
            predicted = _fitting(predicted, keep_margin=has_failed_too or self._plan.margin_gib is not None)
        elif self.ran_out(strategy):
            predicted = _over(predicted)
        return predicted

    def _log_factor(self, layout: similarity.LayoutTraits) -> float:
        if same := [run for run in self._residuals if run.is_variant and run.layout == layout]:
            nearest = min(run.job_distance for run in same)
            return mean(run.log_ratio for run in same if run.job_distance == nearest)
        inherited = 0.0
        for run, weight in zip(self._residuals, self._weights, strict=True):
            layouts_apart = similarity.layout_distance(layout, run.layout)
            inherited += weight * similarity.likeness(run.job_distance, layouts_apart)
        least, most = self._log_factor_limits
        return min(max(inherited, least), most)

    @cached_property
    def _log_factor_limits(self) -> tuple[float, float]:
        """A plan inherits no more than some run has to give."""
        ratios = [run.log_ratio if run.is_variant else run.heritable for run in self._residuals]
        return min([0.0, *ratios]), max([0.0, *ratios])

    @cached_property
    def _weights(self) -> list[float]:
        """Of each run's likeness, in the Gaussian process's mean."""

        @cache
        def job_distance(one: int, other: int) -> float:
            return similarity.job_distance(self._jobs[one][1], self._jobs[other][1])

        kernel = NOISE_VARIANCE * np.eye(len(self._residuals))
        for row, one in enumerate(self._residuals):
            for column, other in enumerate(self._residuals):
                layouts_apart = similarity.layout_distance(one.layout, other.layout)
                kernel[row, column] += similarity.likeness(job_distance(one.job, other.job), layouts_apart)
        heritable = [run.heritable for run in self._residuals]
        return list(map(float, np.linalg.solve(kernel, heritable)))

    @cached_property
    def _residuals(self) -> list[_Residual]:
        residuals: list[_Residual] = []
        for place, (distance, job) in enumerate(self._jobs):
            for run in job.runs:
                if run.measured.oom or not run.measured.step_time_s:
                    continue
                if distance > 0 and len(residuals) >= MOST_RUNS_CONSULTED:
                    return residuals
                plan = self._plan
                if distance > 0:
                    plan = plan.replace(model=job.model, cluster=job.cluster, job=job.job)
                scenario = scenario_of(plan, self._hook)
                try:
                    strategy = checked_strategy(scenario, run.strategy)
                    simulated_s = Step(scenario, strategy).timing.step_s
                except InputError as error:
                    raise InputError(f"the calibration holds a run that is impossible: {error}") from None
                log_ratio = math.log(run.measured.step_time_s / simulated_s)
                is_other_variant = distance > 0 and place in self._variants
                if log_ratio < 0 and is_other_variant and similarity.has_more_switches(job.job, self._plan.job):
                    continue  # such as CUDA graphs, which may be the very reason that it was fast
                layout = similarity.layout_traits(run.strategy)
                heritable = _heritable(log_ratio)
                has_peak = run.measured.peak_allocated_gib or run.measured.peak_reserved_gib
                if has_peak and is_misfit(memory_ratio(run.measured, predict(scenario, strategy))):
                    heritable = 0.0  # its time may be another config's too
                residuals.append(_Residual(layout, place, distance, place in self._variants, log_ratio, heritable))
        return residuals


def _times_s(outcomes: Sequence[Measured]) -> list[float]:
    return [outcome.step_time_s for outcome in outcomes if outcome.step_time_s and not outcome.oom]


def _heritable(log_ratio: float) -> float:
    return log_ratio / (1 + (log_ratio / STALL_RESIDUAL) ** 2)


def _retimed(predicted: Prediction, step_s: float) -> Prediction:
    """A measurement does not say where the time went, so every cause is scaled alike."""
    factor = step_s / predicted.step_time_s
    low_s, high_s = predicted.step_time_range_s
    return predicted.replace(
        step_time_s=step_s,
        simulated_step_time_s=predicted.step_time_s,
        step_time_range_s=(factor * low_s, factor * high_s),
        tokens_per_s=predicted.tokens_per_s / factor,
        mfu=predicted.mfu / factor,
        time_by_cause_s={cause: factor * time_s for cause, time_s in predicted.time_by_cause_s.items()},
    )


def _resized(predicted: Prediction, measured: Measured, outside_gib: float) -> Prediction:
    """Brings the ranks in line with a run's peaks. All that the allocator holds is scaled alike.

    Reserved memory includes cache, which the allocator gives back before it fails. So a reading of it that is below
    the prediction may only have had less cache, and counts no further than as a limit on what the pool needs.
    """
    factor = memory_ratio(measured, predicted)
    reserved_gib = measured.peak_reserved_gib or math.inf
    if not measured.peak_allocated_gib:
        largest_pool_gib = max(rank.needed_gib for rank in predicted.memory_by_rank) - outside_gib
        factor = min(max(factor, 1.0), reserved_gib / largest_pool_gib)
    ranks = []
    for rank in predicted.memory_by_rank:
        parts = {key: factor * gib for key, gib in rank if key not in ("needed_gib", "margin_gib")}
        pool_gib = min(factor * (rank.needed_gib - outside_gib), reserved_gib)
        ranks.append(rank.replace(**parts, needed_gib=max(pool_gib, parts["allocated_gib"]) + outside_gib))
    return predicted.replace(
        peak_allocated_gib=factor * predicted.peak_allocated_gib,
        peak_reserved_gib=min(factor * predicted.peak_reserved_gib, predicted.capacity_gib),
        memory_by_rank=tuple(ranks),
    )


def _fitting(predicted: Prediction, *, keep_margin: bool) -> Prediction:
    """A plan that ran needs no more than the device has, and no margin for doubt. A margin asked for stays."""
    ranks = []
    for rank in predicted.memory_by_rank:
        needed_gib = min(rank.needed_gib, predicted.capacity_gib)
        ranks.append(rank.replace(needed_gib=needed_gib, margin_gib=rank.margin_gib if keep_margin else 0.0))
    safe = all(rank.needed_gib + rank.margin_gib <= predicted.capacity_gib for rank in ranks)
    safe = safe and not predicted.overfills_host  # the run's host may have been larger
    return predicted.replace(fits=True, safe=safe, memory_by_rank=tuple(ranks))


def _over(predicted: Prediction) -> Prediction:
    fullest_gib = max(rank.needed_gib for rank in predicted.memory_by_rank)
    unexplained_gib = max(0.0, CLEARANCE * predicted.capacity_gib - fullest_gib)
    ranks = [rank.replace(needed_gib=rank.needed_gib + unexplained_gib) for rank in predicted.memory_by_rank]
    return predicted.replace(fits=False, safe=False, memory_by_rank=tuple(ranks))
