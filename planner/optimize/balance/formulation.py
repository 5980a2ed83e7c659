"""The integer program of one layout: the fastest split whose every rank fits in memory.

    minimise    step
    subject to  step >= length of the path + tail    for each path through the schedule that is known so far
                tail >= the rank's gradient sync and optimizer step                     for each rank
                weights + activations in flight + workspace <= limit     for each rank, at each moment when it may peak

All of these are linear in the numbers of layers that `variables.py` provides. Two families of constraints are too large
to write out, so the program starts with a few and `balancer.py` adds those that an answer breaks: the paths
(`add_path`), and the exact workspace of a stage with several kinds of layer (`add_workspace_of`). A program with
constraints left out allows more, so its optimum is always a lower bound.

CP-SAT takes only integers. Times are rounded down, so that the bound stays true, and bytes up, so that an answer fits.
"""

import math
from collections.abc import Sequence

from planner.optimize.balance.cpsat import UNBOUNDED, Program
from planner.optimize.balance.linear import Linear, constant, minus, plus, times, total, weighted_sum
from planner.optimize.balance.splits import SplitRules, larger_chunks_are_consecutive
from planner.optimize.balance.stretches import PLAIN
from planner.optimize.balance.variables import Holding, SplitVariables
from simulator.cost.table import LayerRun, Pass, Row, Split, Table, durations, slot_times, stage_runs
from simulator.schedules import SCHEDULES
from simulator.step.in_flight import peak_moments
from simulator.step.pipeline import Path

TIME_UNITS = 1e8  # in a typical step
MEMORY_UNITS = 1e8  # in a device
MOST_TIME_UNITS = UNBOUNDED // 2**10  # leaves room for sums of many terms
MOST_WORKSPACE_UNITS = int(10 * MEMORY_UNITS)  # anything above one device's is as good as infinite


