"""When nothing fits: the plan that comes nearest."""

from planner.optimize.objective import Objective
from searchspaces.layouts import Layout
from simulator.cost.costing import Costing
from simulator.errors import InputError
from simulator.soundness import settle
from simulator.spec import GIB, Strategy
from simulator.step.headroom import headroom


def nearest_miss(objective: Objective, examine: int = 8) -> tuple[float, Strategy]:
    """How many GiB it is over, and the strategy. Raises an InputError if there is no legal layout at all."""
    layouts, scenario = objective.layouts, objective.scenario
    smallest: dict[tuple[object, ...], Layout] = {}
    for grid, sharding in layouts.families():  # a larger micro-batch or expert TP only adds memory
        key = (grid.dense.tp, grid.dense.cp, grid.experts.ranks, sharding)
        if key not in smallest or grid.experts.ep > smallest[key].grid.experts.ep:
            options = (Layout(grid, sharding, *pair) for pair in layouts.schedules(sharding.pp))
            if layout := next(
                (
                    some
                    for some in options
                    if objective.freedom(some._replace(recompute_modules=layouts.module_sets[0]))
                ),
                None,
            ):
                smallest[key] = layout
                if not examine:
                    return 0, layout.strategy(layouts.gpus)
    if not smallest:
        raise InputError(layouts.refusal())
    misses = []
    for layout in sorted(smallest.values(), key=lambda some: _rough_bytes(objective, objective.costing(*some[:3])))[
        :examine
    ]:
        freedom = objective.freedom(layout)
        most = freedom.recompute_counts[-1] if freedom and freedom.recompute_counts else layouts.layers
        modules = () if most else layouts.module_sets[-1]
        strategy = layout.strategy(layouts.gpus).replace(
            recompute_layers="all" if most >= layouts.layers else most, recompute_modules=modules
        )
        strategy = settle(
            scenario, strategy.replace(layers_per_stage=layouts.space.values.get("layers_per_stage", [None])[0])
        )
        layout = layout._replace(recompute_modules=modules)
        room = headroom(scenario, layout.grid, strategy.pp)
        by_rank = zip(objective.allocated_bytes(layout, strategy), objective.limits_bytes(layout), strict=True)
        over = max(allocated - limit for allocated, limit in by_rank) * (1 + room.fragmentation + room.margin_share)
        misses.append((over / GIB, strategy))
    return min(misses, key=lambda miss: miss[0])


def _rough_bytes(objective: Objective, costing: Costing) -> float:
    """The last rank's memory under full recompute, with an even share of the layers."""
    pp, head = costing.replicas.pp, costing.cost(costing.last, ())
    total = costing.buffer_bytes() + costing.last.state.static_bytes + head.saved_bytes + head.workspace_bytes
    for layer, count in zip(costing.body, objective.kind_counts, strict=True):
        total += count * (layer.state.static_bytes / pp + layer.totals.input_bytes) + layer.totals.saved_bytes
    return total
