"""Combines a calibration's factors on the constants."""

from collections.abc import Mapping

from planner.plan import LARGEST_FACTOR, Calibration
from simulator.spec import Constants

Factors = dict[str, float]


def product(first: Mapping[str, float], second: Mapping[str, float]) -> Factors:
    """To four digits, in the constants' own order, and without those that stay."""
    factors = {name: first.get(name, 1) * second.get(name, 1) for name in Constants._fields}
    bounded = {name: min(max(factor, 1 / LARGEST_FACTOR), LARGEST_FACTOR) for name, factor in factors.items()}
    return {name: float(f"{factor:.4g}") for name, factor in bounded.items() if abs(factor - 1) > 1e-3}


def step_time_fit(factors: Factors, by_step_times: Factors) -> dict[str, tuple[float, float]]:
    """For a calibration's key of that name. `by_step_times` is the part of its `factors` that step times gave."""
    before = product(factors, {name: 1 / factor for name, factor in by_step_times.items()})
    return {name: (before.get(name, 1), factors.get(name, 1)) for name in by_step_times}


def before_step_times(calibration: Calibration) -> Calibration:
    """Takes back what its runs' times did, but not if its user has since removed the runs, or set that factor."""
    if not (calibration.jobs and calibration.step_time_fit):
        return calibration
    factors = dict(calibration.factors)
    for name, (before, after) in calibration.step_time_fit.items():
        if factors.get(name, 1) == after:
            factors[name] = before
    return calibration.replace(factors=product(factors, {}), step_time_fit=None)
