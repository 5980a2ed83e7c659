"""What every possible stage of a layout costs, in arrays.

A stage is a *stretch* of consecutive layers. Here the embedding and the head count as layers too, so the model is a row
of `layers + 2` positions, the first stage starts at position 0, and no other does. A stretch is named by its start and
its length, and each of its costs is a running sum along the row.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.splits import Range
from simulator.cost.table import END_OPTION, Pass, Row, Table, slot_times
from simulator.schedules import SCHEDULES

Array = NDArray[np.float64]
Indices = NDArray[np.intp]
FULL, PLAIN = 0, -1  # a row's options: the whole layer is recomputed, or only the layout's modules


class Stretches(NamedTuple):
    """By start and length."""

    forward_s: Array
    backward_s: Array
    weight_s: Array  # the weights' gradients, in a schedule that puts them off
    tail_s: Array
    static_bytes: Array
    update_bytes: Array
    saved_bytes: Array
    workspace_bytes: Array

    @property
    def load_s(self) -> Array:
        return self.forward_s + self.backward_s + self.weight_s


@lru_cache(maxsize=16)
def kinds_before(kinds: tuple[int, ...]) -> Indices:
    """By the number of leading layers, and by kind: how many of those are of the kind."""
    is_kind = np.array([-1, *kinds])[:, None] == np.arange(max(kinds) + 1)
    return np.cumsum(is_kind, axis=0)


def lengths_of(sizes: Sequence[Range]) -> list[Range]:
    """The stages' sizes, with the embedding and the head."""
    lengths = list(sizes)
    for stage in (0, -1):
        lengths[stage] = Range(lengths[stage].least + 1, lengths[stage].most + 1)
    return lengths


def cells_of(lengths: Indices, width: int) -> Indices:
    """By split and stage: the stretch, as an index into the flattened arrays of `Stretches`, which are so wide."""
    starts = np.cumsum(lengths, axis=1) - lengths
    cells: Indices = starts * width + lengths
    return cells


def position_costs(table: Table, option: int) -> Array:
    """By field of `Stretches` and by position: one layer's costs under an option."""

    def fields(row: Row, cost: Pass) -> tuple[float, ...]:
        memory = (row.static_bytes, row.update_bytes, cost.saved_bytes, cost.workspace_bytes)
        return (*slot_times(cost, table.shape), row.tail_s, *memory)

    by_kind = [fields(row, row.under(option)) for row in table.rows]
    by_kind += [fields(row, row.under(END_OPTION)) for row in (table.first, table.last)]
    embedding = len(table.rows)
    return np.array(by_kind).T[:, [embedding, *table.layers, embedding + 1]]


def stretches_of(table: Table, full_layers: int, longest: int) -> Stretches:
    """For stages that recompute their first `full_layers` layers whole, up to `longest` positions long."""
    positions = len(table.layers) + 2
    starts = np.arange(positions if table.shape.stages > 1 else 1)[:, None]
    offsets = np.arange(longest)
    covered = np.minimum(starts + offsets, positions - 1)  # a stretch that runs past the head is never used
    each = position_costs(table, PLAIN)[:, covered]
    if full_layers:
        is_full = np.where(starts == 0, offsets - 1, offsets) < full_layers
        each = np.where(is_full, position_costs(table, FULL)[:, covered], each)

    sums = np.zeros((len(each), len(starts), longest + 1))
    np.cumsum(each, axis=-1, out=sums[..., 1:])
    stretches = Stretches(*sums)
    stretches.forward_s[...] += table.pass_s
    stretches.backward_s[...] += table.pass_s

    # As in `simulator.step.memory.stage_workspace`: the most that any layer needs, less what the later ones have freed.
    needs = Stretches(*each).workspace_bytes
    if SCHEDULES[table.shape.schedule].splits_backward:
        stretches.workspace_bytes[:, 1:] = np.maximum.accumulate(needs, axis=1)
    else:
        saved = stretches.saved_bytes[:, 1:]
        stretches.workspace_bytes[:, 1:] = np.maximum.accumulate(needs + saved, axis=1) - saved
    return stretches
