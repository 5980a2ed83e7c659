"""Rough lower bounds on step time, for all the expert grids, shardings and schedules of one dense grid at once.

A family is the layouts that share a grid, a sharding and a schedule. They differ only in their chunks a rank and in
their recompute. A large search has millions of layouts, so this first sieve works on arrays, and counts three things:

1. The work. Each layer's time comes from the simulator's own formulas in `simulator.cost.overlap`. Some small costs
   are left out, and by the rule stated there, that can only lower the result.
2. The busiest rank, with the recompute that memory forces on it (`busiest.py`).
3. The part of the pipeline's bubble that no split of the layers avoids.

An option is a sharding with a schedule. Arrays are by option, expert grid and layer kind, as far as they have those.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.bounds.busiest import MainLayer, busiest_rank_s
from planner.optimize.bounds.geometry import Array, Indices
from planner.optimize.bounds.work import ExpertOption, Work, WorkArrays
from planner.optimize.tables import Tables
from searchspaces.knobs import Choices
from searchspaces.layout import Layout, Sharding
from simulator.cost.grid import DenseGrid, Grid
from simulator.cost.overlap import (
    exposed_share,
    fsdp_backward_wait_s,
    fsdp_forward_wait_s,
    interleaved_wait_s,
    sync_wait_s,
)
from simulator.cost.sharding import State
from simulator.cost.state import sharding_buffer_bytes
from simulator.schedules import SCHEDULES, Shape
from simulator.spec import GIB
from simulator.step.headroom import headroom
from simulator.step.in_flight import first_backward

# On the axis of kinds, the embedding and the head follow the kinds of the model's layers.
BODY = slice(0, -2)
ENDS = slice(-2, None)
HARDLY_ANY = 1e-9  # passes in flight, where activations may wait on the host
MAIN_KIND_TOLERANCE = 0.2  # a main kind's parameters are within this of the kind that holds most of the model's


class Family(NamedTuple):
    layout: Layout  # with one chunk a rank, and no modules
    bound_s: float
    pipeline_s: float  # a bound without the tail, which is the gradient sync and the optimizer step
    work_s: float  # the same without any bubble
    layer_s: float  # the least by which a layer on an earlier rank delays a later one
    tail_s: float  # with one micro-batch to hide traffic behind
    deep_tail_s: float  # with pp of them, as all chunks but one have

    def bound_at_s(self, vpp: int, least_chunk: int) -> float:
        """A tighter bound for the members with `vpp` chunks a rank, each of at least `least_chunk` layers."""
        pp = self.layout.sharding.pp
        # Rank r starts after r chunks, of which the first may be empty. This is the mean of r - 1 over the ranks.
        chunks_ahead = (pp - 1) * (pp - 2) / (2 * pp)
        lead_s = chunks_ahead * least_chunk * self.layer_s
        return max(self.pipeline_s, self.work_s + lead_s) + interleaved_wait_s(self.tail_s, self.deep_tail_s, vpp)


class _Option(NamedTuple):
    sharding: Sharding
    schedule: str
    fewest_chunks: int


class _Options(NamedTuple):
    """What the bounds need of each option. Each array has one row for each, and one column."""

    pp: Array
    micro_batches: Array
    in_flight: Array  # passes of each layer that every early rank holds, at least
    limit_bytes: Array  # of allocated memory
    fsdp_share: Array  # of that traffic, which is exposed however much compute there is
    sync_share: Array
    has_chunks: Array  # these three are 1 or 0
    splits_backward: Array
    is_plain_1f1b: Array


class _States(NamedTuple):
    """`State`, with an array for each field that the bounds read."""

    static_bytes: Array
    gathered_bytes: Array
    scattered_bytes: Array
    gather_s: Array
    scatter_s: Array
    reduce_s: Array
    broadcast_s: Array
    optimizer_s: Array


class Restriction(NamedTuple):
    """A part of the space."""

    pins: Mapping[str, int] = {}  # keys of the dense grid or the sharding
    libraries: bool = True  # variants that need a further library are in it

    def allows_values(self, record: DenseGrid | Sharding) -> bool:
        return all(getattr(record, name, value) == value for name, value in self.pins.items())

    def allows_choices(self, choices: Choices) -> bool:
        return self.libraries or not any(choice.library for choice in choices)

    def allows(self, layout: Layout) -> bool:
        has_pins = self.allows_values(layout.grid.dense) and self.allows_values(layout.sharding)
        return has_pins and self.allows_choices(layout.choices)


@dataclass(frozen=True)
class RankedFamilies:
    """Those of one dense grid, best bound first. Few of them are ever looked at, so they stay in arrays until then."""

    dense: DenseGrid
    options: list[_Option]
    experts: list[ExpertOption]
    positions: Indices  # of each family, among all pairs of an option and an expert grid
    figures: Array  # by family: the fields of `Family` after its layout

    def __iter__(self) -> Iterator[Family]:
        return map(self._family, range(len(self.positions)))

    def within(self, restriction: Restriction) -> "RankedFamilies":
        options = np.array([restriction.allows_values(option.sharding) for option in self.options], dtype=bool)
        experts = np.array([restriction.allows_choices(option.choices) for option in self.experts], dtype=bool)
        allowed = np.outer(options, experts).take(self.positions)
        return replace(self, positions=self.positions[allowed], figures=self.figures[allowed])

    def first_without_pipeline(self) -> Family | None:
        has_pipeline = np.array([option.sharding.pp > 1 for option in self.options], dtype=bool)
        ranks = np.flatnonzero(~has_pipeline[self.positions // len(self.experts)])
        return self._family(int(ranks[0])) if len(ranks) else None

    def _family(self, rank: int) -> Family:
        option_index, experts_index = divmod(int(self.positions[rank]), len(self.experts))
        option = self.options[option_index]
        experts = self.experts[experts_index]
        layout = Layout(Grid(self.dense, experts.grid), option.sharding, option.schedule, choices=experts.choices)
        return Family(layout, *self.figures[rank].tolist())


class Families:
    def __init__(
        self,
        tables: Tables,
        common: Choices,
        variants: list[Choices],
        twin: "Families | None" = None,
        negligible_gain: float = 0,
    ) -> None:
        """For variants of the job that differ only in their routed experts.

        A `twin` has the same but for choices that only save the host's time. Where those gain a negligible share, its
        families stand for these.
        """
        self._layouts = tables.layouts
        self._passes = tables.passes(common)
        self._scenario = self._passes.scenario
        self._arrays = WorkArrays(tables, common, variants)
        self._twin = twin
        self._negligible_gain = negligible_gain
        self.largest_gain_left_out = 0.0
        self._may_offload = any(len(self._layouts.ladders[choices]) > 1 for choices in variants)
        self._counts = np.array([*tables.kind_counts, 1, 1], dtype=float)  # the layers of each kind
        self._expert_ranks = np.array([option.grid.ranks for option in self._arrays.experts])
        self._overlaps_ep = np.array([option.grid.overlap_ep for option in self._arrays.experts])
        self.of = cache(self._of)
        self.dense_bound_s = cache(self._dense_bound_s)
        self._twins_experts: list[int] | None = None  # the twin's own place for each expert grid
        if twin:
            without = self._layouts.variants.without
            places = {option: index for index, option in enumerate(twin._arrays.experts)}
            simpler = [ExpertOption(grid, without(own, "launches")) for grid, own in self._arrays.experts]
            if all(option in places for option in simpler):
                self._twins_experts = [places[option] for option in simpler]

        sizes = np.array([sum(self._arrays.parameters(kind)) for kind in self._passes.stack.kinds])
        usual_size = sizes[np.argmax(sizes * self._counts[BODY])]
        self._main_kinds = np.flatnonzero(np.isclose(sizes, usual_size, rtol=MAIN_KIND_TOLERANCE))

    def _dense_bound_s(self, dense: DenseGrid) -> float:
        """The roughest bound, for all families of a dense grid: its work outside the experts, spread over all GPUs.

        It is infinite if some part's activations alone fill a device.
        """
        if self._twin:  # the device's work is the same
            return self._twin.dense_bound_s(dense)
        if self._layouts.is_stand_in(dense):  # overlap never costs anything
            return self.dense_bound_s(dense._replace(overlap_tp=True))
        grid = Grid(dense)
        capacity_bytes = GIB * self._scenario.device.memory_gib / self._scenario.constants.memory_scale
        micro_batch_s = 0.0
        for kind, count in zip(self._arrays.kinds, self._counts.tolist(), strict=True):
            for part in kind.parts:
                if not part.routed:
                    totals = self._passes.part(part, grid)
                    if totals.saved_bytes > capacity_bytes:
                        return math.inf
                    micro_batch_s += count * (totals.forward.device_s + totals.backward.device_s)
        micro_batches = self._scenario.job.global_batch / dense.micro_batch
        at_once = self._scenario.cluster.gpus / (dense.tp * dense.cp)
        return self._passes.slowdown * micro_batch_s * micro_batches / at_once

    def _of(self, dense: DenseGrid) -> RankedFamilies:
        """The families that may fit in memory."""
        listed = self._list_options(dense)
        experts = self._arrays.experts
        none = RankedFamilies(dense, listed, experts, np.zeros(0, dtype=np.intp), np.zeros(0))
        if not listed or not experts:
            return none
        work = self._arrays.work(dense)
        is_worthwhile = self._is_worthwhile(dense, work)
        if not is_worthwhile.any():
            return none
        options = self._describe(dense, listed)
        states = self._states(dense, listed)
        slowdown = self._passes.slowdown

        layer_s, idle_s = _sharded_layer_s(options, work, states)
        whole_s = layer_s @ self._counts  # one micro-batch through the whole model
        main_layer = self._main_layer(work, states, layer_s, idle_s)
        room_bytes = self._room_bytes(dense, options, states)
        busiest_s = busiest_rank_s(main_layer, options.pp, room_bytes, options.in_flight)
        put_off_s = options.splits_backward * (work.weight_s @ self._counts)
        pipeline_s = slowdown * _pipeline_s(options, whole_s, put_off_s, np.maximum(busiest_s, whole_s / options.pp))

        tail_s = self._mean_tail_s(options, work, states, micro_batches=np.ones_like(options.pp))
        deep_tail_s = self._mean_tail_s(options, work, states, micro_batches=options.pp)
        bound_s = pipeline_s + np.where(options.has_chunks, deep_tail_s, tail_s)
        work_s = slowdown * options.micro_batches * whole_s / options.pp
        delay_s = np.where(options.splits_backward, 0, slowdown * layer_s[..., BODY].min(axis=-1))

        state_fits = states.static_bytes @ self._counts <= options.pp * options.limit_bytes
        experts_divide = self._layouts.gpus // options.pp % self._expert_ranks == 0
        possible = state_fits & experts_divide & np.isfinite(bound_s) & is_worthwhile & self._suits(dense, listed)
        positions = np.flatnonzero(possible)
        positions = positions[np.argsort(bound_s.take(positions), kind="stable")]
        figures = (bound_s, pipeline_s, work_s, delay_s, tail_s, deep_tail_s)
        return replace(none, positions=positions, figures=np.column_stack([each.take(positions) for each in figures]))

    def _is_worthwhile(self, dense: DenseGrid, work: Work) -> NDArray[np.bool_]:
        """By expert grid: whether these variants may gain more than a negligible share over the twin's.

        A step is a sum of passes, so it cannot shrink by a larger share than the pass that shrinks most. The embedding
        and the head are set against the lightest layer: a stage that holds only them never sets the pace alone.
        """
        if self._twin is None or self._twins_experts is None or not self._negligible_gain:
            return np.ones(len(self._arrays.experts), dtype=bool)
        slower = Work._make(each[self._twins_experts] for each in self._twin._arrays.work(dense))
        forward_gain_s = slower.forward_s - work.forward_s
        backward_gain_s = slower.backward_s - work.backward_s + (slower.module_rerun_s - work.module_rerun_s).sum(-1)
        gains = []
        for gain_s, time_s in ((forward_gain_s, work.forward_s), (backward_gain_s, work.backward_s - work.weight_s)):
            layers_s = np.where(time_s[:, BODY] > 0, time_s[:, BODY], np.inf)  # a frozen layer has no backward
            gains.append((gain_s[:, BODY] / layers_s).max(1) + gain_s[:, ENDS].sum(1) / layers_s.min(1))
        gain = np.maximum(*gains)
        is_worthwhile: NDArray[np.bool_] = gain > self._negligible_gain
        self.largest_gain_left_out = float(gain.max(where=~is_worthwhile, initial=self.largest_gain_left_out))
        return is_worthwhile

    def _suits(self, dense: DenseGrid, listed: list[_Option]) -> NDArray[np.bool_]:
        """`Layouts.overlap_suits`."""
        suits = self._layouts.overlap_suits
        by_overlap = [[suits(dense, option.sharding.zero, overlap_ep=on) for on in (False, True)] for option in listed]
        return np.array(by_overlap)[:, self._overlaps_ep.astype(int)]

    def _list_options(self, dense: DenseGrid) -> list[_Option]:
        overlaps = set(self._overlaps_ep.tolist())
        options = []
        for sharding in self._layouts.shardings(Grid(dense)):
            if any(self._layouts.overlap_suits(dense, sharding.zero, overlap_ep=on) for on in overlaps):
                # The pairs rise in vpp, so in reverse each schedule is left with its smallest.
                fewest_chunks = dict(reversed(self._layouts.schedules(dense, sharding.pp)))
                options += [_Option(sharding, schedule, chunks) for schedule, chunks in fewest_chunks.items()]
        return options

    def _describe(self, dense: DenseGrid, listed: list[_Option]) -> _Options:
        rows = [self._option_row(dense, option) for option in listed]
        return _Options(**{name: np.array([[row[name]] for row in rows], dtype=float) for name in _Options._fields})

    def _option_row(self, dense: DenseGrid, option: _Option) -> dict[str, float]:
        constants = self._scenario.constants
        pp = option.sharding.pp
        schedule = SCHEDULES[option.schedule]
        micro_batches = self._layouts.micro_batches(dense, pp)
        # The longest warm-up is two periods, and further micro-batches change nothing in it.
        shape = Shape(option.schedule, pp, option.fewest_chunks, min(micro_batches, 2 * pp + 2))
        last_early_rank = (pp - 1) // 2
        in_flight = min(*first_backward(shape, 0).held, *first_backward(shape, last_early_rank).held)
        room = headroom(self._scenario, Grid(dense), pp)  # EP only adds to the overhead
        return {
            "pp": pp,
            "micro_batches": micro_batches,
            "in_flight": HARDLY_ANY if self._may_offload and pp == 1 else max(1, in_flight),
            "limit_bytes": room.safe_limit_bytes(has_head=pp == 1) / constants.memory_scale,
            "fsdp_share": exposed_share(constants.fsdp_exposed, overlapped=option.sharding.overlap_dp),
            "sync_share": exposed_share(constants.dp_exposed, overlapped=option.sharding.overlap_dp),
            "has_chunks": schedule.chunks != 1,
            "splits_backward": schedule.splits_backward,
            "is_plain_1f1b": option.schedule == "1f1b" and pp > 1,
        }

    def _states(self, dense: DenseGrid, listed: list[_Option]) -> _States:
        rows = np.array([self._arrays.state_rows(dense.tp, option.sharding) for option in listed])
        state = State._make(np.moveaxis(rows, -1, 0))
        return _States._make(getattr(state, name) for name in _States._fields)

    def _mean_tail_s(self, options: _Options, work: Work, states: _States, micro_batches: Array) -> Array:
        """The mean rank's gradient sync, behind so many micro-batches, and its optimizer step."""
        cover = micro_batches[..., None]
        share = options.sync_share[..., None]
        sync_s = sync_wait_s(
            states.reduce_s, states.broadcast_s, cover * work.forward_s, cover * work.backward_s, share
        )
        tail_s: Array = self._passes.slowdown * (sync_s + states.optimizer_s) @ self._counts / options.pp
        return tail_s

    def _main_layer(self, work: Work, states: _States, layer_s: Array, idle_s: Array) -> MainLayer:
        main = self._main_kinds
        saved_bytes = work.saved_bytes[:, main]
        least_saved_bytes = saved_bytes.min(axis=1)
        if self._scenario.job.activation_offload:
            least_saved_bytes = np.zeros_like(least_saved_bytes)
        # Full recompute is one more way to spare bytes: all of them, for the time of a forward.
        reruns_s = [work.module_rerun_s[:, main].min(axis=1), work.forward_s[:, main].min(axis=1)]
        spared_bytes = [work.module_spared_bytes[:, main].max(axis=1), saved_bytes.max(axis=1)]
        return MainLayer(
            layers=self._counts[main].sum(),
            time_s=layer_s[..., main].min(axis=-1),
            idle_s=idle_s[..., main].max(axis=-1),
            static_bytes=states.static_bytes[..., main].min(axis=-1),
            saved_bytes=least_saved_bytes,
            rerun_s=np.column_stack(reruns_s),
            spared_bytes=np.column_stack(spared_bytes),
        )

    def _room_bytes(self, dense: DenseGrid, options: _Options, states: _States) -> Array:
        """What an early rank has left for its layers. It is negative if the last rank cannot even hold the logits."""
        buffer_bytes = sharding_buffer_bytes(states.gathered_bytes.max(axis=-1), states.scattered_bytes.max(axis=-1))
        head = self._passes.part(self._passes.stack.last.parts[-1], Grid(dense))
        logit_bytes = head.saved_bytes + head.workspace_bytes
        # Without a pipeline, the one rank also holds both ends of the model.
        end_bytes = np.where(options.pp == 1, states.static_bytes[..., ENDS].sum(axis=-1) + logit_bytes, 0)
        return np.where(logit_bytes > options.limit_bytes, -1, options.limit_bytes - buffer_bytes - end_bytes)


