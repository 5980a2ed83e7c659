"""The smallest changes that make a plan safe. It prices a few hundred neighbours of the plan, and needs no solver.

Single changes come first, then pairs of those that fall short alone, then a greedy chain of any length. Changes to the
numerics or the job are combined with the others only when nothing harmless will do.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

from planner.frameworks.export import job_refusals
from planner.optimize.savers import STATE_OFFLOADS, Alters, with_savers
from planner.plan import Plan
from planner.questions.least_state import least_state_gib
from planner.questions.remedies import ALTERING, MORE_GPUS, OFFLOADS, PLAIN, Remedy, changed, within_rules
from planner.scenarios import scenario_of
from searchspaces.rules import objections
from simulator.errors import InputError
from simulator.layers.counts import count_parameters
from simulator.layers.hook import Hook
from simulator.schedules import stages_by_rank
from simulator.soundness import checked_strategy
from simulator.spec import Cluster, Job
from simulator.step.estimate import predict
from simulator.step.prediction import Prediction

if TYPE_CHECKING:
    from planner.measurements import Measurements

MOST_SHOWN = 5  # of those that alter nothing
SLOWEST_SHOWN = 1.5  # times the fastest of them
MOST_STEPS = 24  # of a chain of changes, or of moved layers
LEAST_SAVING_GIB = 0.01
# Work is counted in priced plans, not timed, so that the advice does not depend on the machine's load.
SINGLES_WORK = 2000
PAIRS_WORK = 500
CHAIN_WORK = 900
PIPELINE_SIZE_OF_ONE_PLAN = 128  # stages x ranks that take as long to price as the rest of a plan
DEVICES_WEIGHT = 1.5  # against time, since devices are the hardest to come by
LEAST_STEP_COST = 0.05  # every step of a chain counts as this much dearer, so that a chain has few


class Fix(NamedTuple):
    """A legal, priced plan, and the kinds of change that led to it."""

    plan: Plan
    predicted: Prediction
    remedies: tuple[Remedy, ...] = ()

    @property
    def overs_gib(self) -> list[float]:
        """How far each rank is from being safe."""
        capacity_gib = self.predicted.capacity_gib
        return [rank.needed_gib + rank.margin_gib - capacity_gib for rank in self.predicted.memory_by_rank]

    @property
    def over_gib(self) -> float:
        return max(self.overs_gib)

    @property
    def dearest(self) -> Remedy | None:
        """Of its changes to the numerics or the job."""
        return next((remedy for remedy in reversed(ALTERING) if remedy in self.remedies), None)

    @property
    def alters(self) -> Alters:
        return self.dearest.alters if self.dearest else "nothing"


Tried = Mapping[Remedy, list[Fix]]  # the legal variants of each remedy
MOVE_LAYERS = Remedy("layers_per_stage", lambda plan: iter(()))  # its variants depend on their prices
WITHIN_RULES = Remedy("rules", lambda plan: iter([within_rules(plan)]))
_PLAIN = (*PLAIN, MOVE_LAYERS)


def advise(plan: Plan, hook: Hook | None = None, accepts: Callable[[Plan], bool] = lambda plan: True) -> list[Fix]:
    """For a priced plan that is not safe. Those that alter nothing come first; then fewer changes; then less time.

    `accepts` may rule out plans that the framework's rules allow.
    """
    assert plan.predicted
    adviser = _Adviser(hook, accepts, count_parameters(plan.model, hook).parameters)
    start = Fix(plan, plan.predicted)
    if objections(scenario_of(plan, hook), plan.chosen) and (legal := adviser.tried(start, WITHIN_RULES)):
        start = legal[0]
        if start.predicted.safe:
            return [start]

    singles = {remedy: adviser.tried(start, remedy) for remedy in (*ALTERING, *_PLAIN)}
    found = [fix for tried in singles.values() if (fix := _fastest_safe(tried))]
    short = {remedy: tried for remedy, tried in singles.items() if not _fastest_safe(tried)}
    if len(_harmless(found)) < MOST_SHOWN:
        found += adviser.pairs(start, short, [remedy for remedy in short if remedy in _PLAIN])
    if not _harmless(found):
        found += adviser.chain(start, _PLAIN)
    if not _harmless(found):
        found += adviser.pairs(start, short, [remedy for remedy in short if remedy in ALTERING])
        for remedy in ALTERING:
            if not any(fix.dearest is remedy for fix in found):
                found += adviser.together(start, remedy, short[remedy])
    return _shortlist(found)


def _harmless(fixes: Sequence[Fix]) -> list[Fix]:
    return [fix for fix in fixes if fix.alters == "nothing"]


def _fastest_safe(tried: Sequence[Fix]) -> Fix | None:
    return min((fix for fix in tried if fix.predicted.safe), key=lambda fix: fix.predicted.step_time_s, default=None)


def _shortlist(found: list[Fix]) -> list[Fix]:
    distinct = {(fix.plan.strategy, fix.plan.job, fix.plan.cluster.gpus): fix for fix in reversed(found)}
    ranked = sorted(distinct.values(), key=lambda fix: (len(fix.remedies), fix.predicted.step_time_s))
    harmless = _harmless(ranked)
    if fastest := _fastest_safe(harmless):
        slowest_s = SLOWEST_SHOWN * fastest.predicted.step_time_s
        harmless = [fix for fix in harmless if fix.predicted.step_time_s <= slowest_s][:MOST_SHOWN]
    # One for each way of altering the job, so that none crowds out the rest.
    best_of = {fix.dearest: fix for fix in reversed(ranked)}
    others = [best_of[remedy] for remedy in ALTERING if remedy in best_of]
    return harmless + sorted(others, key=lambda fix: fix.alters == "job")


class _Adviser:
    def __init__(self, hook: Hook | None, accepts: Callable[[Plan], bool], parameters: int) -> None:
        self.hook = hook
        self.accepts = accepts
        self.parameters = parameters
        self.work_left = float(SINGLES_WORK)
        self._measurements: dict[tuple[Job, Cluster], Measurements] = {}

    def may_fit(self, base: Fix, remedies: Sequence[Remedy] = ()) -> bool:
        """False if the state overflows however it is sharded, even with any offloading among `remedies`."""
        plans = [base.plan]
        names = {remedy.name for remedy in remedies}
        if offloads := [saver for saver in STATE_OFFLOADS if saver.name in names]:
            refused = set(job_refusals(scenario_of(base.plan, self.hook)))
            offloading = (with_savers(base.plan, [saver]) for saver in offloads)
            plans += [plan for plan in offloading if refused.issuperset(job_refusals(scenario_of(plan, self.hook)))]
        least_gib = min(least_state_gib(scenario_of(plan, self.hook), self.parameters) for plan in plans)
        return least_gib <= base.predicted.capacity_gib

    def price(self, base: Fix, remedy: Remedy, plan: Plan) -> Fix | None:
        """None if the plan is illegal, or the work is spent."""
        if self.work_left <= 0:
            return None
        try:
            scenario = scenario_of(plan, self.hook)
            plan = plan.replace(strategy=checked_strategy(scenario, plan.chosen))
            if objections(scenario, plan.chosen) or not self.accepts(plan):
                return None
            self.work_left -= 1 + plan.chosen.stages * plan.chosen.pp / PIPELINE_SIZE_OF_ONE_PLAN
            predicted = self._corrected(plan, predict(scenario, plan.chosen))
        except InputError:
            return None
        remedies = tuple(dict.fromkeys((*base.remedies, remedy)))
        return Fix(plan.replace(predicted=predicted, objections=()), predicted, remedies)

    def _corrected(self, plan: Plan, predicted: Prediction) -> Prediction:
        """By the runs that a calibration keeps, as the plan to be fixed is, and as `estimate` would give it."""
        if not (plan.calibration and plan.calibration.jobs):
            return predicted
        from planner.measurements import Measurements  # NumPy is slow to import

        key = (plan.job, plan.cluster)
        if key not in self._measurements:
            self._measurements[key] = Measurements.of(plan, self.hook)
        return self._measurements[key].corrected(plan.chosen, predicted)

    def tried(self, base: Fix, remedy: Remedy) -> list[Fix]:
        """The legal variants that had to be priced to find the remedy's best, mildest first."""
        if remedy is MOVE_LAYERS:
            return self._moved_layers(base)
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
        """The mildest variant that is safe or, if none is, the strongest."""
        plans = list(remedy.variants(base.plan))
        strongest = self.price(base, remedy, plans[-1]) if plans else None
        if strongest is None:
            return []
        if not strongest.predicted.safe:
            return [strongest]
        safe = [strongest]

        def is_safe(plan: Plan) -> bool:
            fix = self.price(base, remedy, plan)
            if fix is None or not fix.predicted.safe:
                return False
            safe.append(fix)
            return True

        bisect_left(plans, True, hi=len(plans) - 1, key=is_safe)
        return [safe[-1]]

    def _moved_layers(self, base: Fix) -> list[Fix]:
        """Move one layer at a time from the fullest rank to one with room, while that helps."""
        moved = base
        for _ in range(MOST_STEPS):
            if moved.predicted.safe or not (options := list(self._single_moves(moved))):
                break
            moved = min(options, key=lambda fix: (max(fix.over_gib, 0), fix.predicted.step_time_s))
        return [] if moved is base else [moved]

    def _single_moves(self, base: Fix) -> Iterator[Fix]:
        """To either of the two emptiest ranks, if that leaves the ranks more even."""
        strategy = base.plan.chosen
        overs_gib = base.overs_gib
        sizes = strategy.layers_per_stage or ()
        stages = stages_by_rank(strategy.schedule, strategy.pp, strategy.vpp)
        *others, fullest = sorted(range(strategy.pp), key=lambda rank: overs_gib[rank])
        source = max(stages[fullest], key=lambda stage: sizes[stage])
        if not others or not sizes[source] or overs_gib[others[0]] > 0:
            return
        for rank in others[:2]:
            # The last stage is the last choice, as it holds the head.
            target = min(stages[rank], key=lambda stage: (stage == strategy.stages - 1, sizes[stage]))
            moved = list(sizes)
            moved[source] -= 1
            moved[target] += 1
            fix = self.price(base, MOVE_LAYERS, changed(base.plan, layers_per_stage=tuple(moved)))
            if fix and sorted(fix.overs_gib, reverse=True) < sorted(overs_gib, reverse=True):
                yield fix

    def pairs(self, start: Fix, short: Tried, firsts: Sequence[Remedy]) -> list[Fix]:
        """One of `firsts` and a later, harmless change, where each falls short alone."""
        self.work_left = PAIRS_WORK
        remedies = list(short)
        found = []
        for first in firsts:
            bases = [base for base in _helpful(start, short[first]) if self.may_fit(base)]
            for second in remedies[remedies.index(first) + 1 :]:
                # A change that is illegal alone may become legal; one that saves nothing stays useless.
                saves_nothing = short[second] and not _helpful(start, short[second])
                if second.alters != "nothing" or saves_nothing:
                    continue
                fixes = (_fastest_safe(self.tried(base, second)) for base in bases)
                if fix := next(filter(None, fixes), None):
                    found.append(fix)
        return found

    def together(self, start: Fix, remedy: Remedy, tried: Sequence[Fix]) -> list[Fix]:
        """An altering change with harmless ones or, failing that, with offloading too."""
        if remedy is MORE_GPUS:
            return self.chain(start, [remedy, *_PLAIN])
        helpful = _helpful(start, tried)
        if not helpful:
            return []
        cheaper_offloads = [other for other in OFFLOADS if ALTERING.index(other) < ALTERING.index(remedy)]
        found = self.chain(helpful[0], _PLAIN)
        if not found and cheaper_offloads:
            return self.chain(helpful[0], [*cheaper_offloads, *_PLAIN])
        return found

    def chain(self, base: Fix, remedies: Sequence[Remedy]) -> list[Fix]:
        """Keep taking the step that saves the most memory for its cost, until the plan is safe."""
        self.work_left = CHAIN_WORK
        if MORE_GPUS in remedies:
            base = self._with_enough_gpus(base)
        elif not self.may_fit(base, remedies):
            return []
        for _ in range(MOST_STEPS):
            steps = [fix for remedy in remedies for fix in _helpful(base, self.tried(base, remedy))]
            if safe := [fix for fix in steps if fix.predicted.safe]:
                return [min(safe, key=_cost)]
            if not steps:
                break
            base = _best_value(base, steps)
        return []

    def _with_enough_gpus(self, base: Fix) -> Fix:
        """Twice the replicas, until the state could fit. Until then no other change is worth pricing."""
        while not self.may_fit(base):
            doubled = next(MORE_GPUS.variants(base.plan), None)
            larger = doubled and self.price(base, MORE_GPUS, doubled)
            if not larger:
                break
            base = larger
        return base


def _helpful(base: Fix, tried: Sequence[Fix]) -> list[Fix]:
    return [fix for fix in tried if fix.over_gib < base.over_gib - LEAST_SAVING_GIB]


def _cost(fix: Fix) -> float:
    """The logarithm of a step's device time."""
    return math.log(fix.predicted.step_time_s) + DEVICES_WEIGHT * math.log(fix.plan.cluster.gpus)


def _best_value(base: Fix, steps: Sequence[Fix]) -> Fix:
    def saved_for_its_cost(fix: Fix) -> float:
        added_cost = max(_cost(fix) - _cost(base), 0) + LEAST_STEP_COST
        return (base.over_gib - fix.over_gib) / added_cost

    return max(steps, key=saved_for_its_cost)
