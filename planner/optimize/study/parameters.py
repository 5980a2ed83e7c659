"""A layout as the parameters of an Optuna trial, and back."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

from optuna.distributions import CategoricalDistribution

from planner.optimize.study.loop import Distributions, Parameters
from searchspaces.layouts import Layout, Layouts, Sharding
from simulator.cost.grid import DenseGrid, ExpertGrid, Grid


def parameters_of(layout: Layout) -> Parameters:
    return layout.values() | {"recompute_modules": ",".join(layout.recompute_modules)}


def layout_of(parameters: Mapping[str, Any]) -> Layout:
    return Layout(
        grid=Grid.from_values(parameters),
        sharding=Sharding(**{name: parameters[name] for name in Sharding._fields}),
        schedule=parameters["schedule"],
        vpp=parameters["vpp"],
        recompute_modules=tuple(filter(None, parameters["recompute_modules"].split(","))),
    )


def distributions_of(layouts: Layouts) -> Distributions:
    """Every value that each dimension takes anywhere in the space, since Optuna needs them fixed across trials."""
    shardings = {sharding for grid in layouts.dense_grids for sharding in layouts.shardings(Grid(grid))}
    pairs = {pair for pp in {sharding.pp for sharding in shardings} for pair in layouts.schedules(pp)}
    columns = [
        *zip(*layouts.dense_grids, strict=True),
        *zip(*layouts.expert_grids, strict=True),
        *zip(*shardings, strict=True),
        *zip(*pairs, strict=True),
        [",".join(modules) for modules in layouts.module_sets],
    ]
    names = (*DenseGrid._fields, *ExpertGrid._fields, *Sharding._fields, "schedule", "vpp", "recompute_modules")
    ordered = (sorted(set(column), key=lambda value: (value is not None, value)) for column in columns)
    return {name: CategoricalDistribution(values) for name, values in zip(names, ordered, strict=True)}


def nearest_layout(layouts: Layouts, parameters: Mapping[str, Any]) -> Layout | None:
    """TPE draws each dimension alone, and few such draws go together. Take the nearest that do, level by level."""
    wanted = layout_of(parameters)
    dense = min(layouts.dense_grids, key=lambda grid: _distance(grid, wanted.grid.dense))
    grids = [Grid(dense, experts) for experts in layouts.expert_grids]
    for grid in sorted(grids, key=lambda grid: _distance(grid.experts, wanted.grid.experts)):
        shardings = layouts.shardings(grid)
        if not shardings:
            continue
        sharding = min(shardings, key=lambda sharding: _distance(sharding, wanted.sharding))
        schedules = layouts.schedules(sharding.pp)
        for schedule, vpp in sorted(schedules, key=lambda pair: _distance(pair, (wanted.schedule, wanted.vpp))):
            layout = Layout(grid, sharding, schedule, vpp, wanted.recompute_modules)
            if layouts.legal(layout):
                return layout
    return None


def _distance(values: Iterable[Any], wanted: Iterable[Any]) -> float:
    """Degrees are apart by their doublings. Any other difference counts as one."""
    distance = 0.0
    for one, other in zip(values, wanted, strict=True):
        if type(one) is int and type(other) is int and one and other:
            distance += abs(math.log2(one / other))
        elif one != other:
            distance += 1
    return distance
