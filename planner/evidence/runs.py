"""Joins what a file says of a run with what the user gave, into one complete and measured plan."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, TypeVar

from pydantic import Field

from planner import catalog
from planner.loading import SECTIONS, complete
from planner.plan import Plan
from planner.readers.reading import Reading
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.soundness import settle
from simulator.spec import GIB, Record
from simulator.spec.record import Gib, Positive

T = TypeVar("T")
WARM_UP_STEPS = 2  # the first builds kernels and communicators; the second, the optimizer's state
OUT_OF_MEMORY = re.compile(r"(?:CUDA|HIP|NPU|XPU) out of memory|torch\.(?:\w+\.)?OutOfMemoryError")

# Drivers' names for the shipped devices, the more particular first.
_DRIVER_NAMES = {
    r"A100.*PCIE": "a100-pcie-80gb",
    r"A100.*40 ?GB|A100-PG509-200": "a100-sxm-40gb",
    r"A100": "a100-sxm-80gb",
    r"H100.*PCIE": "h100-pcie",
    r"H100.*NVL": "h100-nvl",
    r"H100.*9[46] ?GB": "h100-94gb",
    r"H100": "h100-sxm",
    r"RTX 4090": "rtx-4090",
    r"MI250": "mi250x",
    r"(?:ASCEND ?)?910B\d?": "ascend-910b",
}


class Measured(Record):
    oom: bool | None = None
    step_time_s: Positive | None = None
    peak_allocated_gib: Annotated[Gib, Field(gt=0)] | None = None
    peak_reserved_gib: Annotated[Gib, Field(gt=0)] | None = None


def shipped_device(driver_name: str, memory_bytes: float | None = None) -> str | None:
    """The shipped device that a driver calls `driver_name`, unless that one has another amount of memory."""
    patterns = _DRIVER_NAMES | {name.upper(): name for name in catalog.names("devices")}
    name = next(
        (name for word, name in patterns.items() if re.search(rf"\b(?:{word})(?!\d)", driver_name.upper())), None
    )
    if not memory_bytes and (size := re.search(r"\b(\d{2,3}) ?GB\b", driver_name)) and "GH200" not in driver_name:
        memory_bytes = int(size[1]) * GIB
    if name and memory_bytes and abs(memory_bytes / GIB / catalog.device(name).memory_gib - 1) > 0.12:
        return None
    return name


def after_warm_up(readings: list[T], *, from_start: bool) -> list[T]:
    """A short log gives up only its first reading, and an excerpt from the middle of a run none."""
    return readings[WARM_UP_STEPS:] or readings[from_start:]


def measured_plan(found: Reading, context: Reading, measured: Mapping[str, Any], device: str | None = None) -> Plan:
    return with_measured(run_plan(found, context, device), measured)


def with_measured(plan: Plan, measured: Mapping[str, Any]) -> Plan:
    return plan.replace(measured=Measured.parse(measured, "measured").to_dict())


def run_plan(found: Reading, context: Reading, device: str | None = None) -> Plan:
    """The file's values stand; the context fills the gaps. `device` is the last resort for the device."""
    reading = _overlay(found, context)
    if found.refine:
        reading = _overlay(found.refine(reading.values), context)
    values = reading.values
    if device:
        values["cluster"].setdefault("device", device)
    missing = {
        "the model (--model)": "model" not in values,
        "the device (--device)": "device" not in values["cluster"],
        "the number of devices (--gpus)": "gpus" not in values["cluster"] and "dp" not in values["strategy"],
        "the sequence length (--seq-len)": "seq_len" not in values["job"],
        "the global batch (--global-batch)": "global_batch" not in values["job"] and not reading.micro_batches,
        "the strategy (--tp, --pp, --micro-batch and so on)": not values["strategy"],
    }
    if any(missing.values()):
        names = ", ".join(name for name, absent in missing.items() if absent)
        raise InputError(f"it does not give {names}; add these flags, or the run's config with --plan")
    plan = complete(reading)
    settle(scenario_of(plan.replace(hook=None)), plan.chosen)
    return plan


def _overlay(found: Reading, context: Reading) -> Reading:
    given = {key: value for key, value in context.values.items() if key not in ("id", "measured", "meta", "assumed")}
    values = given | found.values
    for name in SECTIONS:
        own = {key: value for key, value in found.values.get(name, {}).items() if value is not None}
        other = dict(given.get(name, {}))
        if any(str(other.get(key, 1)) != str(own[key]) for key in own.keys() & {"pp", "vpp"}):
            for key in ("layers_per_stage", "encoder_layers_per_stage", "schedule"):  # they are another pipeline's
                other.pop(key, None)
        values[name] = other | own
    if "gpus" in found.values.get("cluster", {}) and "dp" not in found.values.get("strategy", {}):
        values["strategy"].pop("dp", None)
    if set(given.get("model", ())) == {"vocab"}:  # --vocab alone is no model, and only fills that gap
        vocab = given.pop("model")
        del values["model"]
        if "model" in found.values:
            values["model"] = vocab | found.values["model"]
            found = replace(found, unknown={key: why for key, why in found.unknown.items() if key != "model.vocab"})
    elif "model" in given and any(key.startswith("model") for key in found.unknown):
        values["model"] = given["model"]

    def is_open(key: str, others: Mapping[str, Any]) -> bool:
        section, _, name = key.partition(".")
        return section not in others or (section in SECTIONS and name not in others[section])

    unknown = {key: why for key, why in context.unknown.items() if is_open(key, found.values)}
    unknown |= {key: why for key, why in found.unknown.items() if is_open(key, given)}
    return Reading(values, list(found.notes), unknown, found.micro_batches or context.micro_batches)
