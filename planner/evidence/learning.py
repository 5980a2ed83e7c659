"""From files of evidence to a calibration, with its errors before and after."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import mean
from typing import Any, NamedTuple

from planner import catalog
from planner.evidence import links
from planner.evidence.calibration import fit_factors
from planner.evidence.fit import Observation
from planner.evidence.measured_run import MeasuredRun
from planner.evidence.observations import measured_of
from planner.evidence.plausibility import believable, memory_doubts
from planner.evidence.records import CollectiveTiming, Evidence
from planner.evidence.verdicts import Verdict, margin_factor, verdict_factors
from planner.files import naming
from planner.inputs.reading import Reading
from planner.plan import LARGEST_FACTOR, RUNS_THAT_VALIDATE, Calibration, Plan
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec import Cluster, Constants, Device
from simulator.step.prediction import Prediction

# A reading that stays this many times above or below its prediction was all but ignored by the robust loss.
OUTLIER_RATIOS = {"step_time_s": 1.25, "peak_allocated_gib": 1.1, "peak_reserved_gib": 1.2}
DOUBTFUL_RATIOS = {"time_scale": 2, "memory_scale": 1.3}  # more often a wrong plan or unit than a real difference
WIRING = ("gpus_per_node", "nvlink_domain", "inter_node_gbit_per_gpu")
Files = Sequence[tuple[Path, Evidence]]


class Error(NamedTuple):
    """The mean relative error on the evidence, or for `oom` the share of verdicts that are wrong."""

    readings: int
    before: float
    after: float


class Outlier(NamedTuple):
    run: str
    key: str  # of `measured`
    measured: float
    predicted: float  # with the calibration


@dataclass
class Learnt:
    calibration: Calibration
    errors: dict[str, Error]  # by the key of `measured`, and `collectives`
    outliers: list[Outlier]
    notes: list[str]

    def to_dict(self) -> dict[str, Any]:
        return {
            "calibration": self.calibration.to_dict(),
            "errors": {key: error._asdict() for key, error in self.errors.items()},
            "outliers": [outlier._asdict() for outlier in self.outliers],
            "notes": self.notes,
        }


def learn(files: Files, context: Reading, hook: Hook | None = None) -> Learnt:
    """The factors are always on the shipped constants, whatever calibration or margin a record carries."""
    notes: list[str] = []
    device = _device(files, context)
    files = _on_device(files, device, notes)
    runs = [
        _run(path, number, plan, len(evidence.runs), hook)
        for path, evidence in files
        for number, plan in enumerate(evidence.runs, 1)
    ]
    runs = believable(runs, notes)
    frameworks = {run.plan.framework for run in runs}
    framework = frameworks.pop() if len(frameworks) == 1 else None
    default = catalog.framework(str(context.values.get("framework", "megatron"))).name
    base = runs[0].scenario.constants if runs else catalog.fitted().constants(device, default)
    cluster = _cluster(device, context, runs)
    timings = [timing for _, evidence in files for timing in evidence.collectives]
    collectives = links.link_observations(timings, cluster, device, base)
    if not runs and not collectives:
        raise InputError("\n".join([f"nothing is left to learn from for {device.name}", *notes[:3]]))

    factors = links.fit_links(collectives)
    rebased = [seen._replace(base=base.scaled(factors)) for seen in collectives]
    factors = _product(factors, fit_factors([(run.plan, run.scenario.calibrated(factors)) for run in runs], rebased))
    before, after = [run.predicted({}) for run in runs], [run.predicted(factors) for run in runs]
    stalled = sum(outlier.key == "step_time_s" for outlier in _outliers(runs, after))
    timed = sum(bool(_reading(run, "step_time_s")) for run in runs) - stalled
    if timed >= RUNS_THAT_VALIDATE:  # which narrows the margin, so it comes before the verdicts
        runs = [run._replace(scenario=replace(run.scenario, device_validated=True)) for run in runs]
    elif timed:
        notes.append(f"fewer than {RUNS_THAT_VALIDATE} timed runs cannot tell a slow cluster from a slow run")
    factors = _product(factors, verdict_factors(_verdicts(runs, factors), base.scaled(factors)))
    factors = _product(factors, {"margin_share": margin_factor(_verdicts(runs, factors), base.scaled(factors))})
    after = [run.predicted(factors) for run in runs]

    crossed = any(links.crosses_network(timing, cluster) for timing in timings)
    if crossed and base.scaled(factors).network_efficiency > 1:
        rate = cluster.inter_node_gbit_per_gpu
        notes.append(f"the network is faster than {rate:g} Gbit/s a GPU; give its rate with --inter-node-gbit-per-gpu")
    notes += memory_doubts(runs, before, after)
    for name, ratio in DOUBTFUL_RATIOS.items():
        if not 1 / ratio < factors.get(name, 1) < ratio:
            notes.append(f"{name} is {factors[name]:g}; check that each plan is its run's, in seconds and GiB")
    if far := sum(not 0.5 < seen.predict(base.scaled(factors)) / seen.measured < 2 for seen in collectives):
        notes.append(f"{far} of {len(collectives)} collective timings are outliers, over twice or under half the fit's")
    calibration = Calibration(
        device=device.name,
        framework=framework,
        inter_node_gbit_per_gpu=cluster.inter_node_gbit_per_gpu if crossed else None,
        timed_runs=timed,
        fitted_on=tuple(filter(None, (_described(path, evidence, runs) for path, evidence in files))),
        factors=factors,
    )
    errors = _run_errors(runs, before, after) | _collective_errors(collectives, factors)
    return Learnt(calibration, errors, _outliers(runs, after), notes)


def _resolved(given: Any) -> Device:
    named = catalog.cluster_device(given)
    return catalog.device_of(named)


def _device(files: Files, context: Reading) -> Device:
    if given := context.values.get("cluster", {}).get("device"):
        return _resolved(given)
    named: list[str | Device] = [run.cluster.device for _, evidence in files for run in evidence.runs]
    devices = set(map(_resolved, named or [evidence.device for _, evidence in files if evidence.device]))
    if len(devices) > 1:
        names = ", ".join(sorted(device.name for device in devices))
        raise InputError(f"the evidence is from several devices ({names}); choose one with --device")
    if not devices:
        raise InputError("the evidence names no device that is shipped; give --device")
    return devices.pop()


def _on_device(files: Files, device: Device, notes: list[str]) -> Files:
    """A driver's name may stand for a variant, so collectives need only be from the device's family."""
    kept = []
    for path, evidence in files:
        runs = [run for run in evidence.runs if run.cluster.device_name == device.name]
        if others := sorted({run.cluster.device_name for run in evidence.runs} - {device.name}):
            notes.append(f"{path}: left out the runs on {', '.join(others)}, which is not {device.name}")
        timings: list[CollectiveTiming] = evidence.collectives
        if timings and evidence.device not in (None, device.name, device.like):
            akin = device.generation in ("unknown", catalog.device(str(evidence.device)).generation)
            action = "used" if akin else "left out"
            notes.append(f"{path}: {action} collectives timed on {evidence.device}, which is not {device.name}")
            timings = timings if akin else []
        if runs or timings:
            kept.append((path, Evidence(runs, timings)))
    return kept


def _run(path: Path, number: int, plan: Plan, among: int, hook: Hook | None) -> MeasuredRun:
    name = f"{path}, run {number if plan.id is None else plan.id}" if among > 1 else str(path)
    plan = plan.replace(calibration=None, margin_gib=None)
    with naming(name):
        return MeasuredRun(path, name, plan, scenario_of(plan, hook), measured_of(plan))


def _cluster(device: Device, context: Reading, runs: list[MeasuredRun]) -> Cluster:
    """The wiring that the collectives ran on: as given, or else the largest run's, or else the device's usual."""
    largest = max((run.plan.cluster for run in runs), key=lambda cluster: cluster.gpus, default=device)
    given = context.values.get("cluster", {})
    wiring = {key: given.get(key) or getattr(largest, key) for key in WIRING}
    wiring["nvlink_domain"] = wiring["nvlink_domain"] or wiring["gpus_per_node"]
    return Cluster.parse({"device": device, "gpus": 1, **wiring}, "cluster")


def _product(first: Mapping[str, float], second: Mapping[str, float]) -> dict[str, float]:
    """To four digits, in the constants' own order, and without those that stay."""
    factors = {name: first.get(name, 1) * second.get(name, 1) for name in Constants._fields}
    bounded = {name: min(max(factor, 1 / LARGEST_FACTOR), LARGEST_FACTOR) for name, factor in factors.items()}
    return {name: float(f"{factor:.4g}") for name, factor in bounded.items() if abs(factor - 1) > 1e-3}


