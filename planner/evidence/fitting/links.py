"""Fits the constants of the links to timed collectives."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from functools import partial
from statistics import median

import numpy as np

from planner.evidence.fit import Fit, Observation
from planner.evidence.fitting.appraisal import Timed
from planner.evidence.fitting.run_factors import SCOPE, spread_over
from planner.evidence.fitting.setting import Files
from planner.evidence.observations import collective_s
from planner.evidence.records import CollectiveTiming
from simulator.spec import Cluster, Constants, Device

# Wide, since a collective times the link itself, and a network may be many times slower than its cards.
SPREADS = {
    "link_efficiency": 0.5,
    "network_efficiency": 1.0,
    "p2p_efficiency": 1.0,
    "all_to_all_share": 0.4,
    "link_latency_s": 0.3,
    "network_latency_s": 0.5,
}
LATENCIES = ("link_latency_s", "network_latency_s")
SMALL_BYTES = 2**20  # training sends little below this
LARGE_BYTES = 2**25  # from here on, the rate decides
SLOW_QUANTILE = 7 / 8  # of the slowdowns: the network's, where most timings are of one node
STALL_RATIO = 1.5  # a message this much slower than a larger one met a stall or a bad protocol
POINTS_A_BAND = 6
# A curve's points share their errors, so each band of sizes counts as a few, with this noise.
LARGE_WEIGHT = 3
LARGE_NOISE = 0.08
SMALLER_WEIGHT = 1
SMALLER_NOISE = 0.3


def curves(timings: Iterable[CollectiveTiming]) -> list[list[CollectiveTiming]]:
    """The healthy points of each kind and group of ranks, by size. Small ones count only where there are no others."""
    times: dict[tuple[str, int, int], dict[int, list[CollectiveTiming]]] = {}
    for timing in timings:
        if timing.ranks > 1 and timing.size_bytes:
            times.setdefault(timing.group, {}).setdefault(timing.size_bytes, []).append(timing)
    found = []
    for by_size in times.values():
        healthy: list[CollectiveTiming] = []
        fastest_s = math.inf
        for size in sorted(by_size, reverse=True):
            time_s = median(timing.time_s for timing in by_size[size])
            if time_s <= STALL_RATIO * fastest_s:
                healthy.insert(0, by_size[size][0]._replace(time_s=time_s))
            fastest_s = min(fastest_s, time_s)
        found.append([timing for timing in healthy if timing.size_bytes >= SMALL_BYTES] or healthy)
    return found


def crosses_network(timing: CollectiveTiming, cluster: Cluster) -> bool:
    return timing.nodes > 1 and timing.nodes * cluster.gpus_per_node > cluster.nvlink_domain


def timed_collectives(files: Files, cluster: Cluster, device: Device, base: Constants) -> list[Timed]:
    """A few points of each curve. Files that timed the same collective share the weight of one."""
    found = [(path, curve) for path, evidence in files for curve in curves(evidence.collectives)]
    repeats = Counter(curve[0].group for _, curve in found)
    timed = []
    for path, curve in found:
        smaller = [timing for timing in curve if timing.size_bytes < LARGE_BYTES]
        large = curve[len(smaller) :]
        # Without large messages, a slow link cannot be told from a late start.
        informs = tuple(SPREADS) if curve[-1].size_bytes >= SMALL_BYTES else LATENCIES
        for band, weight, noise in ((smaller, SMALLER_WEIGHT, SMALLER_NOISE), (large, LARGE_WEIGHT, LARGE_NOISE)):
            points = spread_over(band, POINTS_A_BAND)
            for timing in points:
                predict = partial(collective_s, cluster, device, *timing.group, timing.size_bytes)
                share = min(1, weight / len(points)) / repeats[timing.group]
                seen = Observation(predict, timing.time_s, base, (SCOPE,), informs, noise, share)
                timed.append(Timed(str(path), "collectives", _in_words(timing), seen))
    return timed


def _in_words(timing: CollectiveTiming) -> str:
    nodes = "one node" if timing.nodes == 1 else f"{timing.nodes} nodes"
    return f"{timing.kind} on {timing.ranks} ranks of {nodes}, {timing.size_bytes / 2**20:.4g} MiB"


def fit_links(timings: Sequence[Timed]) -> dict[str, float]:
    """A collective runs at its slower link's rate, which hides the other. So each link gets a turn at being slow."""
    observations = [timing.observation for timing in timings]
    slowdowns = [math.log(seen.measured / seen.predict(seen.base)) for seen in observations]
    starts = [{}, {"link_efficiency": -median(slowdowns)}]
    for slowdown in (median(slowdowns), float(np.quantile(slowdowns, SLOW_QUANTILE))):
        starts.append({"network_efficiency": -slowdown, "p2p_efficiency": -slowdown})
    answers = []
    for start in starts:
        fit = Fit(observations, {(SCOPE, name): spread for name, spread in SPREADS.items()})
        logs = fit.solve(passes=4, start=np.array([start.get(name, 0.0) for name in SPREADS]))
        # A start on a constant that nothing depends on is undone exactly, not just pulled back by its prior.
        for column in np.flatnonzero(logs):
            without = logs.copy()
            without[column] = 0
            if np.array_equal(fit.errors(logs), fit.errors(without)):
                logs = without
        answers.append((fit.cost(logs, fit.errors(logs), fit.weights), fit.factors(logs).get(SCOPE, {})))
    _, factors = min(answers, key=lambda answer: answer[0])
    if "network_efficiency" in factors:  # a pipeline's messages leave through the same cards
        factors.setdefault("p2p_efficiency", factors["network_efficiency"])
    return factors
