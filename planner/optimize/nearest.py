"""When nothing fits: the plan that comes nearest."""

from collections.abc import Iterator
from typing import NamedTuple

from planner.optimize.objective import Objective
from planner.plan import Plan
from searchspaces.layout import Layout
from searchspaces.refusal import refusal
from simulator.cost.grid import Grid
from simulator.errors import InputError
from simulator.soundness import checked_strategy
from simulator.spec import GIB

MOST_EXAMINED = 8  # of the layouts that look smallest


class Miss(NamedTuple):
    over_gib: float  # with the safety margin
    plan: Plan  # not priced


def require_a_legal_layout(objective: Objective) -> None:
    if next(_lean_layouts(objective), None) is None:
        raise InputError(refusal(objective.layouts.scenario, objective.layouts.space))


def nearest_miss(objective: Objective) -> Miss:
    """Raises an InputError if there is no legal layout at all."""
    require_a_legal_layout(objective)
    return min((_miss(objective, layout) for layout in leanest_layouts(objective)), key=lambda miss: miss.over_gib)


def leanest_layouts(objective: Objective) -> list[Layout]:
    """The few that seem to need the least memory, the least first."""
    return sorted(_lean_layouts(objective), key=lambda layout: _rough_bytes(objective, layout))[:MOST_EXAMINED]


def _lean_layouts(objective: Objective) -> Iterator[Layout]:
    """For each TP, CP and sharding, the legal layout with the smallest micro-batch and the most EP.

    Of the variants it takes the last that can run, leaving aside those that only gain time.
    """
    layouts = objective.layouts
    variants = layouts.variants
    lean_variants = [some for some in layouts.ladders if variants.without(some, "launches", "experts") == some]
    expert_grids = sorted(layouts.expert_grids, key=lambda grid: (-grid.ep, -grid.etp))
    seen = set()
    for dense in layouts.dense_grids:
        for sharding in layouts.shardings(Grid(dense)):
            key = (dense.tp, dense.cp, sharding)
            if key in seen:
                continue
            candidates = (
                Layout(Grid(dense, experts), sharding, schedule, vpp, modules, choices)
                for choices in reversed(lean_variants)
                for experts in expert_grids
                if layouts.gpus // sharding.pp % experts.ranks == 0
                and layouts.overlap_suits(dense, sharding.zero, overlap_ep=experts.overlap_ep)
                for schedule, vpp in layouts.schedules(dense, sharding.pp)
                for modules in (layouts.module_sets if layouts.module_sets[0] else [()])
            )
            if layout := next(filter(objective.split_rules, candidates), None):
                seen.add(key)
                yield layout


def _rough_bytes(objective: Objective, layout: Layout) -> float:
    """The last rank's memory under full recompute, with an even share of the layers."""
    costing = objective.tables.costing(layout)
    head = costing.cost(costing.last, ())
    total = costing.buffer_bytes() + costing.last.state.static_bytes + head.saved_bytes + head.workspace_bytes
    for layer, count in zip(costing.body, objective.tables.kind_counts, strict=True):
        total += count * (layer.state.static_bytes / layout.sharding.pp + layer.totals.input_bytes)
        total += layer.totals.saved_bytes
    return total


def _miss(objective: Objective, layout: Layout) -> Miss:
    """With an even split, and all the recompute that the layout allows."""
    layouts = objective.layouts
    rules = objective.split_rules(layout)
    assert rules
    most = rules.recompute_counts[-1] if rules.recompute_counts else layouts.layers
    if not most:
        with_modules = (layout._replace(recompute_modules=modules) for modules in reversed(layouts.module_sets))
        layout = next(filter(objective.split_rules, with_modules))
    strategy = layout.strategy(layouts.gpus).replace(
        recompute_layers="all" if most >= layouts.layers else most,
        layers_per_stage=layouts.space.values.get("layers_per_stage", [None])[0],
    )
    strategy = checked_strategy(layouts.variants.scenario_of(layout.choices), strategy)

    tables = objective.tables
    room = tables.headroom(layout)
    by_rank = zip(tables.allocated_bytes(layout, strategy), tables.limits_bytes(layout), strict=True)
    over_bytes = max(allocated - limit for allocated, limit in by_rank) * (1 + room.fragmentation + room.margin_share)
    return Miss(over_bytes / GIB, objective.job_with(layout.choices).replace(strategy=strategy))
