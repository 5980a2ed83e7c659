"""From a layout to what the balancer and the bounds work on: its table of costs, its limits and its rules on splits."""

from functools import cache, lru_cache

import numpy as np

from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.stretches import Array
from planner.optimize.bounds.choices import pass_columns
from planner.optimize.variant_passes import VariantPasses
from searchspaces.knobs import Choices
from searchspaces.layout import Layout
from searchspaces.layouts import Layouts
from searchspaces.recompute import Modules
from searchspaces.rules.rules import Granularity
from simulator.cost.costing import Costing
from simulator.cost.passes import Passes
from simulator.cost.table import Table, shape_of, split_of, stage_runs
from simulator.errors import InputError
from simulator.schedules import Shape, stages_by_rank
from simulator.spec import Strategy
from simulator.spec.record import MAX_LAYERS
from simulator.step.headroom import Headroom, headroom
from simulator.step.memory import peaks

KEPT_COSTINGS = 1024


class Tables:
    def __init__(self, layouts: Layouts) -> None:
        self.layouts = layouts
        self.passes = cache(self._new_passes)
        self._costing = lru_cache(KEPT_COSTINGS)(self._new_costing)
        self._module_costs = lru_cache(KEPT_COSTINGS)(self._new_module_costs)
        stack = self.passes(()).stack
        self.kind_counts = [stack.layers.count(kind) for kind in range(len(stack.kinds))]

    def _new_passes(self, choices: Choices) -> Passes:
        variants = self.layouts.variants
        without_offload = variants.without(choices, "activations") if variants.options else choices
        if without_offload == choices:
            scenario = variants.scenario_of(choices)
            if not variants.options or scenario.hook.name:  # a user's formula may read any key of the job
                return Passes(scenario)
            return VariantPasses(variants, choices, self.passes)
        return self.passes(without_offload).with_offloading_of(variants.scenario_of(choices))

    def _new_costing(self, layout: Layout) -> Costing:
        return Costing.of(self.passes(layout.choices), layout.strategy(self.layouts.gpus))

    def costing(self, layout: Layout) -> Costing:
        """Layouts that differ only in vpp and modules share one."""
        return self._costing(Layout(layout.grid, layout.sharding, layout.schedule, choices=layout.choices))

    def shape(self, layout: Layout) -> Shape:
        return shape_of(layout.strategy(self.layouts.gpus), self.layouts.scenario.job.global_batch)

    def table(self, layout: Layout) -> Table:
        return self.costing(layout).table(self.shape(layout), layout.recompute_modules)

    def module_costs(self, layout: Layout, module_sets: tuple[Modules, ...]) -> Array:
        """`pass_columns` by set of modules and by kind, with the head last."""
        return self._module_costs(self.costing(layout), module_sets)

    def _new_module_costs(self, costing: Costing, module_sets: tuple[Modules, ...]) -> Array:
        by_kind = []
        for layer in (*costing.body, costing.last):
            own = frozenset(name for rerun in layer.totals.reruns for name in rerun.modules)
            distinct_sets, places = _distinct_parts(module_sets, own)
            by_kind.append(np.array([pass_columns(costing.cost(layer, modules)) for modules in distinct_sets])[places])
        return np.stack(by_kind, axis=1)

    def host_bytes(self, layout: Layout, full_layers: int) -> float:
        """Without a pipeline: what one GPU keeps on the host, if it recomputes so many layers whole."""
        costing = self.costing(layout)
        kinds = costing.passes.stack.layers
        total = self.host_state_bytes(layout)
        for kind, (layer, count) in enumerate(zip(costing.body, self.kind_counts, strict=True)):
            full = kinds[:full_layers].count(kind)
            total += full * costing.cost(layer, None).host_bytes
            total += (count - full) * costing.cost(layer, layout.recompute_modules).host_bytes
        return total

    def host_state_bytes(self, layout: Layout) -> float:
        """Of `host_bytes`, the weights, gradients and optimizer state."""
        costing = self.costing(layout)
        layers = zip(self.kind_counts, costing.body, strict=True)
        return sum(count * layer.state.host_bytes for count, layer in [(1, costing.first), *layers, (1, costing.last)])

    def headroom(self, layout: Layout) -> Headroom:
        return headroom(self.layouts.variants.scenario_of(layout.choices), layout.grid, layout.sharding.pp)

    def limits_bytes(self, layout: Layout) -> list[float]:
        """By rank: the most that it may allocate."""
        room = self.headroom(layout)
        last_stage = layout.sharding.pp * layout.vpp - 1
        limit_bytes = {has_head: room.safe_limit_bytes(has_head=has_head) for has_head in (False, True)}
        return [
            limit_bytes[last_stage in own] for own in stages_by_rank(layout.schedule, layout.sharding.pp, layout.vpp)
        ]

    def allocated_bytes(self, layout: Layout, strategy: Strategy) -> list[float]:
        """By rank."""
        table = self.table(layout)
        return [peak.allocated_bytes for peak in peaks(table, stage_runs(table, split_of(strategy)))]


@lru_cache(maxsize=256)
def _distinct_parts(module_sets: tuple[Modules, ...], own: frozenset[str]) -> tuple[list[Modules], list[int]]:
    """A layer costs the same under sets that differ only in modules that it lacks. One of each, and their places."""
    examples: dict[frozenset[str], Modules] = {}
    for modules in module_sets:
        examples.setdefault(own.intersection(modules), modules)
    parts = list(examples)
    return list(examples.values()), [parts.index(own.intersection(modules)) for modules in module_sets]


def split_rules_of(layouts: Layouts, granularity: Granularity) -> SplitRules:
    """What the framework and the space allow in any layout."""
    model = layouts.scenario.model
    pinned = layouts.space.values
    counts = sorted(MAX_LAYERS if count == "all" else count for count in pinned.get("recompute_layers", ()))
    if granularity == "all":
        if any(0 < count < layouts.layers for count in counts):
            raise InputError(f"{layouts.scenario.framework.name} recomputes all layers or none; give 0 or all")
        counts = counts or [0, MAX_LAYERS]

    sizes = pinned.get("layers_per_stage", [None])[0]
    if sizes and model.encoders:
        all_on_first_stage = (model.encoder_layers,) + (0,) * (len(sizes) - 1)
        encoder_sizes = pinned.get("encoder_layers_per_stage", [all_on_first_stage])[0]
        sizes = tuple(own + ahead for own, ahead in zip(sizes, encoder_sizes, strict=True))
    return SplitRules(
        granularity=granularity,
        recompute_counts=tuple(counts) or None,
        empty_ends=layouts.rules.empty_ends,
        sizes=sizes,
        least_first_stage=layouts.rules.least_first_stage(model),
    )