def _verdicts(runs: list[MeasuredRun], factors: Mapping[str, float]) -> list[Verdict]:
    return [Verdict(run.measured.oom, run.predicted(factors)) for run in runs]


def _reading(run: MeasuredRun, key: str) -> float | None:
    return None if run.measured.oom else getattr(run.measured, key)


def _outliers(runs: list[MeasuredRun], after: list[Prediction]) -> list[Outlier]:
    outliers = []
    for run, predicted in zip(runs, after, strict=True):
        for key, ratio in OUTLIER_RATIOS.items():
            if (value := _reading(run, key)) and abs(math.log(getattr(predicted, key) / value)) > math.log(ratio):
                outliers.append(Outlier(run.name, key, value, getattr(predicted, key)))
        if run.measured.oom == predicted.fits:
            outliers.append(Outlier(run.name, "oom", run.measured.oom, not predicted.fits))
    return outliers


def _error(pairs: Iterable[Iterable[float]]) -> Error:
    before, after = zip(*pairs, strict=True)
    return Error(len(before), mean(before), mean(after))


def _run_errors(runs: list[MeasuredRun], before: list[Prediction], after: list[Prediction]) -> dict[str, Error]:
    rows, errors = list(zip(runs, zip(before, after, strict=True), strict=True)), {}
    for key in OUTLIER_RATIOS:
        if known := [(value, both) for run, both in rows if (value := _reading(run, key))]:
            errors[key] = _error([abs(getattr(p, key) / value - 1) for p in both] for value, both in known)
    if rows:
        errors["oom"] = _error([float(p.fits == run.measured.oom) for p in both] for run, both in rows)
    return errors


def _collective_errors(collectives: list[Observation], factors: Mapping[str, float]) -> dict[str, Error]:
    pairs = [
        [abs(seen.predict(constants) / seen.measured - 1) for constants in (seen.base, seen.base.scaled(factors))]
        for seen in collectives
    ]
    return {"collectives": _error(pairs)} if pairs else {}


def _described(path: Path, evidence: Evidence, runs: list[MeasuredRun]) -> str | None:
    measured = [run.measured for run in runs if run.path == path]
    if not measured and not evidence.collectives:
        return None
    counts = {
        "timed run": sum(bool(m.step_time_s) and not m.oom for m in measured),
        "memory reading": sum(bool(m.peak_allocated_gib or m.peak_reserved_gib) and not m.oom for m in measured),
        "out-of-memory run": sum(m.oom for m in measured),
        "timed collective": len(evidence.collectives),
    }
    if not any(counts.values()):
        counts = {"finished run": len(measured)}
    name = (path.name or path.resolve().name).encode(errors="replace").decode()
    return f"{name}: " + ", ".join(f"{count} {what}{'s' * (count > 1)}" for what, count in counts.items() if count)
