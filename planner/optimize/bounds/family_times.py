"""Rough lower bounds on step time, for many families of one dense grid at once.

A large search has millions of layouts, so this first sieve works on arrays, and counts three things:

1. The work. Each layer's time comes from the simulator's own formulas in `simulator.cost.overlap`. Some small costs
   are left out, and by the rule stated there, that can only lower the result.
2. The busiest rank, with the recompute that memory forces on it (`busiest.py`).
3. The part of the pipeline's bubble that no split of the layers avoids.

An option is a sharding with a schedule. Arrays are by option, expert grid and layer kind, as far as they have those.
"""

from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array, Indices
from planner.optimize.bounds.busiest import MainLayer, busiest_rank_s
from planner.optimize.bounds.work import Work
from simulator.cost.overlap import fsdp_backward_wait_s, fsdp_forward_wait_s, sync_wait_s
from simulator.cost.state import sharding_buffer_bytes
from simulator.spec import Framework

# On the axis of kinds, the embedding and the head follow the kinds of the model's layers.
BODY = slice(0, -2)
ENDS = slice(-2, None)


class OptionArrays(NamedTuple):
    """What the bounds need of each option. Each array has one row for each, and one column."""

    pp: Array
    micro_batches: Array
    in_flight: Array  # passes of each layer that every early rank holds, at least
    limit_bytes: Array  # of allocated memory; it may have a column for each expert grid
    spill_bytes: Array  # of activations that may wait on the host
    fsdp_share: Array  # of that traffic, which is exposed however much compute there is
    sync_share: Array
    has_chunks: Array  # these three are 1 or 0
    splits_backward: Array
    has_1f1b_order: Array


class StateArrays(NamedTuple):
    """`State`, with an array for each field that the bounds read."""

    static_bytes: Array
    gathered_bytes: Array
    scattered_bytes: Array
    gather_s: Array
    scatter_s: Array
    reduce_s: Array
    broadcast_s: Array
    optimizer_s: Array


class Stacking(NamedTuple):
    """What is the same for all families of a job."""

    counts: Array  # the layers of each kind
    main_kinds: Indices
    slowdown: float
    offloads_activations: bool
    in_set: Array  # by set of recompute modules and module: 1 or 0
    whole_layers: bool  # they can be recomputed
    all_or_none: bool
    mixes: bool  # with modules
    framework: Framework


class FamilyTimes(NamedTuple):
    """The fields of `ranked.Family`, by option and expert grid."""

    bound_s: Array  # infinite where nothing fits
    pipeline_s: Array
    work_s: Array
    layer_s: Array
    tail_s: Array
    deep_tail_s: Array


def family_times(
    stacking: Stacking, options: OptionArrays, work: Work, states: StateArrays, logit_bytes: float
) -> FamilyTimes:
    counts = stacking.counts
    slowdown = stacking.slowdown
    layer_s, idle_s = _sharded_layer_s(options, work, states)
    whole_s = layer_s @ counts  # one micro-batch through the whole model
    main_layer = _main_layer(stacking, work, states, layer_s, idle_s)
    busiest_s = busiest_rank_s(
        main_layer, options.pp, _room_bytes(stacking.framework, options, states, logit_bytes), options.in_flight
    )
    put_off_s = options.splits_backward * (work.weight_s @ counts)
    pipeline_s = slowdown * _pipeline_s(options, whole_s, put_off_s, np.maximum(busiest_s, whole_s / options.pp))

    tail_s = _mean_tail_s(stacking, options, work, states, micro_batches=np.ones_like(options.pp))
    deep_tail_s = _mean_tail_s(stacking, options, work, states, micro_batches=options.pp)
    bound_s = pipeline_s + np.where(options.has_chunks, deep_tail_s, tail_s)
    state_fits = states.static_bytes @ counts <= options.pp * options.limit_bytes
    return FamilyTimes(
        bound_s=np.where(state_fits, bound_s, np.inf),
        pipeline_s=pipeline_s,
        work_s=slowdown * options.micro_batches * whole_s / options.pp,
        layer_s=np.where(options.splits_backward, 0, slowdown * layer_s[..., BODY].min(axis=-1)),
        tail_s=tail_s,
        deep_tail_s=deep_tail_s,
    )


def _mean_tail_s(
    stacking: Stacking, options: OptionArrays, work: Work, states: StateArrays, micro_batches: Array
) -> Array:
    """The mean rank's gradient sync, behind so many micro-batches, and its optimizer step."""
    cover = micro_batches[..., None]
    share = options.sync_share[..., None]
    sync_s = sync_wait_s(states.reduce_s, states.broadcast_s, cover * work.forward_s, cover * work.backward_s, share)
    tail_s: Array = stacking.slowdown * (sync_s + states.optimizer_s) @ stacking.counts / options.pp
    return tail_s


