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


def with_step_time_factors(calibration: Calibration, factors: Mapping[str, float]) -> Calibration:
    """In place of those that its runs gave. Without the runs, which could give them again, those stay."""
    own = calibration.step_time_factors if calibration.jobs else None
    if not own and not factors:
        return calibration
    # A user may have deleted a factor, and then there is nothing to take back.
    undone = {name: 1 / factor for name, factor in (own or {}).items() if name in calibration.factors}
    others = product(calibration.factors, undone)
    return calibration.replace(factors=product(others, factors), step_time_factors=product(factors, {}) or None)
