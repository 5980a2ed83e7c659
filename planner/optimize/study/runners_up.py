"""Good plans that differ from the winner. None of them carries a proof."""

import time
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

from planner.optimize.balance.balancer import Budget
from planner.optimize.bounds.ranked import Restriction
from planner.optimize.objective import Solved
from planner.optimize.study.preference import with_a_choice_less
from planner.optimize.study.search import LayoutSearch
from searchspaces.layout import Layout
from searchspaces.layouts import Layouts

# For each runner-up wanted: the nodes of the frontier to expand, and the layouts to balance.
EXPANSIONS = 50
TRIES = 3
TRIES_A_SIGNATURE = 2
CHEAP_TRIES = 20  # more, that end at once because no split fits or comes near the bound
CHEAP_WORK_S = 0.003
NEAR_THE_WINNER = 1.03  # a plan within this factor of the winner needs no improving
NEAR_ITS_BOUND = 1.06  # the balancer looks only within this factor of a layout's bound
GOOD_FOR_ITS_BOUND = 1.1
WORTH_A_CHOICE = 1.01
ROUGH_GAP = 0.02
ROUGH_BUDGET = Budget(rounds=2, solver_s=0.05, replays=3, solves_after_listing=False)
# A search of a part of the space, such as the plans that need no further library.
ASIDE_GAP = 0.03
ASIDE_TRIES = 24
ASIDE_EXPANSIONS = 1000
SLOWEST_PLAIN = 2  # times the winner
FSDP_ALONE = {"tp": 1, "pp": 1, "cp": 1}


class Signature(NamedTuple):
    """What makes a plan a different one to its user."""

    tp: int
    cp: int
    ep: int
    pp: int
    zero: int

    @classmethod
    def of(cls, layout: Layout) -> "Signature":
        dense, experts = layout.grid
        return cls(dense.tp, dense.cp, experts.ep, layout.sharding.pp, layout.sharding.zero)


def distinct(search: LayoutSearch) -> list[Solved]:
    """The winner, then the fastest plan found for each other signature, fastest first."""
    winner = search.findings.answer
    assert winner
    fastest = {Signature.of(winner.layout): winner}
    for solved in sorted(search.findings.by_layout.values(), key=lambda some: some.step_s):
        if solved.strategy:
            fastest.setdefault(Signature.of(solved.layout), solved)
    return list(fastest.values())


def find_runners_up(search: LayoutSearch, wanted: int) -> None:
    """Follows the frontier a little further, and balances the best-bound layouts of other signatures, roughly."""
    near_s = NEAR_THE_WINNER * search.findings.best_s
    settled = {Signature.of(solved.layout) for solved in distinct(search) if solved.step_s < near_s}
    tries = Counter[Signature]()

    def is_wanted(layout: Layout) -> bool:
        signature = Signature.of(layout)
        return signature not in settled and tries[signature] < TRIES_A_SIGNATURE

    def next_leaves() -> Iterator[tuple[float, Layout]]:
        """In order while the expansions last, then those that were met on the way."""
        frontier = search.frontier
        limit = frontier.expanded + EXPANSIONS * wanted
        while layout := frontier.peek(float("inf"), search.deadline, limit - frontier.expanded, is_wanted):
            bound_s = frontier.first_bound_s
            frontier.pass_over()
            yield bound_s, layout
        yield from (leaf for leaf in frontier.leaves() if is_wanted(leaf[1]))

    leaves = next_leaves()
    cheap_tries = 0
    while len(settled) <= wanted and tries.total() < TRIES * wanted and time.monotonic() < search.deadline:
        if (leaf := next(leaves, None)) is None:
            break
        bound_s, layout = leaf
        work_before_s = search.objective.work_s
        solved = search.objective.solve(layout, ROUGH_GAP, NEAR_ITS_BOUND * bound_s, ROUGH_BUDGET)
        search.findings.record(solved)
        if search.objective.work_s - work_before_s < CHEAP_WORK_S and cheap_tries < CHEAP_TRIES * wanted:
            cheap_tries += 1
        else:
            tries[Signature.of(layout)] += 1
        if solved.step_s < GOOD_FOR_ITS_BOUND * bound_s:
            settled.add(Signature.of(layout))
    search.frontier.restore()


def shortlist(search: LayoutSearch, wanted: int) -> list[Solved]:
    """The winner and the runners-up. The plain alternative takes the last place, if it has not earned a better one."""
    plain = Restriction(_plain_pins(search.objective.layouts))
    shown = distinct(search)[: 1 + wanted]
    if wanted < 2 or not plain.pins or any(plain.allows(solved.layout) for solved in shown):
        return shown
    found = best_within(search, plain, SLOWEST_PLAIN * search.findings.best_s)
    shown = distinct(search)[: 1 + wanted]
    if found is None or any(plain.allows(solved.layout) for solved in shown):
        return shown
    return [*shown[:wanted], found]


def simplified(search: LayoutSearch, solved: Solved) -> Solved:
    """Without the choices that gain it next to nothing."""
    for layout in with_a_choice_less(search, solved.layout):
        simpler = search.objective.solve(layout, ROUGH_GAP / 4, WORTH_A_CHOICE * solved.step_s, ROUGH_BUDGET)
        if simpler.step_s <= WORTH_A_CHOICE * solved.step_s:
            search.findings.record(simpler)
            return simplified(search, simpler)
    return solved


def best_within(search: LayoutSearch, restriction: Restriction, cutoff_s: float) -> Solved | None:
    """A short branch and bound over a part of the space. It reuses the bounds that the search has worked out."""
    findings = search.findings
    frontier = search.frontier.within(restriction)

    def best() -> Solved | None:
        found = [some for some in findings.by_layout.values() if restriction.allows(some.layout)]
        return min((some for some in found if some.step_s < cutoff_s), key=lambda some: some.step_s, default=None)

    def target_s() -> float:
        return solved.step_s / (1 + ASIDE_GAP) if (solved := best()) else cutoff_s

    for _ in range(ASIDE_TRIES):
        layout = frontier.peek(target_s(), search.deadline, ASIDE_EXPANSIONS - frontier.expanded)
        if layout is None:
            break
        findings.record(search.objective.solve(layout, ROUGH_GAP, target_s(), ROUGH_BUDGET))
        frontier.pop()
    if frontier.expanded >= ASIDE_EXPANSIONS:  # then the best that were met will have to do
        for bound_s, layout in frontier.leaves()[:TRIES]:
            if bound_s < target_s():
                findings.record(search.objective.solve(layout, ROUGH_GAP, target_s(), ROUGH_BUDGET))
    return best()


def _plain_pins(layouts: Layouts) -> dict[str, int]:
    """What the framework's users try first, if the space leaves it open."""
    has_3d_parallelism = {"pp", "tp"} <= set(layouts.rules.degrees) and 1 in layouts.rules.zeros
    pins = {"zero": 1} if has_3d_parallelism else FSDP_ALONE
    return {} if pins.keys() & layouts.space.values.keys() else pins
