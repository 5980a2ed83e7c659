"""One of the many searches behind a bigger question: only its winner, and no advice."""

from typing import Literal, NamedTuple

from planner.optimize.nearest import nearest_miss, require_a_legal_layout
from planner.optimize.problem import objective_of
from planner.optimize.result import Options
from planner.optimize.study.preference import prefer_the_sure_plan
from planner.optimize.study.search import LayoutSearch
from planner.optimize.study.storage import quiet
from planner.plan import Plan
from planner.scenarios import priced
from simulator.errors import InputError
from simulator.layers.hook import Hook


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
    with quiet():
        search = LayoutSearch(objective, options)
        search.run()
        if search.is_proven and options.gap <= Options.gap:
            prefer_the_sure_plan(search)
    if answer := search.findings.answer:
        return Winner("fits", objective.plan_of(answer), search.gap_of(answer.step_s))
    if search.out_of_trials:
        return Winner("not searched", reason=f"no plan that fits was found in {search.trials} trials")
    miss = nearest_miss(objective)
    return Winner("too large", priced(miss.plan, hook), over_gib=max(miss.over_gib, 0.0))


def best_plan(plan: Plan, options: Options, hook: Hook | None = None) -> Plan | None:
    """The fastest plan, or None if nothing fits. An InputError says that no layout is legal."""
    objective = objective_of(plan, options, hook)
    with quiet():
        search = LayoutSearch(objective, options)
        search.run()
    if search.findings.best is None:
        require_a_legal_layout(objective)
        return None
    return objective.plan_of(search.findings.best)
