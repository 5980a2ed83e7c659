"""The splits that the balancer may choose among."""

from typing import NamedTuple

from searchspaces.rules.rules import Granularity
from simulator.schedules import Shape

# With more stages than this, inner chunks are the even share rounded down or up, and the larger ones are consecutive.
# Chunks of mixed sizes stall each other, and there are too many other orders to prove that none is better.
MOST_FREELY_ORDERED = 16


class Freedom(NamedTuple):
    """Any split with one chunk a rank. With more, inner chunks differ by at most a layer; the ends may be lighter."""

    granularity: Granularity = "stage"
    counts: tuple[int, ...] | None = None  # the allowed numbers of recomputed layers; None: any
    empty_ends: bool = True
    sizes: tuple[int, ...] | None = None  # a split that is already decided
    exclusive: tuple[int, int] | None = None  # two options that cannot share a stage

    def even(self, shape: Shape) -> bool:
        return shape.vpp > 1 and shape.stages > 2 and self.sizes is None

    def size_ranges(self, shape: Shape, layers: int) -> list[tuple[int, int]]:
        """The fewest and most layers of each stage."""
        stages, end = shape.stages, int(not self.empty_ends)
        if self.sizes:
            return [(size, size) for size in self.sizes]
        if stages == 1:
            return [(layers, layers)]
        least, most = 1, layers - (stages - 2) + (stages > 2)
        if self.even(shape) and stages > MOST_FREELY_ORDERED:
            least, most = max(1, layers // stages), max(1, layers // stages) + 1
        elif self.even(shape):
            least, most = max(1, -(-layers // stages) - 1), min(most, (layers - 2 * end) // (stages - 2) + 1)
        return [(end, most), *[(least, most)] * (stages - 2), (end, most)]


def cut_ranges(sizes: list[tuple[int, int]], layers: int) -> list[tuple[int, int]]:
    """The fewest and most layers before each stage, and after the last."""
    least_after, most_after = (sum(column) for column in zip(*sizes, strict=True))
    least = most = 0
    ranges = [(0, 0)]
    for low, high in sizes:
        least, most, least_after, most_after = least + low, most + high, least_after - low, most_after - high
        ranges.append((max(least, layers - most_after), min(most, layers - least_after)))
    return ranges