def _sharded_layer_s(options: _Options, work: Work, states: _States) -> tuple[Array, Array]:
    """A layer's forward and backward with its waits for sharded weights, and how much of that recompute could fill."""
    share = options.fsdp_share[..., None]
    forward_wait_s = fsdp_forward_wait_s(states.gather_s, work.forward_s, share)
    backward_wait_s = fsdp_backward_wait_s(states.gather_s, states.scatter_s, work.backward_s, share)
    least_wait_s = fsdp_backward_wait_s(states.gather_s, states.scatter_s, np.array(np.inf), share)
    has_backward = work.backward_s > 0
    layer_s = work.forward_s + forward_wait_s + np.where(has_backward, work.backward_s + backward_wait_s, 0)
    return layer_s, np.where(has_backward, backward_wait_s - least_wait_s, 0)


def _pipeline_s(options: _Options, whole_s: Array, put_off_s: Array, busiest_s: Array) -> Array:
    """The longest of three paths that every split has. `busiest_s` is the busiest rank's share of `whole_s`."""
    micro_batches = options.micro_batches
    pp = options.pp
    along_busiest_s = micro_batches * busiest_s
    one_round_trip_s = whole_s - put_off_s  # weight gradients that are put off are not on the way back
    # 1F1B makes a round trip at each end of the step; whole.py derives these two forms.
    with np.errstate(invalid="ignore"):  # 0 x infinity where nothing fits, which `fmax` then passes over
        long_step_s = 2 * whole_s + (micro_batches - pp - 1) * busiest_s
    short_step_s = 2 * whole_s * micro_batches / (pp + 1)
    two_round_trips_s = np.where(options.is_plain_1f1b, np.where(micro_batches > pp, long_step_s, short_step_s), 0)
    longest_s: Array = np.fmax(np.maximum(along_busiest_s, one_round_trip_s), two_round_trips_s)
    return longest_s
