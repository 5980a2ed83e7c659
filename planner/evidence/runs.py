"""Joins what a file says of a run with what the user gave, into one complete and measured plan."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, TypeVar

from planner.evidence.records import WARM_UP_STEPS
from planner.inputs.loading import complete
from planner.inputs.reading import Reading
from planner.plan import SECTIONS, Measured, Plan
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.soundness import checked_strategy

T = TypeVar("T")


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
        raise InputError(f"it does not give {names}; add these flags, or the run's config (for calibrate, with --plan)")
    plan = complete(reading)
    checked_strategy(scenario_of(plan.replace(hook=None)), plan.chosen)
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
    micro_batches = found.micro_batches or context.micro_batches
    return Reading(values, list(found.notes), unknown, micro_batches, doubts=list(found.doubts))
