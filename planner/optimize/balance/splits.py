"""The splits that the balancer may choose among."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from searchspaces.rules.rules import Granularity
from simulator.arithmetic import ceil_div
from simulator.schedules import Shape, stages_by_rank

# With more stages than this, inner chunks are the even share rounded down or up, and the larger ones are consecutive.
# Chunks of mixed sizes stall each other, and there are too many other orders to prove that none is better.
MOST_FREELY_ORDERED = 16
# If the kind of layer changes more often along the model, the relaxation is weak, and free orders take long to prove.
MOST_KIND_CHANGES = 8


class Range(NamedTuple):
    """Of a number of layers. Both ends are included."""

    least: int
    most: int


class SplitRules(NamedTuple):
    """What the framework and the user allow.

    With one chunk a rank, stages have any sizes. With more, the inner stages differ by at most one layer, and the first
    and last, which also hold the embedding and the head, may be lighter.
    """

    granularity: Granularity = "stage"  # who has its own count of recomputed layers
    recompute_counts: tuple[int, ...] | None = None  # the allowed counts; None: any
    empty_ends: bool = True  # the first and last stages may hold no layers
    sizes: tuple[int, ...] | None = None  # the layers of each stage, if they are already decided
    exclusive_options: tuple[int, int] | None = None  # two recompute options that cannot share a stage
    least_first_stage: int = 0  # layers that a pipeline's first stage must hold
    size_limits: Range | None = None  # on every stage of a pipeline
    any_chunk_sizes: bool = False  # lifts the rule on inner stages; the best such split is often out of a proof's reach

    def has_even_chunks(self, shape: Shape) -> bool:
        """Whether inner stages differ by at most one layer."""
        return shape.vpp > 1 and shape.stages > 2 and self.sizes is None and not self.any_chunk_sizes

    @property
    def recomputes_freely(self) -> bool:
        """Whether each stage may recompute any number of its layers."""
        return self.granularity == "stage" and self.recompute_counts is None

    @property
    def ranks_recompute_alike(self) -> bool:
        return self.granularity in ("all", "shared")

    def recompute_groups(self, shape: Shape) -> list[list[int]]:
        """The sets of stages that share one count of recomputed layers."""
        if self.granularity == "rank":
            return stages_by_rank(shape.schedule, shape.pp, shape.vpp)
        if self.granularity == "stage":
            return [[stage] for stage in range(shape.stages)]
        return [list(range(shape.stages))]

    def allows_a_split(self, shape: Shape, layers: int) -> bool:
        sizes = self.size_ranges(shape, layers)
        if any(size.least > size.most for size in sizes):
            return False
        return sum(size.least for size in sizes) <= layers <= sum(size.most for size in sizes)

    def size_ranges(self, shape: Shape, layers: int) -> list[Range]:
        """How many layers each stage may hold."""
        if self.sizes:
            return [Range(size, size) for size in self.sizes]
        stages = shape.stages
        if stages == 1:
            return [Range(layers, layers)]

        inner_stages = stages - 2
        least_at_end = 0 if self.empty_ends else 1
        # A stage is largest when the other inner stages hold one layer each.
        inner = Range(1, layers - max(0, inner_stages - 1))
        if self.has_even_chunks(shape) and stages > MOST_FREELY_ORDERED:
            even_share = max(1, layers // stages)
            inner = Range(even_share, even_share + 1)
        elif self.has_even_chunks(shape):
            with_full_ends = max(1, ceil_div(layers, stages) - 1)
            with_light_ends = (layers - 2 * least_at_end) // inner_stages + 1
            inner = Range(with_full_ends, min(inner.most, with_light_ends))
        first = Range(max(least_at_end, self.least_first_stage), inner.most)
        last = Range(least_at_end, inner.most)
        ranges = [first, *[inner] * inner_stages, last]
        if limits := self.size_limits:
            ranges = [Range(max(size.least, limits.least), min(size.most, limits.most)) for size in ranges]
        return ranges


def larger_chunks_are_consecutive(kinds: tuple[int, ...], shape: Shape, rules: SplitRules) -> bool:
    """See `MOST_FREELY_ORDERED`."""
    kind_changes = sum(1 for before, after in pairwise(kinds) if before != after)
    most_stages = MOST_FREELY_ORDERED // 2 if kind_changes > MOST_KIND_CHANGES else MOST_FREELY_ORDERED
    return rules.has_even_chunks(shape) and shape.stages > most_stages


def start_ranges(sizes: Sequence[Range], layers: int) -> list[Range]:
    """How many layers may lie before each stage, and before the model's end.

    The earlier stages must be able to hold them, and the later stages the rest.
    """
    least_before = 0
    most_before = 0
    least_after = sum(size.least for size in sizes)
    most_after = sum(size.most for size in sizes)
    starts = [Range(0, 0)]
    for size in sizes:
        least_before += size.least
        most_before += size.most
        least_after -= size.least
        most_after -= size.most
        starts.append(Range(max(least_before, layers - most_after), min(most_before, layers - least_after)))
    return starts
