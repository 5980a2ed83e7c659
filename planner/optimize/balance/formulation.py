"""Layers and recompute per stage as a CP-SAT model. Step time enters as cuts, one for each known critical path."""

import math
from functools import cache
from itertools import accumulate, pairwise

from planner.optimize.balance.cpsat import ONE, UNBOUNDED, Answer, Linear, Program, combine, constant, minus
from planner.optimize.balance.splits import MOST_FREELY_ORDERED, Freedom, cut_ranges
from simulator.cost.table import Pass, Run, Split, Table, durations, slot_times, stage_runs
from simulator.schedules import SCHEDULES
from simulator.step.pipeline import Path, peak_moments

TIME_UNITS = 1e8  # in a typical step
MOST_KIND_CHANGES = 8  # along the model; beyond this the relaxation is weak, and free orders take long to prove
MEMORY_UNITS = 1e8  # in a device


class Formulation:
    def __init__(self, table: Table, limits_bytes: list[float], freedom: Freedom, typical_s: float) -> None:
        alternates = sum(a != b for a, b in pairwise(table.layers)) > MOST_KIND_CHANGES
        most_free = MOST_FREELY_ORDERED // 2 if alternates else MOST_FREELY_ORDERED
        self._consecutive = freedom.even(table.shape) and table.shape.stages > most_free
        # Consecutive larger chunks and one recompute count leave few splits, and blends of them say little.
        few = self._consecutive and freedom.granularity not in ("stage", "rank")
        self._table, self._freedom, self._program = table, freedom, Program(relax=not few)
        self.effort = 0.0
        self._per_s, self._per_byte = TIME_UNITS / typical_s, MEMORY_UNITS / max(limits_bytes)
        self._frees = not SCHEDULES[table.shape.schedule].splits_backward
        self._options = len(table.rows[0].options)
        self._ranges = freedom.size_ranges(table.shape, len(table.layers))
        self._cuts = cut_ranges(self._ranges, len(table.layers))
        self._before = [
            list(accumulate((k == kind for k in table.layers), initial=0)) for kind in range(len(table.rows))
        ]
        self._prefix = cache(self._prefix_count)
        # A segment is the layers of one stage that take one option.
        self._segments = self._add_segments()
        self._starts = list(accumulate((n for stage in self._segments for n in stage), _plus, initial=constant(0)))
        self._terms = [[self._kinds_in(stage, o) for o in range(self._options)] for stage in range(table.shape.stages)]
        self._workspaces = [self._add_workspace(stage) for stage in range(table.shape.stages)]
        self._step, self._tail = (
            self._program.integer(0, UNBOUNDED // 2**10),
            self._program.integer(0, UNBOUNDED // 2**10),
        )
        self._bare_s = durations(table, stage_runs(table, ((),) * table.shape.stages))
        for rank, limit in enumerate(limits_bytes):
            self._add_rank(rank, limit)

    def _add_segments(self) -> list[list[Linear]]:
        program, freedom, shape = self._program, self._freedom, self._table.shape
        sizes = [program.integer(*bounds) for bounds in self._ranges]
        program.equal(combine((1, size) for size in sizes), constant(len(self._table.layers)))
        if freedom.even(shape):
            base = program.integer(self._ranges[1][0], max(self._ranges[1][0], self._ranges[1][1] - 1))
            for stage, size in enumerate(sizes) if ONE not in base else ():
                program.at_most_zero(minus(size, _plus(base, constant(1))))
                if 0 < stage < shape.stages - 1:
                    program.at_most_zero(minus(base, size))
            if self._consecutive and ONE not in sizes[1]:
                rises = [program.integer(0, 1) for _ in sizes[1:-1]]
                for rise, before, size in zip(rises, [base, *sizes[1:-2]], sizes[1:-1], strict=True):
                    program.at_most_zero(combine([(1, size), (-1, before), (-1, rise)]))
                program.at_most_zero(combine([(-1, constant(1)), *((1, rise) for rise in rises)]))
        if freedom.counts == (0,) or self._options == 1:
            return [[*[{}] * (self._options - 1), size] for size in sizes]
        if freedom.granularity == "stage" and freedom.counts is None:
            return [self._free_segments(size, most) for size, (_, most) in zip(sizes, self._ranges, strict=True)]
        largest = max(most for _, most in self._ranges)
        counts = sorted({min(count, largest) for count in freedom.counts or range(largest + 1)})
        groups = {"rank": self._table.stages_by_rank, "stage": [[stage] for stage in range(shape.stages)]}
        segments: list[list[Linear]] = [[] for _ in sizes]
        for stages in groups.get(freedom.granularity, [list(range(shape.stages))]):
            count = program.integer(*_intervals(counts))
            for stage in stages:
                least, most = self._ranges[stage]
                full = count if counts[-1] <= least else sizes[stage] if counts[0] >= most else None
                if full is None:
                    program.minimum(full := program.integer(0, most), count, sizes[stage])
                segments[stage] = [full, minus(sizes[stage], full)]
        return segments

    def _free_segments(self, size: Linear, most: int) -> list[Linear]:
        program, rows = self._program, self._table.rows
        offered = [any(row.options[option] for row in rows) for option in range(self._options)]
        segments = [program.integer(0, most) if exists else {} for exists in offered]
        program.equal(combine((1, segment) for segment in segments), size)
        if self._freedom.exclusive and all(offered[option] for option in self._freedom.exclusive):
            (choice,) = program.integer(0, 1)
            for option, literal in zip(self._freedom.exclusive, (choice, ~choice), strict=True):
                program.at_most_zero(segments[option], when=[literal])
        return segments

    def _prefix_count(self, boundary: int, kind: int) -> Linear:
        """Layers of a kind before the start of the segment with this flat index."""
        stage, option = divmod(boundary, self._options)
        low, high = self._cuts[stage][0], self._cuts[stage + bool(option)][1]
        counts, offset = self._before[kind][low : high + 1], minus(self._starts[boundary], constant(low))
        if counts[-1] - counts[0] in (0, high - low):
            return combine([(counts[0], constant(1)), (counts[-1] > counts[0], offset)])
        return self._program.lookup(offset, counts)

    def _kinds_in(self, stage: int, option: int) -> list[tuple[Run, Linear]]:
        """Each kind that the segment may hold, and how many of it."""
        segment, table = self._segments[stage][option], self._table
        if not any(segment.values()):
            return []
        kinds = sorted(set(table.layers[self._cuts[stage][0] : self._cuts[stage + 1][1]]))
        boundary = stage * self._options + option
        counts = [minus(self._prefix(boundary + 1, kind), self._prefix(boundary, kind)) for kind in kinds[:-1]]
        counts.append(combine([(1, segment), *((-1, count) for count in counts)]))
        terms = []
        for kind, count in zip(kinds, counts, strict=False):
            if len(kinds) > 1:  # a variable of its own keeps the cuts short
                self._program.equal(own := self._program.integer(0, self._ranges[stage][1]), count)
                count = own
            if table.rows[kind].options[option] is None:
                self._program.at_most_zero(count)
            else:
                terms.append((Run(table.rows[kind], option, 1, 0), count))
        return terms

    def _stage_terms(self, stage: int, first_option: int = -1) -> list[tuple[Run, Linear]]:
        """From this option on; -1 includes the embedding."""
        table = self._table
        terms = [term for option in self._terms[stage][max(0, first_option) :] for term in option]
        if stage == 0 and first_option < 0:
            terms.append((Run(table.first, -1, 1, 0), constant(1)))
        if stage == table.shape.stages - 1:
            terms.append((Run(table.last, -1, 1, 0), constant(1)))
        return terms

    def _saved(self, stage: int, first_option: int = -1) -> Linear:
        return combine((self._per_byte * run.cost.saved_bytes, n) for run, n in self._stage_terms(stage, first_option))

    def _add_workspace(self, stage: int) -> Linear:
        """At least what the smallest kind needs. `add_workspace_of` makes that exact where it matters."""
        table, program, last = self._table, self._program, stage == self._table.shape.stages - 1
        used = [option for option, terms in enumerate(self._terms[stage]) if terms]
        needs = {o: self._per_byte * min(run.cost.workspace_bytes for run, _ in self._terms[stage][o]) for o in used}
        floor = self._per_byte * table.last.under(-1).workspace_bytes if last else 0
        if self._ranges[stage][0] and not last:
            floor = min(needs.values(), default=0)
        workspace = program.integer(min(math.ceil(floor), int(10 * MEMORY_UNITS)), int(10 * MEMORY_UNITS) + 1)
        for option, need in needs.items():
            if need > floor:
                present = program.integer(0, 1)
                program.at_most_zero(combine([(1, self._segments[stage][option]), (-self._ranges[stage][1], present)]))
                self._need(workspace, combine([(need, present)]), self._saved(stage, option + 1))
        if stage == 0:
            self._need(workspace, constant(self._per_byte * table.first.under(-1).workspace_bytes), self._saved(0, 0))
        return workspace

    def _need(self, workspace: Linear, need: Linear, freed: Linear, when: tuple[int, ...] = ()) -> None:
        self._program.at_most_zero(combine([(1, need), (-self._frees, freed), (-1, workspace)]), math.ceil, when)

    def add_workspace_of(self, stage: int, run: Run) -> None:
        """Wherever the run's last layer falls in this stage under this option, its workspace must fit."""
        program, boundary, conditions = self._program, stage * self._options + run.option, []
        for outside in (
            minus(constant(run.end), self._starts[boundary]),
            minus(self._starts[boundary + 1], constant(run.end - 1)),
        ):
            (inside,) = program.integer(0, 1)
            program.at_most_zero(outside, when=[~inside])
            conditions.append(inside)
        later = [
            (
                self._per_byte * cost.saved_bytes,
                minus(self._prefix(boundary + 1, kind), constant(self._before[kind][run.end])),
            )
            for kind, row in enumerate(self._table.rows)
            if (cost := row.options[run.option])
        ]
        freed = combine([*later, (1, self._saved(stage, run.option + 1))])
        self._need(
            self._workspaces[stage], constant(self._per_byte * run.cost.workspace_bytes), freed, tuple(conditions)
        )

    def _add_rank(self, rank: int, limit_bytes: float) -> None:
        table, program, per_byte = self._table, self._program, self._per_byte
        own = table.stages_by_rank[rank]
        terms = [term for stage in own for term in self._stage_terms(stage)]
        fixed = combine(
            [
                (per_byte, constant(table.buffer_bytes - limit_bytes)),
                *((per_byte * run.row.static_bytes, n) for run, n in terms),
            ]
        )
        program.at_most_zero(
            combine([(1, fixed), *((per_byte * run.row.update_bytes, n) for run, n in terms)]), math.ceil
        )
        saved = [self._saved(stage) for stage in own]
        for held, chunk in peak_moments(table.shape)[rank]:
            workspace = {} if chunk is None else self._workspaces[own[chunk]]
            program.at_most_zero(combine([(1, fixed), (1, workspace), *zip(held, saved, strict=True)]), math.ceil)
        program.at_most_zero(
            combine([(-1, self._tail), *((self._per_s * run.row.tail_s, n) for run, n in terms)]), math.floor
        )

    def add_path(self, path: Path) -> None:
        table, stages = self._table, self._table.shape.stages
        terms = [
            (self._per_s, constant(path.length_s(self._bare_s, table.hops_s) + table.step_s)),
            (1, self._tail),
            (-1, self._step),
        ]
        for stage, options in enumerate(self._terms):
            if any(visits := path.slots[stage::stages]):
                terms += [(self._per_s * self._visit_s(run.cost, visits), n) for option in options for run, n in option]
        self._program.at_most_zero(combine(terms), math.floor)

    def _visit_s(self, cost: Pass, visits: tuple[float, ...]) -> float:
        forward_s, backward_s, weight_s = slot_times(cost, self._table.shape)
        return visits[0] * forward_s + visits[1] * backward_s + visits[2] * weight_s

    def solve(self, ceiling_s: float, gap: float, effort: float, deadline: float) -> tuple[Split | None, float]:
        """The best split under the cuts so far, if one is below the ceiling, and a bound on every split's time."""
        ceiling = int(min(ceiling_s * self._per_s, UNBOUNDED // 2**10))
        answer: Answer = self._program.minimise(self._step, ceiling, gap, effort, deadline)
        self.effort += answer.effort
        bound_s = min(ceiling_s, answer.bound / self._per_s)
        if answer.values is None:
            return None, bound_s
        return tuple(tuple(map(answer.of, stage)) for stage in self._segments), bound_s


def _plus(left: Linear, right: Linear) -> Linear:
    return combine([(1, left), (1, right)])


def _intervals(values: list[int]) -> list[int]:
    """Sorted values as the closed intervals of a CP-SAT domain."""
    ends = [v for v in values if v + 1 not in values]
    return [edge for pair in zip((v for v in values if v - 1 not in values), ends, strict=True) for edge in pair]
