"""A whole search: the study, then the runners-up and the advice that go with its answer."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

from planner.optimize import outlook
from planner.optimize.bounds.ranked import Restriction
from planner.optimize.caution import changes_checkpoints
from planner.optimize.fewer_gpus import on_fewer_gpus
from planner.optimize.objective import Objective, Solved
from planner.optimize.problem import last_resorts, objective_of
from planner.optimize.result import Candidate, OnProgress, Options, SearchResult, Stop
from planner.optimize.study.preference import prefer_the_sure_plan
from planner.optimize.study.runners_up import best_within, distinct, find_runners_up, shortlist, simplified
from planner.optimize.study.search import LayoutSearch
from planner.optimize.without_offload import offload_suggestions
from planner.plan import Plan
from planner.scenarios import priced
from searchspaces.knobs import Choices, job_settings, strategy_settings
from searchspaces.refusal import refusal
from simulator.errors import InputError, NothingFitsError, PlannerError
from simulator.layers.hook import Hook

LAST_RESORT_WORK_S = 2  # to prove that it does not help either would often take far longer


def search(plan: Plan, options: Options, hook: Hook | None = None, progress: OnProgress | None = None) -> SearchResult:
    """The plan's own strategy, if it has one, is only the baseline."""
    with ExitStack() as stack:
        if options.jobs > 1 and options.storage is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            options = replace(options, storage=str(Path(folder, "study.log")))
        study, interrupted = _run_study(plan, options, hook, progress)
        if study.findings.best:
            return _finish(plan, study, interrupted=interrupted)
        if study.out_of_trials:
            raise NothingFitsError(f"no plan that fits was found in {study.trials} trials; allow more with --trials")

        is_proven = study.nothing_fits
        patience_s = math.inf if options.time_limit_s else LAST_RESORT_WORK_S
        for choice in last_resorts(plan, hook):
            offloading = plan.replace(job=plan.job.replace(**job_settings([choice])))
            own_options = replace(options, study=f"{options.study}-{choice.name}")
            with suppress(InputError):  # no layout is legal with it
                other, interrupted = _run_study(offloading, own_options, hook, progress, patience_s)
                if other.findings.best:
                    return _finish(plan, other, (choice,), interrupted=interrupted)
                if other.findings.best is None and not other.nothing_fits:
                    is_proven = False
        raise _nothing_fits(study.objective, options, is_proven=is_proven)


def _run_study(
    plan: Plan, options: Options, hook: Hook | None, progress: OnProgress | None, patience_s: float = math.inf
) -> tuple[LayoutSearch, bool]:
    """The study, and whether Ctrl-C ended it. It gives up if it has no plan after `patience_s` of work."""
    study = LayoutSearch(objective_of(plan, options, hook), options, progress)
    try:
        with ExitStack() as stack:
            if options.jobs > 1:
                from planner.optimize.study.workers import workers

                stack.enter_context(workers(study.objective, options))
            study.run(lambda: study.findings.best is None and study.work_s > patience_s)
    except KeyboardInterrupt:
        if study.findings.best is None:
            raise
        return study, True
    return study, False


def _why_stopped(study: LayoutSearch) -> Stop | None:
    if study.is_proven:
        return None
    if study.out_of_time:
        return "time limit"
    return "trial limit" if study.out_of_trials else "effort limit"


