"""A layout's recompute choices side by side, so that one pass of array code bounds them all.

A *choice* is a set of modules to recompute, and a count of layers at the start of each stage to recompute whole.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import FULL, Array
from simulator.cost.table import Pass, Table

TIME, SAVED, WORKSPACE = range(3)  # of `pass_columns`


def pass_columns(cost: Pass) -> tuple[float, float, float]:
    return cost.forward_s + cost.backward_s, cost.saved_bytes, cost.workspace_bytes


class RecomputeChoices(NamedTuple):
    """The first axis of each array is the choice."""

    # By choice and kind.
    layer_s: Array  # the least that a layer's forward and backward take
    plain_saved_bytes: Array  # by a layer that is not recomputed whole

    # With the shape (choice, 1, 1), so that they broadcast against arrays by rank and layers held.
    full_layers: Array  # the count
    rerun_s: Array  # the least that recomputing a layer whole adds to `layer_s`
    least_saved_bytes: Array  # by any layer
    least_workspace_bytes: Array
    least_peak_bytes: Array  # what any layer saves, and its workspace on top
    head_s: Array
    head_saved_bytes: Array
    head_workspace_bytes: Array

    @property
    def sparable_bytes(self) -> Array:
        """By choice and kind: what a plain layer saves beyond the least."""
        return self.plain_saved_bytes - self.least_saved_bytes[:, 0]


def choices_of(table: Table, module_costs: Array, counts: Sequence[Sequence[int]]) -> RecomputeChoices:
    """`module_costs` has `pass_columns` by set of modules and by kind, with the head last. `counts` are by set."""
    full_layers = np.array([count for own in counts for count in own], dtype=float)[:, None, None]
    costs = np.repeat(module_costs, [len(own) for own in counts], axis=0)
    plain = costs[:, :-1]
    head = costs[:, -1]
    full = np.array([pass_columns(row.under(FULL)) for row in table.rows])
    # Recompute can be the faster way, as when it spares a copy to the host.
    least = np.where(full_layers > 0, np.minimum(plain, full), plain)
    plain_peak_bytes = plain[..., SAVED] + plain[..., WORKSPACE]
    either_peak_bytes = np.minimum(plain_peak_bytes, full[:, SAVED] + full[:, WORKSPACE])
    peak_bytes = np.where(full_layers[:, 0] > 0, either_peak_bytes, plain_peak_bytes)
    return RecomputeChoices(
        layer_s=least[..., TIME],
        plain_saved_bytes=plain[..., SAVED],
        full_layers=full_layers,
        rerun_s=(full[:, TIME] - least[..., TIME]).min(1)[:, None, None],
        least_saved_bytes=least[..., SAVED].min(1)[:, None, None],
        least_workspace_bytes=least[..., WORKSPACE].min(1)[:, None, None],
        least_peak_bytes=peak_bytes.min(1)[:, None, None],
        head_s=head[:, TIME, None, None],
        head_saved_bytes=head[:, SAVED, None, None],
        head_workspace_bytes=head[:, WORKSPACE, None, None],
    )
