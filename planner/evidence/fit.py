"""Fits factors on the simulator's constants to observations, for the shipped constants and for a calibration.

The unknowns are the logs of the factors. Each has a normal prior around zero, so a constant that no observation
depends on stays as it is. Each observation's error is the log of predicted over measured, under Student's
distribution, whose heavy tail lets a stalled or mislabelled run be outvoted. The fit is the most probable point.

A prediction runs the simulator, which costs far more than linear algebra does. So the simulator is linearised a few
times only. SciPy solves the bounded, robust problem on the linear model, and true predictions accept or shorten
each of its steps.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from simulator.spec import Constants

Array = NDArray[np.float64]
Factors = dict[str, dict[str, float]]  # scope -> constant -> factor
PROBE = 0.05  # log step of the finite differences; wide, to see past the kinks of a maximum
LARGEST_STEP = 0.5  # of a log factor: how far the linear model is trusted
STEP_SHARES = (1, 0.4, 0.15)  # of a step, tried in turn until true predictions improve
SMALLEST_MOVE = 1e-3  # of a log factor; less is no change
COST_TOLERANCE = 1e-10  # relative; SciPy stops when an iteration gains less
MOST_ITERATIONS = 1000


class Observation(NamedTuple):
    predict: Callable[[Constants], float]
    measured: float
    base: Constants  # what the factors multiply
    scopes: tuple[str, ...]  # whose factors apply
    informs: tuple[str, ...]  # the constants that it may move
    noise: float  # as a log ratio. Errors far beyond it count less and less.
    weight: float = 1
    side: Literal["equal", "at least", "at most"] = "equal"  # how the prediction should stand to `measured`
    # Makes a quicker `predict` that holds near the given constants, for taking derivatives there.
    near: Callable[[Constants], Callable[[Constants], float]] | None = None


class Fit:
    """`spreads` gives each free (scope, constant) the standard deviation of its log factor before any evidence.

    `tail` is Student's degrees of freedom: the lower, the less an outlier counts. Wherever a method takes `logs`,
    they are the log factors in the order of `spreads`.
    """

    def __init__(
        self, observations: Sequence[Observation], spreads: Mapping[tuple[str, str], float], tail: float = 2
    ) -> None:
        self.observations = observations
        self.unknowns = list(spreads)
        self.weights: Array = np.array([seen.weight for seen in observations], dtype=float)
        self._tail = tail
        self._spreads: Array = np.array(list(spreads.values()), dtype=float)
        self._noise: Array = np.array([seen.noise for seen in observations])
        self._is_floor = np.array([seen.side == "at least" for seen in observations], dtype=bool)
        self._is_ceiling = np.array([seen.side == "at most" for seen in observations], dtype=bool)
        self._columns = [self._columns_of(seen) for seen in observations]
        self._jacobian: Array = np.zeros((len(observations), len(self.unknowns)))
        self._remembered: dict[int, tuple[Constants, float]] = {}  # each row's last prediction

    def solve(self, passes: int, start: Array | None = None) -> Array:
        """The most probable log factors, after linearising `passes` times."""
        logs = np.zeros(len(self.unknowns)) if start is None else start
        for _ in range(passes):
            self.linearise(logs)
            logs = self.refine(logs, self.weights)
        return logs

    def factors(self, logs: Array) -> Factors:
        """Those that moved, to four digits."""
        factors: Factors = {}
        for (scope, name), log in zip(self.unknowns, logs, strict=True):
            if abs(log) > SMALLEST_MOVE:
                factors.setdefault(scope, {})[name] = float(f"{math.exp(log):.4g}")
        return factors

    def errors(self, logs: Array) -> Array:
        """The log of predicted over measured, for each observation."""
        ratios = [self._predict(row, logs) / seen.measured for row, seen in enumerate(self.observations)]
        return np.asarray(np.log(ratios))

    def cost(self, logs: Array, errors: Array, weights: Array) -> float:
        """The negative log of the posterior, up to a constant."""
        misfit = weights @ self._student_loss(self._misses(errors) ** 2)
        return float(misfit + np.sum((logs / self._spreads) ** 2)) / 2

    def linearise(self, logs: Array) -> None:
        """Takes the derivatives of the errors at `logs`, by finite differences.

        All scopes' factors on a constant share one derivative, so a row costs one prediction for each constant.
        A reading that does not depend on a constant is never probed for it again.
        """
        for row, seen in enumerate(self.observations):
            constants = self._constants(row, logs)
            predict = seen.near(constants) if seen.near else seen.predict
            here = predict(constants) if seen.near else self._predict(row, logs)
            for name, columns in list(self._columns[row].items()):
                probed = predict(constants.scaled({name: math.exp(PROBE)}))
                self._jacobian[row, columns] = math.log(probed / here) / PROBE
                if probed == here and seen.side == "equal":
                    del self._columns[row][name]

    def refine(self, logs: Array, weights: Array, rounds: int = 3) -> Array:
        """Takes up to `rounds` steps with the derivatives from `linearise`. A weight of 0 leaves an observation out."""
        errors = self.errors(logs)
        for _ in range(rounds):
            step = self._best_linear_step(logs, errors, weights)
            if np.abs(step).max() < SMALLEST_MOVE / 2:
                break
            for share in STEP_SHARES:
                moved = logs + share * step
                moved_errors = self.errors(moved)
                if self.cost(moved, moved_errors, weights) < self.cost(logs, errors, weights):
                    break
            else:
                break
            logs = moved
            errors = moved_errors
        return logs

    def reweighted(self, logs: Array, weights: Array, rounds: int) -> Array:
        """The fit under other weights, on the linear model around `logs` alone. It runs no new prediction."""
        errors = self.errors(logs)
        for _ in range(rounds):
            step = self._best_linear_step(logs, errors, weights)
            logs = logs + step
            errors = errors + self._jacobian @ step
        return logs

    def log_evidence(self, logs: Array) -> float:
        """How well these priors explain the observations, by Laplace's approximation around the fit."""
        errors = self.errors(logs)
        is_reading = ~(self._is_floor | self._is_ceiling)
        information = self.weights * self._student_slope(self._misses(errors) ** 2) / self._noise**2
        slopes = self._jacobian[is_reading] * self._spreads
        # The posterior's precision in units of the prior's: its determinant is how much the evidence narrowed it.
        precision = slopes.T @ (information[is_reading, None] * slopes) + np.eye(len(logs))
        return float(-np.linalg.slogdet(precision)[1] / 2 - self.cost(logs, errors, self.weights))

    def _best_linear_step(self, logs: Array, errors: Array, weights: Array) -> Array:
        """Minimises `cost` on the linear model. Steps count in units of their priors, which evens out their scales."""
        from scipy.optimize import minimize  # slow to import, and most commands fit nothing
        from scipy.sparse import csr_array

        slopes = csr_array(self._jacobian * self._spreads)  # most observations inform few of the unknowns
        transposed = slopes.T.tocsr()

        def cost_and_gradient(step: Array) -> tuple[float, Array]:
            moved = logs + step * self._spreads
            moved_errors = errors + slopes @ step
            misses = self._misses(moved_errors)
            pulls = weights * self._student_slope(misses**2) * misses / self._noise
            return self.cost(moved, moved_errors, weights), transposed @ pulls + moved / self._spreads

        solution = minimize(
            cost_and_gradient,
            np.zeros(len(logs)),
            jac=True,
            method="L-BFGS-B",
            bounds=[(-limit, limit) for limit in LARGEST_STEP / self._spreads],
            options={"ftol": COST_TOLERANCE, "maxiter": MOST_ITERATIONS},
        )
        return np.asarray(solution.x * self._spreads)

    def _student_loss(self, squares: Array) -> Array:
        """Twice the negative log density of a miss, given its square in units of the noise."""
        return np.asarray((self._tail + 1) * np.log1p(squares / self._tail))

    def _student_slope(self, squares: Array) -> Array:
        """The derivative of `_student_loss` by the square."""
        return np.asarray((self._tail + 1) / (self._tail + squares))

    def _is_met(self, errors: Array) -> NDArray[np.bool_]:
        return np.asarray((self._is_floor & (errors > 0)) | (self._is_ceiling & (errors < 0)))

    def _misses(self, errors: Array) -> Array:
        """Errors in units of the noise. A one-sided observation that is met has none."""
        return np.asarray(np.where(self._is_met(errors), 0, errors) / self._noise)

    def _columns_of(self, seen: Observation) -> dict[str, list[int]]:
        """For each constant that the observation informs, the unknowns that multiply it."""
        columns: dict[str, list[int]] = {}
        for column, (scope, name) in enumerate(self.unknowns):
            if scope in seen.scopes and name in seen.informs:
                columns.setdefault(name, []).append(column)
        return columns

    def _constants(self, row: int, logs: Array) -> Constants:
        factors = {name: math.exp(logs[columns].sum()) for name, columns in self._columns[row].items()}
        return self.observations[row].base.scaled(factors)

    def _predict(self, row: int, logs: Array) -> float:
        constants = self._constants(row, logs)
        if row not in self._remembered or self._remembered[row][0] != constants:
            self._remembered[row] = (constants, self.observations[row].predict(constants))
        return self._remembered[row][1]
