"""A lower bound on the busiest rank's time for one micro-batch, when memory is short.

The early ranks of a pipeline hold the most micro-batches in flight, so they run out of memory first. There are two ways
out, and each costs time: the early ranks recompute, or the late ranks take over some of their layers. The bound tries
a few amounts of the second, finds the least recompute that each leaves, and takes the cheapest.

Only the model's main layer kinds are counted, each as cheap and as small as the least of them. Leaving layers out
can only lower the bound. Arrays are by option (a sharding with a schedule) and expert grid, unless they say otherwise.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.stretches import Array

# The layers of the fullest late rank, against an even split, at which one case ends and the next begins.
LATE_LOADS = np.array([1, 1.1, 1.25, 1.6])[:, None, None]


class Ways(NamedTuple):
    """Of recomputing, which the framework accepts."""

    module_sets: NDArray[np.bool_]  # by set of modules and expert grid
    whole_layers: NDArray[np.bool_]  # by expert grid


class MainLayer(NamedTuple):
    """A layer that is nowhere dearer than any of the main kinds."""

    layers: float  # in the model
    time_s: Array  # forward and backward
    idle_s: Array  # that its backward waits for sharded weights anyway, and that recompute may use for nothing
    static_bytes: Array
    saved_bytes: Array  # by expert grid
    rerun_s: Array  # by set of modules and expert grid
    spared_bytes: Array  # likewise; minus infinity for a set that is refused
    full_rerun_s: Array  # by expert grid
    full_spared_bytes: Array
    whole_layers: NDArray[np.bool_]  # by expert grid: they can be recomputed
    all_or_none: bool  # of the layers are recomputed whole
    mixes: bool  # modules and whole layers can be recomputed together


def busiest_rank_s(layer: MainLayer, pp: Array, room_bytes: Array, in_flight: Array) -> Array:
    """`room_bytes` is what an early rank has for its layers, and `in_flight` the passes that it holds of each.

    Let L be the layers of the fullest late rank, and k[0] < k[1] < ... the limits from `LATE_LOADS`. Every split falls
    in one case, so the least over the cases is a bound:

    - k[i-1] < L <= k[i]. That rank must run k[i-1] + 1 layers, and hold their weights. The late ranks hold at most
      k[i] each, so some early rank holds its share of all the rest, and must recompute enough to fit them.
    - L > k[-1]. That rank alone decides.
    """
    early_ranks = np.ceil(pp / 2)
    late_ranks = pp - early_ranks
    even_share = np.ceil(layer.layers / pp)
    most_late = np.ceil(even_share * LATE_LOADS)  # from here on the first axis is the case

    least_early = np.ceil((layer.layers - late_ranks * most_late) / early_ranks)
    early_s = np.where(least_early < 1, 0, _rank_s(layer, np.maximum(least_early, 1), room_bytes, in_flight))

    # In the first case no late rank need be full, but some rank holds an even share.
    least_late = np.concatenate([even_share[None], most_late + 1])
    late_s = np.where(least_late * layer.static_bytes > room_bytes, np.inf, least_late * layer.time_s)
    within_limits_s = np.maximum(late_s[:-1], early_s).min(axis=0)
    beyond_limits_s = np.where(late_ranks > 0, late_s[-1], np.inf)
    bound_s: Array = np.minimum(within_limits_s, beyond_limits_s)
    return bound_s


def _rank_s(layer: MainLayer, layers: Array, room_bytes: Array, in_flight: Array) -> Array:
    """A rank's time with so many layers, and with the least recompute that makes them fit."""
    pass_room_bytes = (room_bytes / layers - layer.static_bytes) / in_flight
    added_s = np.maximum(_least_rerun_s(layer, pass_room_bytes) - layer.idle_s, 0)
    rank_s: Array = layers * (layer.time_s + added_s)
    return rank_s


def _least_rerun_s(layer: MainLayer, room_bytes: Array) -> Array:
    """The least time in which recompute can bring a layer's mean saved bytes down to `room_bytes`.

    One set of modules serves all layers, so it is enough or it is not. Whole layers can be had by the fraction: each
    adds a forward, less the modules that it no longer reruns, and spares at most all its bytes.
    """
    excess_bytes = layer.saved_bytes - room_bytes
    rerun_s = layer.rerun_s[:, None, None, :]  # by set, case, option and expert grid
    left_bytes = excess_bytes - layer.spared_bytes[:, None, None, :]
    with_modules_s = np.where(left_bytes <= 0, rerun_s, np.inf).min(axis=0, initial=np.inf)

    full_share = np.maximum(excess_bytes, 0) / layer.full_spared_bytes
    with_layers_s = layer.full_rerun_s * (np.sign(full_share) if layer.all_or_none else full_share)
    if layer.mixes:
        full_share = (left_bytes / layer.full_spared_bytes).clip(0, 1)
        mixed_s = np.minimum(rerun_s + full_share * (layer.full_rerun_s - rerun_s), layer.full_rerun_s)
        with_layers_s = np.minimum(with_layers_s, mixed_s.min(axis=0, initial=np.inf))
    least_s = np.where(layer.whole_layers, np.minimum(with_modules_s, with_layers_s), with_modules_s)
    return np.where(room_bytes < 0, np.inf, least_s)
