"""Fits a user's own runs: how their cluster differs from those behind the shipped constants."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import TypeVar

import numpy as np

from planner.evidence.fit import Fit, Observation
from planner.evidence.observations import MEMORY, run_observations
from planner.plan import Plan
from simulator.scenario import Scenario

T = TypeVar("T")
SCOPE = "cluster"
# How much clusters differ in each constant, as the standard deviation of its log factor.
TIME_SPREADS = {
    "sustained_share": 0.02,
    "elementwise_factor": 0.15,
    "vendor_attention_efficiency": 0.07,
    "flash2_efficiency": 0.07,
    "score_bytes": 0.1,
    "fp8_share": 0.03,
    "link_efficiency": 0.1,
    "link_latency_s": 0.3,
    "network_efficiency": 0.2,
    "network_latency_s": 0.5,
    "launch_s": 0.15,
    "routing_imbalance": 0.4,
}
MEMORY_SPREADS = {"cache_slack": 0.5, "fragmentation": 0.7, "context_gib": 0.5, "communicator_gib": 0.4}
# Most clusters are near the shipped constants, and a few are far from them. The evidence picks between the two.
FAMILIAR_SPREAD, UNFAMILIAR_SPREAD = 0.015, 0.3  # of time_scale, and of memory_scale
FAMILIAR_SHARE, FAMILIAR_SHARE_IF_UNVALIDATED = 0.65, 0.2
MOST_TIMED_RUNS = 20  # runs of one cluster share their errors, so more of them count only as this many
MOST_RUNS_PRICED = 60


def fit_factors(runs: Sequence[tuple[Plan, Scenario]], others: Sequence[Observation] = ()) -> dict[str, float]:
    """Only constants that the evidence is sensitive to move from 1. `others` inform the constants of time."""
    keyed = [pair for run, scenario in runs for pair in run_observations(run, scenario, (SCOPE,))]
    timed = spread_over([seen for key, seen in keyed if key == "step_time_s"], MOST_RUNS_PRICED)
    timed = [seen._replace(weight=min(1, MOST_TIMED_RUNS / len(timed))) for seen in timed]
    readings = [seen for key, seen in keyed if key.startswith("peak_")]
    verdicts = [seen for key, seen in keyed if key == "oom" and seen.informs == MEMORY]
    validated = all(scenario.device_validated for _, scenario in runs)
    share = FAMILIAR_SHARE if validated else FAMILIAR_SHARE_IF_UNVALIDATED
    time = _fit("time_scale", TIME_SPREADS, timed, others, share) if timed else {}
    return time | (_fit("memory_scale", MEMORY_SPREADS, readings, verdicts, share) if runs else {})


def spread_over(items: list[T], most: int) -> list[T]:
    """At most this many, evenly spaced, and ending with the last."""
    return items[:: -max(1, math.ceil(len(items) / most))][::-1]


def _fit(
    scale: str,
    spreads: Mapping[str, float],
    readings: list[Observation],
    others: Sequence[Observation],
    familiar_share: float,
) -> dict[str, float]:
    cases = [(FAMILIAR_SPREAD, familiar_share, 0.0)]
    if readings:  # from the median, since a robust loss hardly pulls from afar
        typical = median(math.log(seen.measured / seen.predict(seen.base)) for seen in readings)
        cases.append((UNFAMILIAR_SPREAD, 1 - familiar_share, typical))
    scores, answers = [], []
    for spread, probability, start in cases:
        fit = Fit([*readings, *others], {(SCOPE, name): value for name, value in {scale: spread, **spreads}.items()})
        answers.append(fit.solve(passes=2, start=np.array([start, *[0.0] * len(spreads)])))
        scores.append(fit.log_evidence(answers[-1]) + math.log(probability))
    # Average the two by their posterior probability, so that the answer does not jump with the evidence.
    odds = np.exp(np.array(scores) - max(scores))
    return fit.factors(odds @ np.array(answers) / odds.sum()).get(SCOPE, {})
