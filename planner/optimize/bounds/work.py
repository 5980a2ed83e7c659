"""The simulator's costs of each layer kind, as arrays over all the expert grids that go with one dense grid.

Nothing is priced here. The figures come from `Passes.part` and `layer_state`, and are only laid side by side. That is
quick because a dense part does not depend on the expert grid, and the routed experts depend on little of the dense one.
"""

from collections.abc import Collection, Hashable
from functools import cache, cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from planner.optimize.balance.stretches import Array
from planner.optimize.tables import Tables
from searchspaces.knobs import Choices
from searchspaces.layout import Sharding
from simulator.cost.graphs import input_buffer_bytes
from simulator.cost.grid import DenseGrid, ExpertGrid, Grid
from simulator.cost.overlap import ep_hidden_share, with_launches_s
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
    skipped_s: Array  # the part of the forward that full recompute leaves out
    weight_s: Array  # the part of the backward that a schedule may put off
    saved_bytes: Array
    input_bytes: Array  # all that full recompute keeps
    peak_bytes: Array  # alive in the backward, with any recompute or offloading
    module_rerun_s: Array  # with a last axis for each recompute module
    module_spared_bytes: Array

    @property
    def rerun_s(self) -> Array:
        """Under full recompute."""
        return self.forward_s - self.skipped_s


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
    skipped_s: float
    saved_bytes: float
    input_bytes: float  # no sum: that of the first part
    peak_bytes: float  # no sum: the most of any dense part


_SAVED = _Sums._fields.index("saved_bytes")
_LAUNCHES = [_Sums._fields.index(f"{direction}_launches_s") for direction in ("forward", "backward")]
_INPUT = _Sums._fields.index("input_bytes")
_PEAK = _Sums._fields.index("peak_bytes")


class _Parts(NamedTuple):
    """The dense or the routed parts of some layer kinds."""

    distinct: list[Part]
    uses: Array  # by kind and part

    @classmethod
    def of(cls, kinds: list[LayerKind], *, routed: bool) -> "_Parts":
        distinct = list(dict.fromkeys(part for kind in kinds for part in kind.parts if part.routed == routed))
        return cls(distinct, np.array([[kind.parts.count(part) for part in distinct] for kind in kinds], dtype=float))


class LeastWork(NamedTuple):
    """One micro-batch on the device, with the best expert grid for each figure."""

    layer_s: Array  # by kind: forward and backward
    passing_s: Array  # the same without the weights' gradients
    held_bytes: float  # the most that any layer must hold


class ExpertOption(NamedTuple):
    """An expert grid under one variant of the job. Where these files say "by expert grid", they mean by these."""

    grid: ExpertGrid
    choices: Choices


