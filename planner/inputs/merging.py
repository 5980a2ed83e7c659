"""Several readings become one. A later value replaces an earlier one, and any value supplies an unknown one."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from planner.inputs.reading import Reading
from simulator.errors import InputError
from simulator.spec import Model

_SHAPE = [name for name, field in Model.model_fields.items() if field.is_required()]


def merge(readings: Iterable[Reading]) -> Reading:
    merged = Reading({})
    for new in readings:
        for name, value in new.values.items():
            if name == "model":
                _merge_model(merged, value, new.unknown)
                if all(key in value for key in _SHAPE):
                    merged.quantisation = new.quantisation
            elif name in ("cluster", "job", "strategy"):
                _merge_section(merged, name, {key: item for key, item in value.items() if item is not None})
            else:
                merged.values[name] = value
        merged.unknown |= {key: why for key, why in new.unknown.items() if not _holds(merged, key)}
        merged.notes += [note for note in dict.fromkeys(new.notes) if note not in merged.notes]
        merged.doubts += [name for name in new.doubts if name not in merged.doubts]
        merged.model_changes |= new.model_changes
        if new.micro_batches:
            merged.micro_batches = new.micro_batches
    return merged


def amended(reading: Reading, extra: Reading) -> Reading:
    """One file's reading with more laid over it, also when it is read again."""
    refine = reading.refine
    return replace(merge([reading, extra]), refine=refine and (lambda given: merge([refine(given), extra])))


def with_model_changes(reading: Reading) -> Reading:
    """The merged inputs, with the sizes that a file changes laid over the model, whichever input gave that."""
    if not isinstance(reading.values.get("model"), Mapping):
        return reading
    model = dict(reading.values["model"])
    changed = []
    for key, size in reading.model_changes.items():
        section, _, name = key.rpartition(".")
        if section and not isinstance(model.get(section), Mapping):
            continue
        old = (model[section] if section else model).get(name) or 0
        if section:
            model[section] = {**model[section], name: size}
        else:
            model[name] = size
        if old != size and (old or name == "mtp_layers"):  # other sizes that are absent have defaults
            changed.append(f"{key} {size} for {old}")
    notes = [f"the file's own settings change the model: {', '.join(changed)}"] if changed else []
    return replace(reading, values={**reading.values, "model": model}, notes=[*reading.notes, *notes])


def _holds(reading: Reading, key: str) -> bool:
    section, _, name = key.partition(".")
    return name in reading.values.get(section, {}) if name else section in reading.values


def _now_known(base: Reading, keys: set[str]) -> None:
    base.unknown = {key: why for key, why in base.unknown.items() if key not in keys}


def _merge_model(base: Reading, new: Any, unknown: Mapping[str, str]) -> None:
    """A whole model replaces the last. One with gaps takes them from the last, and a few keys only amend it."""
    if not isinstance(new, Mapping):
        raise InputError("model: expected keys and values, or the name of a preset or a file")
    old = base.values.get("model", {})
    gaps = [key.removeprefix("model.") for key in unknown if key.startswith("model.")]
    if not gaps and not all(key in new for key in _SHAPE):
        base.values["model"] = {**old, **new}
        if isinstance(old.get("numerics"), Mapping) and isinstance(new.get("numerics"), Mapping):
            base.values["model"]["numerics"] = {**old["numerics"], **new["numerics"]}
        _now_known(base, {f"model.{key}" for key in new})
        base.model_changes = {key: size for key, size in base.model_changes.items() if key.partition(".")[0] not in new}
        return
    base.values["model"] = {**{key: old[key] for key in gaps if key in old}, **new}
    _now_known(base, {key for key in base.unknown if key.partition(".")[0] == "model"})
    changes = [
        f"{key} {new[key]} for {old[key]}"
        for key in _SHAPE
        if key in old and str(new.get(key, old[key])) != str(old[key])
    ]
    if changes and "strategy" in base.values:
        base.notes.append(f"a later model replaces the one that the strategy was written for: {', '.join(changes)}")
        split = base.values["strategy"].get("layers_per_stage")
        if changes[0].startswith("layers") and not _adds_up(split, new["layers"]):
            base.values["strategy"].pop("layers_per_stage", None)


def _adds_up(split: Any, layers: Any) -> bool:
    return isinstance(split, list) and all(isinstance(size, int) for size in split) and sum(split) == layers


def _merge_section(base: Reading, section: str, new: Mapping[str, Any]) -> None:
    if section in base.values:
        _drop_outdated(base, section, new)
    base.values[section] = {**base.values.get(section, {}), **new}
    given = {f"{section}.{key}" for key in new}
    _now_known(base, given)
    base.values["assumed"] = [key for key in base.values.get("assumed", ()) if key not in given]


def _drop_outdated(base: Reading, section: str, new: Mapping[str, Any]) -> None:
    """Forget what followed from a value that is being replaced."""
    old = base.values[section]
    strategy = base.values.get("strategy", {})
    changed = {key for key, value in new.items() if str(old.get(key)).lower() != str(value).lower()}
    if changed & {"gpus", "tp", "pp", "cp"} and "gpus" in base.values.get("cluster", {}):
        strategy.pop("dp", None)
    if {key for key in changed & {"pp", "vpp"} if f"strategy.{key}" not in base.unknown}:
        strategy.pop("layers_per_stage", None)
        strategy.pop("encoder_layers_per_stage", None)
        _now_known(base, {"strategy.layers_per_stage"})
    if "tp" in changed and str(strategy.get("tp")) == "1":
        strategy.pop("sequence_parallel", None)  # it had no effect, so nobody chose it
    if "vpp" in changed and strategy.get("schedule") in ("1f1b", "interleaved"):
        del strategy["schedule"]
    assumed = base.values.get("assumed", ())
    fabric_is_node = str(old.get("nvlink_domain")) == str(old.get("gpus_per_node"))
    if "gpus_per_node" in changed and (fabric_is_node or "cluster.nvlink_domain" in assumed):
        old.pop("nvlink_domain", None)
    if "device" in changed:
        base.values[section] = {k: v for k, v in old.items() if k == "gpus" or f"cluster.{k}" not in assumed}
