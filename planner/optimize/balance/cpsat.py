"""A small face for CP-SAT's model proto. `cp_model` imports pandas, which takes longer than most searches."""

import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from ortools.sat.python import cp_model_helper as sat

Linear = dict[int, float]  # variable -> coefficient; no variable is negative
ONE = -1  # the key of the constant term
UNBOUNDED = 2**53


def combine(terms: Iterable[tuple[float, Linear]]) -> Linear:
    total: Linear = defaultdict(float)
    for weight, linear in terms:
        if weight:
            for variable, coefficient in linear.items():
                total[variable] += weight * coefficient
    return total


def minus(left: Linear, right: Linear) -> Linear:
    return combine([(1, left), (-1, right)])


def constant(value: float) -> Linear:
    return {ONE: value}


class Attempt(NamedTuple):
    linearization: int
    cuts: int
    conflicts: int


# On a rare model CP-SAT crawls: each conflict moves a bound by one unit, for minutes that its effort hardly counts.
# A limit on conflicts ends that, and other settings then solve the same model at once.
ATTEMPTS = (Attempt(1, 0, 2000), Attempt(1, 1, 5000), Attempt(0, 0, 100_000))


class Answer(NamedTuple):
    values: list[int] | None  # None if it found no solution
    effort: float  # deterministic seconds spent
    bound: float  # on the objective; infinite if there is no solution

    def of(self, linear: Linear) -> int:
        assert self.values is not None
        return round(sum(weight * (1 if var == ONE else self.values[var]) for var, weight in linear.items()))


class Program:
    def __init__(self, *, relax: bool = True) -> None:
        """`relax`: the linear relaxation is worth its time."""
        self._relax = relax
        self._proto: Any = sat.CpModelProto()

    def integer(self, *domain: int) -> Linear:
        """A variable in the given closed intervals."""
        if len(domain) == 2 and domain[0] == domain[1]:
            return constant(domain[0])
        self._proto.variables.add().domain.extend(domain)
        return {len(self._proto.variables) - 1: 1}

    def at_most_zero(self, linear: Linear, rounding: Callable[[float], int] = round, when: Sequence[int] = ()) -> None:
        """Rounding up tightens the constraint and rounding down relaxes it. `when` are literals that enforce it."""
        self._linear(linear, rounding, -UNBOUNDED, when)

    def equal(self, left: Linear, right: Linear, when: Sequence[int] = ()) -> None:
        self._linear(minus(left, right), round, 0, when)

    def _linear(self, linear: Linear, rounding: Callable[[float], int], lowest: int, when: Sequence[int]) -> None:
        offset = rounding(linear.get(ONE, 0))
        terms = {var: whole for var, weight in linear.items() if var != ONE and (whole := rounding(weight))}
        constraint = self._proto.constraints.add()
        if when:
            constraint.enforcement_literal.extend(when)
        body = constraint.linear
        body.vars.extend(list(terms))
        body.coeffs.extend(list(terms.values()))
        body.domain.extend([lowest - offset, -offset])

    def minimum(self, target: Linear, *others: Linear) -> None:
        body = self._proto.constraints.add().lin_max
        _write(body.target, minus({}, target))
        for other in others:
            _write(body.exprs.add(), minus({}, other))

    def lookup(self, index: Linear, table: Sequence[int]) -> Linear:
        """`table[index]`."""
        position, value = self.integer(0, len(table) - 1), self.integer(min(table), max(table))
        self.equal(position, index)
        # The table lies in a band around a line. That helps the relaxation, and may even say all.
        run, rise = len(table) - 1, table[-1] - table[0]
        offsets = [run * entry - rise * at for at, entry in enumerate(table)]
        offset = combine([(run, value), (-rise, position)])
        self.at_most_zero(minus(offset, constant(max(offsets))))
        self.at_most_zero(minus(constant(min(offsets)), offset))
        if max(offsets) - min(offsets) < run:
            return value
        body = self._proto.constraints.add().element
        _write(body.linear_index, position)
        _write(body.linear_target, value)
        for entry in table:
            body.exprs.add().offset = entry
        return value

    def minimise(self, variable: Linear, ceiling: int, gap: float, effort: float, deadline: float) -> Answer:
        """`effort` is in CP-SAT's deterministic seconds, so the answer does not depend on the machine's load."""
        (index,) = variable
        self._proto.variables[index].domain[1] = ceiling
        if not self._proto.has_objective():
            self._proto.objective.vars.append(index)
            self._proto.objective.coeffs.append(1)
        values, best, bound, spent = None, math.inf, 0.0, 0.0
        for attempt in ATTEMPTS[0 if self._relax else -1 :]:
            response = self._solve(attempt, gap, max(0, effort - spent), max(0, deadline - time.monotonic()))
            status, spent = response.status.name, spent + response.deterministic_time
            assert status != "MODEL_INVALID", response.solution_info
            if status == "INFEASIBLE":
                return Answer(None, spent, math.inf)
            if status != "UNKNOWN" and response.objective_value < best:
                values, best = list(response.solution), response.objective_value
            bound = max(bound, response.best_objective_bound)
            if status == "OPTIMAL" or response.num_conflicts < attempt.conflicts:
                break
        return Answer(values, spent, bound)

    def _solve(self, attempt: Attempt, gap: float, effort: float, limit_s: float) -> Any:
        parameters: Any = sat.SatParameters()
        parameters.num_workers = 1
        parameters.max_deterministic_time = effort
        parameters.max_time_in_seconds = limit_s
        parameters.relative_gap_limit = gap
        parameters.catch_sigint_signal = False
        parameters.linearization_level, parameters.cut_level, parameters.max_number_of_conflicts = attempt
        # The models are small, so presolve is kept short.
        parameters.symmetry_level, parameters.cp_model_probing_level, parameters.max_presolve_iterations = 0, 1, 1
        # Each of these makes crawling rarer.
        parameters.new_linear_propagation = parameters.add_lp_constraints_lazily = False
        if attempt.linearization:
            parameters.binary_search_num_conflicts = 100
        solver: Any = sat.SolveWrapper()
        solver.set_parameters(parameters)
        return solver.solve(self._proto)


def _write(expression: Any, linear: Linear) -> None:
    terms = {var: round(weight) for var, weight in linear.items() if var != ONE}
    expression.vars.extend(list(terms))
    expression.coeffs.extend(list(terms.values()))
    expression.offset = round(linear.get(ONE, 0))
