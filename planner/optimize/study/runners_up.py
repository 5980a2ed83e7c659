"""Good plans that differ from the winner. None of them carries a proof."""

import time
from collections import Counter
from typing import NamedTuple

from planner.optimize.balance.balancer import Budget
from planner.optimize.objective import Objective, Solved
from planner.optimize.result import Options
from planner.optimize.study.search import LayoutSearch
from searchspaces.layouts import Layout, Layouts

# For each runner-up wanted: the families to expand, and the layouts to balance.
EXPANSIONS = 80
TRIES = 3
TRIES_A_SIGNATURE = 2
NEAR_THE_WINNER = 1.03  # a plan within this factor of the winner needs no improving
NEAR_ITS_BOUND = 1.06  # the balancer looks only within this factor of a layout's bound
GOOD_FOR_ITS_BOUND = 1.1
ROUGH_GAP = 0.02
ROUGH_BUDGET = Budget(rounds=2, solver_s=0.05)
PLAIN_GAP = 0.12
PLAIN_TRIALS = 24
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
        return cls(
            layout.grid.dense.tp, layout.grid.dense.cp, layout.grid.experts.ep, layout.sharding.pp, layout.sharding.zero
        )


def distinct(search: LayoutSearch) -> list[Solved]:
    """The fastest plan found for each signature, fastest first."""
    fastest: dict[Signature, Solved] = {}
    for solved in sorted(search.findings.by_layout.values(), key=lambda some: some.step_s):
        if solved.strategy:
            fastest.setdefault(Signature.of(solved.layout), solved)
    return list(fastest.values())


def find_runners_up(search: LayoutSearch, wanted: int) -> None:
    """Follows the frontier a little further, and balances the best-bound layouts of other signatures, roughly."""
    near_s = NEAR_THE_WINNER * search.findings.best_s
    settled = {Signature.of(solved.layout) for solved in distinct(search) if solved.step_s < near_s}
    if len(settled) > wanted:
        return
    search.frontier.wanted = lambda layout: Signature.of(layout) not in settled
    tries = Counter[Signature]()
    for bound_s, layout in search.frontier.preview(EXPANSIONS * wanted):
        if len(settled) > wanted or tries.total() >= TRIES * wanted or time.monotonic() > search.deadline:
            return
        signature = Signature.of(layout)
        if signature in settled or tries[signature] >= TRIES_A_SIGNATURE:
            continue
        tries[signature] += 1
        solved = search.objective.solve(layout, ROUGH_GAP, NEAR_ITS_BOUND * bound_s, ROUGH_BUDGET)
        search.findings.record(solved)
        if solved.step_s < GOOD_FOR_ITS_BOUND * bound_s:
            settled.add(signature)


def shortlist(search: LayoutSearch, wanted: int) -> list[Solved]:
    """The winner and the runners-up. The plain alternative takes the last place, if it has not earned a better one."""
    ranked = distinct(search)
    shown = ranked[: 1 + wanted]
    pins = _plain_pins(search.objective.layouts)
    plain = next((some for some in ranked if pins.items() <= some.layout.values().items()), None)
    if wanted < 2 or not pins or plain in shown:
        return shown
    if plain is None and time.monotonic() < search.deadline:
        plain = _best_with(search, pins)
    best_s = search.findings.best_s
    if plain is None or not best_s <= plain.step_s <= SLOWEST_PLAIN * best_s:
        return shown
    search.findings.record(plain)
    return sorted([*shown[:wanted], plain], key=lambda some: some.step_s)


def _best_with(search: LayoutSearch, pins: dict[str, int]) -> Solved | None:
    layouts = search.objective.layouts
    space = layouts.space.narrowed(pins)
    narrowed = Layouts(layouts.scenario, space)
    if not narrowed.size():
        return None
    objective = Objective(narrowed, search.objective.granularity)
    aside = LayoutSearch(objective, Options(space, gap=PLAIN_GAP, trials=PLAIN_TRIALS))
    aside.deadline = search.deadline
    aside.run()
    if aside.out_of_trials or aside.out_of_time:
        return None  # a poor one would flatter the winner
    return aside.findings.best


def _plain_pins(layouts: Layouts) -> dict[str, int]:
    """What the framework's users try first, if the space leaves it open."""
    has_3d_parallelism = {"pp", "tp"} <= set(layouts.rules.degrees) and 1 in layouts.rules.zeros
    pins = {"zero": 1} if has_3d_parallelism else FSDP_ALONE
    return {} if pins.keys() & layouts.space.values.keys() else pins
