"""Good plans that differ from the winner. None of them carries a proof."""

import time
from collections import Counter

from planner.optimize.balance.balancer import Effort
from planner.optimize.objective import Objective, Solved
from planner.optimize.result import Options
from planner.optimize.study.loop import Study
from searchspaces.layouts import Layout, Layouts

EXPANSIONS = 80  # for each runner-up wanted
PLAIN_GAP, PLAIN_TRIALS = 0.12, 24
FSDP_ALONE = {"tp": 1, "pp": 1, "cp": 1}
SLOWEST_PLAIN = 2  # times the winner


def _signature(layout: Layout) -> tuple[int, ...]:
    return layout.grid.tp, layout.grid.cp, layout.grid.ep, layout.sharding.pp, layout.sharding.zero


def distinct(study: Study) -> list[Solved]:
    """The fastest plan found for each signature, fastest first."""
    found: dict[tuple[int, ...], Solved] = {}
    for solved in sorted(study.results.values(), key=lambda some: some.step_s):
        if solved.strategy:
            found.setdefault(_signature(solved.layout), solved)
    return list(found.values())


def find_runners_up(study: Study, wanted: int) -> None:
    """Follow the frontier a little further, and balance the best-bound layouts with other degrees. No proof."""
    good = {_signature(solved.layout) for solved in distinct(study) if solved.step_s < 1.03 * study.best_s}
    study.frontier.wanted = lambda layout: _signature(layout) not in good
    tries = Counter[tuple[int, ...]]()
    for bound_s, layout in study.frontier.preview(EXPANSIONS * wanted * (len(good) <= wanted)):
        if len(good) > wanted or tries.total() >= 3 * wanted or time.monotonic() > study.deadline:
            return
        if (signature := _signature(layout)) not in good and tries[signature] < 2:
            tries[signature] += 1
            study.record(solved := study.objective.solve(layout, 0.02, 1.06 * bound_s, Effort(2, 0.05)))
            if solved.step_s < 1.1 * bound_s:
                good.add(signature)


def shortlist(study: Study, wanted: int) -> list[Solved]:
    """The winner and the runners-up. The plain alternative takes the last place, if it has not earned a better one."""
    ranked = distinct(study)
    pins = _plain_pins(study)
    shown = ranked[: 1 + wanted]
    plain = next((some for some in ranked if pins.items() <= some.layout.values().items()), None)
    if wanted < 2 or not pins or plain in shown:
        return shown
    if plain is None and time.monotonic() < study.deadline:
        layouts = study.objective.layouts
        space = layouts.space.narrowed(pins)
        objective = Objective(Layouts(layouts.scenario, space), study.objective.granularity)
        aside = Study(objective, Options(space, gap=PLAIN_GAP, trials=PLAIN_TRIALS))
        aside.deadline = study.deadline
        aside.run()
        plain = None if aside.out_of_trials or aside.out_of_time else aside.best  # a poor one would flatter the winner
    if plain is None or not study.best_s <= plain.step_s <= SLOWEST_PLAIN * study.best_s:
        return shown
    study.record(plain)
    return sorted([*shown[:wanted], plain], key=lambda some: some.step_s)


def _plain_pins(study: Study) -> dict[str, int]:
    """What the framework's users try first, if the space leaves it open."""
    layouts = study.objective.layouts
    pins = {"zero": 1} if {"pp", "tp"} <= set(layouts.rules.degrees) and 1 in layouts.rules.zeros else FSDP_ALONE
    return {} if pins.keys() & layouts.space.values.keys() else pins
