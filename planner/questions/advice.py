"""The smallest changes that make a plan safe. It prices a few hundred neighbours of the plan, and needs no solver."""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from planner.plan import Plan
from planner.questions.remedies import MORE_GPUS, REMEDIES, Alters, Remedy, changed, within_rules
from planner.scenarios import scenario_of
from searchspaces.rules import objections
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.schedules import stages_by_rank
from simulator.soundness import settle
from simulator.step.estimate import predict
from simulator.step.prediction import Prediction

MOST_SHOWN = 5  # of those that alter nothing
SLOWEST_SHOWN = 1.5  # times the fastest of them
MOST_STEPS = 24  # of a longer chain of changes, or of moved layers
# Work is counted, not timed, so that the advice does not depend on the machine's load.
PAIRS_WORK, CHAIN_WORK, SINGLES_WORK = 500, 900, 2000
LEAST_SAVING_GIB = 0.01


class Fix(NamedTuple):
    """A legal, priced plan, and the kinds of change that led to it."""

    plan: Plan
    predicted: Prediction
    remedies: tuple[Remedy, ...] = ()

    @property
    def overs_gib(self) -> list[float]:
        """How far each rank is from being safe."""
        p = self.predicted
        return [rank.needed_gib + rank.margin_gib - p.capacity_gib for rank in p.memory_by_rank]

    @property
    def over_gib(self) -> float:
        return max(self.overs_gib)

    @property
    def alters(self) -> Alters:
        kinds = {remedy.alters for remedy in self.remedies}
        return "job" if "job" in kinds else "numerics" if "numerics" in kinds else "nothing"


MOVE_LAYERS = Remedy("layers_per_stage", lambda plan: iter(()))  # its variants depend on their prices
WITHIN_RULES = Remedy("rules", lambda plan: iter([within_rules(plan)]))


def advise(plan: Plan, hook: Hook | None = None, accepts: Callable[[Plan], bool] = lambda plan: True) -> list[Fix]:
    """For a priced plan that is not safe. Those that alter nothing come first; then fewer changes; then less time.

    `accepts` may rule out plans that the framework's rules allow.
    """
    assert plan.predicted
    adviser, start = _Adviser(hook, accepts), Fix(plan, plan.predicted)
    if objections(scenario_of(plan, hook), plan.chosen) and (legal := adviser.tried(start, WITHIN_RULES)):
        start = legal[0]
        if start.predicted.safe:
            return [start]
    remedies = [*REMEDIES, MOVE_LAYERS]
    plain = [remedy for remedy in remedies if remedy.alters == "nothing"]
    singles = {remedy: adviser.tried(start, remedy) for remedy in remedies}
    found = [fix for tried in singles.values() if (fix := _fastest_safe(tried))]
    short = {remedy: tried for remedy, tried in singles.items() if not _fastest_safe(tried)}
    if sum(fix.alters == "nothing" for fix in found) < MOST_SHOWN:
        found += adviser.pairs(start, {remedy: tried for remedy, tried in short.items() if remedy in plain})
    if not any(fix.alters == "nothing" for fix in found):
        found += adviser.chain(start, plain)
    if not any(fix.alters == "nothing" for fix in found):
        found += adviser.pairs(start, short, altering=True)
        for remedy in REMEDIES:
            if remedy.alters == "nothing" or any(remedy in fix.remedies for fix in found):
                continue
            if remedy is MORE_GPUS:
                found += adviser.chain(start, [remedy, *plain])
            elif bases := _helpful(start, short[remedy]):
                found += adviser.chain(bases[0], plain)
    return _shortlist(found)


def _fastest_safe(tried: Sequence[Fix]) -> Fix | None:
    return min((fix for fix in tried if fix.predicted.safe), key=lambda fix: fix.predicted.step_time_s, default=None)


def _shortlist(found: list[Fix]) -> list[Fix]:
    distinct = {(fix.plan.strategy, fix.plan.job, fix.plan.cluster.gpus): fix for fix in reversed(found)}
    ranked = sorted(distinct.values(), key=lambda fix: (len(fix.remedies), fix.predicted.step_time_s))
    plain = [fix for fix in ranked if fix.alters == "nothing"]
    if fastest := _fastest_safe(plain):
        slowest_s = SLOWEST_SHOWN * fastest.predicted.step_time_s
        plain = [fix for fix in plain if fix.predicted.step_time_s <= slowest_s][:MOST_SHOWN]
    # One for each way of altering the job, so that none crowds out the rest.
    others: dict[Remedy, Fix] = {}
    for fix in ranked:
        if len(altering := [remedy for remedy in fix.remedies if remedy.alters != "nothing"]) == 1:
            others.setdefault(altering[0], fix)
    return plain + sorted(others.values(), key=lambda fix: (fix.alters == "job", MORE_GPUS not in fix.remedies))


