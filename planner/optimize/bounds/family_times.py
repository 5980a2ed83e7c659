"""Rough lower bounds on step time, for many families of one dense grid at once.

A large search has millions of layouts, so this first sieve works on arrays, and counts three things:

1. The work. Each layer's time comes from the simulator's own formulas in `simulator.cost.overlap`. Some small costs
   are left out, and by the rule stated there, that can only lower the result.
2. The busiest rank, with the recompute that memory forces on it (`busiest.py`).
3. The part of the pipeline's bubble that no split of the layers avoids (`bubble.py`, and the paths below).

An option is a sharding with a schedule. Arrays are by option, expert grid and layer kind, as far as they have those.
"""

from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array, Indices
from planner.optimize.bounds.all_memory import LayerMemory
from planner.optimize.bounds.bubble import Filling, mean_wait_s, slowest_rank_s
from planner.optimize.bounds.busiest import MainLayer, Pipeline, Ways, busiest_rank_s
from planner.optimize.bounds.options import OptionArrays
from planner.optimize.bounds.work import Work
from simulator.cost.overlap import fsdp_backward_wait_s, fsdp_forward_wait_s, sync_wait_s
from simulator.cost.state import sharding_buffer_bytes
from simulator.spec import Framework

# On the axis of kinds, the embedding and the head follow the kinds of the model's layers.
BODY = slice(0, -2)
ENDS = slice(-2, None)
HEAD = -1


class StateArrays(NamedTuple):
    """`State`, with an array for each field that the bounds read."""

    static_bytes: Array
    gathered_bytes: Array
    scattered_bytes: Array
    gather_s: Array
    regather_s: Array
    scatter_s: Array
    reduce_s: Array
    broadcast_s: Array
    optimizer_s: Array


class Stacking(NamedTuple):
    """What is the same for all families of a job."""

    counts: Array  # the layers of each kind
    main_kinds: Indices
    slowdown: float
    pass_s: float  # the least that a stage takes to start a forward or a backward, before the slowdown
    step_s: float  # the least that any step adds, likewise
    offloads_activations: bool
    in_set: Array  # by set of recompute modules and module: 1 or 0
    all_or_none: bool  # of the layers are recomputed whole
    mixes: bool  # with modules
    framework: Framework


class FamilyTimes(NamedTuple):
    """The fields of `ranked.Family`, by option and expert grid."""

    bound_s: Array  # with the handicap; infinite where nothing fits
    pipeline_s: Array
    busy_s: Array
    work_s: Array
    starts_s: Array
    layer_s: Array
    tail_s: Array
    deep_tail_s: Array


class LayerCosts(NamedTuple):
    """What the bounds of a single family read of its layers. Its methods apply the slowdown."""

    stacking: Stacking
    work: Work
    states: StateArrays
    forward_s: Array  # with the waits for sharded weights
    backward_s: Array
    idle_s: Array  # of those waits, which recompute may use for nothing
    free_bytes: Array  # on each rank

    def passes_s(self, option: int, experts: int) -> Array:
        """By direction and kind, without recompute. The backward includes the weights' gradients."""
        own = (self.forward_s[option, experts], self.backward_s[option, experts], self.work.weight_s[experts])
        return np.multiply(self.stacking.slowdown, own)

    def memory(self, option: int, experts: int, pp: int) -> LayerMemory:
        """As in `_main_layer`, a set takes at least its dearest module's time, and spares at most their sum."""
        stacking = self.stacking
        work = self.work
        state_bytes = self.states.static_bytes[option, experts] @ stacking.counts
        input_bytes = work.input_bytes[experts, BODY]
        spared_bytes = stacking.in_set @ work.module_spared_bytes[experts, BODY].T
        rerun_s = (stacking.in_set[:, None] * work.module_rerun_s[experts, BODY]).max(axis=-1, initial=0)
        idle_s = self.idle_s[option, experts, BODY]
        return LayerMemory(
            room_bytes=pp * self.free_bytes[option, experts] - state_bytes,
            saved_bytes=np.maximum(work.saved_bytes[experts, BODY] - spared_bytes, input_bytes),
            rerun_s=stacking.slowdown * np.maximum(rerun_s - idle_s, 0),
            full_saved_bytes=input_bytes,
            full_rerun_s=stacking.slowdown * np.maximum(work.rerun_s[experts, BODY] - idle_s, 0),
        )