def _main_layer(stacking: Stacking, work: Work, states: StateArrays, layer_s: Array, idle_s: Array) -> MainLayer:
    main = stacking.main_kinds
    saved_bytes = work.saved_bytes[:, main]
    least_saved_bytes = saved_bytes.min(axis=1)
    if stacking.offloads_activations:
        least_saved_bytes = np.zeros_like(least_saved_bytes)
    # Modules may share operators. So a set takes at least its dearest module's time, and spares at most their sum.
    in_set = stacking.in_set[:, None, :]
    module_rerun_s = work.module_rerun_s[:, main].min(axis=1)
    module_spared_bytes = work.module_spared_bytes[:, main].max(axis=1)
    return MainLayer(
        layers=stacking.counts[main].sum(),
        time_s=layer_s[..., main].min(axis=-1),
        idle_s=idle_s[..., main].max(axis=-1),
        static_bytes=states.static_bytes[..., main].min(axis=-1),
        saved_bytes=least_saved_bytes,
        rerun_s=(in_set * module_rerun_s).max(axis=-1, initial=0),
        spared_bytes=stacking.in_set @ module_spared_bytes.T,
        full_rerun_s=work.forward_s[:, main].min(axis=1) if stacking.whole_layers else None,
        full_spared_bytes=saved_bytes.max(axis=1).clip(min=1),
        all_or_none=stacking.all_or_none,
        mixes=stacking.mixes,
    )


def _room_bytes(framework: Framework, options: OptionArrays, states: StateArrays, logit_bytes: float) -> Array:
    """What an early rank has left for its layers. It is negative if the last rank cannot even hold the logits."""
    buffer_bytes = sharding_buffer_bytes(
        framework, states.gathered_bytes.max(axis=-1), states.scattered_bytes.max(axis=-1)
    )
    # Without a pipeline, the one rank also holds both ends of the model.
    end_bytes = np.where(options.pp == 1, states.static_bytes[..., ENDS].sum(axis=-1) + logit_bytes, 0)
    room_bytes = options.limit_bytes + options.spill_bytes - buffer_bytes - end_bytes
    return np.where(logit_bytes > options.limit_bytes, -1, room_bytes)


def _sharded_layer_s(options: OptionArrays, work: Work, states: StateArrays) -> tuple[Array, Array]:
    """A layer's forward and backward with its waits for sharded weights, and how much of that recompute could fill."""
    share = options.fsdp_share[..., None]
    forward_wait_s = fsdp_forward_wait_s(states.gather_s, work.forward_s, share)
    backward_wait_s = fsdp_backward_wait_s(states.gather_s, states.scatter_s, work.backward_s, share)
    least_wait_s = fsdp_backward_wait_s(states.gather_s, states.scatter_s, np.array(np.inf), share)
    has_backward = work.backward_s > 0
    layer_s = work.forward_s + forward_wait_s + np.where(has_backward, work.backward_s + backward_wait_s, 0)
    return layer_s, np.where(has_backward, backward_wait_s - least_wait_s, 0)


def _pipeline_s(options: OptionArrays, whole_s: Array, put_off_s: Array, busiest_s: Array) -> Array:
    """The longest of three paths that every split has. `busiest_s` is the busiest rank's share of `whole_s`."""
    micro_batches = options.micro_batches
    pp = options.pp
    along_busiest_s = micro_batches * busiest_s
    one_round_trip_s = whole_s - put_off_s  # weight gradients that are put off are not on the way back
    # 1F1B makes a round trip at each end of the step; whole.py derives these two forms.
    # ZB-H1 without its weight gradients is 1F1B, and leaving work out only shortens a path.
    pace_s = np.where(options.splits_backward, one_round_trip_s / pp, busiest_s)
    with np.errstate(invalid="ignore"):  # 0 x infinity where nothing fits, which `fmax` then passes over
        long_step_s = 2 * one_round_trip_s + (micro_batches - pp - 1) * pace_s
    short_step_s = 2 * one_round_trip_s * micro_batches / (pp + 1)
    two_round_trips_s = np.where(options.has_1f1b_order, np.where(micro_batches > pp, long_step_s, short_step_s), 0)
    longest_s: Array = np.fmax(np.maximum(along_busiest_s, one_round_trip_s), two_round_trips_s)
    return longest_s
