"""The recompute that a family needs, from the memory of all its ranks together.

`busiest.py` looks at one early rank, and takes each of its layers for the smallest and cheapest kind, in the chunk
with the fewest passes in flight. That says little of a model with unlike layers, or of a V-shaped schedule, in which
every rank has one chunk with few passes. Sums over all ranks do not depend on who holds what, so here each layer
counts as what it is, with the fewest passes that any stage within its reach has.

For one set of modules, the choice of layers to recompute whole is then a knapsack. To take them by the fraction, in
the order of their time for each byte spared, gives a lower bound on it.
"""

from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array, Indices

LEAST_BYTES = 1e-9  # stands in for none, below a fraction bar


class LayerMemory(NamedTuple):
    """One pass through each kind of layer."""

    room_bytes: float  # that all ranks together have for activations
    saved_bytes: Array  # by set of modules and kind
    rerun_s: Array  # likewise
    full_saved_bytes: Array  # by kind, when the layer is recomputed whole
    full_rerun_s: Array


def least_recompute_s(memory: LayerMemory, kinds: Indices, in_flight: Array) -> float:
    """For one micro-batch through the whole model; infinite if nothing fits. The two arrays are by layer."""
    held_bytes = in_flight * memory.saved_bytes[:, kinds]  # from here on by set of modules and layer
    excess_bytes = held_bytes.sum(axis=1, keepdims=True) - memory.room_bytes
    spared_bytes = np.maximum(held_bytes - in_flight * memory.full_saved_bytes[kinds], LEAST_BYTES)
    rerun_s = np.minimum(memory.rerun_s, memory.full_rerun_s)[:, kinds]
    byte_s = (memory.full_rerun_s[kinds] - rerun_s) / spared_bytes

    order = np.argsort(byte_s, axis=1)
    sets = np.arange(len(order))[:, None]
    spared_bytes = spared_bytes[sets, order]
    spared_so_far = spared_bytes.cumsum(axis=1)
    taken_bytes = np.minimum(np.maximum(excess_bytes - spared_so_far + spared_bytes, 0), spared_bytes)
    total_s = rerun_s.sum(axis=1) + (taken_bytes * byte_s[sets, order]).sum(axis=1)
    return float(total_s.min(initial=np.inf, where=spared_so_far[:, -1] >= excess_bytes[:, 0]))