def family_times(
    stacking: Stacking, options: OptionArrays, work: Work, states: StateArrays, ways: Ways, logit_bytes: float
) -> tuple[FamilyTimes, LayerCosts]:
    counts = stacking.counts
    slowdown = stacking.slowdown
    forward_s, backward_s, idle_s = _sharded_passes_s(options, work, states)
    layer_s = forward_s + backward_s
    whole_s = layer_s @ counts  # one micro-batch through the whole model
    main_layer = _main_layer(stacking, work, states, ways, layer_s, idle_s)
    free_bytes = options.limit_bytes - sharding_buffer_bytes(
        stacking.framework, states.gathered_bytes.max(axis=-1), states.scattered_bytes.max(axis=-1)
    )
    room_bytes = _room_bytes(options, states, free_bytes, logit_bytes)
    busiest_s = busiest_rank_s(main_layer, Pipeline(options.pp, whole_s, room_bytes, options.in_flight, options.echoes))
    put_off_s = options.splits_backward * (work.weight_s @ counts)

    # With a split backward, the way back overlaps the weights' gradients.
    passing_s = np.where(options.splits_backward[..., None], forward_s, layer_s)[..., BODY].min(axis=-1)
    filling = Filling(options.pp, options.micro_batches, options.least_chunk * passing_s, options.head_rank)
    work_s = options.micro_batches * whole_s / options.pp
    filled_s = slowest_rank_s(filling, main_layer.layers, main_layer.time_s, layer_s[..., HEAD])
    busy_s = np.maximum(np.maximum(filled_s, work_s + mean_wait_s(filling)), options.micro_batches * busiest_s)
    starts_s = 2 * options.micro_batches * stacking.pass_s
    fewest_chunks = 1 + options.has_chunks
    round_trips_s = _round_trips_s(options, whole_s, put_off_s, busiest_s)
    pipeline_s = slowdown * np.maximum(busy_s + fewest_chunks * starts_s, round_trips_s)

    tail_s = _mean_tail_s(stacking, options, work, states, micro_batches=1.0)
    deep_tail_s = _mean_tail_s(stacking, options, work, states, micro_batches=options.pp[..., None])
    bound_s = options.handicap * (pipeline_s + np.where(options.has_chunks, deep_tail_s, tail_s))
    state_fits = states.static_bytes @ counts <= options.pp * options.limit_bytes
    fullest_bytes = np.ceil(main_layer.layers / options.pp) * main_layer.static_bytes
    backward_fits = fullest_bytes + work.peak_bytes[:, stacking.main_kinds].min(axis=1) <= free_bytes
    times = FamilyTimes(
        bound_s=np.where(state_fits & backward_fits, bound_s, np.inf),
        pipeline_s=pipeline_s,
        busy_s=slowdown * busy_s,
        work_s=slowdown * work_s,
        starts_s=np.broadcast_to(slowdown * starts_s, work_s.shape),
        layer_s=slowdown * passing_s,
        tail_s=tail_s,
        deep_tail_s=deep_tail_s,
    )
    return times, LayerCosts(stacking, work, states, forward_s, backward_s, idle_s, free_bytes)


def _mean_tail_s(
    stacking: Stacking, options: OptionArrays, work: Work, states: StateArrays, micro_batches: Array | float
) -> Array:
    """The mean rank's gradient sync, behind so many micro-batches, its optimizer step, and the step's overhead."""
    forward_s = micro_batches * work.forward_s
    if not stacking.framework.overlaps_weight_gather:
        forward_s = np.zeros_like(forward_s)
    backward_s = micro_batches * work.backward_s
    sync_s = sync_wait_s(states.reduce_s, states.broadcast_s, forward_s, backward_s, options.sync_share[..., None])
    mean_rank_s = (sync_s + states.optimizer_s) @ stacking.counts / options.pp
    tail_s: Array = stacking.slowdown * (mean_rank_s + stacking.step_s)
    return tail_s


