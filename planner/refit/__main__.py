"""Refits every shipped constant, and reports the error with each source left out of the fit."""

import argparse
import json
import random
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import mean

import numpy as np

from planner import catalog
from planner.evidence.fit import Factors, Fit, Observation
from planner.evidence.observations import TIME, run_observations
from planner.files import to_yaml, write_text
from planner.inputs.loading import complete, gather
from planner.plan import Plan
from planner.refit.benchmarks import benchmark_observations
from planner.refit.priors import SOURCE_WEIGHT, SPREADS
from planner.refit.scoring import Scores, score, scores_table
from planner.scenarios import scenario_of
from simulator.spec import Constants

MOST_TIMED_RUNS = 60
LEFT_OUT_ROUNDS = 10  # it starts from the fit to all, so stopping early would flatter it
TAIL = 5  # Student's degrees of freedom; some runs are known to be mislabelled
HEADER = "# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.\n"


def _read_runs(folder: Path) -> list[Plan]:
    lines = (line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text("utf-8").splitlines())
    return [complete(gather(json.loads(line), {})) for line in lines]


def _observe(runs: list[Plan]) -> list[tuple[str, Observation]]:
    """Each with its source."""
    found = []
    for run in runs:
        scenario = replace(scenario_of(run), constants=Constants())
        source = run.meta["source"]
        scopes = (*catalog.scopes(scenario.device, scenario.framework), f"source {source}")
        found += [(run.meta["tier"], source, key, seen) for key, seen in run_observations(run, scenario, scopes)]
    # A source's weight is capped, so a sample of its timed runs says as much, in less time.
    sizes = Counter((source, key) for _, source, key, _ in found)
    drawn = random.Random(0)
    found = [row for row in found if row[2] == "oom" or drawn.random() < MOST_TIMED_RUNS / sizes[row[1:3]]]
    sizes = Counter((source, key) for _, source, key, _ in found)
    # Most verdicts are far from the limit and say nothing, so the few near it keep their whole weight.
    return [
        (
            source,
            seen._replace(
                weight=seen.weight * min(1, SOURCE_WEIGHT[tier] / (16 if key == "oom" else sizes[source, key]))
            ),
        )
        for tier, source, key, seen in found
    ]


def _fits(observed: list[tuple[str, Observation]], sources: list[str]) -> dict[str | None, Factors]:
    """By the source that is left out; None for the fit to all."""
    origins, observations = zip(*observed, strict=True)
    informed = {(scope, name) for seen in observations for scope in seen.scopes for name in seen.informs}
    scopes = dict.fromkeys(scope for seen in observations for scope in seen.scopes)
    spreads = {(scope, name): spread for scope in scopes for name, spread in SPREADS[scope.split()[0]].items()}
    fit = Fit(observations, {key: spread for key, spread in spreads.items() if key in informed}, TAIL)
    logs = fit.solve(passes=4)
    fits: dict[str | None, Factors] = {None: fit.factors(logs)}
    for source in sources:
        fits[source] = fit.factors(fit.refine(logs, fit.weights * (np.array(origins) != source), LEFT_OUT_ROUNDS))
    return fits


def _shipped(runs: list[Plan], time: Factors, memory: Factors) -> catalog.Fitted:
    devices = sorted({run.cluster.device_name for run in runs})
    scopes = (scope for scope in time | memory if not scope.startswith("source"))
    kept = {scope: time.get(scope, {}) | memory.get(scope, {}) for scope in scopes}
    return catalog.Fitted(devices, sorted({run.framework for run in runs}), kept)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m planner.refit", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with measured/*.jsonl and kernels/*.csv")
    parser.add_argument("--output", "-o", type=Path, default=catalog.ROOT / "constants.yaml")
    parser.add_argument("--left-out", type=Path, help="also save each source's fit without it in this folder")
    args = parser.parse_args()

    runs = _read_runs(args.data / "measured")
    observed = [*_observe(runs), *(("", seen) for seen in benchmark_observations(args.data / "kernels"))]
    sources = list(dict.fromkeys(run.meta["source"] for run in runs))
    # Time and memory share no constant. Fitted together, the kinks of one would end the other's descent early.
    timed = [pair for pair in observed if set(pair[1].informs) <= set(TIME)]
    time = _fits(timed, sources)
    memory = _fits([pair for pair in observed if not set(pair[1].informs) <= set(TIME)], sources)
    fitted = _shipped(runs, time[None], memory[None])
    left_out = {
        source: _shipped([run for run in runs if run.meta["source"] != source], time[source], memory[source])
        for source in sources
    }
    own = {source: [run for run in runs if run.meta["source"] == source] for source in left_out}
    unseen = {source: score(own[source], left_out[source], calibrate=True) for source in own}
    fitted.factors["shared"]["time_spread"] = round(_spread(unseen) / Constants().time_spread, 3)
    write_text(args.output, HEADER + to_yaml(fitted._asdict()))
    for source, fitted_without in left_out.items() if args.left_out else ():
        write_text(args.left_out / f"{source}.yaml", to_yaml(fitted_without._asdict()))
    print(scores_table({source: score(own[source], fitted) for source in own}, unseen))


def _spread(unseen: dict[str, Scores]) -> float:
    """The log ratio that 80% of the well-specified runs stay within, with each source weighing the same."""
    main = [scores.log_errors for scores in unseen.values() if scores.tier == "main"]
    low, high = 0.0, 1.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        inside = mean(mean(abs(error) <= middle for error in errors) for errors in main)
        low, high = (low, middle) if inside >= 0.8 else (middle, high)
    return high


if __name__ == "__main__":
    main()
