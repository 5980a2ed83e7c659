"""From files, names and overrides to one complete plan."""

import marshal
import math
import os
from collections.abc import Mapping, Sequence
from functools import lru_cache
from os import PathLike
from pathlib import Path
from typing import Any

from planner import catalog
from planner.files import naming, read_data
from planner.inputs import formats, native
from planner.inputs.caller import SETTINGS as CALLER_SETTINGS
from planner.inputs.caller import Caller, LeftToCaller, ask_caller
from planner.inputs.defaults import (
    ALL_TARGETS,
    DEFAULT_SEQ_LEN,
    ample_gpus,
    usual_adapters,
    usual_batch,
    usual_kernels,
    usual_micro_batch,
)
from planner.inputs.framework_choice import chosen_framework
from planner.inputs.huggingface.quantised import with_stored_type
from planner.inputs.merging import merge, with_model_changes
from planner.inputs.reading import Reading
from planner.plan import SECTION_OF, SECTIONS, Calibration, Plan
from searchspaces.rules import rules_of, without_idle_overlaps
from simulator.arithmetic import ceil_div
from simulator.errors import InputError
from simulator.scenario import Scenario
from simulator.spec import Model, Record, Strategy
from simulator.spec.record import Ranks, Size, suggest

Input = str | PathLike[str] | Mapping[str, Any] | Plan
MOST_LISTED_UNKNOWNS = 3  # past this, those that a script's caller would settle share one sentence


class _Sizes(Record):
    """The given sizes that missing ones are derived from."""

    gpus: Ranks | None = None
    gpus_per_node: Ranks | None = None
    seq_len: Size | None = None


def gather(inputs: Input | Sequence[Input], overrides: Mapping[str, Any]) -> Reading:
    """Merge the inputs in order, then the overrides, which are named as the command line's flags."""
    caller = Caller.of(overrides)
    overrides = {key: value for key, value in overrides.items() if key not in CALLER_SETTINGS}
    readings = [_read(given, caller) for given in (inputs if isinstance(inputs, list | tuple) else [inputs])]
    readings += _override_readings({key: value for key, value in overrides.items() if value is not None})
    merged = merge(readings)
    if any(reading.refine for reading in readings):
        given = with_model_changes(merged).values
        readings = [reading.refine(given) if reading.refine else reading for reading in readings]
        merged = merge(readings)
    merged = with_model_changes(merged)
    if overrides.get("base_weights") is None:
        merged = with_stored_type(merged)
    if "measured" in merged.values:
        from planner.inputs.outdated import drop_outdated_measurement

        drop_outdated_measurement(merged, readings, complete)
    return merged


def _read(given: Any, caller: Caller | None = None) -> Reading:
    if isinstance(given, Plan):
        given = given.to_dict()
    if not isinstance(given, str | PathLike | Mapping):
        raise InputError(f"expected a name, a path, a mapping or a Plan, not a {type(given).__name__}")
    reading = native.read_mapping(given) if isinstance(given, Mapping) else formats.read(os.fspath(given), caller)
    _check_sections(reading.values)
    beside = Path() if isinstance(given, Mapping) else Path(given).parent
    reading.values = _with_device_beside(reading.values, beside)
    if isinstance(name := reading.values.get("model"), str):
        named = formats.read(beside / name if (beside / name).exists() else name)
        reading.values["model"] = named.values.get("model")
        if not isinstance(reading.values["model"], Mapping):
            raise InputError(f"model: {name!r} holds no model's shape")
        reading.notes += _model_of(named).notes
        reading.unknown |= _model_of(named).unknown
        reading.quantisation = named.quantisation
    return reading


def _check_sections(values: Mapping[str, Any]) -> None:
    for section in (*SECTIONS, "model"):
        for key in keys if isinstance(keys := values.get(section), Mapping) else ():
            if SECTION_OF.get(key, section) != section and key not in Model.model_fields:
                raise InputError(f"{section}.{key} belongs in the `{SECTION_OF[key]}` section")


