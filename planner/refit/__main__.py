"""Refits every shipped constant, and reports the error with each operator's runs left out of the fit."""

import argparse
from collections.abc import Container
from pathlib import Path

import numpy as np

from planner import catalog
from planner.evidence.fit import Factors, Fit
from planner.evidence.observations import TIME
from planner.files import read_data, to_yaml, write_text
from planner.plan import Plan
from planner.refit.benchmarks import benchmark_observations
from planner.refit.margins import without_useless_margins
from planner.refit.priors import SPREADS
from planner.refit.runs import Evidence, operator_of, read_runs, run_evidence
from planner.refit.scoring import range_factors, score, scores_table

PASSES = 4
PASSES_FROM_A_START = 2
LEFT_OUT_ROUNDS = 4  # it starts from the fit to all, so stopping early would flatter it
TAIL = 3  # Student's degrees of freedom; some runs are known to be mislabelled
HEADER = "# Written by `python -m planner.refit`: factors on the priors in simulator/spec/constants.py.\n"


def _fits(
    evidence: list[Evidence], operators: list[str], start: Factors, settled: Container[str] = ()
) -> dict[str | None, Factors]:
    """By the operator that is left out; None for the fit to all.

    A fit without an operator uses the derivatives of the fit to all, which hold only near it. For the `settled`
    operators it then takes derivatives of its own, which costs a minute each.
    """
    observations = [each.observation for each in evidence]
    informed = {(scope, name) for seen in observations for scope in seen.scopes for name in seen.informs}
    spreads: dict[tuple[str, str], float] = {}
    for scope in dict.fromkeys(scope for seen in observations for scope in seen.scopes):
        kind, *_ = scope.split()
        spreads |= {(scope, name): spread for name, spread in SPREADS[kind].items() if (scope, name) in informed}

    fit = Fit(observations, spreads, TAIL)
    first_logs = np.log([start.get(scope, {}).get(name, 1) for scope, name in spreads])
    logs = fit.solve(PASSES_FROM_A_START if start else PASSES, first_logs)
    fits: dict[str | None, Factors] = {None: fit.factors(logs)}
    origins = np.array([each.operator for each in evidence])
    for operator in operators:
        weights = np.where(origins == operator, 0, fit.weights)
        own_logs = fit.reweighted(logs, weights, LEFT_OUT_ROUNDS)
        if operator in settled:
            others = [each.observation for each in evidence if each.operator != operator]
            own_logs = Fit(others, spreads, TAIL).solve(1, own_logs)
        fits[operator] = fit.factors(own_logs)
    return fits


def _shipped(runs: list[Plan], time: Factors, memory: Factors) -> catalog.Fitted:
    devices = {run.cluster.device_name for run in runs}.intersection(catalog.names("devices"))
    scopes = [scope for scope in time | memory if not scope.startswith("source")]
    factors = {scope: time.get(scope, {}) | memory.get(scope, {}) for scope in scopes}
    fitted = catalog.Fitted(sorted(devices), sorted({run.framework for run in runs}), factors)
    return without_useless_margins(fitted, runs)


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m planner.refit", description=__doc__)
    parser.add_argument("data", type=Path, help="a folder with measured/*.jsonl and kernels/*.csv")
    parser.add_argument("--output", "-o", type=Path, default=catalog.ROOT / "constants.yaml")
    parser.add_argument("--left-out", type=Path, help="also save each operator's fit without it in this folder")
    parser.add_argument("--start", type=Path, help="earlier constants to start from, which halves the time")
    return parser.parse_args()


def main() -> None:
    args = _arguments()
    start = read_data(args.start)["factors"] if args.start else {}
    runs = read_runs(args.data / "measured")
    evidence = run_evidence(runs) + [Evidence(seen) for seen in benchmark_observations(args.data)]
    operators = list(dict.fromkeys(map(operator_of, runs)))
    headline = {operator_of(run) for run in runs if run.meta["tier"] == "main"}

    # Time and memory share no constant. Fitted together, the kinks of one would end the other's descent early.
    of_time = set(TIME).issuperset
    time = _fits([each for each in evidence if of_time(each.observation.informs)], operators, start, headline)
    memory = _fits([each for each in evidence if not of_time(each.observation.informs)], operators, start)
    fitted = _shipped(runs, time[None], memory[None])
    without = {}
    for operator in operators:
        others = [run for run in runs if operator_of(run) != operator]
        without[operator] = _shipped(others, time[operator], memory[operator])

    unseen = score(runs, lambda run: without[operator_of(run)])
    shared = fitted.factors.setdefault("shared", {})
    shared |= range_factors(unseen)
    write_text(args.output, HEADER + to_yaml(fitted._asdict()))
    if args.left_out:
        for operator, own in without.items():
            write_text(args.left_out / f"{operator}.yaml", to_yaml(own._asdict()))
    print(scores_table(score(runs, lambda _: fitted), unseen, fitted))


if __name__ == "__main__":
    main()
