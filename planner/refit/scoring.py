"""How well a set of constants predicts one source's runs."""

import math
import random
from collections.abc import Iterable, Iterator
from statistics import mean
from typing import NamedTuple

from planner import catalog
from planner.evidence.calibration import fit_factors
from planner.plan import Plan
from planner.report.terminal import table
from planner.scenarios import scenario_of
from simulator.soundness import settle
from simulator.step.estimate import predict
from simulator.step.prediction import Prediction

CALIBRATION_RUNS = 3
CALIBRATION_DRAWS = 5
SMALLEST_SWEEP = 4


class Scores(NamedTuple):
    tier: str
    runs: int
    log_errors: list[float]  # of the step time
    calibrated_errors: list[float]  # after calibrating on a few of the cluster's other runs
    regrets: list[float]  # for each sweep: how much slower the choice really was than the best run
    unsafe_picks: int  # sweeps in which the choice ran out of memory
    ooms: int
    ooms_called_safe: int


def _predict(run: Plan, fitted: catalog.Fitted, factors: dict[str, float] | None = None) -> Prediction:
    scenario = scenario_of(run, fitted=fitted).calibrated(factors or {})
    return predict(scenario, settle(scenario, run.chosen))


def _log_errors(pairs: Iterable[tuple[Plan, Prediction]]) -> list[float]:
    return [math.log(p.step_time_s / run.measured["step_time_s"]) for run, p in pairs if "step_time_s" in run.measured]


def score(runs: list[Plan], fitted: catalog.Fitted, *, calibrate: bool = False) -> Scores:
    pairs = [(run, _predict(run, fitted)) for run in runs]
    sweeps = list(_sweeps(pairs))
    ooms = [predicted.safe for run, predicted in pairs if run.measured["oom"]]
    calibrated = list(_calibrated(runs, fitted)) if calibrate else []
    regrets, unsafe = [regret for regret, _ in sweeps], sum(oom for _, oom in sweeps)
    return Scores(
        runs[0].meta["tier"], len(runs), _log_errors(pairs), calibrated, regrets, unsafe, len(ooms), sum(ooms)
    )


def _sweeps(pairs: list[tuple[Plan, Prediction]]) -> Iterator[tuple[float, bool]]:
    for name in dict.fromkeys(run.meta["sweep"] for run, _ in pairs):
        ranked = sorted(
            (pair for pair in pairs if pair[0].meta["sweep"] == name),
            key=lambda pair: (not pair[1].safe, not pair[1].fits, pair[1].step_time_s),
        )
        known = [run.measured for run, _ in ranked if run.measured["oom"] or "step_time_s" in run.measured]
        times = [measured["step_time_s"] for measured in known if not measured["oom"]]
        if name and len(times) >= SMALLEST_SWEEP:
            yield times[0] / min(times) - 1, known[0]["oom"]


def _calibrated(runs: list[Plan], fitted: catalog.Fitted) -> Iterator[float]:
    for device in dict.fromkeys(run.cluster.device_name for run in runs):
        timed = [run for run in runs if run.cluster.device_name == device and "step_time_s" in run.measured]
        for draw in range(CALIBRATION_DRAWS if len(timed) >= 3 * CALIBRATION_RUNS else 0):
            order = random.Random(draw).sample(timed, len(timed))
            factors = fit_factors([(run, scenario_of(run, fitted=fitted)) for run in order[:CALIBRATION_RUNS]])
            yield from _log_errors((run, _predict(run, fitted, factors)) for run in order[CALIBRATION_RUNS:])


def scores_table(fitted: dict[str, Scores], unseen: dict[str, Scores]) -> str:
    """Percentages. A tier's figure is the mean over its sources; counts are added up."""

    def figures(source: str) -> list[float | None]:
        own, other = fitted[source], unseen[source]
        errors = [
            [abs(math.expm1(e)) for e in some] for some in (own.log_errors, other.log_errors, other.calibrated_errors)
        ]
        return [100 * mean(values) if values else None for values in (*errors, own.regrets, other.regrets)]

    def row(label: str, sources: list[str]) -> list[object]:
        columns = (
            [value for value in column if value is not None] for column in zip(*map(figures, sources), strict=True)
        )
        some = [unseen[source] for source in sources]
        picks = f"{sum(s.unsafe_picks for s in some)}/{sum(len(s.regrets) for s in some)}"
        safe = f"{sum(s.ooms_called_safe for s in some)}/{sum(s.ooms for s in some)}"
        return [label, sum(s.runs for s in some), *(f"{mean(c):.1f}" if c else "-" for c in columns), picks, safe]

    rows: list[list[object]] = [["", "", "time", "time", "time", "regret", "regret", "picks OOM", "OOM but safe"]]
    rows.append(["", "runs", "fitted", "left out", "calibrated", "fitted", "left out", "left out", "left out"])
    for tier in ("main", "extra"):
        sources = [source for source, scores in fitted.items() if scores.tier == tier]
        rows += [*(row(source, [source]) for source in sources), row(f"== {tier}", sources)]
    return table(rows)
