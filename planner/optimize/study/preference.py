"""Among plans that are as fast as the estimate can tell, the one that is surest to run as planned.

The fastest plan often wins by a hair, through a feature that brings a risk and nothing else. So once the gap is proven,
simpler layouts and more even splits are tried, up to a part of the gap. The gap must then hold for the plan that is
given, so the proof is taken that much further. If that fails, the fastest plan stands.
"""

import time
from collections.abc import Iterator

from planner.optimize.balance.balancer import Budget
from planner.optimize.balance.splits import Range
from planner.optimize.caution import changes_checkpoints
from planner.optimize.objective import Solved
from planner.optimize.study.search import LayoutSearch
from planner.plan import Plan
from searchspaces.layout import Layout
from simulator.arithmetic import ceil_div

FINE_GAP = 0.001  # one layout's own split is worth a few more rounds
BUDGET = Budget(rounds=4, solver_s=0.2, replays=12, solves_after_listing=False)
MOST_EXPANSIONS = 150
MOST_TRIES = 12
WIDEST_NEAR_EVEN = 2  # layers by which a stage may leave the even share
# The further proof may take this many CPU seconds, counted deterministically, and this share of the first.
PROOF_WORK_S = 0.2
PROOF_WORK_SHARE = 0.3
WELL_TRIED_SCHEDULES = ("1f1b", "interleaved")


def complexity(given: Plan, layout: Layout) -> int:
    """Points for all that can go wrong: most for new checkpoints, then for libraries and for rare features."""
    dense, experts = layout.grid
    sharding = layout.sharding
    points = [
        (changes_checkpoints(given, sharding.zero), 6),
        *((True, 4 if choice.library else 3) for choice in layout.choices),
        (dense.tp > given.cluster.nvlink_domain, 3),
        (layout.schedule not in WELL_TRIED_SCHEDULES, 2),
        (experts.overlap_ep, 2),
        (experts.etp > 1, 2),
        (dense.cp > 1, 2),
        (sharding.zero_group is not None, 1),
        (given.strategy is not None and sharding.zero != given.strategy.zero, 1),
        (sharding.pp > 1, 1),
        (layout.vpp > 1, 1),
    ]
    return sum(weight for applies, weight in points if applies)


def prefer_the_sure_plan(search: LayoutSearch) -> None:
    """Sets the findings' favourite."""
    findings = search.findings
    objective = search.objective
    assert findings.best
    budget = BUDGET._replace(deadline=search.deadline)
    findings.record(objective.solve(findings.best.layout, FINE_GAP, findings.best_s / (1 + FINE_GAP), budget))

    simplest = _simplest_tie(search, budget)
    even = _evened(search, simplest, budget)
    most_work_s = (1 + PROOF_WORK_SHARE) * search.work_s + PROOF_WORK_S
    for favourite in (even, simplest):
        findings.favourite = favourite
        if search.branches_and_bounds:
            search.run(lambda: search.work_s > most_work_s)
        if search.is_proven:
            return
    findings.favourite = None


def _simplest_tie(search: LayoutSearch, budget: Budget) -> Solved:
    findings = search.findings
    given = search.objective.plan

    def simplest() -> Solved:
        ties = (solved for solved in findings.by_layout.values() if solved.step_s <= findings.tie_s)
        return min(ties, key=lambda solved: (complexity(given, solved.layout), solved.step_s))

    favourite = simplest()
    frontier = search.frontier
    limit = frontier.expanded + MOST_EXPANSIONS

    def is_simpler(layout: Layout) -> bool:
        return complexity(given, layout) < complexity(given, favourite.layout)

    def simpler_layouts() -> Iterator[Layout]:
        yield from filter(is_simpler, with_a_choice_less(search, favourite.layout))
        while layout := frontier.peek(findings.tie_s, search.deadline, limit - frontier.expanded, is_simpler):
            frontier.pass_over()
            yield layout

    try:
        for _, layout in zip(range(MOST_TRIES), simpler_layouts(), strict=False):
            findings.record(search.objective.solve(layout, FINE_GAP, findings.tie_s, budget))
            favourite = simplest()
    finally:
        frontier.restore()
    return favourite


def with_a_choice_less(search: LayoutSearch, layout: Layout) -> Iterator[Layout]:
    for choice in layout.choices:
        fewer = tuple(other for other in layout.choices if other != choice)
        if fewer in search.objective.layouts.variants.all:
            yield layout._replace(choices=fewer)


def _evened(search: LayoutSearch, solved: Solved, budget: Budget) -> Solved:
    """The same layout with the most even split that ties with the best plan."""
    assert solved.strategy and solved.strategy.layers_per_stage
    layouts = search.objective.layouts
    sizes = solved.strategy.layers_per_stage
    if layouts.scenario.model.encoders or "layers_per_stage" in layouts.space.values:
        return solved
    for leeway in range(WIDEST_NEAR_EVEN + 1):
        limits = Range(layouts.layers // len(sizes) - leeway, ceil_div(layouts.layers, len(sizes)) + leeway)
        if (limits.least <= min(sizes) and max(sizes) <= limits.most) or time.monotonic() > search.deadline:
            break
        even = search.objective.solve(solved.layout, FINE_GAP, search.findings.tie_s, budget, size_limits=limits)
        if even.step_s <= search.findings.tie_s:
            even = even._replace(bound_s=solved.bound_s)
            search.findings.record(even)
            return even
    return solved
