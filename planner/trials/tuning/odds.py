"""The chance that an untried plan beats the best measured one, and the gain to expect from trying it.

It must fit, it must run, and it must be faster. The three are taken to be independent.

*Speed.* The log of a plan's real over its predicted time is a Gaussian process. Its covariance has a term for each
kind of doubt: the cluster's overall speed; each constant that clusters differ in, weighted by how much both plans
depend on it; and what no constant explains, which like plans share. A trial removes the doubt that it has in common
with other plans, and leaves the rest. So after the favourite has run, its near twins have little chance of a real
gain, and a plan of another family that is predicted a little slower has more.

*Memory.* All plans share one unknown error in the memory that they need, and each has an error of its own. Every
trial that fits, or does not, narrows the shared one.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import ndtr

from planner import similarity
from planner.evidence.fit import PROBE
from planner.evidence.fitting.run_factors import TIME_SPREADS, UNFAMILIAR_SPREAD
from planner.plan import Plan
from planner.scenarios import scenario_of
from planner.trials.tuning.request import Trial, seconds_a_token
from simulator.layers.hook import Hook
from simulator.step.estimate import Step

Array = NDArray[np.float64]
LEAST_GAIN = 0.01
# Standard deviations of log times. On published sweeps the first is 0.06 to 0.12, and the choices hardly depend on it.
UNEXPLAINED_SPREAD = 0.07
SPREAD_WIDENING = 1.6  # on the spreads of a calibration, which are kept narrow for caution
TIMING_NOISE = 0.01
LEAST_VARIANCE = 1e-10  # keeps a division defined
SURPRISE_SHARE = 0.35  # of the errors seen so far, added to it: where the simulator is far off, it also ranks worse
LARGEST_SURPRISE = 0.7
STALL_LOG_RATIO = 0.2  # a trial this far from the others' error may have stalled, and the excess counts as noise
# Standard deviations of needed memory, as shares of the capacity.
SHARED_MEMORY_SPREAD = 0.035
SHARED_MEMORY_SPREAD_IF_READ = 0.015  # once trials have reported their peaks
OWN_MEMORY_SPREAD = 0.02
MARGIN_DEVIATIONS = 1.5  # what a plan's safety margin is taken to cover
MEMORY_TAIL = 2  # Student's degrees of freedom: some clusters keep much memory to themselves
SHARED_MEMORY_ERRORS = np.linspace(-0.5, 0.5, 401)
OTHER_CAUSE = 0.002  # the chance that a trial's verdict has nothing to do with its plan
FAILURE_RECURS = 0.7  # the chance that a crash or a hang comes back in a plan that is all but the same


class Prospect(NamedTuple):
    """A plan, priced with the latest calibration."""

    plan: Plan
    sensitivity: Array  # from `sensitivity_of`


class Suspicion(NamedTuple):
    """That one part of the cluster is slow. It changes the plans' times, and not their memory."""

    probability: float
    plans: Sequence[Plan]  # the prospects', priced as they would then run


class Odds(NamedTuple):
    """For each prospect."""

    chances: Array
    gains: Array  # of log time. A plan that loses gains nothing, since the best one stays.


def sensitivity_of(plan: Plan, hook: Hook | None) -> Array:
    """How far the log of its step time moves when each constant is one standard deviation off."""
    scenario = scenario_of(plan, hook)
    step_s = Step(scenario, plan.chosen).timing.step_s
    moves = []
    for name, spread in TIME_SPREADS.items():
        probed_s = Step(scenario.calibrated({name: math.exp(PROBE)}), plan.chosen).timing.step_s
        moves.append(SPREAD_WIDENING * spread * math.log(probed_s / step_s) / PROBE)
    return np.array(moves)


def odds_of(prospects: Sequence[Prospect], tried: Sequence[tuple[int, Trial]], suspicions: Sequence[Suspicion]) -> Odds:
    """Averaged over what may have slowed the trials: each suspicion, or none of them.

    `tried` pairs each trial with its plan's place among the prospects. While no trial has a time to beat, the odds are
    only an order: the most expected throughput first.
    """
    plans = [prospect.plan for prospect in prospects]
    distances = _distances(plans)
    works = _chance_to_fit(prospects, tried)
    for place, trial in tried:
        if trial.outcome and trial.outcome.ending in ("crashed", "hung"):
            works *= 1 - FAILURE_RECURS * np.exp(-distances[place] / similarity.CORRELATION_DISTANCE) ** 2
    timed = [(place, trial) for place, trial in tried if trial.step_s or trial.outcome is None]

    def odds_if(case: Suspicion) -> Odds:
        predicted = np.log([_predicted_seconds_a_token(plan) for plan in case.plans])
        if not timed:  # a failure wastes a trial and teaches nothing of speed, so the risk counts twice
            throughputs = works**2 * np.exp(predicted.min() - predicted)
            return Odds(throughputs, throughputs)
        if_it_works = _odds_to_be_faster(prospects, distances, predicted, timed)
        return Odds(works * if_it_works.chances, works * if_it_works.gains)

    no_fault = Suspicion(1 - sum(suspicion.probability for suspicion in suspicions), plans)
    cases = [no_fault, *suspicions]
    return Odds(*np.average([odds_if(case) for case in cases], axis=0, weights=[case.probability for case in cases]))


