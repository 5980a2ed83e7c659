"""Fits a user's own runs: how their cluster differs from those behind the shipped constants.

Most clusters are near the shipped constants, and a few are far from them. One prior would either chase the noise of
three runs on the first kind, or be deaf on the second. So the runs are fitted under a *familiar* and an *unfamiliar*
prior, and the answers are averaged by how well each explains them.

The priors on step times were chosen on random draws of runs from published clusters, both with the shipped constants
and with constants that were fitted without the cluster's operator.
"""

import math
from collections.abc import Mapping, Sequence
from statistics import median
from typing import NamedTuple, TypeVar

import numpy as np

from planner.evidence.fit import Array, Fit, Observation
from planner.evidence.fitting.bottlenecks import Bottleneck, likely_bottlenecks
from planner.evidence.observations import MEMORY, measured_of, run_observations
from planner.plan import Plan
from simulator.scenario import Scenario
from simulator.soundness import checked_strategy
from simulator.step.estimate import predict

T = TypeVar("T")
SCOPE = "cluster"

# How much an unfamiliar cluster differs in each constant: the standard deviation of its log factor. These are
# narrower than clusters really are, since with wider ones three runs make the choice in published sweeps worse.
TIME_SPREADS = {
    "sustained_share": 0.02,
    "elementwise_factor": 0.18,
    "vendor_attention_efficiency": 0.07,
    "flash2_efficiency": 0.07,
    "score_bytes": 0.12,
    "fp8_share": 0.04,
    "link_efficiency": 0.12,
    "link_latency_s": 0.3,
    "network_efficiency": 0.4,
    "network_latency_s": 0.54,
    "launch_s": 0.2,
    "step_s": 0.3,
    "proxy_message_s": 0.3,
    "pcie_share": 0.15,
    "tp_exposed": 0.12,
    "routing_imbalance": 0.3,
    "straggler_share": 0.36,
    "ring_step_s": 0.54,
    "tp_stall_s": 0.42,
}
MEMORY_SPREADS = {"cache_slack": 0.5, "fragmentation": 0.7, "context_gib": 0.5, "communicator_gib": 0.4}
FAMILIAR_SPREAD = 0.01  # of the scale, the constant that multiplies the whole prediction
UNFAMILIAR_SPREAD = 0.2
# The simulator's error on one plan, which no constant explains and none should be bent to. It is larger for a plan
# that waits for its host or for its experts' tokens, whose speed differs even between two runs on one cluster.
PLAN_NOISE = 0.08
WAIT_NOISE = 0.5  # of such a wait's share of the step
MOST_TIMED_RUNS = 20  # runs of one cluster share their errors, so more of them count only as this many
MOST_RUNS_PRICED = 60
MOST_RUNS_DIAGNOSED = 12
PASSES = 2


class _Prior(NamedTuple):
    scale: str
    spreads: Mapping[str, float]
    familiar_narrowing: float  # on the spreads, for a familiar cluster
    tail: float  # Student's degrees of freedom
    # Whether the scale takes all that the readings have in common. Then only differences between runs move the other
    # constants, so a cluster that is slow throughout keeps the order of its plans.
    scale_first: bool
    # That a cluster is a familiar one, before any run is seen.
    familiar_probability: float
    familiar_probability_if_unvalidated: float
    # The odds of the two answers are raised to this power. Their mean, at 1, may be true of neither kind of cluster.
    # More moves towards the likelier one, as does the median, which has the least absolute error.
    odds_power: float


# Runs stall, so their tail is heavy. A reading of memory repeats itself, so even a lone one is believed.
_TIME = _Prior(
    "time_scale",
    TIME_SPREADS,
    familiar_narrowing=0.35,
    tail=1,
    scale_first=True,
    familiar_probability=2 / 3,
    familiar_probability_if_unvalidated=0.5,
    odds_power=2,
)
_MEMORY = _Prior(
    "memory_scale",
    MEMORY_SPREADS,
    familiar_narrowing=1,
    tail=8,
    scale_first=False,
    familiar_probability=0.85,
    familiar_probability_if_unvalidated=0.2,
    odds_power=1,
)


class _Answer(NamedTuple):
    logs: Array  # the scale's, then those of the prior's spreads
    log_evidence: float


def fit_time(runs: Sequence[tuple[Plan, Scenario]], others: Sequence[Observation] = ()) -> dict[str, float]:
    """`others` are timings of kernels or links, which hold the constants that they have settled."""
    readings = _step_times(runs, MOST_RUNS_PRICED)
    if not readings:
        return {}
    return _fit(_TIME, readings, others, _familiar_probability(_TIME, runs))


def suspects_of(runs: Sequence[tuple[Plan, Scenario]]) -> list[Bottleneck]:
    return likely_bottlenecks(_step_times(runs, MOST_RUNS_DIAGNOSED))