def _finish(given: Plan, study: LayoutSearch, last_resort: Choices = (), *, interrupted: bool) -> SearchResult:
    """Ctrl-C keeps the winner, and whatever else has been found by then."""
    stopped = "interrupt" if interrupted else _why_stopped(study)
    wanted = study.options.alternatives
    bound_s = study.bound_s
    ranked = None
    without_libraries = None
    try:
        if not stopped:
            prefer_the_sure_plan(study)
            bound_s = study.bound_s
        if not interrupted:
            find_runners_up(study, wanted)
            ranked = shortlist(study, wanted)
            ranked[1:] = [simplified(study, solved) for solved in ranked[1:]]
            if any(choice.library for choice in ranked[0].layout.choices):
                without_libraries = best_within(study, Restriction(libraries=False), math.inf)
                without_libraries = without_libraries and simplified(study, without_libraries)
    except KeyboardInterrupt:
        stopped = "interrupt"
        if ranked is None and not study.is_proven:
            study.findings.favourite = None
    ranked = ranked or distinct(study)[: 1 + wanted]

    objective = study.objective
    winner = ranked[0]
    simulated = [objective.plan_of(solved) for solved in ranked]
    measured = _measured_runs(objective)
    plan, choices = min([(simulated[0], winner.layout.choices), *measured], key=lambda pair: _step_s(pair[0]))
    choices = (*choices, *last_resort)
    alternatives = _others(plan, [*simulated, *(run for run, _ in measured)])[:wanted]
    winner_s = objective.without_handicap_s(winner.layout, winner.step_s)
    baseline, notes = _baseline(given, objective.hook)
    result = SearchResult(
        plan=plan,
        alternatives=tuple(alternatives),
        gap=study.gap_of(winner.step_s * _step_s(plan) / winner_s, bound_s),
        layouts=objective.layouts.size,
        space=study.options.space,
        candidates=_candidates(study, winner),
        stopped=stopped,
        baseline=baseline,
        better_batches=outlook.better_batches(given.cluster.gpus, given.job.global_batch),
        notes=(*notes, *_unused_values(objective)),
        choices=tuple(choice.words for choice in choices),
        libraries=tuple(choice.library for choice in choices if choice.library),
        without_libraries=without_libraries and objective.plan_of(without_libraries),
        changes_checkpoints=changes_checkpoints(given, plan.chosen.zero),
        handicaps=objective.caution.handicaps,
        limits_touched=outlook.limits_touched(objective, plan),
    )
    if stopped or plan is not simulated[0]:
        return result
    try:
        resident = offload_suggestions(given, study.options, objective.hook, _step_s(plan), study.deadline)
        return replace(
            result,
            per_stage_gain=outlook.per_stage_gain(objective, winner),
            suggestions=(*resident, *outlook.suggestions(objective, winner)),
            fewer_gpus=on_fewer_gpus(objective, study.options, _step_s(plan), study.deadline),
            reversals=tuple(outlook.reversals(objective, plan, alternatives)),
        )
    except KeyboardInterrupt:
        return replace(result, stopped="interrupt")


def _measured_runs(objective: Objective) -> list[tuple[Plan, Choices]]:
    """Runs of this very job that a calibration keeps count too, even past the safety margin: they did run."""
    pinned = objective.layouts.space.values
    found = []
    for choices in dict.fromkeys([(), *objective.layouts.variants.all]):
        runs = objective.measurements(choices)
        allowed = dict(pinned) | {name: (value,) for name, value in strategy_settings(choices).items()}
        for strategy, _ in runs.finished if runs else ():
            if all(getattr(strategy, name) in values for name, values in allowed.items()):
                plan = priced(objective.job_with(choices).replace(strategy=strategy), objective.hook)
                if not plan.objections:
                    found.append((plan, choices))
    return found


def _others(winner: Plan, plans: list[Plan]) -> list[Plan]:
    """Each once, the fastest first."""
    by_identity: dict[object, Plan] = {}
    for plan in (winner, *plans):
        by_identity.setdefault((plan.job, plan.strategy), plan)
    _, *others = by_identity.values()
    return sorted(others, key=_step_s)


def _step_s(plan: Plan) -> float:
    assert plan.predicted
    return plan.predicted.step_time_s


def _baseline(given: Plan, hook: Hook | None) -> tuple[Plan | None, list[str]]:
    try:
        return priced(given, hook) if given.strategy else None, []
    except InputError as error:
        return None, [f"the input's own strategy cannot be compared: {error}"]


def _unused_values(objective: Objective) -> Iterator[str]:
    """A listed TP or CP degree that no layout has, with the reason."""
    layouts = objective.layouts
    for name in ("tp", "cp"):
        used = {getattr(grid, name) for grid in layouts.dense_grids}
        for value in layouts.space.values.get(name, ()):
            if value not in used:
                yield f"with {name} {value}, {refusal(layouts.scenario, layouts.space.narrowed({name: value}))}"


def _candidates(study: LayoutSearch, winner: Solved) -> tuple[Candidate, ...]:
    """The winner first, then by time."""
    objective = study.objective
    others = [solved for solved in study.findings.by_layout.values() if solved.layout != winner.layout]
    candidates = []
    for solved in [winner, *sorted(others, key=lambda some: (some.step_s, some.bound_s))]:
        job = objective.job_with(solved.layout.choices).job
        strategy = solved.strategy or solved.layout.strategy(objective.layouts.gpus)
        bound_s = objective.without_handicap_s(solved.layout, solved.bound_s)
        if solved.strategy:
            step_s = objective.without_handicap_s(solved.layout, solved.step_s)
            candidate = Candidate(strategy, step_s, objective.needed_gib(solved), bound_s, "slower", job)
            candidates.append(candidate._replace(outcome="best") if solved is winner else candidate)
        elif bound_s == math.inf:
            candidates.append(Candidate(strategy, None, None, None, "too large", job))
        else:
            candidates.append(Candidate(strategy, None, None, bound_s, "ruled out", job))
    return tuple(candidates)


def _nothing_fits(objective: Objective, options: Options, *, is_proven: bool) -> PlannerError:
    from planner.optimize.nearest import nearest_miss
    from planner.optimize.nothing_fits import nothing_fits

    return nothing_fits(nearest_miss(objective), options, objective.hook, is_proven=is_proven)
