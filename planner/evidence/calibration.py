"""Fits a user's own runs: how their cluster differs from those behind the shipped constants."""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np

from planner.evidence.fit import Fit, Observation
from planner.evidence.observations import MEMORY, run_observations
from planner.plan import Plan
from simulator.scenario import Scenario

T = TypeVar("T")
SCOPE = "cluster"


class _Prior(NamedTuple):
    """Most clusters are near the shipped constants, and a few are far from them. The evidence picks between the two."""

    scale: str  # the constant that multiplies the whole prediction
    spreads: Mapping[str, float]  # how much a far cluster differs in others: the deviation of the log factor
    familiar_narrowing: float  # of those, for a near one
    tail: float  # Student's degrees of freedom


_TIME = _Prior(
    "time_scale",
    {
        "sustained_share": 0.06,
        "elementwise_factor": 0.45,
        "vendor_attention_efficiency": 0.2,
        "flash2_efficiency": 0.2,
        "score_bytes": 0.3,
        "fp8_share": 0.1,
        "link_efficiency": 0.3,
        "link_latency_s": 0.9,
        "network_efficiency": 0.6,
        "network_latency_s": 1.5,
        "launch_s": 0.45,
        "tp_exposed": 0.3,
        "routing_imbalance": 1.2,
        "straggler_share": 1.0,
        "ring_stall_share": 1.2,
        "tp_stall_s": 1.2,
    },
    familiar_narrowing=1 / 3,
    tail=2,  # runs stall
)
_MEMORY = _Prior(
    "memory_scale",
    {"cache_slack": 0.5, "fragmentation": 0.7, "context_gib": 0.5, "communicator_gib": 0.4},
    familiar_narrowing=1,
    tail=8,  # a reading of memory repeats itself, so even a lone one is believed
)
FAMILIAR_SPREAD, UNFAMILIAR_SPREAD = 0.01, 0.2  # of the scale
FAMILIAR_SHARE, FAMILIAR_SHARE_IF_UNVALIDATED = 0.75, 0.2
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
    time = _fit(_TIME, timed, others, share) if timed else {}
    return time | (_fit(_MEMORY, readings, verdicts, share) if runs else {})


def spread_over(items: list[T], most: int) -> list[T]:
    """At most this many, evenly spaced, and ending with the last."""
    return items[:: -max(1, math.ceil(len(items) / most))][::-1]


def _fit(
    prior: _Prior, readings: list[Observation], others: Sequence[Observation], familiar_share: float
) -> dict[str, float]:
    cases = [(FAMILIAR_SPREAD, familiar_share, 0.0, prior.familiar_narrowing)]
    if readings:  # from the median, since a robust loss hardly pulls from afar
        typical = median(math.log(seen.measured / seen.predict(seen.base)) for seen in readings)
        spread = max(UNFAMILIAR_SPREAD, abs(typical) / 2)  # a heavy tail: a few clusters are several times off
        cases.append((spread, 1 - familiar_share, typical, 1))
    # What timed collectives have settled is as well known in either case.
    settled = {name: prior.familiar_narrowing for seen in others for name in seen.informs}
    scores, answers = [], []
    for spread, probability, start, narrowing in cases:
        spreads = {prior.scale: spread}
        spreads |= {name: settled.get(name, narrowing) * own for name, own in prior.spreads.items()}
        fit = Fit([*readings, *others], {(SCOPE, name): own for name, own in spreads.items()}, prior.tail)
        answers.append(fit.solve(passes=2, start=np.array([start, *[0.0] * len(prior.spreads)])))
        scores.append(fit.log_evidence(answers[-1]) + math.log(probability))
    # Average the two by their posterior probability, so that the answer does not jump with the evidence.
    odds = np.exp(np.array(scores) - max(scores))
    return fit.factors(odds @ np.array(answers) / odds.sum()).get(SCOPE, {})
