"""A split as CP-SAT variables.

The model's layers are laid out in a row, and divided into *segments*: for each stage in turn, one segment for each
recompute option. The solver chooses the segments' lengths. Time and memory depend on how many layers of each kind a
segment holds. That is the difference of two prefix counts, "layers of this kind before this boundary", and each of
those is a lookup by the boundary's position. So a model with one kind of layer needs no lookups at all.
"""

from itertools import accumulate, pairwise
from typing import NamedTuple

from planner.optimize.balance.cpsat import Program, Solution
from planner.optimize.balance.linear import Linear, constant, is_fixed, minus, plus, total, weighted_sum
from planner.optimize.balance.splits import Range, SplitRules, larger_chunks_are_consecutive, start_ranges
from planner.optimize.balance.stretches import kinds_before
from simulator.cost.table import Pass, Row, Split, Table


class Holding(NamedTuple):
    """Layers of one kind that a stage holds under one option."""

    row: Row
    cost: Pass
    layers: Linear


class SplitVariables:
    def __init__(self, program: Program, table: Table, rules: SplitRules) -> None:
        self._program = program
        self._table = table
        self._rules = rules
        self._options = len(table.rows[0].options)
        self.size_ranges = rules.size_ranges(table.shape, len(table.layers))
        self._start_ranges = start_ranges(self.size_ranges, len(table.layers))
        # By kind, then by position: the layers of that kind before the position.
        self.prefix_counts: list[list[int]] = kinds_before(table.layers).T.tolist()
        self._prefix_variables: dict[tuple[int, int], Linear] = {}

        self.segments = self._add_segments(self._add_sizes())  # by stage, then by option
        in_a_row = (segment for stage in self.segments for segment in stage)
        self.boundaries = list(accumulate(in_a_row, plus, initial=constant(0)))  # the layers before each segment
        self.holdings = [  # by stage, then by option
            [self._add_holdings(stage, option) for option in range(self._options)]
            for stage in range(table.shape.stages)
        ]

    def boundary_index(self, stage: int, option: int) -> int:
        return stage * self._options + option

    def split_in(self, solution: Solution) -> Split:
        return tuple(tuple(solution.value_of(segment) for segment in stage) for stage in self.segments)

    def _add_sizes(self) -> list[Linear]:
        """The number of layers in each stage."""
        sizes = [self._program.integer(*size_range) for size_range in self.size_ranges]
        self._program.equal(total(sizes), constant(len(self._table.layers)))
        if self._rules.has_even_chunks(self._table.shape):
            self._keep_even(sizes)
        return sizes

    def _keep_even(self, sizes: list[Linear]) -> None:
        """Inner stages hold `smaller` layers or one more. The end stages hold no more than that."""
        program = self._program
        inner_range = self.size_ranges[1]
        inner_sizes = sizes[1:-1]
        smaller = program.integer(inner_range.least, max(inner_range.least, inner_range.most - 1))
        if not is_fixed(smaller):
            for stage, size in enumerate(sizes):
                program.at_most(size, plus(smaller, constant(1)))
                if 0 < stage < len(sizes) - 1:
                    program.at_most(smaller, size)

        table = self._table
        if larger_chunks_are_consecutive(table.layers, table.shape, self._rules) and not is_fixed(inner_sizes[0]):
            # The larger stages are consecutive if the size rises at most once along the pipeline.
            rises = [program.integer(0, 1) for _ in inner_sizes]
            for rise, (before, size) in zip(rises, pairwise([smaller, *inner_sizes]), strict=True):
                program.at_most(size, plus(before, rise))
            program.at_most(total(rises), constant(1))

    def _add_segments(self, sizes: list[Linear]) -> list[list[Linear]]:
        rules = self._rules
        if rules.recompute_counts == (0,) or self._options == 1:
            unused: list[Linear] = [{}] * (self._options - 1)
            return [[*unused, size] for size in sizes]
        if rules.recomputes_freely:
            return [self._add_free_segments(size, limits) for size, limits in zip(sizes, self.size_ranges, strict=True)]

        # Two options are left: a stage recomputes its first `count` layers whole, and the rest are plain.
        largest = max(size_range.most for size_range in self.size_ranges)
        counts = sorted({min(count, largest) for count in rules.recompute_counts or range(largest + 1)})
        segments: list[list[Linear]] = [[] for _ in sizes]
        for group in rules.recompute_groups(self._table.shape):
            count = self._program.integer(*_intervals(counts))
            for stage in group:
                recomputed = self._smaller_of(count, Range(counts[0], counts[-1]), sizes[stage], stage)
                segments[stage] = [recomputed, minus(sizes[stage], recomputed)]
        return segments

    def _smaller_of(self, count: Linear, count_range: Range, size: Linear, stage: int) -> Linear:
        """min(count, size), with no new variable if the ranges settle which it is."""
        size_range = self.size_ranges[stage]
        if count_range.most <= size_range.least:
            return count
        if count_range.least >= size_range.most:
            return size
        smaller = self._program.integer(0, size_range.most)
        self._program.equal_to_minimum(smaller, count, size)
        return smaller

    def _add_free_segments(self, size: Linear, size_range: Range) -> list[Linear]:
        """The segments of a stage that may give any number of its layers to each option."""
        program = self._program
        offered = [any(row.options[option] for row in self._table.rows) for option in range(self._options)]
        segments = [program.integer(0, size_range.most) if exists else {} for exists in offered]
        program.equal(total(segments), size)
        if self._rules.exclusive_options:
            one, other = self._rules.exclusive_options
            if offered[one] and offered[other]:
                takes_other = program.literal()
                program.at_most_zero(segments[one], only_if=[takes_other])
                program.at_most_zero(segments[other], only_if=[~takes_other])
        return segments

    def layers_before(self, boundary: int, kind: int) -> Linear:
        """The layers of a kind before a boundary."""
        key = (boundary, kind)
        if key not in self._prefix_variables:
            self._prefix_variables[key] = self._add_prefix_count(boundary, kind)
        return self._prefix_variables[key]

    def _add_prefix_count(self, boundary: int, kind: int) -> Linear:
        stage, option = divmod(boundary, self._options)
        earliest = self._start_ranges[stage].least
        # A boundary inside a stage may lie as late as the next stage's start.
        latest = self._start_ranges[stage + 1 if option else stage].most
        counts = self.prefix_counts[kind][earliest : latest + 1]
        offset = minus(self.boundaries[boundary], constant(earliest))
        if counts[-1] == counts[0]:  # no layer within the boundary's reach is of this kind
            return weighted_sum([(counts[0], constant(1))])
        if counts[-1] - counts[0] == latest - earliest:  # all of them are
            return weighted_sum([(counts[0], constant(1)), (1, offset)])
        return self._program.lookup(offset, counts)

    def _add_holdings(self, stage: int, option: int) -> list[Holding]:
        """Each kind that a segment may hold, and how many layers of it."""
        segment = self.segments[stage][option]
        if not any(segment.values()):
            return []
        within_reach = self._table.layers[self._start_ranges[stage].least : self._start_ranges[stage + 1].most]
        kinds = sorted(set(within_reach))
        start = self.boundary_index(stage, option)
        counts = [minus(self.layers_before(start + 1, kind), self.layers_before(start, kind)) for kind in kinds[:-1]]
        counts.append(minus(segment, total(counts)))  # the last kind takes the rest, which saves its lookups

        holdings = []
        for kind, count in zip(kinds, counts, strict=False):
            if len(kinds) > 1:  # a variable of its own keeps the constraints on time and memory short
                variable = self._program.integer(0, self.size_ranges[stage].most)
                self._program.equal(variable, count)
                count = variable
            row = self._table.rows[kind]
            cost = row.options[option]
            if cost is None:  # this kind lacks the option
                self._program.at_most_zero(count)
            else:
                holdings.append(Holding(row, cost, count))
        return holdings


def _intervals(values: list[int]) -> list[int]:
    """Sorted values as the closed intervals of a CP-SAT domain: 0, 1, 2, 5 gives 0, 2, 5, 5."""
    edges = []
    for value in values:
        if value - 1 not in values:
            edges.append(value)
        if value + 1 not in values:
            edges.append(value)
    return edges