def _with_device_beside(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A device file that a plan names is looked for in the plan's folder, and only then in the working one."""
    cluster = values.get("cluster")
    if isinstance(cluster, Mapping) and catalog.is_device_file(name := cluster.get("device", "")):
        cluster = {**cluster, "device": str(folder / name) if os.path.isfile(folder / name) else name}
        return {**values, "cluster": cluster}
    return dict(values)


def with_files_beside(record: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """One of a file's many records, with the device and model files that it names found in that file's folder."""
    values = _with_device_beside(record, folder)
    if isinstance(name := values.get("model"), str) and os.path.isfile(folder / name):
        values["model"] = str(folder / name)
    return values


def _model_of(reading: Reading) -> Reading:
    """Only the model of a file. A launcher's notes are about a run that is not being read."""
    unknown = {key: why for key, why in reading.unknown.items() if key.partition(".")[0] == "model"}
    notes = [] if "strategy" in reading.values else reading.notes
    return Reading({"model": reading.values["model"]}, notes, unknown, quantisation=reading.quantisation)


def _override_readings(overrides: Mapping[str, Any]) -> list[Reading]:
    """Their order must not matter. So a section's keys come together, and after whatever could outdate them."""
    others = sorted(key for key in overrides if key not in SECTION_OF)  # this puts `model` before `vocab`
    readings = [_override(key, overrides[key]) for key in others]
    for section in SECTIONS:
        if values := {key: value for key, value in overrides.items() if SECTION_OF.get(key) == section}:
            readings.append(Reading({section: values}))
    return readings


def _override(key: str, value: Any) -> Reading:
    if key == "vocab":  # launchers leave it to the tokenizer
        return Reading({"model": {key: value}})
    if key == "model":
        named = _read({"model": value} if isinstance(value, Mapping) else value)
        if "model" not in named.values:
            raise InputError(f"{value} holds no model's shape")
        return _model_of(named)
    if key == "calibration" and isinstance(value, str | PathLike):
        data = read_data(Path(value))
        with naming(value):
            value = Calibration.parse(data)
    others = ("framework", "framework_version", "margin_gib", "calibration")
    if key not in others:
        raise InputError(f"unknown setting {key!r}; {suggest(key, [*SECTION_OF, *others, 'model', 'vocab'])}")
    return Reading({key: value})


def derived_keys(reading: Reading) -> list[str]:
    """The sizes that the input leaves out, so that they change with the degrees."""
    return [key for key in ("gpus", "global_batch") if key not in reading.values.get(SECTION_OF[key], {})]


def read_model(reading: Reading) -> Model:
    _refuse(_lacking(reading, ("model",)))
    values = reading.values["model"]
    try:
        return _parsed_model(marshal.dumps(values))
    except ValueError:  # it holds more than plain data
        return Model.parse(values, "model")


@lru_cache(maxsize=256)
def _parsed_model(marshalled: bytes) -> Model:
    """A file of runs repeats a few models many times. As a key, their bytes tell 1 from 1.0 and from true."""
    return Model.parse(marshal.loads(marshalled), "model")


def _lacking(reading: Reading, sections: Sequence[str]) -> list[str]:
    """A sentence for each cause that leaves values unknown, with the way to supply them."""
    unknown = {key: why for key, why in reading.unknown.items() if key.partition(".")[0] in sections}
    from_caller = {key: why for key, why in unknown.items() if isinstance(why, LeftToCaller)}
    lines = []
    listed = unknown
    if len(from_caller) > MOST_LISTED_UNKNOWNS:
        sources, flags = ask_caller(from_caller.values())
        lines.append(f"{len(from_caller)} values are unknown, as they come from {sources}: give {flags}")
        listed = {key: why for key, why in unknown.items() if key not in from_caller}
    causes: dict[tuple[bool, str], list[str]] = {}
    for key, why in listed.items():
        causes.setdefault((key.partition(".")[0] == "model", why), []).append(key)
    if "model" not in reading.values and not any(key.partition(".")[0] == "model" for key in unknown):
        lines.append("the input holds no model's shape; give --model with a preset or a config.json")
    for (of_model, why), keys in causes.items():
        names = [key.rpartition(".")[2] for key in keys]
        cure = ", ".join("--" + name.replace("_", "-") for name in names)
        if keys == ["model.vocab"]:
            cure += ", or --model with a preset or a config.json"
        elif of_model:
            cure = "--model with a preset or a config.json"
            if keys != ["model"]:
                cure += f", or add a YAML file that sets {', '.join(names)} as a further input"
        if isinstance(why, LeftToCaller):
            cure += f", or {ask_caller([why])[1]}"
        lines.append(f"{', '.join(keys)} {'is' if len(keys) == 1 else 'are'} unknown ({why}): give {cure}")
    return lines


def _refuse(lines: list[str]) -> None:
    if lines:
        raise InputError("\n".join(lines))


def _without_unknown_strategy(reading: Reading) -> Reading:
    if not (lacking := [key for key in reading.unknown if key.startswith("strategy.")]):
        return reading
    unknown = {key: why for key, why in reading.unknown.items() if key not in lacking}
    if reading.micro_batches and "global_batch" not in reading.values.get("job", {}):
        unknown["job.global_batch"] = "it follows from a strategy that is not known"
    note = f"the input's strategy is left out: {lacking[0]} is unknown ({reading.unknown[lacking[0]]})"
    values = {key: value for key, value in reading.values.items() if key != "strategy"}
    return Reading(values, [*reading.notes, note], unknown, doubts=reading.doubts)


def _with_frameworks_defaults(strategy: Strategy, framework: str) -> Strategy:
    """Where the input is silent and the framework lacks our default, it gets one that it has."""
    rules = rules_of(framework)
    if "zero" not in strategy.model_fields_set and strategy.zero not in rules.zeros:
        strategy = strategy.replace(zero=rules.zeros[-1])
    if "cp_mode" not in strategy.model_fields_set and strategy.cp > 1 and strategy.cp_mode not in rules.cp_modes:
        strategy = strategy.replace(cp_mode=rules.cp_modes[0])
    return strategy


def complete(reading: Reading, needs_strategy: bool = True) -> Plan:
    """Fill in what the input left open, and list it under `assumed`.

    Without `needs_strategy`, a strategy with unknown values is dropped with a note instead of being refused.
    """
    if not needs_strategy:
        reading = _without_unknown_strategy(reading)
    lacking = _lacking(reading, ("model", *SECTIONS))
    if "device" not in reading.values.get("cluster", {}) and "cluster.device" not in reading.unknown:
        lacking.append("no device is named; give --device, such as --device a100 (`planner presets` lists them)")
    _refuse(lacking)
    model = read_model(reading)
    values = {**reading.values, "model": model}
    cluster = dict(values.get("cluster", {}))
    job = dict(values.get("job", {}))
    if job.get("lora_targets") == ALL_TARGETS:
        del job["lora_targets"]
    cluster["device"] = named = catalog.cluster_device(cluster["device"])
    device = catalog.device_of(named)
    sizes = _Sizes.parse({key: (job | cluster).get(key) for key in _Sizes.model_fields})
    strategy = Strategy.parse(values["strategy"], "strategy") if values.get("strategy") else None
    assumed = list(values.get("assumed", ()))

    def default(section: dict[str, Any], key: str, value: Any) -> Any:
        if key not in section:
            section[key] = value
            assumed.append(f"{SECTION_OF[key]}.{key}")
        return value

    per_node = sizes.gpus_per_node or default(cluster, "gpus_per_node", device.gpus_per_node)
    default(cluster, "nvlink_domain", device.nvlink_domain or per_node)
    default(cluster, "inter_node_gbit_per_gpu", device.inter_node_gbit_per_gpu)
    if strategy and "dp" in strategy.model_fields_set:
        gpus = sizes.gpus or cluster.setdefault("gpus", strategy.gpus)
    else:
        unit = math.lcm(strategy.gpus, strategy.ep * strategy.etp * strategy.pp) if strategy else 1
        gpus = sizes.gpus or default(cluster, "gpus", ceil_div(ample_gpus(model, job, device, per_node), unit) * unit)
        strategy = strategy and strategy.replace(dp=max(1, gpus // strategy.gpus))
    seq_len = sizes.seq_len or default(job, "seq_len", min(DEFAULT_SEQ_LEN, model.learned_positions or DEFAULT_SEQ_LEN))
    framework, version_notes = chosen_framework(values)
    if strategy:
        strategy = _with_frameworks_defaults(strategy, framework.name)
    if strategy and "micro_batch" not in strategy.model_fields_set and usual_micro_batch(job) > 1:
        strategy = strategy.replace(micro_batch=usual_micro_batch(job))
    if strategy and reading.micro_batches:
        job.setdefault("global_batch", reading.micro_batches * strategy.dp * strategy.micro_batch)
    default(job, "global_batch", usual_batch(job, seq_len, gpus, strategy, framework.name))
    if "framework_version" not in values and catalog.assumes_when_unstated(framework.name):
        assumed.append("framework_version")
    for key, value in (usual_kernels(job, device, framework) | usual_adapters(job, model, framework)).items():
        default(job, key, value)
    values |= {"cluster": cluster, "job": job, "strategy": strategy, "framework_version": framework.version}
    values |= {"assumed": list(dict.fromkeys(assumed)), "notes": [*reading.notes, *version_notes]}
    plan = Plan.parse({**values, "doubts": reading.doubts or None})
    if plan.strategy:
        scenario = Scenario(plan.model, plan.job, plan.cluster, device, framework)
        plan = plan.replace(strategy=without_idle_overlaps(scenario, plan.strategy, plan.strategy.model_fields_set))
    return plan
