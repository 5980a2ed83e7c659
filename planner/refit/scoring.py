"""How well a set of constants predicts the runs, source by source."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from statistics import mean, median
from typing import NamedTuple

from planner import catalog
from planner.plan import Plan
from planner.report.terminal import table
from planner.scenarios import scenario_of
from simulator.soundness import checked_strategy
from simulator.spec import Constants
from simulator.step.estimate import predict
from simulator.step.prediction import Prediction
from simulator.step.trust import step_time_range_s, untested_spread

SMALLEST_SWEEP = 4
OUTSIDE_SHARE = 0.1  # of the runs, on each side of the 80% interval
LEAST_SPREAD = 0.02  # on each side; the same run repeats no better than this
TIERS = ("main", "extra")


class Scored(NamedTuple):
    run: Plan
    predicted: Prediction

    @property
    def measured_s(self) -> float | None:
        time_s: float | None = self.run.measured.get("step_time_s")
        return time_s

    @property
    def ran_out(self) -> bool:
        return bool(self.run.measured["oom"])


class Source(NamedTuple):
    """The runs of one source, with their predictions."""

    tier: str
    scored: list[Scored]

    def timed(self) -> list[tuple[float, Prediction]]:
        return [(each.measured_s, each.predicted) for each in self.scored if each.measured_s]

    def errors(self) -> list[float]:
        """Of the step time; below zero where the prediction is too fast."""
        return [predicted.step_time_s / time_s - 1 for time_s, predicted in self.timed()]

    def sweeps(self) -> Iterator[tuple[float, bool]]:
        """For each: how much slower the choice really was than the best run, and whether it ran out of memory."""
        by_name = defaultdict(list)
        for each in self.scored:
            if each.run.meta["sweep"] and (each.ran_out or each.measured_s):
                by_name[each.run.meta["sweep"]].append(each)
        for sweep in by_name.values():
            ranked = sorted(sweep, key=_preference)
            times_s = [each.measured_s for each in ranked if each.measured_s]
            if len(times_s) >= SMALLEST_SWEEP:
                yield times_s[0] / min(times_s) - 1, ranked[0].ran_out


def _preference(each: Scored) -> tuple[bool, bool, float]:
    """The order in which a search would offer the runs."""
    return not each.predicted.safe, not each.predicted.fits, each.predicted.step_time_s


def score(runs: list[Plan], fitted_for: Callable[[Plan], catalog.Fitted]) -> dict[str, Source]:
    sources: dict[str, Source] = {}
    for run in runs:
        scenario = scenario_of(run, fitted=fitted_for(run))
        source = sources.setdefault(run.meta["source"], Source(run.meta["tier"], []))
        source.scored.append(Scored(run, predict(scenario, checked_strategy(scenario, run.chosen))))
    return sources


def range_factors(unseen: dict[str, Source]) -> dict[str, float]:
    """Sizes each side of the range so that a tenth of the well-specified runs fall beyond it."""
    sources = [source for source in unseen.values() if source.tier == "main" and source.timed()]
    slow_spread = _spread_of_side(sources, sign=1)
    fast_spread = _spread_of_side(sources, sign=-1)
    priors = Constants()
    return {
        "time_spread": round((slow_spread + fast_spread) / 2 / priors.time_spread, 3),
        "time_lopsidedness": round(slow_spread / fast_spread / priors.time_lopsidedness, 3),
    }


def _spread_of_side(sources: list[Source], sign: int) -> float:
    """Each source weighs the same. A plan's untested parts widen its range, and leave less for the spread to cover."""
    needs = []
    for source in sources:
        timed = source.timed()
        for time_s, predicted in timed:
            miss = max(0, sign * math.log(time_s / predicted.step_time_s))
            spread = math.sqrt(max(0, miss**2 - untested_spread(predicted.unvalidated) ** 2))
            needs.append((spread, 1 / len(timed) / len(sources)))
    outside_share = 0.0
    for spread, weight in sorted(needs, reverse=True):
        outside_share += weight
        if outside_share > OUTSIDE_SHARE:
            return max(LEAST_SPREAD, spread)
    return LEAST_SPREAD


def _mean(values: list[float]) -> float | None:
    return mean(values) if values else None


def _figures(fitted: Source, unseen: Source, constants: Constants) -> list[float | None]:
    in_range = []
    for time_s, predicted in unseen.timed():
        fastest_s, slowest_s = step_time_range_s(constants, predicted.step_time_s, predicted.unvalidated)
        in_range.append(1.0 if fastest_s <= time_s <= slowest_s else 0.0)
    return [
        _mean([abs(error) for error in fitted.errors()]),
        _mean([abs(error) for error in unseen.errors()]),
        median(unseen.errors()) if in_range else None,
        _mean(in_range),
        _mean([regret for regret, _ in fitted.sweeps()]),
        _mean([regret for regret, _ in unseen.sweeps()]),
    ]


def scores_table(fitted: dict[str, Source], unseen: dict[str, Source], shipped: catalog.Fitted) -> str:
    """Percentages. A tier's figure is the mean over its sources; counts are added up."""
    constants = Constants().scaled(shipped.factors["shared"])
    figures = {name: _figures(fitted[name], unseen[name], constants) for name in fitted}

    def row(label: str, names: list[str]) -> list[object]:
        cells = []
        for column in zip(*(figures[name] for name in names), strict=True):
            value = _mean([figure for figure in column if figure is not None])
            cells.append("-" if value is None else f"{100 * value:.1f}")
        scored = [each for name in names for each in unseen[name].scored]
        picks = [ran_out for name in names for _, ran_out in unseen[name].sweeps()]
        called_safe = [each.predicted.safe for each in scored if each.ran_out]
        counts = [f"{some.count(True)}/{len(some)}" for some in (picks, called_safe)]
        return [label, len(scored), *cells, *counts]

    rows: list[list[object]] = [
        ["", "", "time", "time", "bias", "in range", "regret", "regret", "picks OOM", "OOM but safe"],
        ["", "runs", "fitted", "left out", "left out", "left out", "fitted", "left out", "left out", "left out"],
    ]
    for tier in TIERS:
        names = [name for name, source in fitted.items() if source.tier == tier]
        rows += [row(name, [name]) for name in names]
        if names:
            rows.append(row(f"== {tier}", names))
    return table(rows)
