"""One of the many searches behind a bigger question: only its winner, and no advice."""

from typing import Literal, NamedTuple

from planner.optimize.nearest import nearest_miss
from planner.optimize.result import Options
from planner.optimize.run import objective_of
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
        nearest_miss(objective, examine=0)
    except InputError as error:
        return Winner("illegal", reason=str(error))
    with quiet():
        study = LayoutSearch(objective, options)
        study.run()
    bare = plan.replace(id=None, measured=None, meta=None)
    if study.findings.best:
        gap = round(study.findings.best_s / max(study.bound_s, 1e-9) - 1, 5)
        return Winner("fits", priced(bare.replace(strategy=study.findings.best.strategy), hook), gap)
    if study.out_of_trials:
        return Winner("not searched", reason=f"no plan that fits was found in {study.trials} trials")
    over_gib, strategy = nearest_miss(objective)
    return Winner("too large", priced(bare.replace(strategy=strategy), hook), over_gib=max(over_gib, 0.0))
