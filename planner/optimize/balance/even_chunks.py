"""Lists the splits of a pipeline with several chunks a rank, whose inner stages differ by at most one layer.

Inner stages hold `smaller` layers or one more, and the end stages no more than that. A split is a row with the length
of every stage. The end stages are one longer than their layers, for the embedding and the head.
"""

from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.splits import Range
from planner.optimize.balance.stretches import Indices


class Halves(NamedTuple):
    """A hundred thousand splits are made of only a few thousand front and back halves."""

    fronts: Indices  # by half and stage
    backs: Indices
    front_of: Indices  # by split
    back_of: Indices

    def only(self, splits: Indices) -> "Halves":
        return self._replace(front_of=self.front_of.take(splits), back_of=self.back_of.take(splits))

    def joined(self) -> Indices:
        """By split and stage."""
        return np.hstack([self.fronts.take(self.front_of, axis=0), self.backs.take(self.back_of, axis=0)])


@lru_cache(maxsize=64)
def consecutive_chunks(sizes: tuple[Range, ...], layers: int) -> Indices:
    """The splits whose larger inner stages form one run."""
    first_range, inner, *_, last_range = sizes
    inner_stages = np.arange(len(sizes) - 2)
    run_starts, run_ends = np.triu_indices(len(inner_stages) + 1 if inner.least < inner.most else 0, 1)
    run_starts = np.append(0, run_starts)[:, None]  # the first run is empty
    run_ends = np.append(0, run_ends)[:, None]

    blocks = []
    for smaller, most_at_end in _smaller_sizes(inner):
        firsts = np.arange(first_range.least, most_at_end + 1)
        # By run and size of the first stage: the layers that are left for the last.
        lasts = layers - smaller * len(inner_stages) - (run_ends - run_starts) - firsts
        run, first = np.nonzero((last_range.least <= lasts) & (lasts <= most_at_end))
        is_larger = (run_starts[run] <= inner_stages) & (inner_stages < run_ends[run])
        blocks.append(np.column_stack([firsts[first] + 1, smaller + is_larger, lasts[run, first] + 1]))
    return np.vstack(blocks).astype(np.int16)


@lru_cache(maxsize=16)
def freely_ordered_chunks(sizes: tuple[Range, ...], layers: int) -> Halves:
    """The splits with their larger inner stages anywhere."""
    first_range, inner, *_, last_range = sizes
    front_stages = len(sizes) // 2 - 1  # inner ones
    back_stages = len(sizes) - 2 - front_stages

    blocks = []
    fronts_before = 0
    backs_before = 0
    for smaller, most_at_end in _smaller_sizes(inner):
        inner_sizes = Range(smaller, min(smaller + 1, inner.most))
        fronts = _from_an_end(Range(first_range.least, most_at_end), inner_sizes, front_stages)
        backs = _from_an_end(Range(last_range.least, most_at_end), inner_sizes, back_stages)[:, ::-1]
        left_for_back = layers + 2 - fronts.sum(axis=1, dtype=np.int16)
        pairs = np.flatnonzero(left_for_back[:, None] == backs.sum(axis=1, dtype=np.int16))
        front_of, back_of = np.divmod(pairs, max(1, len(backs)))
        blocks.append(Halves(fronts, backs, fronts_before + front_of, backs_before + back_of))
        fronts_before += len(fronts)
        backs_before += len(backs)
    return Halves._make(np.concatenate(field) for field in zip(*blocks, strict=True))


def _smaller_sizes(inner: Range) -> Iterator[tuple[int, int]]:
    """Each with the most layers that an end stage may then hold."""
    for smaller in range(inner.least, max(inner.least + 1, inner.most)):
        yield smaller, min(inner.most, smaller + 1)


def _from_an_end(end: Range, inner: Range, inner_stages: int) -> Indices:
    """Every choice of lengths for an end stage, and for so many inner stages next to it."""
    ranges = [Range(end.least + 1, end.most + 1), *[inner] * inner_stages]
    counts = [max(0, lengths.most - lengths.least + 1) for lengths in ranges]
    above_least = np.indices(counts).reshape(len(ranges), -1).T
    choices: Indices = above_least + np.array([lengths.least for lengths in ranges])
    return choices
