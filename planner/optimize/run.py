"""A whole search: the study, then the runners-up and the advice that go with its answer."""

import math
import multiprocessing
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal

from planner.optimize.balance.balancer import ROUNDING, Budget
from planner.optimize.nearest import nearest_miss
from planner.optimize.nothing_fits import nothing_fits
from planner.optimize.objective import Objective, Solved
from planner.optimize.result import Candidate, OnProgress, Options, SearchResult, Stop
from planner.optimize.study.runners_up import distinct, find_runners_up, shortlist
from planner.optimize.study.search import LayoutSearch
from planner.optimize.study.storage import quiet
from planner.plan import Plan
from planner.scenarios import priced, scenario_of
from searchspaces.layouts import Layouts
from simulator.errors import InputError, NothingFitsError, PlannerError
from simulator.layers.hook import Hook
from simulator.soundness import check_job

POLISH_GAP = 0.001  # the winner's own split is worth a few more rounds


def objective_of(plan: Plan, options: Options, hook: Hook | None) -> Objective:
    scenario = scenario_of(plan, hook)
    check_job(scenario)
    layouts = Layouts(scenario, options.space)
    if not layouts.size():
        raise InputError(layouts.refusal())
    return Objective(
        layouts, layouts.rules.finest_recompute if options.per_stage_recompute else layouts.rules.recompute
    )


def best_plan(plan: Plan, options: Options, hook: Hook | None = None) -> Plan | None:
    """Only the winner, or None if nothing fits. An InputError says that no layout is legal."""
    with quiet():
        study = LayoutSearch(objective_of(plan, options, hook), options)
        study.run()
    if study.findings.best is None:
        nearest_miss(study.objective, examine=0)
    return study.findings.best and priced(plan.replace(strategy=study.findings.best.strategy), hook)


def search(plan: Plan, options: Options, hook: Hook | None = None, progress: OnProgress | None = None) -> SearchResult:
    """The plan's own strategy, if it has one, is only the baseline."""
    objective = objective_of(plan, options, hook)
    stopped: Stop | None = None
    with quiet(), ExitStack() as stack:
        if options.jobs > 1 and options.storage is None:
            options = replace(
                options, storage=str(Path(stack.enter_context(tempfile.TemporaryDirectory()), "study.log"))
            )
        study = LayoutSearch(objective, options, progress)
        try:
            with _helpers(objective, options):
                study.run()
        except KeyboardInterrupt:
            if study.findings.best is None:
                raise
            stopped = "interrupt"
    if study.findings.best is None:
        raise _nothing_fits(plan, options, hook, study)
    bound_s = study.bound_s
    if not stopped and study.findings.best_s > bound_s * (1 + options.gap + 2 * ROUNDING):
        stopped = "time limit" if study.out_of_time else "trial limit" if study.out_of_trials else "effort limit"
    ranked = None
    try:
        if not stopped and options.gap > POLISH_GAP and time.monotonic() < study.deadline:
            budget = Budget(4, 0.2, study.deadline)
            study.findings.record(
                objective.solve(
                    study.findings.best.layout, POLISH_GAP, study.findings.best_s / (1 + POLISH_GAP), budget
                )
            )
        if stopped != "interrupt":
            find_runners_up(study, options.alternatives)
            with quiet():
                ranked = shortlist(study, options.alternatives)
    except KeyboardInterrupt:
        stopped = "interrupt"
    return _result(plan, options, hook, study, ranked or distinct(study)[: 1 + options.alternatives], bound_s, stopped)


@contextmanager
def _helpers(objective: Objective, options: Options) -> Iterator[None]:
    """Further processes that work on the same study."""

    def work(seed: int) -> None:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        LayoutSearch(objective, options, seed=seed).run()

    workers = [
        multiprocessing.get_context("fork").Process(target=work, args=(n,), daemon=True) for n in range(1, options.jobs)
    ]
    for worker in workers:
        worker.start()
    yield
    for worker in workers:  # ending them at once could leave the storage locked
        worker.join()


