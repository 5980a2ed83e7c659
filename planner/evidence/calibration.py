"""Fits a user's own evidence: how their cluster differs from those behind the shipped constants."""

import math
from collections.abc import Sequence
from statistics import median

import numpy as np

from planner.evidence.fit import Fit, Observation
from planner.evidence.observations import run_observations
from planner.plan import Plan
from simulator.scenario import Scenario

SCOPE = "cluster"
# How much clusters differ in each constant, as the standard deviation of its log factor.
SPREADS = {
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
    "memory_scale": 0.05,
    "cache_slack": 0.5,
    "fragmentation": 0.7,
    "context_gib": 0.5,
    "communicator_gib": 0.4,
}
# Most clusters are near the shipped speed, and a few are far from it. The evidence picks between the two.
FAMILIAR, UNFAMILIAR = (0.015, 0.65), (0.3, 0.35)  # the spread of time_scale, and the prior probability
MOST_TIMED_RUNS = 20  # runs of one cluster share their errors, so more of them count only as this many


def fit_factors(runs: Sequence[tuple[Plan, Scenario]], others: Sequence[Observation] = ()) -> dict[str, float]:
    """Only constants that the evidence is sensitive to move from 1."""
    keyed = [pair for run, scenario in runs for pair in run_observations(run, scenario, (SCOPE,))]
    timed = [seen for key, seen in keyed if key == "step_time_s"]
    observations = [seen._replace(weight=min(1, MOST_TIMED_RUNS / len(timed))) for seen in timed]
    observations += [*(seen for key, seen in keyed if key != "step_time_s"), *others]
    typical = median(math.log(seen.measured / seen.predict(seen.base)) for seen in timed) if timed else 0
    answers = []
    for (spread, probability), start in ((FAMILIAR, 0), (UNFAMILIAR, typical)):
        fit = Fit(observations, {(SCOPE, name): value for name, value in {"time_scale": spread, **SPREADS}.items()})
        logs = fit.solve(passes=2, start=np.array([start, *[0.0] * len(SPREADS)]))
        answers.append((fit.log_evidence(logs) + math.log(probability), fit, logs))
    # Average the two by their posterior probability, so that the answer does not jump with the evidence.
    odds = np.exp([score - max(answer[0] for answer in answers) for score, _, _ in answers])
    return fit.factors(odds @ np.array([logs for _, _, logs in answers]) / odds.sum()).get(SCOPE, {})