class WorkArrays:
    """`kinds` has the kinds of the model's layers, then the embedding and the head."""

    def __init__(self, tables: Tables, common: Choices, variants: list[Choices]) -> None:
        """The `variants` add to the `common` choices only what changes the routed experts, or the host's launches."""
        layouts = tables.layouts
        passes = tables.passes(common)
        self._tables = tables
        self._passes = passes
        self._scenario = passes.scenario
        self.kinds = [*passes.stack.kinds, passes.stack.first, passes.stack.last]
        self.experts = [ExpertOption(grid, own) for own in variants for grid in layouts.expert_grids_of(own)]
        self.modules = sorted({name for modules in layouts.module_sets for name in modules})
        self._row_width = len(_Sums._fields) + 2 * len(self.modules)
        self._dense_parts = _Parts.of(self.kinds, routed=False)
        self._routed_parts = _Parts.of(self.kinds, routed=True)
        self._sharpness = np.array([passes.host_sharpness(kind) for kind in self.kinds])
        self._overlaps_ep = np.array([[option.grid.overlap_ep] for option in self.experts])
        self._common = common
        self._without = cache(layouts.variants.without)
        # Those without the choices that only save launches. For ideal work, they stand for all.
        eager = (ExpertOption(option.grid, self._without(option.choices, "launches")) for option in self.experts)
        self.eager_experts = list(dict.fromkeys(eager))
        self._eager_overlaps_ep = np.array([[option.grid.overlap_ep] for option in self.eager_experts])
        self._routed_rows: dict[Hashable, Array] = {}
        self._dense_rows = cache(self._new_dense_rows)
        self._own_tokens = cache(lambda dense: passes.shard(Grid(dense)).own_tokens)
        self._expert_grids = layouts.expert_grids
        self._least_huge_work = cache(lambda huge: _least_work(self._huge_rows(huge)))
        self._huge_columns = cache(lambda huge: self._huge_rows(huge).T[: len(_Sums._fields)].copy())
        self.parameters = cache(self._parameters)
        self._state_row = cache(self._new_state_row)
        self._routed_state_rows = cache(self._new_routed_state_rows)
        self.state_rows = cache(self._state_rows)

    def work(self, dense: DenseGrid, places: list[int]) -> Work:
        """For the expert grids at these places of `experts`."""
        options = [self.experts[index] for index in places]
        routed = np.array([self._routed_row(dense, option) for option in options])
        rest = np.array([self._dense_rows(dense, self._without(option.choices, "experts")) for option in options])
        return self._work_of(dense, rest + routed, self._overlaps_ep[places])

    def least_eager_work_s(self, dense: DenseGrid, places: list[int], counts: Array) -> float:
        """One micro-batch through the whole model, on the best of these `eager_experts`. It prices no other variant."""
        routed = np.array([self._routed_row(dense, self.eager_experts[index]) for index in places])
        rows = self._dense_rows(dense, self._common) + routed
        rows[..., _LAUNCHES] = self._routed_launches_s[places]
        sums = dict(zip(_Sums._fields, rows.transpose(2, 0, 1), strict=False))
        forward_s, backward_s = self._passes_s(dense, sums, self._eager_overlaps_ep[places])
        return float(((forward_s + backward_s) @ counts).min())

    @cached_property
    def has_ideal_work(self) -> bool:
        """A user's own costs may follow any law, and the padding of samples grows with the micro-batch."""
        job = self._scenario.job
        has_own_costs = self._scenario.hook.name or self._scenario.model.measured_layers
        return not (has_own_costs or job.sample_tokens or job.document_tokens)

    def ideal_work(self, dense: DenseGrid) -> Work:
        """For `eager_experts`: as if each token cost as little as it does in a huge micro-batch.

        The routed experts' launches are not shared out like that, since every micro-batch makes them all.
        """
        rows = _ideal_share(dense) * self._huge_rows(_huge(dense))
        rows[..., _LAUNCHES] = self._routed_launches_s
        return self._work_of(dense, rows, self._eager_overlaps_ep)

    def ideal_passes_s(self, dense: DenseGrid) -> list[Array]:
        """The forward and the backward of `ideal_work` alone."""
        columns = _ideal_share(dense) * self._huge_columns(_huge(dense))
        columns[_LAUNCHES] = self._routed_launches_s.T
        sums = dict(zip(_Sums._fields, columns.transpose(0, 2, 1), strict=True))
        return self._passes_s(dense, sums, self._eager_overlaps_ep)

    @cached_property
    def _routed_launches_s(self) -> Array:
        """By eager expert grid, kind and direction: the least of the variants that it stands for."""
        least_s: dict[ExpertOption, Array] = {}
        for option in self.experts:
            eager = ExpertOption(option.grid, self._without(option.choices, "launches"))
            launches_s = self._routed_row(HUGE_GRID, option)[:, _LAUNCHES]
            least_s[eager] = np.minimum(least_s.get(eager, launches_s), launches_s)
        return np.array([least_s[option] for option in self.eager_experts])

    def _huge_rows(self, huge: DenseGrid) -> Array:
        routed_share: float = self._own_tokens(huge) / self._own_tokens(HUGE_GRID)
        return self._dense_rows(huge, self._common) + routed_share * self._huge_routed_rows

    @cached_property
    def _huge_routed_rows(self) -> Array:
        return np.array([self._routed_row(HUGE_GRID, option) for option in self.eager_experts])

    def least_device_work(self, dense: DenseGrid) -> LeastWork:
        """Ideal figures have the routed experts at their best, without their traffic. Exact ones leave them out."""
        if not self.has_ideal_work:
            return _least_work(self._dense_rows(dense, self._common)[None])
        huge = self._least_huge_work(_huge(dense))
        share = _ideal_share(dense)
        return LeastWork(share * huge.layer_s, share * huge.passing_s, share * huge.held_bytes)

    def logit_bytes(self, dense: DenseGrid, *, ideal: bool = False) -> float:
        """What the head holds during its backward."""
        if ideal:
            return _ideal_share(dense) * self.logit_bytes(_huge(dense))
        head = self._passes.part(self._passes.stack.last.parts[-1], Grid(dense))
        return head.saved_bytes + head.workspace_bytes

    def _work_of(self, dense: DenseGrid, rows: Array, overlaps_ep: NDArray[np.bool_]) -> Work:
        # NumPy's inner loop follows the memory, and is slow over a short axis. So the few kinds lie far apart.
        columns = np.ascontiguousarray(rows.T).transpose(0, 2, 1)
        sums = dict(zip(_Sums._fields, columns, strict=False))
        by_module = columns[len(_Sums._fields) :].transpose(1, 2, 0)
        forward_s, backward_s = self._passes_s(dense, sums, overlaps_ep)
        return Work(
            forward_s=forward_s,
            backward_s=backward_s,
            skipped_s=sums["skipped_s"],
            weight_s=sums["weight_s"],
            saved_bytes=sums["saved_bytes"],
            input_bytes=sums["input_bytes"],
            peak_bytes=np.maximum(sums["saved_bytes"], sums["peak_bytes"]),
            module_rerun_s=by_module[..., : len(self.modules)],
            module_spared_bytes=by_module[..., len(self.modules) :],
        )

    def _passes_s(self, dense: DenseGrid, sums: dict[str, Array], overlaps_ep: NDArray[np.bool_]) -> list[Array]:
        """The forward and the backward."""
        overlap = self._passes.ep_overlap(Grid(dense, ExpertGrid(overlap_ep=True)))
        hidden_share = ep_hidden_share(
            traffic_s=sums["forward_ep_s"] + sums["backward_ep_s"],
            cover_s=self._passes.ep_cover_share * (sums["forward_kernels_s"] + sums["backward_kernels_s"]),
            share=np.array(self._passes.ep_exposed_share),
            paired_share=np.where(overlaps_ep, overlap.paired_share, 0),
        )
        launch_factor = np.where(overlaps_ep, overlap.launch_factor, 1)
        passes_s = []
        for direction in ("forward", "backward"):
            device_s = sums[f"{direction}_device_s"] - hidden_share * sums[f"{direction}_ep_s"]
            passes_s.append(with_launches_s(device_s, launch_factor * sums[f"{direction}_launches_s"], self._sharpness))
        return passes_s

    def _row(self, totals: Totals) -> list[float]:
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
            skipped_s=totals.skipped_s,
            saved_bytes=totals.saved_bytes,
            input_bytes=0,
            peak_bytes=0,
        )
        # A layer keeps its input, but a part of one need not. Without it, each module spares the most that it can.
        without_input = totals._replace(input_bytes=0)
        own_modules = {module for rerun in totals.reruns for module in rerun.modules}
        reruns_s = [0.0] * len(self.modules)
        spared_bytes = [0.0] * len(self.modules)
        for index, module in enumerate(self.modules):
            if module in own_modules:
                reruns_s[index], kept_bytes = selective(without_input, (module,))
                spared_bytes[index] = totals.saved_bytes - kept_bytes
        return [*sums, *reruns_s, *spared_bytes]

    def _rows_by_kind(self, uses: Array, parts: Collection[Totals]) -> Array:
        """For each kind, the sum over the parts that it uses."""
        rows = np.array([self._row(totals) for totals in parts]).reshape(len(parts), self._row_width)
        by_kind: Array = uses @ rows
        return by_kind

    def _new_dense_rows(self, dense: DenseGrid, choices: Choices) -> Array:
        passes = self._tables.passes(choices)
        grid = Grid(dense)
        parts = {part: passes.part(part, grid) for part in self._dense_parts.distinct}
        rows = self._rows_by_kind(self._dense_parts.uses, parts.values())
        held_bytes = [totals.saved_bytes + totals.workspace_bytes for totals in parts.values()]
        rows[:, _PEAK] = np.where(self._dense_parts.uses, held_bytes, 0).max(axis=1)
        for index, kind in enumerate(passes.stack.kinds):
            input_bytes = min(parts[kind.parts[0]].input_bytes, rows[index, _SAVED])
            rows[index, _INPUT] = input_bytes
            rows[index, _SAVED] += input_buffer_bytes(passes.shard(grid), kind, input_bytes)
        return rows

    def _routed_row(self, dense: DenseGrid, option: ExpertOption) -> Array:
        """By kind. Routed experts see only a rank's own tokens, unless a hook or padding says otherwise."""
        tokens = dense if self._scenario.hook.name or self._scenario.job.sample_tokens else self._own_tokens(dense)
        # Overlap is a matter for the whole layer, so a part is the same with it and without.
        key = (tokens, option.grid.ep, option.grid.etp, option.choices)
        if key not in self._routed_rows:
            grid = Grid(dense, option.grid._replace(overlap_ep=False))
            passes = self._tables.passes(option.choices)
            parts = [passes.part(part, grid) for part in self._routed_parts.distinct]
            self._routed_rows[key] = self._rows_by_kind(self._routed_parts.uses, parts)
        return self._routed_rows[key]

    def _parameters(self, kind: LayerKind, tp: int = 1, ep: int = 1, etp: int = 1) -> Parameters:
        return self._passes.layer(kind, Grid(DenseGrid(tp=tp), ExpertGrid(ep=ep, etp=etp))).parameters

    def _new_state_row(self, replicas: Replicas, parameters: Parameters) -> Array:
        return np.array(layer_state(self._scenario, self._passes.network, replicas, parameters))

    def _state_rows(self, tp: int, sharding: Sharding) -> Array:
        """By expert grid of the space, whatever the variant, and by kind and field of `State`."""
        replicas = Replicas(tp=tp, expert_ranks=1, pp=sharding.pp, zero=sharding.zero, zero_group=sharding.zero_group)
        rows = np.zeros((len(self._expert_grids), len(self.kinds), len(State._fields)))
        for index, kind in enumerate(self.kinds):
            may_share_weights = kind is self._passes.stack.last and self._scenario.model.tied_embeddings
            if not may_share_weights:  # a tied head's are counted in the embedding
                dense = self.parameters(kind, tp)._replace(routed=0, routed_trained=0)
                rows[:, index] = self._state_row(replicas, dense)
            if any(part.routed for part in kind.parts):
                # TP matters to the experts only as the unit of `zero_group`, so often all TP degrees share these.
                rows[:, index] += self._routed_state_rows(kind, replicas._replace(tp=tp if sharding.zero_group else 1))
        return rows

    def _new_routed_state_rows(self, kind: LayerKind, replicas: Replicas) -> Array:
        rows = []
        for experts in self._expert_grids:
            whole = self.parameters(kind, 1, experts.ep, experts.etp)
            routed = Parameters.of(whole.routed, whole.routed_trained, routed=True)
            rows.append(self._state_row(replicas._replace(expert_ranks=experts.ranks), routed))
        return np.array(rows)


def _least_work(rows: Array) -> LeastWork:
    sums = _Sums._make(rows[..., : len(_Sums._fields)].transpose(2, 0, 1))
    layer_s = np.asarray(sums.forward_device_s + sums.backward_device_s - sums.forward_ep_s - sums.backward_ep_s)
    held_bytes = np.maximum(sums.saved_bytes, sums.peak_bytes)
    passing_s = layer_s - sums.weight_s
    return LeastWork(layer_s.min(axis=0), passing_s.min(axis=0), float(held_bytes.min(axis=0).max()))


def _ideal_share(dense: DenseGrid) -> float:
    return IDEAL_SAFETY * dense.micro_batch / HUGE_MICRO_BATCH


def _huge(dense: DenseGrid) -> DenseGrid:
    return dense._replace(micro_batch=HUGE_MICRO_BATCH)
