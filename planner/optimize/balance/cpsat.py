"""An integer program, written straight into CP-SAT's model proto.

OR-Tools' usual interface, `cp_model`, imports pandas, which takes longer than most searches.
"""

import math
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ortools.sat.python import cp_model_helper as sat

from planner.optimize.balance.linear import CONSTANT, Linear, constant, minus, times, weighted_sum

UNBOUNDED = 2**53  # the largest integer that a float holds exactly
Rounding = Callable[[float], int]


class SolverSettings(NamedTuple):
    linearization_level: int  # 0: no linear relaxation
    cut_level: int  # 0: no cutting planes
    most_conflicts: int


# On a rare model CP-SAT crawls: each conflict moves a bound by one unit, for minutes that its own clock hardly counts.
# A limit on conflicts ends that, and the next settings then solve the same model at once.
WITH_RELAXATION = (
    SolverSettings(linearization_level=1, cut_level=0, most_conflicts=2000),
    SolverSettings(linearization_level=1, cut_level=1, most_conflicts=5000),
)
WITHOUT_RELAXATION = SolverSettings(linearization_level=0, cut_level=0, most_conflicts=100_000)
CONFLICTS_BEFORE_BISECTING = 100  # then CP-SAT bisects the objective, which makes crawling rarer


class Solution(NamedTuple):
    values: list[int] | None  # by variable; None if no solution was found
    solver_s: float  # deterministic seconds spent
    bound: float  # on the objective; infinite if there is no solution

    def value_of(self, expression: Linear) -> int:
        assert self.values is not None
        value = expression.get(CONSTANT, 0)
        for variable, coefficient in expression.items():
            if variable != CONSTANT:
                value += coefficient * self.values[variable]
        return round(value)


class Program:
    def __init__(self, *, use_relaxation: bool = True) -> None:
        self._settings = (*WITH_RELAXATION, WITHOUT_RELAXATION) if use_relaxation else (WITHOUT_RELAXATION,)
        self._proto: Any = sat.CpModelProto()

    def integer(self, *domain: int) -> Linear:
        """A variable in the closed intervals `low, high, low, high, ...`, or a constant if they hold one value."""
        if len(domain) == 2 and domain[0] == domain[1]:
            return constant(domain[0])
        self._proto.variables.add().domain.extend(domain)
        return {len(self._proto.variables) - 1: 1}

    def literal(self) -> int:
        """A Boolean variable, for `only_if`. `~literal` is its negation."""
        (index,) = self.integer(0, 1)
        return index

    def at_most_zero(self, expression: Linear, rounding: Rounding = round, only_if: Sequence[int] = ()) -> None:
        """CP-SAT takes whole coefficients. Rounding them up tightens the constraint, and rounding down relaxes it."""
        self._constrain(expression, rounding, -UNBOUNDED, only_if)

    def at_most(self, left: Linear, right: Linear, only_if: Sequence[int] = ()) -> None:
        self.at_most_zero(minus(left, right), only_if=only_if)

    def equal(self, left: Linear, right: Linear) -> None:
        self._constrain(minus(left, right), round, 0, ())

    def _constrain(self, expression: Linear, rounding: Rounding, lowest: int, only_if: Sequence[int]) -> None:
        """lowest <= expression <= 0."""
        offset = rounding(expression.get(CONSTANT, 0))
        variables = []
        coefficients = []
        for variable, coefficient in expression.items():
            if variable != CONSTANT and (whole := rounding(coefficient)):
                variables.append(variable)
                coefficients.append(whole)
        constraint = self._proto.constraints.add()
        if only_if:
            constraint.enforcement_literal.extend(only_if)
        body = constraint.linear
        body.vars.extend(variables)
        body.coeffs.extend(coefficients)
        body.domain.extend([lowest - offset, -offset])

    def equal_to_minimum(self, target: Linear, *others: Linear) -> None:
        """CP-SAT has only a maximum, so this states -target = max(-others)."""
        body = self._proto.constraints.add().lin_max
        _write(body.target, times(-1, target))
        for other in others:
            _write(body.exprs.add(), times(-1, other))

    def lookup(self, index: Linear, table: Sequence[int]) -> Linear:
        """A variable that equals `table[index]`.

        The relaxation knows next to nothing of a lookup, so the band around a straight line in which the table lies is
        stated too. A band less than one unit high leaves one value at each index, and then it says everything.
        """
        position = self.integer(0, len(table) - 1)
        value = self.integer(min(table), max(table))
        self.equal(position, index)

        run = len(table) - 1
        rise = table[-1] - table[0]
        heights = [run * entry - rise * at for at, entry in enumerate(table)]  # above the line, times `run`
        height = weighted_sum([(run, value), (-rise, position)])
        self.at_most(height, constant(max(heights)))
        self.at_most(constant(min(heights)), height)
        if max(heights) - min(heights) < run:
            return value

        body = self._proto.constraints.add().element
        _write(body.linear_index, position)
        _write(body.linear_target, value)
        for entry in table:
            body.exprs.add().offset = entry
        return value

    def minimise(self, variable: Linear, ceiling: int, gap: float, solver_s: float, deadline: float) -> Solution:
        """`solver_s` is in CP-SAT's deterministic seconds, so the answer does not depend on the machine's load."""
        (index,) = variable
        self._proto.variables[index].domain[1] = ceiling
        if not self._proto.has_objective():
            self._proto.objective.vars.append(index)
            self._proto.objective.coeffs.append(1)

        values = None
        best = math.inf
        bound = 0.0
        spent_s = 0.0
        for settings in self._settings:
            response = self._solve(settings, gap, max(0, solver_s - spent_s), max(0, deadline - time.monotonic()))
            spent_s += response.deterministic_time
            status = response.status.name
            assert status != "MODEL_INVALID", response.solution_info
            if status == "INFEASIBLE":
                return Solution(None, spent_s, math.inf)
            if status != "UNKNOWN" and response.objective_value < best:
                values = list(response.solution)
                best = response.objective_value
            bound = max(bound, response.best_objective_bound)
            crawled = status != "OPTIMAL" and response.num_conflicts >= settings.most_conflicts
            if not crawled:
                break
        return Solution(values, spent_s, bound)

    def _solve(self, settings: SolverSettings, gap: float, solver_s: float, wall_s: float) -> Any:
        parameters: Any = sat.SatParameters()
        parameters.num_workers = 1
        parameters.max_deterministic_time = solver_s
        parameters.max_time_in_seconds = wall_s
        parameters.relative_gap_limit = gap
        parameters.catch_sigint_signal = False
        parameters.linearization_level = settings.linearization_level
        parameters.cut_level = settings.cut_level
        parameters.max_number_of_conflicts = settings.most_conflicts
        # The models are small, so presolve is kept short.
        parameters.symmetry_level = 0
        parameters.cp_model_probing_level = 1
        parameters.max_presolve_iterations = 1
        # Each of these makes crawling rarer.
        parameters.new_linear_propagation = False
        parameters.add_lp_constraints_lazily = False
        if settings.linearization_level:
            parameters.binary_search_num_conflicts = CONFLICTS_BEFORE_BISECTING
        solver: Any = sat.SolveWrapper()
        solver.set_parameters(parameters)
        return solver.solve(self._proto)


def _write(message: Any, expression: Linear) -> None:
    terms = {variable: round(coefficient) for variable, coefficient in expression.items() if variable != CONSTANT}
    message.vars.extend(list(terms))
    message.coeffs.extend(list(terms.values()))
    message.offset = round(expression.get(CONSTANT, 0))
