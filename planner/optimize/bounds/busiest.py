"""A lower bound on the busiest rank's time for one micro-batch, when memory is short.

The early ranks of a pipeline hold the most micro-batches in flight, so they run out of memory first. There are two ways
out, and each costs time: the early ranks recompute, or the late ranks take over some of their layers. The bound tries
a few amounts of the second, finds the least recompute that each leaves, and takes the cheapest.
Recompute seldom stays on the early ranks: all ranks share one set of modules, and most frameworks have one count of
whole layers for all stages. What an early rank needs then slows the fullest rank and the mean rank too.

Only the model's main layer kinds are counted, each as cheap and as small as the least of them. Leaving layers out
can only lower the bound. Arrays are by option (a sharding with a schedule) and expert grid, unless they say otherwise.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.stretches import Array

# The layers of the fullest late rank, against an even split, at which one case ends and the next begins.
LATE_LOADS = np.array([1, 1.1, 1.25, 1.6])[:, None, None]
ROUNDING_LAYERS = 1e-9  # an error of arithmetic must not be rounded up to one more layer


class Ways(NamedTuple):
    """Of recomputing, which the framework accepts."""

    module_sets: NDArray[np.bool_]  # by set of modules and expert grid
    whole_layers: NDArray[np.bool_]  # by expert grid


class MainLayer(NamedTuple):
    """A layer that is nowhere dearer than any of the main kinds."""

    layers: float  # in the model
    other_layers: float  # of the kinds that are left out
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


class Pipeline(NamedTuple):
    pp: Array
    whole_s: Array  # one micro-batch through the whole model, without recompute
    room_bytes: Array  # that an early rank has for its layers
    in_flight: Array  # the passes that it holds of each
    echoes: Array  # layers that the whole pipeline recomputes, for each that one rank does


class _Case(NamedTuple):
    """The first axis is the case."""

    early_layers: Array  # some early rank holds at least so many
    fullest_layers: Array  # and some rank so many
    excess_bytes: Array  # what recompute must spare of the mean layer pass on that early rank


def busiest_rank_s(layer: MainLayer, pipeline: Pipeline) -> Array:
    """Let L be the layers of the fullest late rank, and k[0] < k[1] < ... the limits from `LATE_LOADS`.

    Every split falls in one case, so the least over the cases is a bound:

    - k[i-1] < L <= k[i]. That rank must run k[i-1] + 1 layers, and hold their weights. The late ranks hold at most
      k[i] each, so some early rank holds its share of all the rest, and must recompute enough to fit them.
    - L > k[-1]. That rank alone decides.
    """
    early_ranks = np.ceil(pipeline.pp / 2)
    late_ranks = pipeline.pp - early_ranks
    even_share = np.ceil(layer.layers / pipeline.pp)
    most_late = np.ceil(even_share * LATE_LOADS)  # from here on the first axis is the case
    least_early = np.ceil((layer.layers - late_ranks * most_late) / early_ranks)
    # In the first case no late rank need be full, but some rank holds an even share.
    least_late = np.concatenate([even_share[None], most_late + 1])
    is_too_heavy = least_late * layer.static_bytes > pipeline.room_bytes

    early_layers = np.maximum(least_early, 1)
    pass_room_bytes = (pipeline.room_bytes / early_layers - layer.static_bytes) / pipeline.in_flight
    pass_room_bytes = np.where(least_early < 1, np.inf, pass_room_bytes)
    excess_bytes = np.maximum(layer.saved_bytes - pass_room_bytes, 0)
    case = _Case(early_layers, np.maximum(least_late[:-1], least_early), excess_bytes)
    with_layers_s = _with_both_s(layer, case) if layer.mixes else _with_whole_layers_s(layer, pipeline, case)
    by_case_s = np.minimum(_with_modules_s(layer, pipeline, case), np.where(layer.whole_layers, with_layers_s, np.inf))
    by_case_s[is_too_heavy[:-1] | (pass_room_bytes < 0)] = np.inf

    beyond_limits_s = np.where(is_too_heavy[-1] | (late_ranks == 0), np.inf, least_late[-1] * layer.time_s)
    least_s = np.minimum(by_case_s.min(axis=0), beyond_limits_s)
    bound_s: Array = np.maximum(least_s, pipeline.whole_s / pipeline.pp)
    return bound_s


def _with_modules_s(layer: MainLayer, pipeline: Pipeline, case: _Case) -> Array:
    """One set of modules serves all layers. So it is enough or it is not, and every rank pays for it."""
    is_enough = layer.spared_bytes[:, None, None, :] >= case.excess_bytes  # by set, case, option and expert grid
    rerun_s = np.where(is_enough, layer.rerun_s[:, None, None, :], np.inf).min(axis=0, initial=np.inf)
    added_s = np.maximum(rerun_s - layer.idle_s, 0)
    fullest_s = case.fullest_layers * (layer.time_s + added_s)
    rank_s: Array = np.maximum(fullest_s, (pipeline.whole_s + layer.layers * added_s) / pipeline.pp)
    return rank_s


def _with_whole_layers_s(layer: MainLayer, pipeline: Pipeline, case: _Case) -> Array:
    """Each adds a forward, and spares at most all its bytes."""
    on_early_rank = np.ceil(case.early_layers * case.excess_bytes / layer.full_spared_bytes - ROUNDING_LAYERS)
    if layer.all_or_none:
        in_pipeline = np.where(on_early_rank > 0, layer.layers, 0)
        on_early_rank = np.where(on_early_rank > 0, case.fullest_layers, 0)
        early_layers = case.fullest_layers
    else:  # the other stages may spend their counts on layers of other kinds
        in_pipeline = np.minimum(pipeline.echoes * on_early_rank - layer.other_layers, layer.layers)
        early_layers = case.early_layers
    added_s = np.maximum(layer.full_rerun_s - layer.idle_s, 0)
    early_s = early_layers * layer.time_s + on_early_rank * added_s
    mean_s = (pipeline.whole_s + in_pipeline * added_s) / pipeline.pp
    rank_s: Array = np.maximum(np.maximum(early_s, mean_s), case.fullest_layers * layer.time_s)
    return rank_s


def _with_both_s(layer: MainLayer, case: _Case) -> Array:
    """Whole layers are taken by the fraction. Each adds a forward, less the modules that it no longer reruns."""
    modules_s = layer.rerun_s[:, None, None, :]  # by set, case, option and expert grid
    left_bytes = case.excess_bytes - layer.spared_bytes[:, None, None, :]
    full_share = np.minimum(np.maximum(left_bytes, 0) / layer.full_spared_bytes, 1)
    mixed_s = (modules_s + full_share * (layer.full_rerun_s - modules_s)).min(axis=0, initial=np.inf)
    alone_s = layer.full_rerun_s * np.minimum(case.excess_bytes / layer.full_spared_bytes, 1)
    added_s = np.maximum(np.minimum(mixed_s, alone_s) - layer.idle_s, 0)
    rank_s: Array = np.maximum(case.early_layers * (layer.time_s + added_s), case.fullest_layers * layer.time_s)
    return rank_s
