"""Rough lower bounds for all expert grids, shardings and schedules of one dense grid at once.

They count perfectly overlapped work, the part of the bubble that no split avoids, and the recompute that the first
half of the ranks cannot do without. All but the work is counted for the commonest layer kind only.
"""

from collections.abc import Callable, Iterator
from functools import cache
from typing import NamedTuple

import numpy as np

from planner.search.geometry import Array
from planner.search.objective import Objective
from searchspaces.layouts import Sharding
from simulator.headroom import headroom
from simulator.layers.stack import LayerKind
from simulator.passes import EP, HOST, Grid, Totals, selective
from simulator.pipeline import first_backward
from simulator.schedules import SCHEDULES, Shape
from simulator.sharding import Replicas, layer_state

# Layers on the later ranks, against an even split, at which the early ranks' memory is tested.
SHIFTS = np.array([1, 1.1, 1.25, 1.6])[:, None, None]


class Family(NamedTuple):
    bound_s: float
    grid: Grid
    sharding: Sharding
    schedule: str
    work_s: float  # the bound if there were no bubble and the work were spread evenly
    layer_s: float  # the least that a layer of any kind takes


class Families:
    def __init__(self, objective: Objective) -> None:
        self._layouts, self._passes, self._scenario = objective.layouts, objective.passes, objective.scenario
        stack, counts = self._passes.stack, objective.kind_counts
        self._kinds: list[LayerKind] = [*stack.kinds, stack.first, stack.last]
        self._counts = np.array([*counts, 1, 1], dtype=float)
        self._common = counts.index(max(counts))
        self._modules = sorted({(name,) for modules in self._layouts.module_sets for name in modules})
        self._experts = self._layouts.expert_grids
        self._widths = np.array([ep * etp for ep, etp, _ in self._experts])
        hidden = 1 - min(1, self._scenario.constants.ep_exposed)
        self._hidden_ep = np.array([hidden * overlap for _, _, overlap in self._experts])
        self._routed, self._states = cache(self._routed_columns), cache(self._state_columns)

    def _columns(self, totals: Totals) -> list[float]:
        """Device time, host time, EP traffic, forward time, saved bytes, then each module's time and spared bytes."""
        forward, backward = totals.forward_s, totals.backward_s
        host_s = forward[HOST] + backward[HOST]
        columns = [sum(forward) + sum(backward) - host_s, host_s, forward[EP] + backward[EP]]
        columns += sum(forward) - forward[HOST] - forward[EP], totals.saved_bytes
        for modules in self._modules:
            time_s, saved = selective(totals._replace(input_bytes=0), modules)
            columns += time_s, totals.saved_bytes - saved
        return columns

    def _sum(self, grid: Grid, routed: bool) -> list[Array]:
        """By kind."""
        blank = np.zeros(5 + 2 * len(self._modules))
        parts = ([part for part in kind.parts if part.routed == routed] for kind in self._kinds)
        return [sum((np.array(self._columns(self._passes.part(part, grid))) for part in some), blank) for some in parts]

    def _routed_columns(self, micro_batch: int, cp: int, split_by: int) -> Array:
        base = Grid(split_by, cp, micro_batch, split_by > 1)
        sums = cache(lambda ep, etp: self._sum(base._replace(ep=ep, etp=etp), True))
        return np.array([sums(ep, etp) for ep, etp, _ in self._experts])

    def _state_columns(self, tp: int, sharding: Sharding) -> Array:
        """By expert grid and kind: static bytes, traffic in each pass, traffic once a step, the optimizer's time."""

        @cache
        def state(ep: int, etp: int, parameters: tuple[float, ...]) -> tuple[float, ...]:
            replicas = Replicas(tp, ep * etp, sharding.pp, sharding.zero, sharding.zero_group)
            s = layer_state(self._scenario, self._passes.network, replicas, list(parameters))
            return s.static_bytes, 2 * s.gather_s + s.scatter_s, s.reduce_s + s.broadcast_s, s.optimizer_s

        def columns(kind: LayerKind, ep: int, etp: int) -> tuple[float, ...]:
            dense = state(1, 1, (*self._parameters(kind, tp, 1, 1)[:2], 0, 0))
            routed = self._parameters(kind, 1, ep, etp)[2:]
            return tuple(map(float.__add__, dense, state(ep, etp, (0, 0, *routed)))) if routed[0] else dense

        return np.array([[columns(kind, ep, etp) for kind in self._kinds[:-2]] for ep, etp, _ in self._experts])

    @cache  # noqa: B019 (the object lives as long as its search)
    def _parameters(self, kind: LayerKind, tp: int, ep: int, etp: int) -> list[float]:
        return self._passes.layer(kind, Grid(tp, ep=ep, etp=etp)).parameters

    def dense_bound_s(self, grid: Grid) -> float:
        """The work outside the routed experts, spread over all devices."""
        parts = (
            (self._passes.part(part, grid), n)
            for kind, n in zip(self._kinds, self._counts.tolist(), strict=True)
            for part in kind.parts
            if not part.routed
        )
        work_s = sum(
            n * (sum(t.forward_s) - t.forward_s[HOST] + sum(t.backward_s) - t.backward_s[HOST]) for t, n in parts
        )
        ranks = grid.tp * grid.cp / self._scenario.cluster.gpus
        return float(self._passes.slowdown * work_s * ranks * self._scenario.job.global_batch / grid.micro_batch)

    def of(self, dense: Grid) -> Iterator[Family]:
        """Those that may fit, best bound first."""
        layouts, constants, common = self._layouts, self._scenario.constants, self._common
        options = [
            (s, name, vpp)
            for s in layouts.shardings(dense)
            for name, vpp in dict(layouts.schedules(s.pp)[::-1]).items()
        ]
        if not options or not self._experts:
            return
        # Arrays are by option, expert grid and kind.
        sums = np.array(self._sum(dense, False)) + self._routed(
            dense.micro_batch, dense.cp, dense.tp if dense.sequence_parallel else 1
        )
        device_s = sums[..., 0] - self._hidden_ep[:, None] * sums[..., 2]
        plain_s = (device_s**4 + sums[..., 1] ** 4) ** 0.25
        static, each_s, once_s, optimizer_s = np.moveaxis(
            np.array([self._states(dense.tp, s) for s, _, _ in options]), -1, 0
        )
        pp, count, window, held, limit, overlap = np.array(
            [self._option_columns(dense, *option) for option in options]
        ).T[..., None]
        each_s = each_s * np.array([all(part.has_backward for part in kind.parts) for kind in self._kinds[:-2]])
        body, layers = self._counts[:-2], self._counts[common]
        exposed_s = each_s * np.where(overlap, min(1, constants.fsdp_exposed), 1)[..., None]
        layer_s = np.maximum(plain_s[:, :-2] + exposed_s, each_s)
        whole_s = layer_s @ body + plain_s[:, -2:].sum(1)
        # An upper bound on the compute that can hide traffic: device and host time added up.
        cover_s = (window * overlap)[..., None] * (sums[:, :-2, 0] + sums[:, :-2, 1])
        sync_s = np.maximum(once_s * np.where(overlap, min(1, constants.dp_exposed), 1)[..., None], once_s - cover_s)
        tail_s = (sync_s + optimizer_s) @ body / pp
        early, late = np.ceil(pp / 2), np.floor(pp / 2)
        on_late = np.ceil(np.ceil(layers / pp) * SHIFTS)
        on_early = np.ceil((layers - late * on_late) / early).clip(1e-9)
        room = (limit / on_early - static[..., common]) / held
        rerun_s = self._least_rerun_s(sums[:, common], room)
        early_s = on_early * np.maximum(plain_s[:, common] + exposed_s[..., common] + rerun_s, each_s[..., common])
        above = (
            np.concatenate([np.broadcast_to(np.ceil(layers / pp), (1, *pp.shape)), on_late + 1]) * layer_s[..., common]
        )
        busiest_s = np.minimum(
            np.maximum(above[:-1], np.where(on_early < 1, 0, early_s)).min(0), np.where(late, above[-1], np.inf)
        )
        busiest_s = np.maximum(busiest_s, whole_s / pp)
        least_s = layer_s.min(-1)
        plain, split = (np.array([[test(name)] for _, name, _ in options]) for test in _TESTS)
        spread_s = count * whole_s / pp
        with np.errstate(invalid="ignore"):
            round_trips_s = np.where(
                count > pp, 2 * whole_s + (count - pp - 1) * busiest_s, 2 * whole_s * count / (pp + 1)
            )
        pipeline_s = np.fmax(
            np.maximum(count * busiest_s, whole_s * ~split), np.where(plain & (pp > 1), round_trips_s, 0)
        )
        bounds = self._passes.slowdown * (pipeline_s + tail_s)
        possible = (static @ body <= pp * limit) & (layouts.gpus // pp % self._widths == 0) & np.isfinite(bounds)
        order = np.argsort(np.where(possible, bounds, np.inf), axis=None, kind="stable")[: possible.sum()]
        work_s, least_s = self._passes.slowdown * (spread_s + tail_s), self._passes.slowdown * least_s * ~split
        for flat in order:
            at = divmod(int(flat), len(self._experts))
            grid = Grid(*dense[:6], *self._experts[at[1]])
            yield Family(float(bounds[at]), grid, *options[at[0]][:2], float(work_s[at]), float(least_s[at]))

    def _option_columns(self, dense: Grid, sharding: Sharding, schedule: str, fewest_chunks: int) -> list[float]:
        pp, count = sharding.pp, self._layouts.micro_batches(dense, sharding.pp)
        shape = Shape(schedule, pp, fewest_chunks, min(count, 2 * pp + 2))
        held = max(1, min(min(first_backward(shape, rank).held) for rank in (0, (pp - 1) // 2)))
        limit = (
            headroom(self._scenario, dense, pp).safe_limit_bytes(has_head=False) / self._scenario.constants.memory_scale
        )
        return [pp, count, 1 if SCHEDULES[schedule].chunks == 1 else pp, held, limit, sharding.overlap_dp]

    def _least_rerun_s(self, sums: Array, room_bytes: Array) -> Array:
        """The cheapest way to make a layer save only `room_bytes`, if modules and layers could be had by the fraction."""
        saved = sums[:, 4] * (not self._scenario.job.activation_offload)
        times = np.column_stack([sums[:, 5::2], sums[:, 3]])
        spared = np.column_stack([sums[:, 6::2], saved]).clip(1)
        # By duality, each price of a byte gives a bound, and the best price is one of the items' own.
        prices = times / spared
        rebates = (prices[:, :, None] * spared[:, None, :] - times[:, None, :]).clip(0).sum(-1)
        least: Array = ((saved - room_bytes)[..., None] * prices - rebates).max(-1).clip(0)
        return np.where(room_bytes < 0, np.inf, least)


_TESTS: tuple[Callable[[str], bool], ...] = (lambda name: name == "1f1b", lambda name: SCHEDULES[name].splits_backward)
