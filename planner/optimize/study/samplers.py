"""The order in which layouts are tried."""

import math
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import optuna
from optuna.distributions import BaseDistribution
from optuna.trial import FrozenTrial

from planner.optimize.study.storage import layout_of, parameters
from searchspaces.layouts import Layout, Layouts
from simulator.cost.passes import Grid

T = TypeVar("T")


class OrderedSampler(optuna.samplers.BaseSampler):
    """Proposes the layout that stands next in an order, such as best bound first."""

    def __init__(self, space: dict[str, BaseDistribution]) -> None:
        self._space = space
        self.upcoming: Layout | None = None

    def infer_relative_search_space(self, study: optuna.Study, trial: FrozenTrial) -> dict[str, BaseDistribution]:
        return self._space

    def sample_relative(
        self, study: optuna.Study, trial: FrozenTrial, search_space: dict[str, BaseDistribution]
    ) -> dict[str, Any]:
        assert self.upcoming
        return parameters(self.upcoming)

    def sample_independent(
        self, study: optuna.Study, trial: FrozenTrial, param_name: str, param_distribution: BaseDistribution
    ) -> Any:
        return self.sample_relative(study, trial, self._space)[param_name]


def nearest_layout(layouts: Layouts, values: dict[str, Any]) -> Layout | None:
    """TPE draws each dimension alone, and few such draws go together. Take the nearest that do, level by level."""
    wanted = layout_of(values)
    dense = _by_distance(layouts.dense_grids, wanted.grid[:6], lambda grid: grid[:6])[0]
    for grid in _by_distance((Grid(*dense[:6], *experts) for experts in layouts.expert_grids), wanted.grid, tuple):
        for sharding in _by_distance(layouts.shardings(grid), wanted.sharding, tuple)[:1]:
            options = (
                Layout(grid, sharding, *pair, wanted.recompute_modules) for pair in layouts.schedules(sharding.pp)
            )
            for layout in filter(layouts.legal, _by_distance(options, wanted[2:4], lambda layout: layout[2:4])):
                return layout
    return None


def _by_distance(options: Iterable[T], wanted: tuple[Any, ...], fields: Callable[[T], tuple[Any, ...]]) -> list[T]:
    def apart(a: Any, b: Any) -> float:
        return abs(math.log2(a / b)) if type(a) is type(b) is int and a * b else float(a != b)

    return sorted(options, key=lambda option: sum(map(apart, fields(option), wanted)))
