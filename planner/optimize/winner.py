"""One of the many searches behind a bigger question: only its winner, and no advice."""

import math
from typing import Literal, NamedTuple

from planner.optimize.nearest import nearest_miss, require_a_legal_layout
from planner.optimize.problem import objective_of
from planner.optimize.result import Options
from planner.optimize.study.preference import prefer_the_sure_plan
from planner.optimize.study.search import LayoutSearch
from planner.plan import Plan
from planner.scenarios import priced
from simulator.errors import InputError
from simulator.layers.hook import Hook

GAVE_UP = "no plan that fits was found within the search's limit of effort; --time-limit SECONDS lifts it"


class Winner(NamedTuple):
    outcome: Literal["fits", "too large", "illegal", "not searched"]
    plan: Plan | None = None  # the fastest that fits or, if it is too large, the one that comes nearest
    gap: float | None = None
    over_gib: float | None = None  # with the safety margin
    reason: str | None = None  # the rule that makes it illegal


def find_winner(plan: Plan, options: Options, hook: Hook | None) -> Winner:
    try:
        objective = objective_of(plan, options, hook)
        require_a_legal_layout(objective)
    except InputError as error:
        return Winner("illegal", reason=str(error))
    search = LayoutSearch(objective, options)
    search.run()
    if search.is_proven and options.gap <= Options.gap:
        prefer_the_sure_plan(search)
    if answer := search.findings.answer:
        return Winner("fits", objective.plan_of(answer), search.gap_of(answer.step_s))
    if search.out_of_trials:
        return Winner("not searched", reason=f"no plan that fits was found in {search.trials} trials")
    if not search.nothing_fits:
        return Winner("not searched", reason=GAVE_UP)
    miss = nearest_miss(objective)
    return Winner("too large", priced(miss.plan, hook), over_gib=max(miss.over_gib, 0.0))


class Attempt(NamedTuple):
    plan: Plan | None
    gave_up: bool  # it has no plan, and no proof that there is none
    work_s: float


def best_plan(plan: Plan, options: Options, hook: Hook | None = None, most_work_s: float = math.inf) -> Attempt:
    """The fastest plan that is found with so much work. An InputError says that no layout is legal."""
    objective = objective_of(plan, options, hook)
    search = LayoutSearch(objective, options)
    search.run(lambda: search.work_s > most_work_s)
    if search.findings.best is None:
        require_a_legal_layout(objective)
        return Attempt(None, gave_up=not search.nothing_fits, work_s=search.work_s)
    return Attempt(objective.plan_of(search.findings.best), gave_up=False, work_s=search.work_s)
