"""The balancer alone, on a pipeline whose degrees are fixed."""

import math
import time
from dataclasses import dataclass
from typing import Any, Literal

from planner.balancing import OptionName, Problem
from planner.frameworks.sapp.read_costs import MB
from planner.optimize.balance.as_strategy import with_split
from planner.optimize.balance.balancer import ROUNDING, Balancer, Budget
from planner.optimize.balance.splits import SplitRules
from planner.optimize.balance.tidy import without_idle_recompute
from planner.optimize.result import Options
from planner.plan import Plan
from planner.scenarios import priced
from simulator.cost.table import Split, stage_runs
from simulator.errors import InputError, NothingFitsError
from simulator.layers.hook import Hook
from simulator.soundness import even_split
from simulator.spec.record import MAX_LAYERS
from simulator.step.memory import Peak, peaks
from simulator.step.timing import time_step

# Rounds and solver seconds. Between these an interrupt keeps the best split.
STEPS = ((1, 2), (8, 2), (60, 2), (300, 10))
POLISH = Budget(4, 0.2)
ANY_SIZES = Budget(30, 0.1)
FEW_STAGES = 8  # with more, and layers all alike, chunks of any sizes take seconds to try and seldom gain


@dataclass(frozen=True)
class Balance:
    problem: Problem
    split: Split
    step_s: float
    gap: float
    even_chunks: bool  # the gap covers only splits whose inner chunks differ by at most a layer
    stopped: Literal["time limit", "effort limit", "interrupt"] | None

    @property
    def sizes(self) -> list[int]:
        return [sum(counts) for counts in self.split]

    @property
    def peaks(self) -> list[Peak]:
        return peaks(self.problem.table, stage_runs(self.problem.table, self.split))

    def taking(self, option: OptionName) -> list[int]:
        """How many layers of each stage take the option."""
        names = self.problem.options
        return [counts[names.index(option)] if option in names else 0 for counts in self.split]

    def mindformers(self) -> dict[str, list[list[int]]] | None:
        """As [chunk][stage]. Each count runs from the stage's first layer, over those that recompute more."""
        shape = self.problem.table.shape
        if shape.schedule not in ("1f1b", "interleaved"):
            return None
        full = self.taking("full")
        both = self.taking("both")

        def leading(option: OptionName) -> list[int]:
            return [(f + b + own) * bool(b + own) for f, b, own in zip(full, both, self.taking(option), strict=True)]

        lists = {
            "offset": [size - sum(self.sizes) // shape.stages for size in self.sizes],
            "recompute": full,
            "select_recompute": leading("selective"),
            "select_comm_recompute": leading("communication"),
        }
        starts = range(0, shape.stages, shape.pp)
        return {key: [values[start : start + shape.pp] for start in starts] for key, values in lists.items()}

    def to_dict(self) -> dict[str, Any]:
        problem = self.problem
        shape = self.problem.table.shape
        return {
            **{name: getattr(shape, name) for name in ("schedule", "pp", "vpp", "micro_batches")},
            "layers_per_stage": self.sizes,
            "recompute_per_stage": {name: self.taking(name) for name in problem.options[:-1]},
            "step_time": self.step_s,
            "time_unit": "s" if problem.real_times else None,
            "gap": self.gap,
            "even_chunks": self.even_chunks,
            "stopped": self.stopped,
            "memory_by_rank_mib": [peak.allocated_bytes / MB for peak in self.peaks],
            "limit_by_rank_mib": [limit / MB for limit in problem.limits_bytes],
            "mindformers": self.mindformers(),
        }


def balance(problem: Problem, options: Options) -> Balance:
    """Of the options, it takes the gap, the time limit, per-stage recompute, and a pinned split or count."""
    rules = _split_rules(problem, options)
    table = problem.table
    run = _Incumbent(problem, max(options.gap, ROUNDING), time.monotonic() + (options.time_limit_s or math.inf))
    stopped: Literal["time limit", "effort limit", "interrupt"] | None = None
    even = rules.has_even_chunks(table.shape)
    bound_s = 0.0
    try:
        run.prove(rules)
        run.improve(rules, POLISH, min(run.gap, 0.001))
        bound_s = run.bound_s
        if even and (run.split is None or len(table.rows) > 1 or table.shape.stages <= FEW_STAGES):
            run.bound_s = 0
            run.improve(rules._replace(any_chunk_sizes=True), ANY_SIZES if run.split else Budget(), run.gap)
            if run.proven or bound_s == math.inf:
                even = False
                bound_s = run.bound_s
    except KeyboardInterrupt:
        if run.split is None:
            raise
        stopped = "interrupt"
        bound_s = bound_s or run.bound_s
    if run.split is None:
        raise _infeasible(problem, rules, proven=bound_s == math.inf)
    lean = without_idle_recompute(table, list(problem.limits_bytes), rules, run.split)
    step_s, _, split = min(
        (time_step(table, stage_runs(table, s)).step_s, n, s) for n, s in enumerate([lean, run.split])
    )
    gap = round(step_s / min(max(bound_s, 1e-9 * step_s), step_s) - 1, 5)
    if not stopped and gap > run.gap:
        stopped = "time limit" if time.monotonic() > run.deadline else "effort limit"
    return Balance(problem, split, step_s, gap, even, stopped)


class _Incumbent:
    """The best split so far, and a bound."""

    def __init__(self, problem: Problem, gap: float, deadline: float) -> None:
        self.problem = problem
        self.gap = gap
        self.deadline = deadline
        self._balancer = Balancer()
        self.split: Split | None = None
        self.step_s = math.inf
        self.bound_s = 0.0

    @property
    def proven(self) -> bool:
        return self.bound_s >= self.step_s / (1 + self.gap)

    def prove(self, rules: SplitRules) -> None:
        for rounds, solver_s in STEPS:
            if not self.proven:
                self.improve(rules, Budget(rounds, solver_s), self.gap)

    def improve(self, rules: SplitRules, budget: Budget, gap: float) -> None:
        if self.split:  # a first answer is wanted however late
            if (left_s := self.deadline - time.monotonic()) <= 0:
                return
            budget = budget._replace(deadline=self.deadline, solver_s=min(budget.solver_s, left_s / 4))
        table = self.problem.table
        limits = list(self.problem.limits_bytes)
        cutoff_s = self.step_s / (1 + gap)
        found = self._balancer.balance(
            table, limits, rules, gap=gap, cutoff_s=cutoff_s, known_bound_s=self.bound_s, budget=budget
        )
        self.bound_s = max(self.bound_s, found.bound_s)
        if found.step_s < self.step_s:
            self.split = found.split
            self.step_s = found.step_s


def _split_rules(problem: Problem, options: Options) -> SplitRules:
    names = problem.options
    shape = problem.table.shape
    layers = len(problem.table.layers)
    pinned = options.space.values
    sizes = pinned.get("layers_per_stage", [None])[0]
    if sizes and (len(sizes), sum(sizes)) != (shape.stages, layers):
        raise InputError(f"layers_per_stage should have {shape.stages} entries that add up to {layers}")
    if not sizes and shape.stages > layers + 2 * problem.empty_ends:
        raise InputError(f"pp x vpp is {shape.stages} stages, which {layers} layers cannot fill")
    granularity = problem.finest_recompute if options.per_stage_recompute else problem.recompute
    counts = tuple(sorted(MAX_LAYERS if n == "all" else n for n in pinned.get("recompute_layers", ())))
    if granularity == "none":
        if any(counts):
            raise InputError("with the rest of this strategy, the framework cannot recompute whole layers")
        return SplitRules("shared", (0,), problem.empty_ends, sizes)
    if granularity == "all" and not counts:
        counts = (0, MAX_LAYERS)
    # MindFormers counts both kinds from a stage's first layer, so one of them must cover the other.
    both = "selective" in names and "communication" in names
    exclusive = (names.index("selective"), names.index("communication")) if both else None
    return SplitRules(granularity, counts or None, problem.empty_ends, sizes, exclusive)


def _infeasible(problem: Problem, rules: SplitRules, *, proven: bool) -> NothingFitsError:
    """Bisects for the least added memory with which a split is found."""
    table = problem.table
    limits = problem.limits_bytes
    balancer = Balancer()

    def over(split: Split) -> float:
        by_rank = zip(peaks(table, stage_runs(table, split)), limits, strict=True)
        return max(peak.allocated_bytes - limit for peak, limit in by_rank)

    sizes = rules.sizes or even_split(len(table.layers), table.shape.stages)
    low = 0.0
    high = over(tuple((*[0] * (len(problem.options) - 1), size) for size in sizes))
    while high - low > max(MB, 0.01 * high):
        middle = (low + high) / 2
        raised = [limit + middle for limit in limits]
        split = balancer.balance(table, raised, rules, gap=1e3, budget=Budget(3, 0.1)).split
        low, high = (low, over(split)) if split else (middle, high)
    verdict = "no split of the layers fits" if proven else "no split that fits was found"
    advice = ""
    if problem.recompute == "none":
        advice = " The rest of the strategy rules out recomputing whole layers; try --recompute-modules none."
    more_mb = max(1, math.ceil(high / MB))
    return NothingFitsError(
        f"{verdict}. One would with {more_mb:,} MB ({more_mb / 1024:,.1f} GiB) more a device.{advice}"
    )


def balanced_plan(plan: Plan, split: Split, hook: Hook | None) -> Plan:
    strategy = with_split(plan.chosen, split, plan.model)
    return priced(plan.replace(strategy=strategy, id=None, measured=None, meta=None), hook)
