"""Sizing: one search for each device, GPU count and batch, and the Pareto front of days against cost."""

import hashlib
import math
import multiprocessing
import signal
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

from planner.inputs.defaults import DEFAULT_SAMPLES, is_fine_tuning
from planner.optimize.result import Options
from planner.plan import Plan
from planner.questions.goodput import Reliability, goodput
from planner.scenarios import scenario_of
from simulator.errors import InputError, NothingFitsError, PlannerError
from simulator.layers.counts import sequence_flops
from simulator.layers.hook import Hook
from simulator.samples import real_tokens, run_steps
from simulator.spec import Job
from simulator.spec.record import MAX_GPUS

if TYPE_CHECKING:
    from planner.optimize.winner import Winner

DAY_S = 86_400
DEFAULT_TOKENS = 1e12
LOWEST_MFU = 0.15  # GPU counts for a deadline cover this range of efficiency
HIGHEST_MFU = 0.75


@dataclass(frozen=True)
class Goal:
    tokens: float | None = None  # None: the job's own samples or steps, or else a default that scales every point alike
    prices: Mapping[str, float] | None = None  # of a GPU-hour, by device
    deadline_days: float | None = None
    reliability: Reliability = field(default_factory=Reliability)


@dataclass(frozen=True)
class Point:
    """Only a point that fits has a plan and figures."""

    device: str
    gpus: int
    batch: int
    outcome: Literal["fits", "too large", "illegal", "not searched"]
    plan: Plan | None = None
    days: float | None = None  # with failures, restarts and checkpoints
    gpu_hours: float | None = None
    cost: float | None = None  # in the prices' currency or, without prices, in GPU-hours
    on_front: bool = False
    gap: float | None = None
    over_gib: float | None = None
    reason: str | None = None
    goodput: float | None = None
    checkpoint_interval_s: float | None = None

    def to_dict(self) -> dict[str, Any]:
        values = {"global_batch" if name == "batch" else name: value for name, value in vars(self).items()}
        return values | {
            "plan": self.plan and self.plan.to_dict(),
            "tokens_per_s_per_gpu": self.plan and self.plan.tokens_per_s_per_gpu(),
            "tflops_per_gpu": self.plan and self.plan.tflops_per_gpu(),
        }


@dataclass(frozen=True)
class Sizing:
    """At least one point fits."""

    points: tuple[Point, ...]
    goal: Goal
    stopped: Literal["time limit", "interrupt"] | None = None

    @property
    def tokens(self) -> float:
        return run_tokens(self.plan, self.goal)

    @property
    def counts_samples(self) -> bool:
        return _counts_samples(self.plan, self.goal)

    def as_fast_on_fewer(self, point: Point) -> Point | None:
        """The fastest point of the same device and batch that needs no longer with fewer GPUs."""
        rivals = [
            other
            for other in self.points
            if (other.device, other.batch) == (point.device, point.batch)
            and other.gpus < point.gpus
            and other.days
            and point.days
            and other.days <= point.days
        ]
        return min(rivals, key=lambda other: other.days or 0, default=None)

    @property
    def priced(self) -> bool:
        """Whether costs are money, not GPU-hours."""
        return self.goal.prices is not None

    @property
    def deadline_days(self) -> float | None:
        return self.goal.deadline_days

    @property
    def front(self) -> list[Point]:
        """Fastest first, so cheapest last."""
        return sorted((point for point in self.points if point.on_front), key=lambda point: point.days or 0)

    @property
    def cheapest(self) -> Point | None:
        """Among those that meet the deadline, if there is one."""
        return next((p for p in reversed(self.front) if (p.days or 0) <= (self.deadline_days or math.inf)), None)

    @property
    def fewest(self) -> Point:
        return min((point for point in self.points if point.plan), key=lambda point: (point.gpus, point.cost))

    @property
    def chosen(self) -> Point:
        """The cheapest or, if none meets the deadline, the fastest."""
        return self.cheapest or self.front[0]

    @property
    def plan(self) -> Plan:
        assert self.chosen.plan
        return self.chosen.plan

    def to_dict(self) -> dict[str, Any]:
        """Points are named by their index."""
        index = self.points.index
        sizing = {
            "tokens": self.tokens,
            "cost_unit": "price" if self.priced else "gpu_hours",
            "deadline_days": self.deadline_days,
            "reliability": {
                name: None if value == math.inf else value for name, value in self.goal.reliability._asdict().items()
            },
            "points": [point.to_dict() for point in self.points],
            "front": [index(point) for point in self.front],
            "cheapest": self.cheapest and index(self.cheapest),
            "fewest_gpus": index(self.fewest),
            "stopped": self.stopped,
        }
        return {"plan": self.plan.to_dict() if self.cheapest else None, "sizing": sizing}


