"""A layout as the parameters of an Optuna trial, and back."""

import math
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import FrozenTrial

from planner.optimize.study.loop import Distributions, Parameters
from searchspaces.layout import Layout, Sharding
from searchspaces.layouts import Layouts
from simulator.cost.grid import Grid

AS_GIVEN = "as given"  # a knob's value when it leaves the job as it is


class LayoutParameters:
    """Each key of a layout is a parameter, and so is each open knob.

    Within a study, Optuna holds a parameter to one list of values for good. A study from another release may know a
    dimension with other values. Its trials stay as they are, and new ones call the dimension `micro_batch.2`.
    """

    def __init__(self, layouts: Layouts, earlier_trials: Sequence[FrozenTrial] = ()) -> None:
        self._layouts = layouts
        self._knobs = layouts.variants.options
        known = {name: values for trial in earlier_trials for name, values in trial.distributions.items()}
        self._names: dict[str, str] = {}
        self.distributions: Distributions = {}
        for dimension, values in self._dimensions().items():
            distribution = CategoricalDistribution(sorted(values, key=lambda value: (value is not None, value)))
            self._names[dimension] = _free_name(dimension, distribution, known)
            self.distributions[self._names[dimension]] = distribution

    def _dimensions(self) -> dict[str, set[Any]]:
        """Every value that each takes anywhere in the space."""
        layouts = self._layouts
        shardings: set[Sharding] = set()
        schedules: set[tuple[str, int]] = set()
        for dense in layouts.dense_grids:
            own = layouts.shardings(Grid(dense))
            shardings.update(own)
            for pp in {sharding.pp for sharding in own}:
                schedules.update(layouts.schedules(dense, pp))

        dimensions: dict[str, set[Any]] = {}
        for records in (layouts.dense_grids, layouts.expert_grids, list(shardings)):
            dimensions |= {name: {getattr(record, name) for record in records} for name in records[0]._fields}
        dimensions["schedule"] = {schedule for schedule, _ in schedules}
        dimensions["vpp"] = {vpp for _, vpp in schedules}
        dimensions["recompute_modules"] = {",".join(modules) for modules in layouts.module_sets}
        for knob, options in self._knobs.items():
            dimensions[knob.name] = {choice.name if choice else AS_GIVEN for choice in options}
        return dimensions

    def of(self, layout: Layout) -> Parameters:
        values = layout.values() | {"recompute_modules": ",".join(layout.recompute_modules)}
        for knob, options in self._knobs.items():
            values[knob.name] = next((choice.name for choice in layout.choices if choice in options), AS_GIVEN)
        return {self._names[dimension]: value for dimension, value in values.items()}

    def are_complete(self, parameters: Mapping[str, Any]) -> bool:
        """Another process writes its trial's parameters one by one."""
        return self.distributions.keys() <= parameters.keys()

    def layout_in(self, parameters: Mapping[str, Any]) -> Layout:
        values = {dimension: parameters[name] for dimension, name in self._names.items()}
        choices = [
            choice
            for knob, options in self._knobs.items()
            for choice in options
            if choice and choice.name == values[knob.name]
        ]
        return Layout(
            grid=Grid.from_values(values),
            sharding=Sharding(**{name: values[name] for name in Sharding._fields}),
            schedule=values["schedule"],
            vpp=values["vpp"],
            recompute_modules=tuple(filter(None, values["recompute_modules"].split(","))),
            choices=tuple(choices),
        )


def _free_name(dimension: str, distribution: BaseDistribution, known: Distributions) -> str:
    names = (dimension if number == 1 else f"{dimension}.{number}" for number in count(1))
    return next(name for name in names if known.get(name, distribution) == distribution)


def nearest_layout(layouts: Layouts, wanted: Layout) -> Layout | None:
    """TPE draws each dimension alone, and few such draws go together. Take the nearest that do, level by level."""
    for variant in sorted(layouts.ladders, key=lambda choices: len(set(choices) ^ set(wanted.choices))):
        for dense in sorted(layouts.dense_grids, key=lambda grid: _distance(grid, wanted.grid.dense))[:2]:
            grids = [Grid(dense, experts) for experts in layouts.expert_grids_of(variant)]
            for grid in sorted(grids, key=lambda grid: _distance(grid.experts, wanted.grid.experts)):
                if layout := _nearest_on(layouts, wanted._replace(grid=grid), layouts.ladders[variant]):
                    return layout
    return None


def _nearest_on(layouts: Layouts, wanted: Layout, ladder: list[Any]) -> Layout | None:
    """On the grid of `wanted`."""
    dense, experts = wanted.grid
    shardings = [
        sharding
        for sharding in layouts.shardings(wanted.grid)
        if layouts.overlap_suits(dense, sharding.zero, overlap_ep=experts.overlap_ep)
    ]
    if not shardings:
        return None
    sharding = min(shardings, key=lambda sharding: _distance(sharding, wanted.sharding))
    choices = wanted.choices if wanted.choices in layouts.ladder(ladder, sharding.pp) else ladder[0]
    schedules = layouts.schedules(dense, sharding.pp)
    for schedule, vpp in sorted(schedules, key=lambda pair: _distance(pair, (wanted.schedule, wanted.vpp))):
        layout = wanted._replace(sharding=sharding, schedule=schedule, vpp=vpp, choices=choices)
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
