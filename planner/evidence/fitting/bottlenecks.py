"""Which one part of a cluster makes its runs far slower than predicted?

Devices of one kind differ by a few percent. A step that takes twice as long more often waits for something: a network
on TCP or on one card a node, links through the host, or a starved CPU. A fit that starts from the shipped constants
cannot see that, because traffic that is hidden there has no slope. So each part is tried alone, at every severity up
to `SEVERITIES[-1]`, against a slowdown of the whole step and against none at all. Bayes' rule weighs them.

Runs of one family of plans cannot tell these apart. Then several stay likely, and a tuning tries a plan that would.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from planner.evidence.fit import Array, Observation


class Part(NamedTuple):
    name: str  # in a calibration
    words: str
    powers: dict[str, int]  # of the severity, in the factor on each constant
    probability: float  # that it is the slow one, before any run is seen
    spread: float  # of the log of its severity, under Cauchy's distribution
    least_severity: float = 1.5  # less is an ordinary difference between clusters, which the fit finds by itself


class Bottleneck(NamedTuple):
    part: Part
    severity: float  # how many times slower it is
    probability: float

    @property
    def factors(self) -> dict[str, float]:
        return _factors(self.part, self.severity)

    @property
    def is_sure(self) -> bool:
        return self.probability > SURE_PROBABILITY


# The priors are judgement: too few published clusters have such a fault to fit them.
PARTS = (
    Part(
        "network",
        "the network between nodes",
        {"network_efficiency": -1, "p2p_efficiency": -1},
        probability=0.12,
        spread=1.5,
    ),
    Part("fabric", "the fabric within a node", {"link_efficiency": -1}, probability=0.03, spread=1.5),
    Part("host", "the host", {"launch_s": 1}, probability=0.08, spread=0.7),
)
WHOLE_STEP = Part("step", "the whole step", {"time_scale": 1}, probability=0.27, spread=0.15, least_severity=1)
NO_FAULT_PROBABILITY = 0.5
SEVERITIES = (1, 1.5, 2, 3, 4.5, 7, 11, 18, 32)  # that are simulated; step times between them are interpolated
LOG_SEVERITIES = np.linspace(0, math.log(SEVERITIES[-1]), 350)
LIKELY_PROBABILITY = 0.1  # below it, a part is neither named nor probed
SURE_PROBABILITY = 0.5  # above it, a part is likelier than all other explanations together
SHOWING_RATIO = 1.1  # of a time with the fault over that without
TIMED_SEVERITY = 2  # a part counts as timed if a fault this severe would show in the timings
SURPRISING_RATIO = 1.15  # measured over predicted


def parts_timed_by(timings: Sequence[Observation]) -> list[str]:
    """The names of those whose speed shows in these timings of kernels and collectives."""
    return [part.name for part in PARTS if _would_show(_factors(part, TIMED_SEVERITY), timings)]


def likely_bottlenecks(readings: Sequence[Observation]) -> list[Bottleneck]:
    """For step times. The likeliest first, and none unless a run was far slower than predicted."""
    slow = [seen for seen in readings if seen.measured > SURPRISING_RATIO * seen.predict(seen.base)]
    if not slow:
        return []
    likely = [found for found in _weighed(readings) if found.probability >= LIKELY_PROBABILITY]
    likely = [found for found in likely if _would_show(found.factors, slow)]
    if len(slow) == 1:  # it may have stalled, however well a fault would explain it
        return [found._replace(probability=min(found.probability, SURE_PROBABILITY)) for found in likely]
    return likely


def _weighed(readings: Sequence[Observation]) -> list[Bottleneck]:
    """The likeliest first. What their probabilities leave is that of no single part."""
    errors = np.array([math.log(seen.measured / seen.predict(seen.base)) for seen in readings])
    noise = np.array([seen.noise for seen in readings])
    no_fault = NO_FAULT_PROBABILITY * _likelihood(errors, noise)
    posteriors = []
    for part in (WHOLE_STEP, *PARTS):
        prior = 1 / (1 + (LOG_SEVERITIES / part.spread) ** 2)
        prior[math.log(part.least_severity) > LOG_SEVERITIES] = 0
        misses = np.column_stack([_errors_by_severity(seen, part) for seen in readings])
        posteriors.append(part.probability * prior / prior.sum() * _likelihood(misses, noise))
    total = no_fault + np.sum(posteriors)
    found = [
        Bottleneck(part, math.exp(LOG_SEVERITIES[posterior.argmax()]), float(posterior.sum() / total))
        for part, posterior in zip(PARTS, posteriors[1:], strict=True)
    ]
    return sorted(found, key=lambda bottleneck: -bottleneck.probability)


def _would_show(factors: dict[str, float], timings: Sequence[Observation]) -> bool:
    return any(seen.predict(seen.base.scaled(factors)) > SHOWING_RATIO * seen.predict(seen.base) for seen in timings)


def _factors(part: Part, severity: float) -> dict[str, float]:
    return {name: severity**power for name, power in part.powers.items()}


def _errors_by_severity(seen: Observation, part: Part) -> Array:
    """The log of measured over predicted, at each of `LOG_SEVERITIES`."""
    times_s = [seen.predict(seen.base.scaled(_factors(part, severity))) for severity in SEVERITIES]
    return np.asarray(np.log(seen.measured / np.interp(np.exp(LOG_SEVERITIES), SEVERITIES, times_s)))


def _likelihood(errors: Array, noise: Array) -> Array:
    """Of all runs together, which are the last axis. Cauchy's heavy tail lets a stalled one be outvoted."""
    return np.asarray(np.prod(1 / (1 + (errors / noise) ** 2), axis=-1))
