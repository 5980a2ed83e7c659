"""A real run, ready to be priced again under any factors, and the runs that a calibration keeps."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from planner import similarity
from planner.plan import Calibration, Measured, MeasuredJob, MeasuredStrategy, Plan
from simulator.scenario import Scenario
from simulator.soundness import checked_strategy
from simulator.step.estimate import predict
from simulator.step.prediction import Prediction


class MeasuredRun(NamedTuple):
    path: Path | None  # None for one that an earlier calibration kept
    name: str  # in messages
    plan: Plan  # with its layer split written out
    scenario: Scenario
    measured: Measured
    is_traced: bool = False  # its peaks are from `planner verify`, on fake tensors

    def predicted(self, factors: Mapping[str, float]) -> Prediction:
        return predict(self.scenario.calibrated(factors), checked_strategy(self.scenario, self.plan.chosen))


def by_plan(runs: Iterable[MeasuredRun]) -> list[list[MeasuredRun]]:
    """The runs of each plan. A log and a script may write one plan differently."""
    by_strategy: dict[object, list[list[MeasuredRun]]] = {}
    for run in runs:
        plan = run.plan
        groups = by_strategy.setdefault((plan.framework, similarity.identity(plan.chosen)), [])
        repeats = next((group for group in groups if similarity.job_distance(plan, group[0].plan) == 0), None)
        if repeats is None:
            groups.append([run])
        else:
            repeats.append(run)
    return [repeats for groups in by_strategy.values() for repeats in groups]


def jobs_of(runs: Iterable[MeasuredRun]) -> tuple[MeasuredJob, ...]:
    """The runs as a calibration stores them: each job once."""
    by_job: dict[MeasuredJob, list[MeasuredStrategy]] = {}
    for run in runs:
        plan = run.plan
        hook = run.scenario.hook.name or None
        job = MeasuredJob(
            framework=plan.framework, model=plan.model, cluster=plan.cluster, job=plan.job, hook=hook, runs=()
        )
        by_job.setdefault(job, []).append(MeasuredStrategy(strategy=plan.chosen, measured=run.measured))
    return tuple(job.replace(runs=tuple(own)) for job, own in by_job.items())


def kept_plans(calibration: Calibration) -> Iterator[Plan]:
    """The runs of a calibration, as measured plans."""
    for job in calibration.jobs:
        plan = Plan(framework=job.framework, model=job.model, cluster=job.cluster, job=job.job, hook=job.hook)
        for run in job.runs:
            yield plan.replace(strategy=run.strategy, measured=run.measured.to_dict())
