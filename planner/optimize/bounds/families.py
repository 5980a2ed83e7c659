"""Rough lower bounds for all expert grids, shardings and schedules of one dense grid at once.

They count the work with all the overlap that it could have, the part of the bubble that no split avoids, and the
recompute that the first half of the ranks cannot do without. Memory is counted for the model's main layer kinds only.
"""

from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from planner.optimize.bounds.geometry import Array
from planner.optimize.objective import Objective
from searchspaces.layouts import Sharding
from simulator.cost.passes import EP, HOST, TP, Grid, Totals, selective
from simulator.cost.sharding import Replicas, State, layer_state
from simulator.layers.stack import LayerKind
from simulator.schedules import SCHEDULES, Shape
from simulator.step.headroom import headroom
from simulator.step.pipeline import first_backward

# Layers on the later ranks, against an even split, at which the early ranks' memory is tested.
SHIFTS = np.array([1, 1.1, 1.25, 1.6])[:, None, None]
# The columns of a part. Each time has two, for forward and backward; each module has its time and spared bytes.
DEVICE, LAUNCHES, TRAFFIC, KERNELS = (slice(start, start + 2) for start in (0, 2, 4, 6))
SAVED, MODULES = 8, 9
BODY = slice(0, -2)  # of the kinds; the embedding and the head come last


class Family(NamedTuple):
    grid: Grid
    sharding: Sharding
    schedule: str
    bound_s: float
    pipeline_s: float  # a bound without the tail
    work_s: float  # the same without any bubble
    layer_s: float  # the least by which a layer on an earlier rank delays a later one
    tail_s: float  # with one micro-batch to hide traffic behind
    deep_tail_s: float  # with pp of them, as all chunks but one have

    def bound_at_s(self, vpp: int, least_chunk: int) -> float:
        pp = self.sharding.pp
        lead_s = (
            (pp - 1) * (pp - 2) / (2 * pp) * least_chunk * self.layer_s
        )  # rank r waits for r chunks; one may be empty
        return max(self.pipeline_s, self.work_s + lead_s) + self.tail_s / vpp + self.deep_tail_s * (1 - 1 / vpp)


class _Options(NamedTuple):
    """One row for each sharding and schedule."""

    pp: Array
    micro_batches: Array
    held: Array  # passes of each layer in flight on the early ranks
    limit_bytes: Array
    overlap: Array
    chunked: Array
    splits_backward: Array
    plain_1f1b: Array


