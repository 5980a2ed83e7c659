"""One measurement of this machine, from its timings to a calibration."""

import os
import re
from collections.abc import Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from planner import catalog
from planner.evidence.drivers import shipped_device
from planner.evidence.learning import Learnt, learn
from planner.evidence.records import CollectiveTiming, Evidence
from planner.inputs.loading import Input, complete, gather
from planner.inputs.reading import Reading
from planner.plan import Calibration, Plan
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.hardware.host import FASTEST_PCIE_GB_PER_S
from simulator.hardware.kernels import matmul_rate, memory_rate, sustained_share
from simulator.layers.hook import Hook
from simulator.spec import GIB, Device

if TYPE_CHECKING:
    from planner.trials.measuring.kernels import Peaks
    from planner.trials.measuring.machine import Machine

GPU_SECONDS = 120
CPU_SECONDS = 3
LONGEST_SECONDS = 3600
GPU_MODEL = "llama3-8b"  # whose shapes are timed if the user names no model
CPU_MODEL = "gpt2"
PCIE_GB_PER_S = 32  # assumed between the devices of an unknown kind, until torchrun has timed them
LARGEST_CONTEXT_GIB = 3  # more than this is another process's memory


class MeasuredMachine(NamedTuple):
    learnt: Learnt
    new_device: Device | None  # for a device that is not shipped; the calibration goes with it


def measure(
    inputs: Sequence[Input], settings: Mapping[str, Any], *, seconds: float | None = None, hook: Hook | None = None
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
        return _measure(given, settings, seconds, hook)
    except RuntimeError as error:  # torch's errors, out of memory and a lost peer among them
        raise InputError(f"PyTorch could not run the measurement: {error}") from None


def _measure(
    given: Reading, settings: Mapping[str, Any], seconds: float | None, hook: Hook | None
) -> MeasuredMachine | None:
    from planner.trials.measuring import collectives, kernels
    from planner.trials.measuring.machine import Machine

    machine = Machine()
    seconds = seconds or (GPU_SECONDS if machine.is_gpu else CPU_SECONDS)
    notes = [] if machine.is_gpu else ["PyTorch sees no GPU, so the CPU was measured, in 32 bits"]
    device = _known_device(machine, given, notes)
    is_new = device is None
    _plan(given, machine, device or catalog.device("a100"))  # so that a bad input is refused before the wait
    context_gib = machine.context_gib()
    peaks = kernels.probe(machine, seconds)
    device = device or _new_device(machine, peaks)
    plan = _plan(given, machine, device)
    evidence = Evidence(kernels=kernels.time_kernels(machine, plan, hook, peaks, seconds, notes))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        evidence.collectives = collectives.time_collectives(machine)
    else:
        notes.append("no link was timed; for that, run `torchrun --nproc-per-node gpu -m planner measure ...`")
    if int(os.environ.get("RANK", 0)) > 0:
        return None
    if is_new:
        device = _with_links(device, evidence.collectives, plan.framework)
        plan = _plan(given, machine, device)

    earlier = plan.calibration if settings.get("calibration") else None
    start = _with_memory(earlier or Calibration(device=device.name), plan, machine, context_gib, notes)
    wiring = plan.cluster.to_dict() | {"device": device}
    learnt = learn(
        [(Path(machine.name.replace("/", " ")), evidence)],
        Reading({"framework": plan.framework, "cluster": wiring}),
        hook,
        start,
    )
    learnt.notes[:0] = notes
    return MeasuredMachine(learnt, device if is_new else None)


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


def _new_device(machine: "Machine", peaks: "Peaks") -> Device:
    """Its peak rates are those at which the shipped efficiencies give what was measured."""
    name = re.sub(r"[^a-z0-9]+", "-", machine.name.lower()).strip("-")
    unit = Device(
        name=f"measured-{name}",
        bf16_tflops=1,
        has_bf16=machine.has_bf16,
        memory_gib=round(machine.memory_gib, 2),
        memory_gb_per_s=1,
        compute_units=machine.compute_units,
        link_gb_per_s=PCIE_GB_PER_S,
        topology="pcie",
        gpus_per_node=machine.devices,
    )
    constants = catalog.fitted().constants(unit, "megatron")
    tflops = peaks.flops_per_s / (matmul_rate(unit, constants) * sustained_share(unit, constants))
    gb_per_s = peaks.copy_bytes / peaks.copy_s / memory_rate(unit, constants)
    return unit.replace(bf16_tflops=_rounded(tflops), memory_gb_per_s=_rounded(gb_per_s))


def _with_links(device: Device, timings: Sequence[CollectiveTiming], framework: str) -> Device:
    gathers = [timing for timing in timings if timing.kind == "all_gather" and timing.nodes == 1]
    if not gathers:
        return device
    largest = max(gathers, key=lambda timing: timing.size_bytes)
    bus_gb_per_s = largest.size_bytes * (1 - 1 / largest.ranks) / largest.time_s / 1e9
    link_gb_per_s = _rounded(bus_gb_per_s / catalog.fitted().constants(device, framework).link_efficiency)
    topology = "switched" if link_gb_per_s > FASTEST_PCIE_GB_PER_S else "pcie"
    return device.replace(link_gb_per_s=link_gb_per_s, topology=topology)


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


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")
