"""Enumerates a space level by level, so that a search can bound a family of layouts before it lists the members.

The levels are: dense grids; expert grids and shardings; schedules with their chunks a rank; recompute modules. `auto`
leaves out a value only where another is at least as good in every way, or where it passes one of the limits below.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import product
from typing import Any

from searchspaces.knobs import Choices
from searchspaces.layout import BLANK, Layout, Sharding
from searchspaces.recompute import RecomputeWays, module_sets_of, recompute_ways
from searchspaces.rules import objections, rules_of
from searchspaces.rules.devices import check_dispatch_group
from searchspaces.rules.rules import check_interleaving
from searchspaces.space import SPLITS, Space
from searchspaces.variants import Variants
from simulator.cost.grid import DenseGrid, ExpertGrid, Grid
from simulator.errors import InputError
from simulator.scenario import Scenario
from simulator.schedules import SCHEDULES
from simulator.spec import Model
from simulator.spec.record import MAX_MICRO_BATCHES

# Listing a value brings it in. A search says when its winner touches one of these.
MOST_TP_OVER_FABRIC = 16
MOST_ETP = 8
MOST_VPP = 16
MOST_HYBRID_VPP = 2  # chunks of equal length suit layers of unlike cost badly, and sub-models not at all


@cache
def divisors(number: int) -> tuple[int, ...]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))


class Layouts:
    """The levels are quick sieves. Only `legal` layouts count."""

    def __init__(self, scenario: Scenario, space: Space, variants: Variants | None = None) -> None:
        self.scenario = scenario
        self.space = space
        self.variants = variants or Variants(scenario)
        self.rules = rules_of(scenario.framework.name)
        self.gpus = scenario.cluster.gpus
        self.layers = scenario.model.layers + scenario.model.encoder_layers
        self.limits = {
            "tp": max(MOST_TP_OVER_FABRIC, scenario.cluster.nvlink_domain),
            "etp": MOST_ETP,
            "vpp": _most_vpp(scenario.model),
        }
        self._batch = scenario.job.global_batch
        self._stand_ins: set[DenseGrid] = set()
        self._dense_shardings = cache(self._list_shardings)
        self._schedules = cache(self._list_schedules)
        self._vpps_by_schedule = cache(self._group_by_schedule)
        self.refuses_overlap_ep = cache(self._refuses_overlap_ep)
        self._is_idle = cache(self._overlap_is_idle)
        self.expert_grids_of = cache(self._expert_grids_of)
        self.module_sets = module_sets_of(scenario, space)
        self.recompute_ways = cache(self._recompute_ways)
        self._check_splits()

    def _check_splits(self) -> None:
        model = self.scenario.model
        own, encoder = (self.space.values.get(name, [None])[0] for name in SPLITS)
        for name, counts, total in zip(SPLITS, (own, encoder), (model.layers, model.encoder_layers), strict=True):
            if counts is not None and sum(counts) != total:
                raise InputError(f"{name} adds up to {sum(counts)}, but the model has {total} such layers")
        if encoder and len(encoder) != len(own or ()):
            raise InputError("encoder_layers_per_stage needs a layers_per_stage of the same length")

    def _pick(self, name: str, auto: Iterable[Any]) -> Sequence[Any]:
        return self.space.values.get(name) or tuple(auto)

    def _is_auto(self, *names: str) -> bool:
        return self.space.values.keys().isdisjoint(names)

    def _degrees(self, name: str, of: int, most: int) -> list[int]:
        if name not in self.rules.degrees:
            most = 1
        return [degree for degree in self._pick(name, (n for n in divisors(of) if n <= most)) if of % degree == 0]

    @cached_property
    def dense_grids(self) -> list[DenseGrid]:
        """Those that differ only in their micro-batch are consecutive, the smallest first."""
        grids = []
        for tp in self._degrees("tp", self.gpus, self.limits["tp"]):
            for cp in self._degrees("cp", self.gpus // tp, self.scenario.job.seq_len):
                modes = self._pick("cp_mode", self.rules.cp_modes if cp > 1 else ["ring"])
                for mode in modes:
                    for grid, stands_in in self._switched(DenseGrid(tp=tp, cp=cp, cp_mode=mode)):
                        sized = [grid._replace(micro_batch=size) for size in self._micro_batches(tp, cp)]
                        grids += sized
                        if stands_in:
                            self._stand_ins.update(sized)
        return grids

    def _micro_batches(self, tp: int, cp: int) -> list[int]:
        """If cp and the micro-batch have a common factor, dividing both by it is at least as good.

        A rank then has the same tokens, micro-batches and replicas, and less traffic. That fails where samples differ
        in length, so that a larger micro-batch evens them out, and where they come in pairs.
        """
        job = self.scenario.job
        sizes = sorted(self._pick("micro_batch", divisors(self._batch)))
        has_like_samples = not (job.document_tokens or job.sample_tokens) and job.objective == "sft"
        is_free = self._is_auto("cp", "dp", "micro_batch", "cp_mode") and not self.scenario.hook.name
        if has_like_samples and is_free:
            sizes = [size for size in sizes if math.gcd(size, cp) == 1]
        return [size for size in sizes if self._dense_shardings(tp, cp, size)]

    def _switched(self, bare: DenseGrid) -> Iterator[tuple[DenseGrid, bool]]:
        """The grid with its switches set, and whether it only stands in for one whose TP overlap would be idle.

        Sequence parallelism and TP overlap never cost anything, so `auto` turns them on where it may.
        """
        splits = self._pick("sequence_parallel", (True, False))
        overlaps = self._pick("overlap_tp", (True, False) if "tp" in self.rules.overlaps else (False,))
        listed = [name for name in ("sequence_parallel", "overlap_tp") if not self._is_auto(name)]
        first_legal: dict[tuple[bool, ...], DenseGrid] = {}  # for each combination of the listed switches
        for split, overlap in product(splits, overlaps):
            grid = bare._replace(sequence_parallel=split, overlap_tp=overlap) if bare.tp > 1 else bare
            key = tuple(getattr(grid, name) for name in listed)
            if key not in first_legal and not any(
                self.rules.check_dense(self.scenario, BLANK.replace(**grid._asdict()))
            ):
                first_legal[key] = grid
        for grid in first_legal.values():
            yield grid, False
            may_be_idle = self._is_idle("overlap_tp", self.rules.zeros[-1], True)
            if grid.overlap_tp and self._is_auto("overlap_tp") and may_be_idle:
                yield grid._replace(overlap_tp=False), True

    def _overlap_is_idle(self, name: str, zero: int, overlap_ep: bool) -> bool:
        probe = BLANK.replace(tp=2, dp=2, zero=zero, overlap_ep=overlap_ep)
        return name in self.rules.idle_overlaps(self.scenario, probe)

    def is_stand_in(self, dense: DenseGrid) -> bool:
        """Whether the grid is listed only for the layouts in which the framework would ignore TP overlap."""
        return dense in self._stand_ins

    def overlap_suits(self, dense: DenseGrid, zero: int, *, overlap_ep: bool) -> bool:
        """`auto` has TP overlap exactly where it works. Elsewhere the framework ignores it, but the estimate cannot."""
        if dense in self._stand_ins:
            return self._is_idle("overlap_tp", zero, overlap_ep)
        if dense.overlap_tp and self._is_auto("overlap_tp"):
            return not self._is_idle("overlap_tp", zero, overlap_ep)
        return True

    def _refuses_overlap_ep(self, choices: Choices, zero: int, schedule: str, *, has_pipeline: bool) -> bool:
        """What a framework refuses of the plainest such strategy with EP overlap, it refuses of all."""
        scenario = self.variants.scenario_of(choices)
        vpp = SCHEDULES[schedule].chunks or 2
        probe = BLANK.replace(ep=2, zero=zero, schedule=schedule, vpp=vpp, pp=2 if has_pipeline else 1)
        return not set(objections(scenario, probe.replace(overlap_ep=True))) <= set(objections(scenario, probe))

    @cached_property
    def expert_grids(self) -> list[ExpertGrid]:
        moe = self.scenario.model.moe
        eps = self._degrees("ep", math.gcd(moe.experts, self.gpus) if moe else 1, self.gpus)
        etps = self._degrees("etp", math.gcd(moe.expert_ffn_hidden, self.gpus) if moe else 1, self.limits["etp"])
        overlaps = self._pick("overlap_ep", (False, True) if "ep" in self.rules.overlaps else (False,))
        grids = [ExpertGrid(ep=ep, etp=etp, overlap_ep=overlap) for ep, etp, overlap in product(eps, etps, overlaps)]
        return [grid for grid in grids if self.gpus % grid.ranks == 0 and (grid.ep > 1 or not grid.overlap_ep)]

    def _expert_grids_of(self, choices: Choices) -> list[ExpertGrid]:
        """Those on which a variant's choices for the experts do something, and can run."""
        if self.variants.without(choices, "experts") == choices:
            return self.expert_grids
        scenario = self.variants.scenario_of(choices)
        return [
            grid
            for grid in self.expert_grids
            if grid.ep > 1 and not any(check_dispatch_group(scenario, BLANK.replace(**grid._asdict())))
        ]

    def shardings(self, grid: Grid) -> list[Sharding]:
        shardings = self._dense_shardings(grid.dense.tp, grid.dense.cp, grid.dense.micro_batch)
        return [sharding for sharding in shardings if self.gpus // sharding.pp % grid.experts.ranks == 0]

    def _list_shardings(self, tp: int, cp: int, micro_batch: int) -> list[Sharding]:
        ranks = self.gpus // (tp * cp)
        shardings: list[Sharding] = []
        for pp in self._degrees("pp", ranks, self.layers):
            dp = ranks // pp
            micro_batches, spare = divmod(self._batch, dp * micro_batch)
            if not spare and micro_batches <= MAX_MICRO_BATCHES and dp in self._pick("dp", [dp]):
                shardings += self._shardings_over(tp, pp, replicas=dp * cp)
        return shardings

    def _shardings_over(self, tp: int, pp: int, replicas: int) -> Iterator[Sharding]:
        rules = self.rules
        # Zero 1 beats zero 0 in time and memory. Without replicas all four are the same, unless weights are offloaded.
        zeros = [zero for zero in rules.zeros if zero or 1 not in rules.zeros]
        zeros = [zero for zero in zeros if pp == 1 or zero <= rules.most_pipeline_zero]
        job = self.scenario.job
        if replicas == 1 and not (job.optimizer_offload or job.weight_offload):
            zeros = [self._plainest_zero(zeros)]
        for zero in self._pick("zero", zeros):
            groups = self._pick("zero_group", [None, *self._smaller_groups(tp, zero, replicas)])
            can_overlap = "dp" in rules.overlaps and not self._is_idle("overlap_dp", zero, False)
            for group, overlap in product(groups, self._pick("overlap_dp", [can_overlap])):
                if group is None or replicas % group == 0:
                    yield Sharding(pp, zero, group, overlap)

    def _smaller_groups(self, tp: int, zero: int, replicas: int) -> list[int]:
        """The sizes of hybrid sharding that are worth a try: one fabric, and those that spare padding the experts."""
        if not self.rules.hybrid_sharding or zero < 2:
            return []
        in_fabric = self.scenario.cluster.nvlink_domain // tp
        sizes = [in_fabric] if zero == 3 else []
        moe = self.scenario.model.moe
        if moe and self.scenario.framework.shards_by_expert and moe.experts % replicas:
            most_shards = max(size for size in divisors(replicas) if size <= moe.experts)
            sizes = [in_fabric, math.gcd(replicas, moe.experts), most_shards]
        return [size for size in dict.fromkeys(sizes) if 1 < size < replicas]

    def _plainest_zero(self, zeros: list[int]) -> int:
        """The first, unless the job needs FSDP even on one device: axolotl has fp32 master weights only under it."""
        if zeros[0] > 0:
            return zeros[0]
        return min(zeros, key=lambda zero: len(list(self.rules.check_rest(self.scenario, BLANK.replace(zero=zero)))))

    def micro_batches(self, grid: DenseGrid, pp: int) -> int:
        return self._batch * grid.tp * grid.cp * pp // (self.gpus * grid.micro_batch)

    def schedules(self, dense: DenseGrid, pp: int) -> list[tuple[str, int]]:
        """Each with its vpp, rising."""
        return self._schedules(pp, *self._room_for_schedules(dense, pp))

    def vpps_by_schedule(self, dense: DenseGrid, pp: int) -> dict[str, tuple[int, ...]]:
        return self._vpps_by_schedule(pp, *self._room_for_schedules(dense, pp))

    def _room_for_schedules(self, dense: DenseGrid, pp: int) -> tuple[bool, bool]:
        """Whether the micro-batches allow interleaving, and whether they fill a V."""
        micro_batches = self.micro_batches(dense, pp)
        can_interleave = micro_batches % pp == 0 or not self._interleaves_whole_groups
        return can_interleave, micro_batches >= 2 * pp

    def _group_by_schedule(self, pp: int, can_interleave: bool, fills_a_v: bool) -> dict[str, tuple[int, ...]]:
        pairs = self._schedules(pp, can_interleave, fills_a_v)
        return {name: tuple(vpp for own, vpp in pairs if own == name) for name, _ in pairs}

    @cached_property
    def _interleaves_whole_groups(self) -> bool:
        """Whether the framework needs pp to divide the micro-batches. Asking once spares asking for each layout."""
        one_micro_batch = BLANK.replace(pp=2, vpp=2, schedule="interleaved", dp=self._batch)
        return set(check_interleaving(self.scenario, one_micro_batch)) <= set(
            objections(self.scenario, one_micro_batch)
        )

    def _list_schedules(self, pp: int, can_interleave: bool, fills_a_v: bool) -> list[tuple[str, int]]:
        """GPipe has 1F1B's bubble and more memory. PyTorch runs DualPipeV only with a micro-batch for each stage."""
        left_out = ("gpipe",) if fills_a_v else ("gpipe", "dualpipev")
        auto = ["1f1b"] if pp == 1 else [name for name in self.rules.schedules if name not in left_out]
        names = [name for name in self._pick("schedule", auto) if name in SCHEDULES]
        most_vpp = self.limits["vpp"] if self._is_auto("layers_per_stage", "schedule") else MOST_VPP
        split = self.space.values.get("layers_per_stage")
        most_stages = self.layers + 2 if self.rules.empty_ends else self.layers
        pairs = []
        for name, vpp in product(names, sorted(self._pick("vpp", range(1, most_vpp + 1)))):
            chunks = SCHEDULES[name].chunks
            has_its_chunks = vpp == chunks if chunks else vpp > 1 and can_interleave
            fills_stages = pp * vpp == len(split[0]) if split else pp * vpp <= most_stages
            if has_its_chunks and fills_stages:
                pairs.append((name, vpp))
        return pairs

    def _recompute_ways(self, choices: Choices) -> RecomputeWays:
        return recompute_ways(self.variants.scenario_of(choices), self.module_sets)

    def ladder(self, variants: list[Choices], pp: int) -> list[Choices]:
        """Of variants that save ever more activations, those that are tried. Unless asked for, only with pp 1."""
        return variants if pp == 1 or self.scenario.job.activation_offload else variants[:1]

    @cached_property
    def ladders(self) -> dict[Choices, list[Choices]]:
        """A ladder is the variants that differ only in how much they offload, the least first. Its key is that one."""
        return {own[0]: own for own in self.variants.grouped(self.variants.all, "activations").values()}

    def legal(self, layout: Layout, **changes: Any) -> bool:
        changes |= {name: self.space.values[name][0] for name in SPLITS if name in self.space.values}
        strategy = layout.strategy(self.gpus)
        if changes:
            strategy = strategy.replace(**changes)
        return not objections(self.variants.scenario_of(layout.choices), strategy)

    def families(self, choices: Choices = ()) -> Iterator[tuple[Grid, Sharding]]:
        for dense, experts in product(self.dense_grids, self.expert_grids_of(choices)):
            grid = Grid(dense, experts)
            for sharding in self.shardings(grid):
                if self.overlap_suits(dense, sharding.zero, overlap_ep=experts.overlap_ep):
                    yield grid, sharding

    def __iter__(self) -> Iterator[Layout]:
        for first, ladder in self.ladders.items():
            for grid, sharding in self.families(first):
                schedules = self.schedules(grid.dense, sharding.pp)
                rest = product(schedules, self.module_sets, self.ladder(ladder, sharding.pp))
                for (schedule, vpp), modules, choices in rest:
                    layout = Layout(grid, sharding, schedule, vpp, modules, choices)
                    if self.legal(layout) or self.legal(layout, recompute_layers="all"):
                        yield layout

    @cached_property
    def size(self) -> int:
        """Layouts that a search covers, before the rules that only a whole layout can break."""

        @cache
        def expert_layouts(pp: int, overlap_ep: bool) -> int:
            total = 0
            for first, ladder in self.ladders.items():
                grids = [grid for grid in self.expert_grids_of(first) if grid.overlap_ep == overlap_ep]
                dividing = [grid for grid in grids if self.gpus // pp % grid.ranks == 0]
                total += len(dividing) * len(self.ladder(ladder, pp))
            return total

        total = 0
        overlaps = {grid.overlap_ep for grid in self.expert_grids}
        for dense in self.dense_grids:
            for sharding, overlap_ep in product(self.shardings(Grid(dense)), overlaps):
                if self.overlap_suits(dense, sharding.zero, overlap_ep=overlap_ep):
                    total += expert_layouts(sharding.pp, overlap_ep) * len(self.schedules(dense, sharding.pp))
        return total * len(self.module_sets)


def _most_vpp(model: Model) -> int:
    if model.encoders:
        return 1
    mixers = {kind.replace("window", "attention").split("+")[0] for kind in model.layer_kinds()}
    return MOST_HYBRID_VPP if len(mixers) > 1 else MOST_VPP