class Families:
    def __init__(self, objective: Objective) -> None:
        self._layouts, self._passes, self._scenario = objective.layouts, objective.passes, objective.scenario
        stack = self._passes.stack
        self._kinds: list[LayerKind] = [*stack.kinds, stack.first, stack.last]
        self._counts = np.array([*objective.kind_counts, 1, 1], dtype=float)
        self._parameters = cache(
            lambda kind, tp, ep, etp: self._passes.layer(kind, Grid(tp, ep=ep, etp=etp)).parameters
        )
        sizes = np.array([sum(self._parameters(kind, 1, 1, 1)) for kind in stack.kinds])
        self._main = np.flatnonzero(np.isclose(sizes, sizes[np.argmax(sizes * self._counts[BODY])], rtol=0.2))
        self._modules = sorted({(name,) for modules in self._layouts.module_sets for name in modules})
        self._experts = self._layouts.expert_grids
        self._widths = np.array([ep * etp for ep, etp, _ in self._experts])
        self._overlaps_ep = np.array([overlap for _, _, overlap in self._experts])[:, None, None]
        self._state = cache(self._state_of)
        self._states = cache(self._state_columns)
        self._routed: dict[Grid | int, Array] = {}

    def _columns(self, totals: Totals) -> Array:
        sides = totals.forward_s, totals.backward_s
        columns = [sum(side) - side[HOST] for side in sides] + [side[HOST] for side in sides]
        columns += [side[EP] for side in sides] + [sum(side[:TP]) for side in sides] + [totals.saved_bytes]
        bare = totals._replace(input_bytes=0)
        for modules in self._modules:
            time_s, saved = selective(bare, modules)
            columns += time_s, totals.saved_bytes - saved
        return np.array(columns)

    def _sum(self, grid: Grid, routed: bool) -> list[Array]:
        """By kind."""
        blank = np.zeros(MODULES + 2 * len(self._modules))
        by_kind = [[part for part in kind.parts if part.routed == routed] for kind in self._kinds]
        columns = {part: self._columns(self._passes.part(part, grid)) for part in set().union(*by_kind)}
        return [sum(map(columns.__getitem__, parts), blank) for parts in by_kind]

    def _routed_columns(self, dense: Grid) -> Array:
        """By expert grid and kind. Routed experts see only a rank's own tokens, unless a hook says otherwise."""
        key = dense if self._scenario.hook.name else self._passes.shard(dense).own_tokens
        if key not in self._routed:
            sums = cache(lambda ep, etp: self._sum(dense._replace(ep=ep, etp=etp), True))
            self._routed[key] = np.array([sums(ep, etp) for ep, etp, _ in self._experts])
        return self._routed[key]

    def _state_of(self, replicas: Replicas, parameters: tuple[float, ...]) -> Array:
        return np.array(layer_state(self._scenario, self._passes.network, replicas, list(parameters)))

    def _state_columns(self, tp: int, sharding: Sharding) -> Array:
        """The fields of `State` by expert grid and kind. A tied head has its weights in the embedding."""
        rest = sharding.pp, sharding.zero, sharding.zero_group
        dense = np.array(
            [self._state(Replicas(tp, 1, *rest), (*self._parameters(kind, tp, 1, 1)[:2], 0, 0)) for kind in self._kinds]
        )
        dense[-1] *= not self._scenario.model.tied_embeddings
        columns = np.tile(dense, (len(self._experts), 1, 1))
        for index, kind in enumerate(self._kinds):
            for row, (ep, etp, _) in enumerate(self._experts) if any(part.routed for part in kind.parts) else ():
                replicas = Replicas(tp if sharding.zero_group else 1, ep * etp, *rest)
                columns[row, index] += self._state(replicas, (0, 0, *self._parameters(kind, 1, ep, etp)[2:]))
        return columns

    def dense_bound_s(self, grid: Grid) -> float:
        """The work outside the routed experts, spread over all devices."""
        work_s = 0.0
        for kind, count in zip(self._kinds, self._counts.tolist(), strict=True):
            for totals in (self._passes.part(part, grid) for part in kind.parts if not part.routed):
                work_s += count * sum(sum(side) - side[HOST] for side in (totals.forward_s, totals.backward_s))
        share = grid.tp * grid.cp * self._scenario.job.global_batch / (self._scenario.cluster.gpus * grid.micro_batch)
        return self._passes.slowdown * work_s * share

    def of(self, dense: Grid) -> Iterator[Family]:
        """Those that may fit, best bound first. Arrays are by option, expert grid, kind and direction."""
        layouts, slow = self._layouts, self._passes.slowdown
        named = [(s, *pair) for s in layouts.shardings(dense) for pair in dict(layouts.schedules(s.pp)[::-1]).items()]
        if not named or not self._experts:
            return
        o = _Options(*np.array([self._option_row(dense, *option) for option in named]).T[..., None])
        sums = np.array(self._sum(dense, False)) + self._routed_columns(dense)
        state = State(*np.moveaxis(np.array([self._states(dense.tp, sharding) for sharding, _, _ in named]), -1, 0))
        passes_s = self._passes_s(sums)
        overlap, constants = o.overlap[..., None, None], self._scenario.constants
        each_s = np.stack([state.gather_s, (state.gather_s + state.scatter_s) * (passes_s[..., 1] > 0)], -1)
        least_exposed_s = each_s * np.where(overlap, min(1, constants.fsdp_exposed), 1)
        # With recompute there is more to hide behind, but the pass is no shorter for that.
        sides_s = np.maximum(passes_s + least_exposed_s, each_s)
        layer_s, once_s = sides_s.sum(-1), np.stack([state.broadcast_s, state.reduce_s], -1)
        least_once_s = once_s * np.where(overlap, min(1, constants.dp_exposed), 1)
        tails_s = [
            slow
            * (np.maximum(least_once_s, once_s - cover * overlap * passes_s).sum(-1) + state.optimizer_s)
            @ self._counts
            / o.pp
            for cover in (1, o.pp[..., None, None])
        ]
        whole_s, main = layer_s @ self._counts, self._main
        spare_s = (sides_s - passes_s - least_exposed_s)[:, :, main, 1].max(
            -1
        )  # of the backward's wait, free for recompute
        room = self._room_bytes(o, dense, state)
        busiest_s = np.maximum(
            self._busiest_s(
                o, sums[:, main], layer_s, spare_s, np.asarray(state.static_bytes)[..., main].min(-1), room
            ),
            whole_s / o.pp,
        )
        count, pp = o.micro_batches, o.pp
        with np.errstate(invalid="ignore"):  # see `bounds._round_trips`
            trips_s = np.where(count > pp, 2 * whole_s + (count - pp - 1) * busiest_s, 2 * whole_s * count / (pp + 1))
        pipeline_s = slow * np.fmax(
            np.maximum(count * busiest_s, whole_s * (1 - o.splits_backward)), np.where(o.plain_1f1b, trips_s, 0)
        )
        bounds = pipeline_s + np.where(o.chunked, tails_s[1], tails_s[0])
        possible = (np.asarray(state.static_bytes) @ self._counts <= pp * o.limit_bytes) & (
            layouts.gpus // pp % self._widths == 0
        )
        possible &= np.isfinite(bounds)
        work_s, least_s = slow * count * whole_s / pp, slow * layer_s[..., BODY].min(-1) * (1 - o.splits_backward)
        columns = np.stack([bounds, pipeline_s, work_s, least_s, *tails_s], -1)
        for flat in np.argsort(np.where(possible, bounds, np.inf), axis=None, kind="stable")[: possible.sum()]:
            option, experts = divmod(int(flat), len(self._experts))
            yield Family(
                Grid(*dense[:6], *self._experts[experts]), *named[option][:2], *columns[option, experts].tolist()
            )

    def _passes_s(self, sums: Array) -> Array:
        """As `Passes.layer` settles them."""
        traffic_s, share = sums[..., TRAFFIC], min(1, self._scenario.constants.ep_exposed)
        hidden_s = self._overlaps_ep * np.minimum((1 - share) * traffic_s, sums[..., KERNELS])
        passes_s: Array = ((sums[..., DEVICE] - hidden_s) ** 4 + sums[..., LAUNCHES] ** 4) ** 0.25
        return passes_s

    def _option_row(self, dense: Grid, sharding: Sharding, name: str, fewest_chunks: int) -> list[float]:
        pp, count, schedule = sharding.pp, self._layouts.micro_batches(dense, sharding.pp), SCHEDULES[name]
        shape = Shape(name, pp, fewest_chunks, min(count, 2 * pp + 2))
        held = max(1, min(min(first_backward(shape, rank).held) for rank in (0, (pp - 1) // 2)))
        limit = (
            headroom(self._scenario, dense, pp).safe_limit_bytes(has_head=pp == 1)
            / self._scenario.constants.memory_scale
        )
        return [
            pp,
            count,
            held,
            limit,
            sharding.overlap_dp,
            schedule.chunks != 1,
            schedule.splits_backward,
            name == "1f1b" and pp > 1,
        ]

    def _room_bytes(self, o: _Options, dense: Grid, state: State) -> Array:
        """What an early rank has left for its layers. Without a pipeline it also holds both ends and the logits."""
        buffers = 2 * (np.asarray(state.gathered_bytes).max(-1) + np.asarray(state.scattered_bytes).max(-1))
        head = self._passes.part(self._kinds[-1].parts[-1], dense)
        logits = head.saved_bytes + head.workspace_bytes
        ends = np.asarray(state.static_bytes)[..., -2:].sum(-1) + logits
        return np.where(logits > o.limit_bytes, -1, o.limit_bytes - buffers - (o.pp == 1) * ends)

    def _busiest_s(self, o: _Options, sums: Array, layer_s: Array, spare_s: Array, static: Array, room: Array) -> Array:
        """The later ranks take more layers and are slower for it, or the early ones recompute to hold the rest."""
        layers, main_s = self._counts[self._main].sum(), layer_s[..., self._main].min(-1)
        early, late, even = np.ceil(o.pp / 2), np.floor(o.pp / 2), np.ceil(layers / o.pp)
        on_late = np.ceil(even * SHIFTS)
        on_early = np.ceil((layers - late * on_late) / early)
        rerun_s = self._least_rerun_s(sums, (room / on_early.clip(1) - static) / o.held)
        early_s = np.where(on_early < 1, 0, on_early.clip(1) * (main_s + (rerun_s - spare_s).clip(0)))
        late_s = np.concatenate([even[None], on_late + 1]) * main_s
        least: Array = np.minimum(np.maximum(late_s[:-1], early_s).min(0), np.where(late, late_s[-1], np.inf))
        return least

    def _least_rerun_s(self, sums: Array, room_bytes: Array) -> Array:
        """The cheapest way to make a layer save only `room_bytes`, if recompute could be had by the fraction."""
        saved = sums[..., SAVED].min(1) * (not self._scenario.job.activation_offload)
        times = np.column_stack([sums[..., MODULES::2].min(1), self._passes_s(sums)[..., 0].min(1)])
        spared = np.column_stack([sums[..., MODULES + 1 :: 2].max(1), sums[..., SAVED].max(1)]).clip(1)
        # By duality, each price of a byte gives a bound, and the best price is one of the items' own.
        prices = times / spared
        rebates = (prices[:, :, None] * spared[:, None, :] - times[:, None, :]).clip(0).sum(-1)
        least: Array = ((saved - room_bytes)[..., None] * prices - rebates).max(-1).clip(0)
        return np.where(room_bytes < 0, np.inf, least)