class Formulation:
    def __init__(self, table: Table, limits_bytes: Sequence[float], rules: SplitRules) -> None:
        self._table = table
        self._units_per_s = TIME_UNITS / _typical_step_s(table)
        self._units_per_byte = MEMORY_UNITS / max(limits_bytes)
        self.solver_s = 0.0  # deterministic seconds spent

        # Consecutive larger chunks and one recompute count leave few splits, and fractional blends of them say little.
        few_splits = larger_chunks_are_consecutive(table.layers, table.shape, rules) and rules.ranks_recompute_alike
        self._program = Program(use_relaxation=not few_splits)
        self._split = SplitVariables(self._program, table, rules)
        self._workspaces = [self._add_workspace(stage) for stage in range(table.shape.stages)]
        self._step = self._program.integer(0, MOST_TIME_UNITS)
        self._tail = self._program.integer(0, MOST_TIME_UNITS)
        no_layers = ((),) * table.shape.stages
        self._durations_without_layers_s = durations(table, stage_runs(table, no_layers))
        for rank, limit_bytes in enumerate(limits_bytes):
            self._add_rank(rank, limit_bytes)

    def solve(self, ceiling_s: float, gap: float, solver_s: float, deadline: float) -> tuple[Split | None, float]:
        """The best split under the constraints so far, if one is below the ceiling, and a bound on every split."""
        ceiling = int(min(ceiling_s * self._units_per_s, MOST_TIME_UNITS))
        solution = self._program.minimise(self._step, ceiling, gap, solver_s, deadline)
        self.solver_s += solution.solver_s
        bound_s = min(ceiling_s, solution.bound / self._units_per_s)
        if solution.values is None:
            return None, bound_s
        return self._split.split_in(solution), bound_s

    def add_path(self, path: Path) -> None:
        """The step is no shorter than this chain of dependent work, whatever the stages hold."""
        table = self._table
        fixed_s = path.length_s(self._durations_without_layers_s, table.hops_s) + table.step_s
        terms = [(self._units_per_s, constant(fixed_s)), (1, self._tail), (-1, self._step)]
        for stage, by_option in enumerate(self._split.holdings):
            visits = path.slots[stage :: table.shape.stages]  # to its forward, backward and weight gradient
            if any(visits):
                for holdings in by_option:
                    terms += [(self._units_per_s * self._visits_s(held.cost, visits), held.layers) for held in holdings]
        self._program.at_most_zero(weighted_sum(terms), math.floor)

    def _visits_s(self, cost: Pass, visits: tuple[float, ...]) -> float:
        forwards, backwards, weight_gradients = visits
        forward_s, backward_s, weight_s = slot_times(cost, self._table.shape)
        return forwards * forward_s + backwards * backward_s + weight_gradients * weight_s

    def _add_rank(self, rank: int, limit_bytes: float) -> None:
        """The rank's memory, as `simulator.step.memory.peaks` counts it, and its tail."""
        table = self._table
        program = self._program
        per_byte = self._units_per_byte
        stages = table.stages_by_rank[rank]
        holdings = [held for stage in stages for held in self._holdings(stage)]

        static = weighted_sum((per_byte * held.row.static_bytes, held.layers) for held in holdings)
        static_excess = plus(constant(per_byte * (table.buffer_bytes - limit_bytes)), static)
        during_update = weighted_sum((per_byte * held.row.update_bytes, held.layers) for held in holdings)
        program.at_most_zero(plus(static_excess, during_update), math.ceil)

        saved_by_chunk = [self._saved(self._holdings(stage)) for stage in stages]
        for moment in peak_moments(table.shape)[rank]:
            workspace = {} if moment.chunk is None else self._workspaces[stages[moment.chunk]]
            in_flight = zip(moment.held, saved_by_chunk, strict=True)
            program.at_most_zero(weighted_sum([(1, static_excess), (1, workspace), *in_flight]), math.ceil)

        tail = [(self._units_per_s * held.row.tail_s, held.layers) for held in holdings]
        program.at_most_zero(weighted_sum([(-1, self._tail), *tail]), math.floor)

    def _holdings(self, stage: int) -> list[Holding]:
        """All that a stage holds, with the embedding and the head."""
        holdings = self._holdings_from(stage, 0)
        if stage == 0:
            holdings.append(_once(self._table.first))
        return holdings

    def _holdings_from(self, stage: int, option: int) -> list[Holding]:
        """What a stage holds from one of its segments on, with the head."""
        holdings = [held for segment in self._split.holdings[stage][option:] for held in segment]
        if stage == self._table.shape.stages - 1:
            holdings.append(_once(self._table.last))
        return holdings

    def _saved(self, holdings: list[Holding]) -> Linear:
        """Activations of one micro-batch."""
        return weighted_sum((self._units_per_byte * held.cost.saved_bytes, held.layers) for held in holdings)

    def _add_workspace(self, stage: int) -> Linear:
        """The most that the stage's backward needs above what the stage saved.

        The backward runs from the last layer to the first. A layer needs its workspace, less what the layers after it
        have freed by then. So in each segment only the last layer matters. Its kind depends on the split, so this
        charges the kind that needs least, and `add_workspace_of` makes that exact where it matters.
        """
        table = self._table
        program = self._program
        per_byte = self._units_per_byte
        size_range = self._split.size_ranges[stage]
        needs = {
            option: per_byte * min(held.cost.workspace_bytes for held in holdings)
            for option, holdings in enumerate(self._split.holdings[stage])
            if holdings
        }
        always_needed = 0.0
        if stage == table.shape.stages - 1:
            always_needed = per_byte * table.last.under(PLAIN).workspace_bytes
        elif size_range.least:
            always_needed = min(needs.values(), default=0)
        workspace = program.integer(min(math.ceil(always_needed), MOST_WORKSPACE_UNITS), MOST_WORKSPACE_UNITS + 1)

        for option, need in needs.items():
            if need > always_needed:
                has_layers = program.integer(0, 1)
                program.at_most(self._split.segments[stage][option], times(size_range.most, has_layers))
                freed = self._saved(self._holdings_from(stage, option + 1))
                self._require(workspace, times(need, has_layers), freed)
        if stage == 0:
            embedding_need = constant(per_byte * table.first.under(PLAIN).workspace_bytes)
            self._require(workspace, embedding_need, self._saved(self._holdings_from(0, 0)))
        return workspace

    def add_workspace_of(self, stage: int, run: LayerRun) -> None:
        """If the run's last layer lies in this stage under this option, that layer's workspace must fit."""
        program = self._program
        split = self._split
        start = split.boundary_index(stage, run.option)
        starts_before = program.literal()
        program.at_most(constant(run.end), split.boundaries[start], only_if=[~starts_before])
        ends_after = program.literal()
        program.at_most(split.boundaries[start + 1], constant(run.end - 1), only_if=[~ends_after])

        freed = []
        for kind, row in enumerate(self._table.rows):
            if cost := row.options[run.option]:
                later_layers = minus(split.layers_before(start + 1, kind), constant(split.prefix_counts[kind][run.end]))
                freed.append(times(self._units_per_byte * cost.saved_bytes, later_layers))
        freed.append(self._saved(self._holdings_from(stage, run.option + 1)))
        need = constant(self._units_per_byte * run.cost.workspace_bytes)
        self._require(self._workspaces[stage], need, total(freed), only_if=(starts_before, ends_after))

    def _require(self, workspace: Linear, need: Linear, freed: Linear, only_if: Sequence[int] = ()) -> None:
        # A schedule that puts off the weights' gradients keeps the activations until then.
        if not SCHEDULES[self._table.shape.schedule].splits_backward:
            need = minus(need, freed)
        self._program.at_most_zero(minus(need, workspace), math.ceil, only_if)


def _once(row: Row) -> Holding:
    """The embedding or the head."""
    return Holding(row, row.under(PLAIN), constant(1))


def _typical_step_s(table: Table) -> float:
    """Only sets the unit of time, so the right order of magnitude is enough."""
    rows = [table.first, table.last, *(table.rows[kind] for kind in table.layers)]
    work_s = sum(row.under(PLAIN).forward_s + row.under(PLAIN).backward_s for row in rows) + sum(table.hops_s)
    tail_s = sum(row.tail_s for row in rows) / table.shape.pp + table.step_s
    return work_s * (1 + table.shape.micro_batches / table.shape.pp) + tail_s