def _predicted_seconds_a_token(plan: Plan) -> float:
    assert plan.predicted
    return seconds_a_token(plan, plan.predicted.step_time_s)


def _distances(plans: Sequence[Plan]) -> Array:
    identities = [similarity.identity(plan.chosen) for plan in plans]
    jobs = [(plan.model, plan.cluster, plan.job) for plan in plans]
    examples = dict(zip(jobs, plans, strict=True))
    between_jobs = np.array([[similarity.job_distance(a, b) for b in examples.values()] for a in examples.values()])
    places = [list(examples).index(job) for job in jobs]
    between_strategies = np.array([[similarity.strategy_distance(a, b) for b in identities] for a in identities])
    return np.asarray(between_jobs[np.ix_(places, places)] + between_strategies)


def _odds_to_be_faster(
    prospects: Sequence[Prospect], distances: Array, predicted: Array, timed: Sequence[tuple[int, Trial]]
) -> Odds:
    """A trial that is still running is taken to come out as expected, so that its twins are not started beside it."""
    sensitivities = np.array([prospect.sensitivity for prospect in prospects])
    covariance = UNFAMILIAR_SPREAD**2 + sensitivities @ sensitivities.T
    covariance += _unexplained_spread([trial for _, trial in timed]) ** 2 * np.exp(
        -distances / similarity.CORRELATION_DISTANCE
    )

    measured = {place: math.log(seconds_a_token(t.plan, t.step_s)) for place, t in timed if t.step_s}
    expected = predicted
    if measured:
        seen = list(measured)
        errors = np.array(list(measured.values())) - predicted[seen]
        typical = np.median(errors)
        noise = TIMING_NOISE**2 + np.maximum(0, np.abs(errors - typical) - STALL_LOG_RATIO) ** 2
        weights = np.linalg.solve(covariance[np.ix_(seen, seen)] + np.diag(noise), errors - typical)
        expected = predicted + typical + covariance[:, seen] @ weights

    places = [place for place, _ in timed]
    shared = covariance[places]
    explained = np.linalg.solve(shared[:, places] + TIMING_NOISE**2 * np.eye(len(places)), shared)
    doubt = covariance - shared.T @ explained
    best = min(places, key=lambda place: measured.get(place, expected[place]))
    to_beat = measured.get(best, expected[best]) + math.log(1 - LEAST_GAIN)
    # Of the difference from the best plan. A twin can differ from it only by noise, which is no gain.
    spread = np.sqrt(np.maximum(np.diag(doubt) + doubt[best, best] - 2 * doubt[best], LEAST_VARIANCE))
    lead = (to_beat - expected) / spread
    density = np.exp(-(lead**2) / 2) / math.sqrt(2 * math.pi)
    return Odds(ndtr(lead), spread * (lead * ndtr(lead) + density))  # the expected improvement of Jones et al. 1998


def _unexplained_spread(trials: Sequence[Trial]) -> float:
    squares = []
    for trial in trials:
        if trial.step_s and trial.plan.predicted:
            surprise = abs(math.log(trial.step_s / trial.plan.predicted.step_time_s))
            squares.append(min(surprise, LARGEST_SURPRISE) ** 2)
    return math.sqrt(UNEXPLAINED_SPREAD**2 + SURPRISE_SHARE**2 * float(np.mean(squares or [0])))


def _chance_to_fit(prospects: Sequence[Prospect], tried: Sequence[tuple[int, Trial]]) -> Array:
    # One row for each plan, and one column for each value that the shared error may have.
    fits = np.array([_chance_to_fit_by_error(prospect.plan) for prospect in prospects])
    results = [(place, trial.outcome.measured) for place, trial in tried if trial.outcome and trial.outcome.measured]
    is_read = any(key.startswith("peak_") for _, measured in results for key in measured)
    spread = SHARED_MEMORY_SPREAD_IF_READ if is_read else SHARED_MEMORY_SPREAD
    belief = (1 + (SHARED_MEMORY_ERRORS / spread) ** 2 / MEMORY_TAIL) ** (-(MEMORY_TAIL + 1) / 2)
    for place, measured in results:
        belief *= OTHER_CAUSE + (1 - fits[place] if measured.get("oom") else fits[place])
    return np.asarray(fits @ belief / belief.sum())


def _chance_to_fit_by_error(plan: Plan) -> Array:
    predicted = plan.predicted
    assert predicted
    if "fits" in predicted.measured:  # by the calibration that the tuning started from
        return np.full(len(SHARED_MEMORY_ERRORS), float(predicted.fits))
    fullest = max(predicted.memory_by_rank, key=lambda rank: rank.needed_gib)
    spare = 1 - fullest.needed_gib / predicted.capacity_gib
    spread = math.hypot(OWN_MEMORY_SPREAD, fullest.margin_gib / predicted.capacity_gib / MARGIN_DEVIATIONS)
    return np.asarray(ndtr((spare - SHARED_MEMORY_ERRORS) / spread))
