"""The simulator's costs of each layer kind, as arrays over all the expert grids that go with one dense grid.

Nothing is priced here. The figures come from `Passes.part` and `layer_state`, and are only laid side by side. That is
quick because a dense part does not depend on the expert grid, and the routed experts depend on little of the dense one.
"""

from collections.abc import Hashable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.stretches import Array
from planner.optimize.tables import Tables
from searchspaces.knobs import Choices
from searchspaces.layout import Sharding
from simulator.cost.grid import DenseGrid, ExpertGrid, Grid
from simulator.cost.overlap import ep_hidden_share, with_launches_s
from simulator.cost.passes import Passes
from simulator.cost.recompute import selective
from simulator.cost.sharding import Replicas, State, layer_state
from simulator.cost.totals import Parameters, Totals
from simulator.layers.stack import LayerKind, Part

HUGE_MICRO_BATCH = 2**16
HUGE_GRID = DenseGrid(micro_batch=HUGE_MICRO_BATCH)
IDEAL_SAFETY = 0.999  # even a huge kernel wastes a part of its last wave


class Work(NamedTuple):
    """One micro-batch through one layer. Arrays are by expert grid and layer kind."""

    forward_s: Array  # with EP overlap and the host's launches, and before any sharding
    backward_s: Array
    weight_s: Array  # the part of the backward that a schedule may put off
    saved_bytes: Array
    module_rerun_s: Array  # with a last axis for each recompute module
    module_spared_bytes: Array


class _Sums(NamedTuple):
    """What adds up over a layer's parts. The figures of the recompute modules follow these in a row."""

    forward_device_s: float
    forward_kernels_s: float
    forward_ep_s: float
    forward_launches_s: float
    backward_device_s: float
    backward_kernels_s: float
    backward_ep_s: float
    backward_launches_s: float
    weight_s: float
    saved_bytes: float


class ExpertOption(NamedTuple):
    """An expert grid under one variant of the job. Where these files say "by expert grid", they mean by these."""

    grid: ExpertGrid
    choices: Choices