def _result(
    plan: Plan,
    options: Options,
    hook: Hook | None,
    study: LayoutSearch,
    ranked: list[Solved],
    bound_s: float,
    stopped: Stop | None,
) -> SearchResult:
    objective, notes = study.objective, []
    best, *others = (priced(plan.replace(strategy=s.strategy, id=None, measured=None, meta=None), hook) for s in ranked)
    baseline = None
    try:
        baseline = priced(plan, hook) if plan.strategy else None
    except InputError as error:
        notes.append(f"the input's own strategy cannot be compared: {error}")
    layouts = objective.layouts
    for name in ("tp", "cp"):
        used = {getattr(grid, name) for grid in layouts.dense_grids}
        for value in (value for value in options.space.values.get(name, ()) if value not in used):
            notes.append(
                f"with {name} {value}, {Layouts(objective.scenario, options.space.narrowed({name: value})).refusal()}"
            )
    return SearchResult(
        plan=best,
        alternatives=tuple(others),
        gap=round(study.findings.best_s / min(max(bound_s, 1e-9), study.findings.best_s) - 1, 5),
        layouts=layouts.size(),
        space=options.space,
        candidates=tuple(
            _candidate(study, solved)
            for solved in sorted(study.findings.by_layout.values(), key=lambda s: (s.step_s, s.bound_s))
        ),
        stopped=stopped,
        baseline=baseline,
        per_stage_gain=None if stopped else _per_stage_gain(objective, ranked[0]),
        better_batches=_better_batches(plan.cluster.gpus, plan.job.global_batch),
        notes=tuple(notes),
    )


def _candidate(study: LayoutSearch, solved: Solved) -> Candidate:
    if solved.strategy is None:
        strategy = solved.layout.strategy(study.objective.layouts.gpus)
        if solved.bound_s == math.inf:
            return Candidate(strategy, None, None, None, "too large")
        return Candidate(strategy, None, None, solved.bound_s, "ruled out")
    outcome: Literal["best", "slower"] = (
        "best" if study.findings.best and solved.layout == study.findings.best.layout else "slower"
    )
    return Candidate(
        solved.strategy,
        solved.step_s,
        study.objective.needed_gib(solved.layout, solved.strategy),
        solved.bound_s,
        outcome,
    )


def _per_stage_gain(objective: Objective, best: Solved) -> float | None:
    finest, strategy = objective.layouts.rules.finest_recompute, best.strategy
    if finest == objective.granularity or strategy is None or strategy.pp == 1:
        return None
    layout = best.layout._replace(recompute_modules=())
    if (finer := Objective(objective.layouts, finest)).layouts.module_sets[0]:
        return None
    solved = finer.solve(layout, 0.005, best.step_s / 1.01, Budget(6, 0.3))
    return gain if (gain := best.step_s / solved.step_s - 1) >= 0.01 else None


def _better_batches(gpus: int, batch: int) -> tuple[int, ...]:
    """A prime factor of the device count that the batch lacks can never be data-parallel."""
    lacking = gpus
    while (common := math.gcd(lacking, batch)) > 1:
        lacking //= common
    step = lacking * math.gcd(gpus, batch)
    if step > batch:
        step = lacking
    return tuple(size for size in (batch // step * step, batch // step * step + step) if size and lacking > 1)


def _nothing_fits(plan: Plan, options: Options, hook: Hook | None, study: LayoutSearch) -> PlannerError:
    over_gib, strategy = nearest_miss(study.objective)
    if study.out_of_trials:
        return NothingFitsError(f"no plan that fits was found in {study.trials} trials; allow more with --trials")
    unpinned = Options(options.space.narrowed({"dp": "auto"}), options.per_stage_recompute, gap=10)
    return nothing_fits(plan, over_gib, strategy, lambda other: best_plan(other, unpinned, hook), hook)