def fit_memory(runs: Sequence[tuple[Plan, Scenario]], traced: Sequence[tuple[Plan, Scenario]] = ()) -> dict[str, float]:
    """A traced step has peaks, but it never met a real device's limit, so it gives no verdict."""
    if not runs and not traced:
        return {}
    observed = _observe(runs)
    readings = [seen for key, seen in (*observed, *_observe(traced)) if key.startswith("peak_")]
    verdicts = [seen for key, seen in observed if key == "oom" and seen.informs == MEMORY]
    return _fit(_MEMORY, readings, verdicts, _familiar_probability(_MEMORY, [*runs, *traced]))


def spread_over(items: list[T], most: int) -> list[T]:
    """At most this many, evenly spaced, and ending with the last."""
    stride = max(1, math.ceil(len(items) / most))
    return items[::-stride][::-1]


def _observe(runs: Sequence[tuple[Plan, Scenario]]) -> list[tuple[str, Observation]]:
    return [pair for run, scenario in runs for pair in run_observations(run, scenario, (SCOPE,))]


def _step_times(runs: Sequence[tuple[Plan, Scenario]], most: int) -> list[Observation]:
    """The runs are thinned first, since observing one simulates it."""
    timed = spread_over([(run, scenario) for run, scenario in runs if _is_timed(run)], most)
    weight = MOST_TIMED_RUNS / max(MOST_TIMED_RUNS, len(timed))
    readings = [seen for key, seen in _observe(timed) if key == "step_time_s"]
    return [seen._replace(weight=weight, noise=_time_noise(*run)) for run, seen in zip(timed, readings, strict=True)]


def _is_timed(run: Plan) -> bool:
    measured = measured_of(run)
    return bool(measured.step_time_s) and not measured.oom


def _time_noise(run: Plan, scenario: Scenario) -> float:
    predicted = predict(scenario, checked_strategy(scenario, run.chosen))
    times_s = predicted.time_by_cause_s
    host_s = times_s.get("host", 0)
    experts_s = times_s.get("ep", 0) + times_s.get("imbalance", 0)
    wait_share = math.hypot(host_s, experts_s) / predicted.step_time_s
    return math.hypot(PLAN_NOISE, WAIT_NOISE * wait_share)


def _familiar_probability(prior: _Prior, runs: Sequence[tuple[Plan, Scenario]]) -> float:
    if all(scenario.device_validated for _, scenario in runs):
        return prior.familiar_probability
    return prior.familiar_probability_if_unvalidated


def _fit(
    prior: _Prior, readings: list[Observation], others: Sequence[Observation], familiar_probability: float
) -> dict[str, float]:
    spreads = {name: prior.familiar_narrowing * spread for name, spread in prior.spreads.items()}
    familiar = _fit_of(prior, [*readings, *others], FAMILIAR_SPREAD, spreads)
    logs = familiar.solve(PASSES)
    if readings:
        unfamiliar = _unfamiliar(prior, readings, others)
        scores = np.array([familiar.log_evidence(logs), unfamiliar.log_evidence])
        odds = np.exp(scores - scores.max()) * [familiar_probability, 1 - familiar_probability]
        logs = np.average([logs, unfamiliar.logs], axis=0, weights=odds**prior.odds_power)
    return familiar.factors(logs).get(SCOPE, {})


def _unfamiliar(prior: _Prior, readings: list[Observation], others: Sequence[Observation]) -> _Answer:
    typical = median(math.log(seen.measured / seen.predict(seen.base)) for seen in readings)
    scale_spread = max(UNFAMILIAR_SPREAD, abs(typical) / 2)  # a heavy tail: a few clusters are several times off
    spreads = dict(prior.spreads)
    for name in spreads.keys() & {name for seen in others for name in seen.informs}:
        spreads[name] *= prior.familiar_narrowing  # what was timed directly is as well known on any cluster
    at_typical = np.array([typical, *np.zeros(len(spreads))])
    if not prior.scale_first:
        fit = _fit_of(prior, [*readings, *others], scale_spread, spreads)
        logs = fit.solve(PASSES, start=at_typical)  # a robust loss hardly pulls from afar
        return _Answer(logs, fit.log_evidence(logs))
    centred = [seen._replace(base=seen.base.scaled({prior.scale: math.exp(typical)})) for seen in readings]
    fit = _fit_of(prior, [*centred, *others], scale_spread, spreads)
    logs = fit.solve(PASSES)
    return _Answer(at_typical + logs, fit.log_evidence(logs) - (typical / scale_spread) ** 2 / 2)


def _fit_of(prior: _Prior, observations: list[Observation], scale_spread: float, spreads: Mapping[str, float]) -> Fit:
    unknowns = {prior.scale: scale_spread, **spreads}
    return Fit(observations, {(SCOPE, name): spread for name, spread in unknowns.items()}, prior.tail)
