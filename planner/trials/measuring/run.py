"""One measurement of this machine, from its timings to a calibration."""

import os
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from planner import catalog
from planner.evidence.drivers import shipped_device
from planner.evidence.learning import Learnt, learn
from planner.evidence.records import Evidence
from planner.inputs.loading import Input, complete, gather
from planner.inputs.reading import Reading
from planner.plan import Calibration, Plan
from planner.scenarios import scenario_of
from planner.trials.measuring import figures
from planner.trials.measuring.device_file import DeviceFile
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec import GIB, Device

if TYPE_CHECKING:
    from planner.trials.measuring.machine import Machine

GPU_SECONDS = 120
CPU_SECONDS = 3
LONGEST_SECONDS = 3600
GPU_MODEL = "llama3-8b"  # whose shapes are timed if the user names no model
CPU_MODEL = "gpt2"
LARGEST_CONTEXT_GIB = 3  # more than this is another process's memory
LINK_FACTORS = ("link_efficiency", "pcie_share")


class MeasuredMachine(NamedTuple):
    learnt: Learnt
    new_device: Device | None  # for a device that is not shipped; the calibration goes with it
    changed_keys: tuple[str, ...]  # of that device, by the timing of its links


def measure(
    inputs: Sequence[Input],
    settings: Mapping[str, Any],
    device_file: DeviceFile,
    *,
    seconds: float | None = None,
    hook: Hook | None = None,
) -> MeasuredMachine | None:
    """Under torchrun every rank must call this, and only the first gets the result.

    `inputs` name the model whose shapes are timed. `seconds` is about how long the kernels run in all.
    """
    if seconds is not None and not 0 < seconds <= LONGEST_SECONDS:
        raise InputError(f"--seconds should be above 0 and at most {LONGEST_SECONDS}, not {seconds}")
    given = gather(list(inputs), settings)
    if not find_spec("torch"):
        raise InputError("measuring needs PyTorch: pip install 'parallel-planner[torch]'")
    try:
        return _measure(given, settings, device_file, seconds, hook)
    except RuntimeError as error:  # torch's errors, out of memory and a lost peer among them
        raise InputError(f"PyTorch could not run the measurement: {error}") from None


def _measure(
    given: Reading, settings: Mapping[str, Any], device_file: DeviceFile, seconds: float | None, hook: Hook | None
) -> MeasuredMachine | None:
    from planner.trials.measuring import collectives, kernels
    from planner.trials.measuring.machine import Machine

    machine = Machine()
    seconds = seconds or (GPU_SECONDS if machine.is_gpu else CPU_SECONDS)
    notes = [] if machine.is_gpu else ["PyTorch sees no GPU, so the CPU was measured, in 32 bits"]
    device = _known_device(machine, given, notes)
    is_new = device is None
    earlier = given.values["calibration"] if settings.get("calibration") else None
    name = device.name if device else figures.device_name(machine)
    if earlier and not earlier.is_for(name):
        raise InputError(
            f"the calibration to add to is for {earlier.device}, and this device is {name}; "
            "give its device with --device, or leave the calibration out"
        )
    device = device or device_file.read(name)
    if earlier and device is None:
        raise InputError(
            f"the calibration's factors are relative to its device file, and there is no {device_file.source}; "
            "give that file with --device"
        )
    plan = _plan(given, machine, device or catalog.device("a100"))  # so that a bad input is refused before the wait
    context_gib = machine.context_gib()
    peaks = kernels.probe(machine, seconds)
    device = device or figures.new_device(machine, peaks, plan.framework)
    plan = _plan(given, machine, device)
    evidence = Evidence(kernels=kernels.time_kernels(machine, plan, hook, peaks, seconds, notes))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        evidence.collectives = collectives.time_collectives(machine)
    else:
        notes.append("no link was timed; for that, run `torchrun --nproc-per-node gpu -m planner measure ...`")
    if int(os.environ.get("RANK", 0)) > 0:
        return None
    changed_keys: tuple[str, ...] = ()
    if is_new and figures.has_assumed_link(device) and not _rests_on_link(earlier):
        linked = figures.with_links(device, evidence.collectives, plan)
        changed_keys = tuple(key for key, value in linked if value != getattr(device, key))
        device = linked
        plan = _plan(given, machine, device)

    start = _with_memory(earlier or Calibration(device=device.name), plan, machine, context_gib, notes)
    wiring = plan.cluster.to_dict() | {"device": device}
    learnt = learn(
        [(Path(machine.name.replace("/", " ")), evidence)],
        Reading({"framework": plan.framework, "cluster": wiring}),
        hook,
        start,
    )
    learnt.notes[:0] = notes
    return MeasuredMachine(learnt, device if is_new else None, changed_keys)


def _rests_on_link(calibration: Calibration | None) -> bool:
    """Whether it was fitted to the device's link rate, which must then stay. A kept run has its own copy of it."""
    if calibration is None:
        return False
    return bool(calibration.jobs) or any(name in calibration.factors for name in LINK_FACTORS)


def _known_device(machine: "Machine", given: Reading, notes: list[str]) -> Device | None:
    found = shipped_device(machine.name, machine.memory_gib * GIB)
    named = given.values.get("cluster", {}).get("device")
    if named is None:
        return catalog.device(found) if found else None
    device = catalog.device_of(catalog.cluster_device(named))
    if device.name in catalog.names("devices") and device.name != found:
        notes.append(f"the driver calls this device {machine.name}; check that it is the input's {device.name}")
    return device


def _plan(given: Reading, machine: "Machine", device: Device) -> Plan:
    inputs: list[Input] = [] if "model" in given.values else [GPU_MODEL if machine.is_gpu else CPU_MODEL]
    reading = gather([*inputs, given.values] if given.values else inputs, {"device": device})
    return complete(reading, needs_strategy=False)


def _with_memory(
    start: Calibration, plan: Plan, machine: "Machine", context_gib: float, notes: list[str]
) -> Calibration:
    """The capacity and the context are read, and need no fit."""
    line = f"{machine.name}: {machine.memory_gib:.2f} GiB of memory"
    factors = dict(start.factors)
    if context_gib > LARGEST_CONTEXT_GIB:
        notes.append(f"{context_gib:.1f} GiB were in use before the start; measure again with the device to yourself")
    else:
        factors["context_gib"] = (
            context_gib / scenario_of(plan.replace(calibration=None, hook=None)).constants.context_gib
        )
        line += f", of which a process holds {context_gib:.2f} before its first tensor"
    return start.replace(memory_gib=round(machine.memory_gib, 2), factors=factors, fitted_on=(*start.fitted_on, line))
