"""Enumerates a space level by level, so that a search can bound a family before it expands it."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import product
from typing import Any, NamedTuple

from searchspaces.rules import objections, rules_of
from searchspaces.space import SPLITS, Space
from simulator.cost.grid import DenseGrid, ExpertGrid, Grid
from simulator.errors import InputError
from simulator.scenario import Scenario
from simulator.schedules import SCHEDULES
from simulator.soundness import settle
from simulator.spec import Strategy
from simulator.spec.record import MAX_MICRO_BATCHES

# What `auto` leaves out. Listing a value brings it in.
MOST_TP_OVER_FABRIC = 16
FEWEST_TOKENS_A_CP_RANK = 1024
MOST_MICRO_BATCH = 32
MOST_MICRO_BATCH_TOKENS = 65536  # on one rank
MOST_ETP = 8
MOST_LOCAL_EXPERTS = 32
MOST_VPP = 16
MOST_HYBRID_VPP = 2  # chunks of equal length suit layers of unlike cost badly, and sub-models not at all


class Sharding(NamedTuple):
    pp: int
    zero: int
    zero_group: int | None
    overlap_dp: bool


class Layout(NamedTuple):
    """A strategy but for its layer split and whole-layer recompute, which the balancer chooses."""

    grid: Grid
    sharding: Sharding
    schedule: str = "1f1b"
    vpp: int = 1
    recompute_modules: tuple[str, ...] = ()

    def values(self) -> dict[str, Any]:
        own = {"schedule": self.schedule, "vpp": self.vpp, "recompute_modules": self.recompute_modules}
        return self.grid.values() | self.sharding._asdict() | own

    def strategy(self, gpus: int) -> Strategy:
        return _BLANK.replace(dp=gpus // (self.grid.dense.tp * self.grid.dense.cp * self.sharding.pp), **self.values())


_BLANK = Strategy()


@cache
def divisors(number: int) -> tuple[int, ...]:
    small = [n for n in range(1, math.isqrt(number) + 1) if number % n == 0]
    return tuple(sorted({*small, *(number // n for n in small)}))


class Layouts:
    """Dense grids, then expert grids, shardings, schedules and modules. Only `legal` layouts count."""

    def __init__(self, scenario: Scenario, space: Space) -> None:
        self.scenario, self.space, self.rules = scenario, space, rules_of(scenario.framework.name)
        self.gpus, self._batch = scenario.cluster.gpus, scenario.job.global_batch
        self.layers = scenario.model.layers + scenario.model.encoder_layers
        model = scenario.model
        mixers = {kind.replace("window", "attention").split("+")[0] for kind in model.layer_kinds()}
        self._most_vpp = 1 if model.encoders else MOST_HYBRID_VPP if len(mixers) > 1 else MOST_VPP
        self._check_splits()
        self._shardings: dict[tuple[int, int, int], list[Sharding]] = {}
        self._schedules: dict[int, list[tuple[str, int]]] = {}

    def _check_splits(self) -> None:
        model, pinned = self.scenario.model, [self.space.values.get(name, [None])[0] for name in SPLITS]
        for name, counts, total in zip(SPLITS, pinned, (model.layers, model.encoder_layers), strict=True):
            if counts is not None and sum(counts) != total:
                raise InputError(f"{name} adds up to {sum(counts)}, but the model has {total} such layers")
        if pinned[1] and len(pinned[1]) != len(pinned[0] or ()):
            raise InputError("encoder_layers_per_stage needs a layers_per_stage of the same length")

    def _pick(self, name: str, auto: Iterable[Any]) -> Sequence[Any]:
        return self.space.values.get(name) or tuple(auto)

    def _degrees(self, name: str, of: int, most: float) -> list[int]:
        allowed = most if name in self.rules.degrees else 1
        return [n for n in self._pick(name, (n for n in divisors(of) if n <= max(1, allowed))) if of % n == 0]

    @cached_property
    def dense_grids(self) -> list[DenseGrid]:
        job, grids = self.scenario.job, []
        for tp in self._degrees("tp", self.gpus, max(MOST_TP_OVER_FABRIC, self.scenario.cluster.nvlink_domain)):
            for cp in self._degrees("cp", self.gpus // tp, job.seq_len / FEWEST_TOKENS_A_CP_RANK):
                most = max(1, min(MOST_MICRO_BATCH, MOST_MICRO_BATCH_TOKENS * cp // job.seq_len))
                sizes = self._pick("micro_batch", (n for n in divisors(self._batch) if n <= most))
                for mode in self._pick("cp_mode", self.rules.cp_modes if cp > 1 else ["ring"]):
                    for split, overlap in self._switches(tp, cp, mode):
                        grids += [
                            DenseGrid(
                                tp=tp,
                                cp=cp,
                                micro_batch=size,
                                sequence_parallel=split,
                                cp_mode=mode,
                                overlap_tp=overlap,
                            )
                            for size in sizes
                        ]
        return [grid for grid in grids if self.shardings(Grid(grid))]

    def _switches(self, tp: int, cp: int, mode: str) -> list[tuple[bool, bool]]:
        """Sequence parallelism and TP overlap never cost anything, so `auto` turns them on where it may."""
        overlaps = self._pick("overlap_tp", (True, False) if "tp" in self.rules.overlaps else (False,))
        found: dict[tuple[bool, bool], tuple[bool, bool]] = {}
        for split, overlap in product(self._pick("sequence_parallel", (True, False)), overlaps):
            split, overlap = split and tp > 1, overlap and tp > 1
            probe = _BLANK.replace(tp=tp, cp=cp, cp_mode=mode, sequence_parallel=split, overlap_tp=overlap)
            if not any(self.rules.check_dense(self.scenario, probe)):
                listed = (
                    split and "sequence_parallel" in self.space.values,
                    overlap and "overlap_tp" in self.space.values,
                )
                found.setdefault(listed, (split, overlap))
        return list(found.values())

    @cached_property
    def expert_grids(self) -> list[ExpertGrid]:
        moe = self.scenario.model.moe
        eps = self._degrees("ep", math.gcd(moe.experts, self.gpus) if moe else 1, self.gpus)
        etps = self._degrees("etp", math.gcd(moe.expert_ffn_hidden, self.gpus) if moe else 1, MOST_ETP)
        overlaps = self._pick("overlap_ep", (False, True) if "ep" in self.rules.overlaps else (False,))
        grids = [ExpertGrid(ep=ep, etp=etp, overlap_ep=overlap) for ep, etp, overlap in product(eps, etps, overlaps)]
        return [grid for grid in grids if self.gpus % grid.ranks == 0 and (grid.ep > 1 or not grid.overlap_ep)]

    def shardings(self, grid: Grid) -> list[Sharding]:
        key = grid.dense.tp, grid.dense.cp, grid.dense.micro_batch
        if key not in self._shardings:
            self._shardings[key] = list(self._dense_shardings(*key))
        width = grid.experts.ranks
        return [sharding for sharding in self._shardings[key] if self.gpus // sharding.pp % width == 0]

    def _dense_shardings(self, tp: int, cp: int, micro_batch: int) -> Iterator[Sharding]:
        rules, ranks = self.rules, self.gpus // (tp * cp)
        overlaps = self._pick("overlap_dp", ["dp" in rules.overlaps])
        for pp in self._degrees("pp", ranks, self.layers):
            dp = ranks // pp
            count, spare = divmod(self._batch, dp * micro_batch)
            if spare or count > MAX_MICRO_BATCHES or dp not in self._pick("dp", [dp]):
                continue
            # Zero 1 beats zero 0 in time and memory, and without replicas all four are the same.
            zeros = [zero for zero in rules.zeros if zero or 1 not in rules.zeros]
            zeros = [zero for zero in zeros if pp == 1 or zero <= rules.most_pipeline_zero]
            for zero in self._pick("zero", zeros if dp * cp > 1 else zeros[:1]):
                fabric = self.scenario.cluster.nvlink_domain // tp
                hybrid = rules.hybrid_sharding and zero == 3 and 1 < fabric < dp * cp
                for group, overlap in product(self._pick("zero_group", [None, fabric][: 1 + hybrid]), overlaps):
                    if group is None or dp * cp % group == 0:
                        yield Sharding(pp, zero, group, overlap)

    def micro_batches(self, grid: DenseGrid, pp: int) -> int:
        return self._batch * grid.tp * grid.cp * pp // (self.gpus * grid.micro_batch)

    def schedules(self, pp: int) -> list[tuple[str, int]]:
        """Each with its vpp. GPipe has 1F1B's bubble and more memory, so `auto` leaves it out."""
        if pp not in self._schedules:
            names = self._pick("schedule", ["1f1b"] if pp == 1 else (n for n in self.rules.schedules if n != "gpipe"))
            pinned = self.space.values.get("layers_per_stage")
            most_vpp = MOST_VPP if pinned or "schedule" in self.space.values else self._most_vpp
            self._schedules[pp] = [
                (name, vpp)
                for name, vpp in product(names, self._pick("vpp", range(1, most_vpp + 1)))
                if name in SCHEDULES
                and (vpp > 1 if SCHEDULES[name].chunks is None else vpp == SCHEDULES[name].chunks)
                and (pp * vpp == len(pinned[0]) if pinned else pp * vpp <= self.layers + 2 * self.rules.empty_ends)
            ]
        return self._schedules[pp]

    @cached_property
    def module_sets(self) -> Sequence[tuple[str, ...]]:
        """The sets of modules that spare something in this model. `moe` holds the two smaller ones."""
        model = self.scenario.model
        parts = {part for kind in model.layer_kinds() for part in kind.split("+")}
        groups = [
            ["layernorm"],
            ["core_attn"] * (self.scenario.job.attention == "unfused"),
            ["mlp"] * ("mlp" in parts),
            ["mla_up_proj"] * bool(model.mla),
            ["moe_act", "moe"] * ("moe" in parts),
            ["per_op"],
        ]
        offered = [[(), *((name,) for name in group if name in self.rules.modules)] for group in groups]
        auto = [tuple(sorted(name for names in choice for name in names)) for choice in product(*offered)]
        wanted = self.space.values.get("recompute_layers", (0,))
        return self._pick("recompute_modules", auto if 0 in wanted or self.rules.mixes_recompute else [()])

    def legal(self, layout: Layout, **changes: Any) -> bool:
        strategy = layout.strategy(self.gpus)
        changes |= {name: self.space.values[name][0] for name in SPLITS if name in self.space.values}
        strategy = strategy.replace(**changes) if changes else strategy
        return not objections(self.scenario, strategy) and not self._too_little_ep(strategy)

    @cached_property
    def _enough_ep(self) -> float:
        """No published run has more experts on a rank, so a plan with less would win on a guess at the imbalance."""
        moe = self.scenario.model.moe
        if not moe or "ep" in self.space.values:
            return 1
        return min(moe.experts / MOST_LOCAL_EXPERTS, self.scenario.cluster.nvlink_domain)

    def _too_little_ep(self, s: Strategy) -> bool:
        enough = self._enough_ep
        others = (
            grid.ep for grid in self.expert_grids if grid.ep >= enough and self.gpus // s.pp % (grid.ep * s.etp) == 0
        )
        return s.ep < enough and any(not objections(self.scenario, s.replace(ep=ep)) for ep in others)

    def families(self) -> Iterator[tuple[Grid, Sharding]]:
        for dense, experts in product(self.dense_grids, self.expert_grids):
            grid = Grid(dense, experts)
            for sharding in self.shardings(grid):
                yield grid, sharding

    def __iter__(self) -> Iterator[Layout]:
        for grid, sharding in self.families():
            for (schedule, vpp), modules in product(self.schedules(sharding.pp), self.module_sets):
                if self.legal(layout := Layout(grid, sharding, schedule, vpp, modules)):
                    yield layout

    def size(self) -> int:
        """Layouts that a search covers, before the rules that only a whole layout can break."""

        @cache
        def usable(pp: int) -> int:
            degrees = [grid.ep for grid in self.expert_grids if self.gpus // pp % grid.ranks == 0]
            return sum(ep >= self._enough_ep for ep in degrees) or len(degrees)

        total = 0
        for grid in self.dense_grids:
            total += sum(usable(pp) * len(self.schedules(pp)) for pp, *_ in self.shardings(Grid(grid)))
        return total * len(self.module_sets)

    def refusal(self) -> str:
        """Why there is no legal layout: what is wrong with the plainest strategy that has the pinned values."""
        pinned = {name: values[0] for name, values in self.space.values.items()}
        if "layers_per_stage" in pinned:
            stages = len(pinned["layers_per_stage"])
            pinned.setdefault("vpp", max(1, stages // pinned.setdefault("pp", max(1, stages // pinned.get("vpp", 1)))))
        if "schedule" in pinned and pinned["schedule"] in SCHEDULES:
            pinned = {"pp": 2, "vpp": SCHEDULES[pinned["schedule"]].chunks or 2} | pinned
        plain = {"zero": self.rules.zeros[-1 if 1 not in self.rules.zeros else 1], "cp_mode": self.rules.cp_modes[0]}
        probe = Strategy.parse(plain | pinned)
        if "dp" not in pinned:
            probe = probe.replace(dp=max(1, self.gpus // probe.gpus))
        reasons = list(self.rules.check_dense(self.scenario, probe))
        try:
            reasons = reasons or objections(self.scenario, settle(self.scenario, probe))
        except InputError as error:
            return f"no layout is possible: {error}"
        cause = "; ".join(reasons) or "the listed values do not go together, or make more stages than layers"
        return f"no layout is legal for {self.scenario.framework.name}: {cause}"