class WorkArrays:
    """`kinds` has the kinds of the model's layers, then the embedding and the head."""

    def __init__(self, tables: Tables, common: Choices, variants: list[Choices]) -> None:
        """The `variants` add to the `common` choices only what changes the routed experts alone."""
        layouts = tables.layouts
        passes = tables.passes(common)
        self._tables = tables
        self._passes = passes
        self._scenario = passes.scenario
        self.kinds = [*passes.stack.kinds, passes.stack.first, passes.stack.last]
        self.experts = [ExpertOption(grid, own) for own in variants for grid in layouts.expert_grids_of(own)]
        self.modules = sorted({name for modules in layouts.module_sets for name in modules})
        self._sharpness = np.array([passes.host_sharpness(kind) for kind in self.kinds])
        self._overlaps_ep = np.array([[option.grid.overlap_ep] for option in self.experts])
        self._routed_rows: dict[Hashable, Array] = {}
        self._dense_rows = cache(lambda dense: self._rows_by_kind(passes, Grid(dense), routed=False))
        self._own_tokens = cache(lambda dense: passes.shard(Grid(dense)).own_tokens)
        self._expert_grids = layouts.expert_grids
        self._grid_of_option = [self._expert_grids.index(option.grid) for option in self.experts]
        self.parameters = cache(self._parameters)
        self._state_row = cache(self._new_state_row)
        self.state_rows = cache(self._state_rows)

    def work(self, dense: DenseGrid, places: list[int]) -> Work:
        """For the expert grids at these places of `experts`."""
        routed = np.array([self._routed_row(dense, self.experts[index]) for index in places])
        return self._work_of(dense, self._dense_rows(dense) + routed, self._overlaps_ep[places])

    @property
    def has_ideal_work(self) -> bool:
        """A user's own costs may follow any law, and the padding of samples grows with the micro-batch."""
        job = self._scenario.job
        has_own_costs = self._scenario.hook.name or self._scenario.model.measured_layers
        return not (has_own_costs or job.sample_tokens or job.document_tokens)

    def ideal_work(self, dense: DenseGrid) -> Work:
        """For all expert grids: as if each token cost as little as it does in a huge micro-batch."""
        return self._work_of(dense, self._ideal_rows(dense), self._overlaps_ep)

    def _ideal_rows(self, dense: DenseGrid) -> Array:
        dense_share = IDEAL_SAFETY * dense.micro_batch / HUGE_MICRO_BATCH
        routed_share = IDEAL_SAFETY * self._own_tokens(dense) / self._own_tokens(HUGE_GRID)
        return dense_share * self._dense_rows(_huge(dense)) + routed_share * self._huge_routed_rows

    @cached_property
    def _huge_routed_rows(self) -> Array:
        return np.array([self._routed_row(HUGE_GRID, option) for option in self.experts])

    def least_device_work(self, dense: DenseGrid, *, ideal: bool) -> tuple[Array, float]:
        """A layer's time on the device, by kind, and the most bytes that any layer must save.

        Ideal figures have the routed experts at their best, without their traffic. Exact ones leave them out.
        """
        rows = self._ideal_rows(dense) if ideal else self._dense_rows(dense)[None]
        sums = _Sums._make(np.moveaxis(rows[..., : len(_Sums._fields)], -1, 0))
        layer_s = np.asarray(sums.forward_device_s + sums.backward_device_s - sums.forward_ep_s - sums.backward_ep_s)
        return layer_s.min(axis=0), float(np.min(sums.saved_bytes, axis=0).max())

    def logit_bytes(self, dense: DenseGrid, *, ideal: bool = False) -> float:
        """What the head holds during its backward."""
        if ideal:
            return IDEAL_SAFETY * dense.micro_batch / HUGE_MICRO_BATCH * self.logit_bytes(_huge(dense))
        head = self._passes.part(self._passes.stack.last.parts[-1], Grid(dense))
        return head.saved_bytes + head.workspace_bytes

    def _work_of(self, dense: DenseGrid, rows: Array, overlaps_ep: NDArray[np.bool_]) -> Work:
        sums = dict(zip(_Sums._fields, np.moveaxis(rows, -1, 0), strict=False))
        by_module = rows[..., len(_Sums._fields) :]
        return Work(
            forward_s=self._pass_s(dense, sums, overlaps_ep, "forward"),
            backward_s=self._pass_s(dense, sums, overlaps_ep, "backward"),
            weight_s=sums["weight_s"],
            saved_bytes=sums["saved_bytes"],
            module_rerun_s=by_module[..., : len(self.modules)],
            module_spared_bytes=by_module[..., len(self.modules) :],
        )

    def _pass_s(
        self, dense: DenseGrid, sums: dict[str, Array], overlaps_ep: NDArray[np.bool_], direction: str
    ) -> Array:
        overlap = self._passes.ep_overlap(Grid(dense, ExpertGrid(overlap_ep=True)))
        hidden_share = ep_hidden_share(
            traffic_s=sums["forward_ep_s"] + sums["backward_ep_s"],
            kernels_s=sums["forward_kernels_s"] + sums["backward_kernels_s"],
            share=np.array(self._passes.ep_exposed_share),
            paired_share=np.where(overlaps_ep, overlap.paired_share, 0),
        )
        device_s = sums[f"{direction}_device_s"] - hidden_share * sums[f"{direction}_ep_s"]
        launches_s = np.where(overlaps_ep, overlap.launch_factor, 1) * sums[f"{direction}_launches_s"]
        return with_launches_s(device_s, launches_s, self._sharpness)

    def _row(self, totals: Totals) -> Array:
        sums = _Sums(
            forward_device_s=totals.forward.device_s,
            forward_kernels_s=totals.forward.kernels_s,
            forward_ep_s=totals.forward.ep,
            forward_launches_s=totals.forward.host,
            backward_device_s=totals.backward.device_s,
            backward_kernels_s=totals.backward.kernels_s,
            backward_ep_s=totals.backward.ep,
            backward_launches_s=totals.backward.host,
            weight_s=totals.weight_s,
            saved_bytes=totals.saved_bytes,
        )
        # A layer keeps its input, but a part of one need not. Without it, each module spares the most that it can.
        without_input = totals._replace(input_bytes=0)
        recomputed = [selective(without_input, (module,)) for module in self.modules]
        reruns_s = [each.rerun_s for each in recomputed]
        spared_bytes = [totals.saved_bytes - each.saved_bytes for each in recomputed]
        return np.array([*sums, *reruns_s, *spared_bytes])

    def _rows_by_kind(self, passes: Passes, grid: Grid, *, routed: bool) -> Array:
        """For each kind, the sum over its dense parts or over its routed ones."""
        rows = np.zeros((len(self.kinds), len(_Sums._fields) + 2 * len(self.modules)))
        row_of: dict[Part, Array] = {}
        for index, kind in enumerate(self.kinds):
            for part in kind.parts:
                if part.routed != routed:
                    continue
                if part not in row_of:
                    row_of[part] = self._row(passes.part(part, grid))
                rows[index] += row_of[part]
        return rows

    def _routed_row(self, dense: DenseGrid, option: ExpertOption) -> Array:
        """By kind. Routed experts see only a rank's own tokens, unless a hook or padding says otherwise."""
        tokens = dense if self._scenario.hook.name or self._scenario.job.sample_tokens else self._own_tokens(dense)
        # Overlap is a matter for the whole layer, so a part is the same with it and without.
        key = (tokens, option.grid.ep, option.grid.etp, option.choices)
        if key not in self._routed_rows:
            grid = Grid(dense, option.grid._replace(overlap_ep=False))
            self._routed_rows[key] = self._rows_by_kind(self._tables.passes(option.choices), grid, routed=True)
        return self._routed_rows[key]

    def _parameters(self, kind: LayerKind, tp: int = 1, ep: int = 1, etp: int = 1) -> Parameters:
        return self._passes.layer(kind, Grid(DenseGrid(tp=tp), ExpertGrid(ep=ep, etp=etp))).parameters

    def _new_state_row(self, replicas: Replicas, parameters: Parameters) -> Array:
        return np.array(layer_state(self._scenario, self._passes.network, replicas, parameters))

    def _state_rows(self, tp: int, sharding: Sharding) -> Array:
        """By expert grid, kind and field of `State`."""
        replicas = Replicas(tp=tp, expert_ranks=1, pp=sharding.pp, zero=sharding.zero, zero_group=sharding.zero_group)
        rows = np.zeros((len(self._expert_grids), len(self.kinds), len(State._fields)))
        for index, kind in enumerate(self.kinds):
            may_share_weights = kind is self._passes.stack.last and self._scenario.model.tied_embeddings
            if not may_share_weights:  # a tied head's are counted in the embedding
                dense = self.parameters(kind, tp)._replace(routed=0, routed_trained=0)
                rows[:, index] = self._state_row(replicas, dense)
            if any(part.routed for part in kind.parts):
                rows[:, index] += [self._routed_state_row(kind, replicas, experts) for experts in self._expert_grids]
        return rows[self._grid_of_option]

    def _routed_state_row(self, kind: LayerKind, replicas: Replicas, experts: ExpertGrid) -> Array:
        # TP matters to the experts only as the unit of `zero_group`. Leaving it out lets all TP degrees share a row.
        tp = replicas.tp if replicas.zero_group else 1
        routed = self.parameters(kind, 1, experts.ep, experts.etp)._replace(dense=0, dense_trained=0)
        return self._state_row(replicas._replace(tp=tp, expert_ranks=experts.ranks), routed)


def _huge(dense: DenseGrid) -> DenseGrid:
    return dense._replace(micro_batch=HUGE_MICRO_BATCH)