class _Adviser:
    def __init__(self, hook: Hook | None, accepts: Callable[[Plan], bool]) -> None:
        self.hook, self.accepts, self.work = hook, accepts, float(SINGLES_WORK)

    def price(self, base: Fix, remedy: Remedy, plan: Plan) -> Fix | None:
        """None if the plan is illegal, or the work is spent."""
        if self.work <= 0:
            return None
        try:
            scenario = scenario_of(plan, self.hook)
            plan = plan.replace(strategy=settle(scenario, plan.chosen))
            if objections(scenario, plan.chosen) or not self.accepts(plan):
                return None
            self.work -= 1 + plan.chosen.stages * plan.chosen.pp / 128
            predicted = predict(scenario, plan.chosen)
        except InputError:
            return None
        remedies = tuple(dict.fromkeys((*base.remedies, remedy)))
        return Fix(plan.replace(predicted=predicted, objections=()), predicted, remedies)

    def tried(self, base: Fix, remedy: Remedy) -> list[Fix]:
        """The legal variants that had to be priced to find the remedy's best, mildest first."""
        if remedy is MOVE_LAYERS:
            return list(self._moved_layers(base))[-1:]
        if remedy.pick == "fewest":
            return self._fewest(base, remedy)
        tried = []
        for plan in remedy.variants(base.plan):
            if fix := self.price(base, remedy, plan):
                tried.append(fix)
                if fix.predicted.safe and remedy.pick == "mildest":
                    break
        return tried

    def _fewest(self, base: Fix, remedy: Remedy) -> list[Fix]:
        plans = list(remedy.variants(base.plan))
        best = [fix for plan in plans[-1:] if (fix := self.price(base, remedy, plan))]

        def is_safe(plan: Plan) -> bool:
            if (fix := self.price(base, remedy, plan)) and fix.predicted.safe:
                best[0] = fix
            return best[0] is fix

        if _fastest_safe(best):
            bisect_left(plans, True, hi=len(plans) - 1, key=is_safe)
        return best

    def _moved_layers(self, base: Fix) -> Iterator[Fix]:
        """Move one layer at a time from the fullest rank to an empty one, while that helps."""
        s = base.plan.chosen
        stages = stages_by_rank(s.schedule, s.pp, s.vpp)
        for _ in range(MOST_STEPS * (s.pp > 1)):
            overs, sizes = base.overs_gib, list(base.plan.chosen.layers_per_stage or ())
            *others, fullest = sorted(range(s.pp), key=overs.__getitem__)
            source = max(stages[fullest], key=sizes.__getitem__)
            if base.predicted.safe or not sizes[source] or overs[others[0]] > 0:
                return
            options = []
            for rank in others[:2]:
                target = min(stages[rank], key=lambda stage: (stage == s.stages - 1, sizes[stage]))
                moved = tuple(size - (stage == source) + (stage == target) for stage, size in enumerate(sizes))
                fix = self.price(base, MOVE_LAYERS, changed(base.plan, layers_per_stage=moved))
                if fix and sorted(fix.overs_gib, reverse=True) < sorted(overs, reverse=True):
                    options.append(fix)
            if not options:
                return
            yield (base := min(options, key=lambda fix: (max(fix.over_gib, 0), fix.predicted.step_time_s)))

    def pairs(self, start: Fix, short: dict[Remedy, list[Fix]], *, altering: bool = False) -> list[Fix]:
        """Two changes that each fall short alone. With `altering`, the first alters numerics or the job."""
        self.work, found, remedies = PAIRS_WORK, [], list(short)
        for index, first in enumerate(remedies):
            if altering == (first.alters == "nothing"):
                continue
            for second in (remedy for remedy in remedies[index + 1 :] if remedy.alters == "nothing"):
                # A change that is illegal alone may become legal; one that saves nothing stays useless.
                if short[second] and not _helpful(start, short[second]):
                    continue
                bases = _helpful(start, short[first])
                fixes = (_fastest_safe(self.tried(base, second)) for base in bases)
                if fix := next(filter(None, fixes), None):
                    found.append(fix)
        return found

    def chain(self, base: Fix, remedies: Sequence[Remedy]) -> list[Fix]:
        """Keep taking the step that saves the most memory for its cost, until the plan is safe."""
        self.work = CHAIN_WORK
        for _ in range(MOST_STEPS):
            steps = [fix for remedy in remedies for fix in _helpful(base, self.tried(base, remedy))]
            if fix := min((fix for fix in steps if fix.predicted.safe), key=_cost, default=None):
                return [fix]
            if not steps:
                break
            base = _best_value(base, steps)
        return []


def _helpful(base: Fix, tried: Sequence[Fix]) -> list[Fix]:
    return [fix for fix in tried if fix.over_gib < base.over_gib - LEAST_SAVING_GIB]


def _cost(fix: Fix) -> float:
    """The logarithm of a step's device time, with devices weighed more, as they are the hardest to come by."""
    return math.log(fix.predicted.step_time_s) + 1.5 * math.log(fix.plan.cluster.gpus)


def _best_value(base: Fix, steps: Sequence[Fix]) -> Fix:
    # Every step counts as at least 5% dearer, so that a chain has few of them.
    return max(steps, key=lambda fix: (base.over_gib - fix.over_gib) / (max(_cost(fix) - _cost(base), 0) + 0.05))