def _counts_samples(plan: Plan, goal: Goal) -> bool:
    """Whether the run's length is in samples or steps, not tokens."""
    has_length = run_steps(plan.job) is not None
    return goal.tokens is None and (has_length or is_fine_tuning(plan.framework, plan.job))


def run_job(plan: Plan) -> Job:
    """The job with a number of samples, if it gives no length of its own."""
    return plan.job if run_steps(plan.job) else plan.job.replace(samples=DEFAULT_SAMPLES)


def _run_steps(plan: Plan, goal: Goal) -> float:
    if _counts_samples(plan, goal):
        return run_steps(run_job(plan)) or 0
    return (goal.tokens or DEFAULT_TOKENS) / _step_tokens(plan.job)


def _step_tokens(job: Job) -> int:
    return job.global_batch * real_tokens(job)


def run_tokens(plan: Plan, goal: Goal) -> float:
    if _counts_samples(plan, goal):
        return _run_steps(plan, goal) * _step_tokens(plan.job)
    return goal.tokens or DEFAULT_TOKENS


def counts_for_deadline(plans: Sequence[Plan], goal: Goal, hook: Hook | None) -> list[int]:
    """Doublings of a node, over all the efficiencies that these jobs could have, and up to their own device counts."""
    assert goal.deadline_days
    ideal = []  # the GPUs that each job would need at their peak rate
    for plan in plans:
        scenario = scenario_of(plan, hook)
        flops = sequence_flops(plan.model, plan.job, scenario.hook) * run_tokens(plan, goal) / plan.job.seq_len
        ideal.append(flops / (goal.deadline_days * DAY_S * 1e12 * scenario.device.bf16_tflops))
    low = min(ideal) / HIGHEST_MFU
    high = max(max(ideal) / LOWEST_MFU, *(plan.cluster.gpus for plan in plans))
    node = max(plan.cluster.gpus_per_node for plan in plans)
    doublings = [node << power for power in range((MAX_GPUS // node).bit_length())]
    return [count for count in doublings if low <= count < 2 * high] or [node if high < node else doublings[-1]]


def size(
    plans: Sequence[Plan],
    goal: Goal,
    options: Options,
    hook: Hook | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Sizing:
    """Search each plan's job. The time limit covers them all. `progress` hears how many are done, and of how many."""
    from planner.optimize.winner import Winner

    found: dict[int, Winner] = {}
    stopped: Literal["time limit", "interrupt"] | None = None
    deadline = time.monotonic() + (options.time_limit_s or math.inf)
    try:
        for index, result in _winners(plans, options, hook, deadline):
            found[index] = result
            if progress:
                progress(len(found), len(plans))
            if time.monotonic() > deadline and any(some.outcome == "fits" for some in found.values()):
                stopped = "time limit" if len(found) < len(plans) else None
                break
    except KeyboardInterrupt:
        if not any(some.outcome == "fits" for some in found.values()):
            raise
        stopped = "interrupt"
    points = [_point(plan, found.get(index, Winner("not searched")), goal) for index, plan in enumerate(plans)]
    if not any(point.plan for point in points):
        raise _nothing_fits(points)
    if options.time_limit_s and any((point.gap or 0) > options.gap for point in points):
        stopped = stopped or "time limit"
    front = _front(points, options)
    return Sizing(tuple(replace(point, on_front=index in front) for index, point in enumerate(points)), goal, stopped)


_work: Callable[[int], tuple[int, "Winner"]]  # set in each worker, since a hook cannot be pickled


def _start_worker(work: Callable[[int], tuple[int, "Winner"]]) -> None:
    global _work
    _work = work
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent ends its workers


def _run_worker(index: int) -> tuple[int, "Winner"]:
    return _work(index)


def _winners(
    plans: Sequence[Plan], options: Options, hook: Hook | None, deadline: float
) -> Iterator[tuple[int, "Winner"]]:
    from planner.optimize.winner import find_winner

    jobs = min(options.jobs, len(plans))

    def work(index: int) -> tuple[int, "Winner"]:
        plan = plans[index]
        limit_s = None
        if options.time_limit_s:  # twice a fair share, since most searches end before theirs does
            limit_s = max(1e-3, (deadline - time.monotonic()) * min(1, 2 * jobs / (len(plans) - index)))
        name = f"{options.study}-{plan.cluster.device_name}-{plan.cluster.gpus}-{plan.job.global_batch}"
        return index, find_winner(plan, replace(options, study=name, time_limit_s=limit_s), hook)

    if jobs == 1:
        yield from map(work, range(len(plans)))
        return
    with multiprocessing.get_context("fork").Pool(jobs, _start_worker, (work,)) as pool:
        yield from pool.imap_unordered(_run_worker, range(len(plans)))


def _point(job: Plan, found: "Winner", goal: Goal) -> Point:
    device = job.cluster.device_name
    gpus = job.cluster.gpus
    point = Point(device, gpus, job.job.global_batch, found.outcome, over_gib=found.over_gib, reason=found.reason)
    if found.outcome != "fits":
        return point
    assert found.plan and found.plan.predicted
    kept = goodput(goal.reliability, gpus)
    if kept is None:
        raise InputError(f"at that failure rate a job on {gpus:,} GPUs never gets from one checkpoint to the next")
    days = _run_steps(job, goal) * found.plan.predicted.step_time_s / kept.share / DAY_S
    gpu_hours = 24 * days * gpus
    return replace(
        point,
        plan=found.plan,
        days=days,
        gpu_hours=gpu_hours,
        cost=gpu_hours * (goal.prices[device] if goal.prices else 1),
        gap=found.gap,
        goodput=kept.share,
        checkpoint_interval_s=kept.checkpoint_interval_s,
    )


def _front(points: Sequence[Point], options: Options) -> set[int]:
    """The grid as a study with two objectives. Its best trials are the front."""
    import optuna

    from planner.optimize.study.storage import open_storage, quiet

    grid: list[dict[str, Any]] = [
        {"device": point.device, "gpus": point.gpus, "global_batch": point.batch} for point in points
    ]
    space: dict[str, optuna.distributions.BaseDistribution] = {
        name: optuna.distributions.CategoricalDistribution(list(dict.fromkeys(values[name] for values in grid)))
        for name in grid[0]
    }
    # Other tokens or prices give other figures, which must not join these in one study.
    digest = hashlib.sha256(repr((grid, [(point.days, point.cost) for point in points])).encode()).hexdigest()
    name = f"{options.study}-sizing-{digest[:8]}"
    memory = optuna.storages.InMemoryStorage()
    with quiet():
        study = optuna.create_study(storage=memory, study_name=name, directions=["minimize", "minimize"])
        for values, point in zip(grid, points, strict=True):
            study.enqueue_trial(values, {"outcome": point.outcome})
            trial = study.ask(space)
            if point.plan and point.days and point.cost:
                trial.set_user_attr("strategy", point.plan.chosen.to_dict())
                study.tell(trial, [point.days, point.cost])
            else:
                study.tell(trial, state=optuna.trial.TrialState.PRUNED)
        if options.storage:
            with suppress(optuna.exceptions.DuplicatedStudyError):
                optuna.copy_study(from_study_name=name, from_storage=memory, to_storage=open_storage(options.storage))
    return {trial.number for trial in study.best_trials}


def _nothing_fits(points: Sequence[Point]) -> PlannerError:
    if all(point.outcome == "illegal" for point in points):
        return InputError(f"on {points[-1].gpus:,} x {points[-1].device}, {points[-1].reason}")
    near = min(points, key=lambda point: math.inf if point.over_gib is None else point.over_gib)
    if near.over_gib is None or any(point.outcome == "not searched" for point in points):
        return NothingFitsError("no plan that fits was found; allow more with --trials or --time-limit")
    return NothingFitsError(
        f"nothing fits at any of these sizes. The nearest plan, on {near.gpus:,} x {near.device}, "
        f"is {max(near.over_gib, 0.1):,.1f} GiB a GPU over, with the safety margin."
    )