def _main_layer(
    stacking: Stacking, work: Work, states: StateArrays, ways: Ways, layer_s: Array, idle_s: Array
) -> MainLayer:
    main = stacking.main_kinds
    layers = stacking.counts[main].sum()
    saved_bytes = work.saved_bytes[:, main]
    least_saved_bytes = saved_bytes.min(axis=1)
    if stacking.offloads_activations:
        least_saved_bytes = np.zeros_like(least_saved_bytes)
    # Modules may share operators. So a set takes at least its dearest module's time, and spares at most their sum.
    module_rerun_s = work.module_rerun_s[:, main].min(axis=1).T  # by module and expert grid
    set_spared_bytes = stacking.in_set @ work.module_spared_bytes[:, main].max(axis=1).T
    # Then a set's time is none or some module's. For each of those, only the set that spares most matters.
    rerun_s = np.vstack([np.zeros(len(saved_bytes)), module_rerun_s])
    slower_modules = stacking.in_set @ (module_rerun_s > rerun_s[:, None])  # by time, set and expert grid
    is_as_quick = ways.module_sets & (slower_modules == 0)
    spared_bytes = np.where(is_as_quick, set_spared_bytes, -np.inf).max(axis=1, initial=-np.inf)
    return MainLayer(
        layers=layers,
        other_layers=stacking.counts[BODY].sum() - layers,
        time_s=layer_s[..., main].min(axis=-1),
        idle_s=idle_s[..., main].max(axis=-1),
        static_bytes=states.static_bytes[..., main].min(axis=-1),
        saved_bytes=least_saved_bytes,
        rerun_s=rerun_s,
        spared_bytes=spared_bytes,
        full_rerun_s=work.rerun_s[:, main].min(axis=1),
        full_spared_bytes=saved_bytes.max(axis=1, initial=1),
        whole_layers=ways.whole_layers,
        all_or_none=stacking.all_or_none,
        mixes=stacking.mixes,
    )


def _room_bytes(options: OptionArrays, states: StateArrays, free_bytes: Array, logit_bytes: float) -> Array:
    """What an early rank has left for its layers. It is negative if the last rank cannot even hold the logits."""
    # Without a pipeline, the one rank also holds both ends of the model.
    end_bytes = np.where(options.pp == 1, states.static_bytes[..., ENDS].sum(axis=-1) + logit_bytes, 0)
    room_bytes = free_bytes + options.spill_bytes - end_bytes
    return np.where(logit_bytes > options.limit_bytes, -1, room_bytes)


def _sharded_passes_s(options: OptionArrays, work: Work, states: StateArrays) -> tuple[Array, Array, Array]:
    """A layer's forward and backward with its waits for sharded weights, and how much of that recompute could fill."""
    share = options.fsdp_share[..., None]
    forward_wait_s = fsdp_forward_wait_s(states.gather_s, work.forward_s, share)
    backward_wait_s = fsdp_backward_wait_s(states.regather_s, states.scatter_s, work.backward_s, share)
    least_wait_s = fsdp_backward_wait_s(states.regather_s, states.scatter_s, np.array(np.inf), share)
    has_backward = work.backward_s > 0
    backward_s = np.where(has_backward, work.backward_s + backward_wait_s, 0)
    return work.forward_s + forward_wait_s, backward_s, np.where(has_backward, backward_wait_s - least_wait_s, 0)


def _round_trips_s(options: OptionArrays, whole_s: Array, put_off_s: Array, busiest_s: Array) -> Array:
    """The longer of two paths that every split has. `busiest_s` is the busiest rank's share of `whole_s`."""
    micro_batches = options.micro_batches
    pp = options.pp
    one_round_trip_s = whole_s - put_off_s  # weight gradients that are put off are not on the way back
    # 1F1B makes a round trip at each end of the step; whole.py derives these two forms.
    # ZB-H1 without its weight gradients is 1F1B, and leaving work out only shortens a path.
    pace_s = np.where(options.splits_backward, one_round_trip_s / pp, busiest_s)
    with np.errstate(invalid="ignore"):  # 0 x infinity where nothing fits, which `fmax` then passes over
        long_step_s = 2 * one_round_trip_s + (micro_batches - pp - 1) * pace_s
    short_step_s = 2 * one_round_trip_s * micro_batches / (pp + 1)
    two_round_trips_s = np.where(options.has_1f1b_order, np.where(micro_batches > pp, long_step_s, short_step_s), 0)
    longest_s: Array = np.fmax(one_round_trip_s, two_round_trips_s)
    return longest_s
