"""Lets the variants of one job share the parts that they price alike."""

from collections.abc import Callable

from searchspaces.knobs import Choices
from searchspaces.variants import Variants
from simulator.cost.grid import Grid
from simulator.cost.operators import launch_share
from simulator.cost.passes import Passes
from simulator.cost.totals import Totals
from simulator.layers.stack import Part


class VariantPasses(Passes):
    """A knob's `reach` says what its choices can change. For the rest, the variant without them is asked."""

    def __init__(self, variants: Variants, choices: Choices, passes_of: Callable[[Choices], Passes]) -> None:
        scenario = variants.scenario_of(choices)
        eager = variants.without(choices, "launches")
        super().__init__(scenario, like=passes_of(eager) if eager != choices else None)

        common = variants.without(choices, "experts")
        self._dense_owner = passes_of(common) if common != choices else None
        self._routed_owner = None
        eager_launches = launch_share(variants.scenario_of(eager), routed=True)
        if eager != choices and launch_share(scenario, routed=True) == eager_launches:
            self._routed_owner = passes_of(eager)

    def part(self, part: Part, grid: Grid) -> Totals:
        owner = self._routed_owner if part.routed else self._dense_owner
        return owner.part(part, grid) if owner else super().part(part, grid)
