"""Published training runs, as observations."""

import json
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from planner import catalog
from planner.evidence.fit import Observation
from planner.evidence.observations import run_observations
from planner.inputs.loading import complete, gather
from planner.plan import Plan
from planner.refit.priors import SOURCE_WEIGHT, STEP_NOISE
from planner.scenarios import scenario_of
from simulator.spec import Constants

# Most verdicts are far from the limit and say nothing, so the few near it keep their weight however many there are.
VERDICT_WEIGHT = {"main": 1.0, "extra": 0.375}


class Evidence(NamedTuple):
    observation: Observation
    operator: str = ""  # who measured it; none for the kernels' benchmarks, which stay in every fit


def read_runs(folder: Path) -> list[Plan]:
    lines = (line for path in sorted(folder.glob("*.jsonl")) for line in path.read_text("utf-8").splitlines())
    return [complete(gather(json.loads(line), {})) for line in lines]


def operator_of(run: Plan) -> str:
    """One operator's sources share machines, software and habits, so they are left out of a fit together."""
    return str(run.meta.get("operator", run.meta["source"]))


def _scopes(run: Plan) -> tuple[str, ...]:
    """A device that a run describes for itself speaks for its shipped relative."""
    device = catalog.device_of(run.cluster.device)
    if device.like and device.name not in catalog.names("devices"):
        device = catalog.device(device.like)
    return (*catalog.scopes(device, catalog.framework(run.framework)), f"source {run.meta['source']}")


def run_evidence(runs: list[Plan]) -> list[Evidence]:
    groups: dict[tuple[str, str, str], list[Evidence]] = defaultdict(list)
    for run in runs:
        scenario = replace(scenario_of(run), constants=Constants())
        for key, observation in run_observations(run, scenario, _scopes(run)):
            if key == "step_time_s":
                observation = observation._replace(noise=STEP_NOISE)
            groups[run.meta["tier"], run.meta["source"], key].append(Evidence(observation, operator_of(run)))

    weighted = []
    for (tier, _, key), members in groups.items():
        weight = VERDICT_WEIGHT[tier] if key == "oom" else min(1, SOURCE_WEIGHT[tier] / len(members))
        for observation, operator in members:
            weighted.append(Evidence(observation._replace(weight=observation.weight * weight), operator))
    return weighted
