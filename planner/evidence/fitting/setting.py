"""The device and the wiring that a calibration's evidence is from."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from planner import catalog
from planner.evidence.records import Evidence
from planner.inputs.reading import Reading
from planner.plan import Plan
from simulator.errors import InputError
from simulator.spec import Cluster, Device

Files = Sequence[tuple[Path, Evidence]]
WIRING = ("gpus_per_node", "nvlink_domain", "inter_node_gbit_per_gpu", "network")


def device_of(files: Files, context: Reading) -> Device:
    """As given, or else the one that all the evidence names."""
    if given := context.values.get("cluster", {}).get("device"):
        return _resolved(given)
    devices = {_resolved(run.cluster.device) for _, evidence in files for run in (*evidence.runs, *evidence.traced)}
    devices = devices or {_resolved(evidence.device) for _, evidence in files if evidence.device}
    if len(devices) > 1:
        names = ", ".join(sorted(device.name for device in devices))
        raise InputError(f"the evidence is from several devices ({names}); choose one with --device")
    if not devices:
        raise InputError("the evidence names no device that is shipped; give --device")
    return devices.pop()


def on_device(files: Files, device: Device, notes: list[str]) -> Files:
    """The evidence from this device. A driver's name may stand for a variant, so collectives need only be akin."""
    kept = []
    for path, evidence in files:
        if others := sorted({run.cluster.device_name for run in (*evidence.runs, *evidence.traced)} - {device.name}):
            notes.append(f"{path}: left out the runs on {', '.join(others)}, which is not {device.name}")
        own = replace(
            evidence,
            runs=[run for run in evidence.runs if run.cluster.device_name == device.name],
            traced=[run for run in evidence.traced if run.cluster.device_name == device.name],
        )
        if own.collectives and own.device not in (None, device.name, device.like):
            is_akin = device.generation in ("unknown", catalog.device(str(own.device)).generation)
            action = "used" if is_akin else "left out"
            notes.append(f"{path}: {action} collectives timed on {own.device}, which is not {device.name}")
            if not is_akin:
                own.collectives = []
        if not own.is_empty:
            kept.append((path, own))
    return kept


def cluster_of(device: Device, context: Reading, runs: Sequence[Plan]) -> Cluster:
    """The wiring that the collectives ran on: as given, or else the largest run's, or else the device's usual."""
    largest = max((run.cluster for run in runs), key=lambda cluster: cluster.gpus, default=device)
    given = context.values.get("cluster", {})
    wiring = {key: given.get(key) or getattr(largest, key, None) for key in WIRING}
    wiring["nvlink_domain"] = wiring["nvlink_domain"] or wiring["gpus_per_node"]
    return Cluster.parse({"device": device, "gpus": 1, **wiring}, "cluster")


def _resolved(given: object) -> Device:
    return catalog.device_of(catalog.cluster_device(given))
