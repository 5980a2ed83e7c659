"""Fits factors on the simulator's constants to observations: robust least squares on log ratios, with priors.

The shipped constants and a user's calibration both come from here.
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
LARGEST_STEP = 0.5


class Observation(NamedTuple):
    predict: Callable[[Constants], float]
    measured: float
    base: Constants  # what the factors multiply
    scopes: tuple[str, ...]  # whose factors apply
    informs: tuple[str, ...]  # the constants that it may move
    noise: float  # as a log ratio. Errors far beyond it count less and less.
    weight: float = 1
    side: Literal["equal", "at least", "at most"] = "equal"  # how the prediction should stand to `measured`


class Fit:
    """`spreads` gives each free (scope, constant) the standard deviation of its log factor before any evidence."""

    def __init__(
        self, observations: Sequence[Observation], spreads: Mapping[tuple[str, str], float], tail: float = 2
    ) -> None:
        self.observations, self._tail = observations, tail  # Student's degrees of freedom
        self.unknowns = list(spreads)
        self._precision: Array = np.array([spread**-2 for spread in spreads.values()])
        self._columns = [
            [
                (i, name)
                for i, (scope, name) in enumerate(self.unknowns)
                if scope in seen.scopes and name in seen.informs
            ]
            for seen in observations
        ]
        self._noise: Array = np.array([seen.noise for seen in observations])
        self._sign = np.array([{"equal": 0, "at least": -1, "at most": 1}[seen.side] for seen in observations])
        self.weights: Array = np.array([seen.weight for seen in observations])
        self._jacobian: Array = np.zeros((len(observations), len(self.unknowns)))

    def _constants(self, row: int, logs: Array) -> Constants:
        factors: dict[str, float] = {}
        for column, name in self._columns[row]:
            factors[name] = factors.get(name, 1) * math.exp(logs[column])
        return self.observations[row].base.scaled(factors)

    def errors(self, logs: Array) -> Array:
        """Log of predicted over measured."""
        ratios = (
            seen.predict(self._constants(row, logs)) / seen.measured for row, seen in enumerate(self.observations)
        )
        return np.asarray(np.log(np.fromiter(ratios, float)))

    def linearise(self, logs: Array) -> None:
        """All scopes' factors on a constant share one derivative, so a row costs one prediction for each constant."""
        for row, seen in enumerate(self.observations):
            constants = self._constants(row, logs)
            here, slopes = seen.predict(constants), dict[str, float]()
            for column, name in self._columns[row]:
                if name not in slopes:
                    slopes[name] = math.log(seen.predict(constants.scaled({name: math.exp(PROBE)})) / here) / PROBE
                self._jacobian[row, column] = slopes[name]
            if seen.side == "equal":  # it does not depend on these at all
                self._columns[row] = [(column, name) for column, name in self._columns[row] if slopes[name]]

    def _excess(self, errors: Array) -> Array:
        """A one-sided observation that is met has no error."""
        return np.asarray(np.where(errors * self._sign >= 0, errors, 0) / self._noise)

    def cost(self, logs: Array, errors: Array, weights: Array) -> float:
        """The negative log of the posterior, up to a constant."""
        misfit = (self._tail + 1) / 2 * np.log1p(self._excess(errors) ** 2 / self._tail)
        return float(weights @ misfit + self._precision @ logs**2 / 2)

    def refine(self, logs: Array, weights: Array, rounds: int = 3) -> Array:
        """Gauss-Newton steps with the derivatives from `linearise`, each checked against true predictions."""
        errors = self.errors(logs)
        for _ in range(rounds):
            step = self._step(logs, errors, weights).clip(-LARGEST_STEP, LARGEST_STEP)
            for share in (1, 0.4, 0.15):
                trial = logs + share * step
                if self.cost(trial, trial_errors := self.errors(trial), weights) < self.cost(logs, errors, weights):
                    logs, errors = trial, trial_errors
                    break
            else:
                break
        return logs

    def _step(self, logs: Array, errors: Array, weights: Array) -> Array:
        """Iteratively reweighted least squares on the linear model."""
        step, jacobian = np.zeros(len(logs)), self._jacobian
        for _ in range(30):
            expected = errors + jacobian @ step
            # A bound that is just met keeps some pull, or the steps would swing across it.
            active = (self._sign == 0) | (expected * self._sign > -self._noise / 4)
            pull = active * self._pull(expected, weights)
            normal = self._curvature(pull)
            step = (step - np.linalg.solve(normal, jacobian.T @ (pull * errors) + self._precision * logs)) / 2
        return step

    def _pull(self, errors: Array, weights: Array) -> Array:
        pull: Array = weights * (self._tail + 1) / (self._tail + self._excess(errors) ** 2) / self._noise**2
        return pull

    def _curvature(self, pull: Array) -> Array:
        return self._jacobian.T @ (pull[:, None] * self._jacobian) + np.diag(self._precision)

    def log_evidence(self, logs: Array) -> float:
        """How well these priors explain the observations, by Laplace's approximation around the fit."""
        errors = self.errors(logs)
        narrowing = np.linalg.slogdet(self._curvature(self._pull(errors, self.weights) * (self._sign == 0)))[1]
        return float((np.log(self._precision).sum() - narrowing) / 2 - self.cost(logs, errors, self.weights))

    def solve(self, passes: int, start: Array | None = None) -> Array:
        logs = np.zeros(len(self.unknowns)) if start is None else start
        for _ in range(passes):
            self.linearise(logs)
            logs = self.refine(logs, self.weights)
        return logs

    def factors(self, logs: Array) -> Factors:
        """Those that moved, to four digits."""
        factors: Factors = {}
        for (scope, name), log in zip(self.unknowns, logs, strict=True):
            if abs(log) > 1e-3:
                factors.setdefault(scope, {})[name] = float(f"{math.exp(log):.4g}")
        return factors
