"""The figures of a device that is not shipped: those at which the simulator, with no factors, gives what was timed."""

import math
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from planner import catalog
from planner.evidence.observations import collective_s
from planner.evidence.records import CollectiveTiming
from planner.plan import Plan
from simulator.hardware.host import FASTEST_PCIE_GB_PER_S
from simulator.hardware.kernels import matmul_rate, matmul_s, memory_rate, sustained_share
from simulator.spec import Device

if TYPE_CHECKING:
    from planner.trials.measuring.kernels import Peaks
    from planner.trials.measuring.machine import Machine

PCIE_GB_PER_S = 32  # assumed between the devices of an unknown kind, until torchrun has timed them
MOST_LATENCY_SHARE = 0.9  # of a timing, so that one below the simulator's latency still gives a rate


def device_name(machine: "Machine") -> str:
    return "measured-" + re.sub(r"[^a-z0-9]+", "-", machine.name.lower()).strip("-")


def new_device(machine: "Machine", peaks: "Peaks", framework: str) -> Device:
    unit = Device(
        name=device_name(machine),
        bf16_tflops=1,
        has_bf16=machine.has_bf16,
        memory_gib=round(machine.memory_gib, 2),
        memory_gb_per_s=1,
        compute_units=machine.compute_units,
        link_gb_per_s=PCIE_GB_PER_S,
        topology="pcie",
        gpus_per_node=machine.devices,
    )
    constants = catalog.fitted().constants(unit, framework)
    shape = (peaks.square_width, peaks.square_width, peaks.square_width, 1)

    def square_s(tflops: float) -> float:
        rate = tflops * matmul_rate(unit, constants) * sustained_share(unit, constants)
        return matmul_s(unit, constants, shape, rate, moved_bytes=0)

    def copy_s(gb_per_s: float) -> float:
        return peaks.copy_bytes / (gb_per_s * memory_rate(unit, constants))

    return unit.replace(bf16_tflops=_rate(square_s, peaks.square_s), memory_gb_per_s=_rate(copy_s, peaks.copy_s))


def has_assumed_link(device: Device) -> bool:
    return device.topology == "pcie" and device.link_gb_per_s == PCIE_GB_PER_S


def with_links(device: Device, timings: Sequence[CollectiveTiming], plan: Plan) -> Device:
    """From the largest all-gather within a node."""
    gathers = [timing for timing in timings if timing.kind == "all_gather" and timing.nodes == 1]
    if not gathers:
        return device
    largest = max(gathers, key=lambda timing: timing.size_bytes)
    device = device.replace(gpus_per_node=max(device.gpus_per_node, largest.ranks))
    constants = catalog.fitted().constants(device, plan.framework)
    node = plan.cluster.replace(gpus_per_node=largest.ranks, nvlink_domain=largest.ranks)

    def wired(topology: str) -> Device:
        def gather_s(gb_per_s: float) -> float:
            tried = device.replace(link_gb_per_s=gb_per_s, topology=topology)
            return collective_s(node, tried, *largest.group, largest.size_bytes, constants)

        return device.replace(link_gb_per_s=_rate(gather_s, largest.time_s), topology=topology)

    switched = wired("switched")
    return switched if switched.link_gb_per_s > FASTEST_PCIE_GB_PER_S else wired("pcie")


def _rate(predict_s: Callable[[float], float], measured_s: float) -> float:
    """The rate, to four digits, at which a latency plus work / rate takes the measured time."""
    latency_s = predict_s(math.inf)
    work = predict_s(1) - latency_s
    busy_s = measured_s - min(latency_s, MOST_LATENCY_SHARE * measured_s)
    return float(f"{work / busy_s:.4g}")
