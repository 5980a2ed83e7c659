"""From files, names and overrides to one complete plan."""

import math
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from planner import catalog
from planner.files import read_data
from planner.plan import Calibration, Plan
from planner.readers import native, registry
from planner.readers.reading import Reading
from simulator.errors import InputError
from simulator.layers.counts import stored_parameters
from simulator.spec import GIB, Cluster, Device, Job, Model, Record, Strategy
from simulator.spec.record import Ranks, Size, suggest

Input = str | PathLike[str] | Mapping[str, Any] | Plan
SECTIONS: dict[str, type[Record]] = {"cluster": Cluster, "job": Job, "strategy": Strategy}
SECTION_OF = {key: section for section, record in SECTIONS.items() for key in record.model_fields}
DEFAULT_SEQ_LEN = 4096
DEFAULT_STEP_TOKENS = 2**22  # what most published pre-training runs use


class _Sizes(Record):
    """The given sizes that missing ones are derived from."""

    gpus: Ranks | None = None
    gpus_per_node: Ranks | None = None
    seq_len: Size | None = None


def gather(inputs: Input | Sequence[Input], overrides: Mapping[str, Any]) -> Reading:
    """Merge the inputs in order, then the overrides, which are named as the command line's flags."""
    merged = Reading({})
    for given in inputs if isinstance(inputs, list | tuple) else [inputs]:
        _merge(merged, _read(given))
    for key, value in overrides.items():
        if value is not None:
            _merge(merged, _override(key, value))
    return merged


def _read(given: Any) -> Reading:
    if isinstance(given, Plan):
        given = given.to_dict()
    reading = native.read_mapping(given) if isinstance(given, Mapping) else registry.read(str(given))
    if isinstance(name := reading.values.get("model"), str):
        beside = Path() if isinstance(given, Mapping) else Path(given).parent
        named = registry.read(beside / name if (beside / name).exists() else name)
        reading.values["model"] = named.values.get("model")
        if not isinstance(reading.values["model"], Mapping):
            raise InputError(f"model: {name!r} holds no model's shape")
        reading.notes += named.notes
    return reading


def _override(key: str, value: Any) -> Reading:
    if key in SECTION_OF:
        return Reading({SECTION_OF[key]: {key: value}})
    if key == "model":
        named = _read({"model": value} if isinstance(value, Mapping) else value)
        if "model" not in named.values:
            raise InputError(f"{value} holds no model's shape")
        return Reading({"model": named.values["model"]}, named.notes)
    if key == "calibration" and isinstance(value, str | PathLike):
        data = read_data(Path(value))
        try:
            value = Calibration.parse(data)
        except InputError as error:
            raise InputError(f"{value}: {error}") from None
    others = ("framework", "margin_gib", "calibration")
    if key not in others:
        raise InputError(f"unknown setting {key!r}; {suggest(key, [*SECTION_OF, *others, 'model'])}")
    return Reading({key: value})


def _merge(base: Reading, new: Reading) -> None:
    for name, value in new.values.items():
        if name not in SECTIONS:
            base.values[name] = value
            base.unknown = {key: why for key, why in base.unknown.items() if key.split(".")[0] != name}
            continue
        value = {key: item for key, item in value.items() if item is not None}
        if name in base.values:
            _drop_outdated(base, name, value)
        base.values[name] = {**base.values.get(name, {}), **value}
        given = {f"{name}.{key}" for key in value}
        base.unknown = {key: why for key, why in base.unknown.items() if key not in given}
        base.values["assumed"] = [key for key in base.values.get("assumed", ()) if key not in given]
    base.notes += new.notes
    base.unknown |= new.unknown
    base.micro_batches = new.micro_batches or base.micro_batches


def _drop_outdated(base: Reading, section: str, new: Mapping[str, Any]) -> None:
    """Forget what followed from a value that is being replaced."""
    old, strategy = base.values[section], dict(base.values.get("strategy", {}))
    changed = {key for key, value in new.items() if str(old.get(key)).lower() != str(value).lower()}
    if changed & {"gpus", "tp", "pp", "cp"} and "gpus" in base.values.get("cluster", {}):
        strategy.pop("dp", None)
    if changed & {"pp", "vpp"}:
        strategy.pop("layers_per_stage", None)
        strategy.pop("encoder_layers_per_stage", None)
    if "vpp" in changed and strategy.get("schedule") in ("1f1b", "interleaved"):
        del strategy["schedule"]
    if "strategy" in base.values:
        base.values["strategy"] = strategy
    if "device" in changed:
        assumed = base.values.get("assumed", ())
        base.values[section] = {k: v for k, v in old.items() if k == "gpus" or f"cluster.{k}" not in assumed}


def read_model(reading: Reading) -> Model:
    _refuse_unknown({key: why for key, why in reading.unknown.items() if key.split(".")[0] == "model"})
    if "model" not in reading.values:
        raise InputError("the input holds no model's shape; give --model with a preset or a config.json")
    return Model.parse(reading.values["model"], "model")


def _refuse_unknown(unknown: Mapping[str, str]) -> None:
    def flag(key: str) -> str:
        return "--model" if key.startswith("model") else "--" + key.rpartition(".")[2].replace("_", "-")

    if unknown:
        raise InputError("; ".join(f"{key} is unknown ({why}): give {flag(key)}" for key, why in unknown.items()))


def complete(reading: Reading) -> Plan:
    """Fill in what the input left open, and list it under `assumed`."""
    model = read_model(reading)
    _refuse_unknown(reading.unknown)
    values = {**reading.values, "model": model}
    cluster, job = dict(values.get("cluster", {})), dict(values.get("job", {}))
    if "device" not in cluster:
        raise InputError("no device is named; give --device, such as --device a100 (`planner presets` lists them)")
    cluster["device"] = named = catalog.cluster_device(cluster["device"])
    device = catalog.device(named) if isinstance(named, str) else named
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
        gpus = sizes.gpus or default(cluster, "gpus", -(-_ample_gpus(model, job, device, per_node) // unit) * unit)
        strategy = strategy and strategy.replace(dp=max(1, gpus // strategy.gpus))
    seq_len = sizes.seq_len or default(job, "seq_len", min(DEFAULT_SEQ_LEN, model.learned_positions or DEFAULT_SEQ_LEN))
    step = strategy.dp * strategy.micro_batch if strategy else gpus
    if reading.micro_batches and strategy:
        job.setdefault("global_batch", reading.micro_batches * step)
    default(job, "global_batch", step * max(DEFAULT_STEP_TOKENS // (seq_len * step), 1 if strategy else 2))
    if not device.has_bf16:
        default(job, "precision", "fp16")
    framework = catalog.framework(str(values.get("framework", "megatron")).strip().lower())
    values |= {"cluster": cluster, "job": job, "strategy": strategy, "framework_version": framework.version}
    return Plan.parse({**values, "assumed": list(dict.fromkeys(assumed)), "notes": reading.notes})


def _ample_gpus(model: Model, job: Mapping[str, Any], device: Device, per_node: int) -> int:
    """Whole nodes, a power of two, on which the fully sharded training state takes at most a third of the memory."""
    state_bytes = stored_parameters(model) * (3 if job.get("lora_rank") else 18)
    nodes = 3 * state_bytes / (device.memory_gib * GIB * per_node)
    return per_node << max(0, math.ceil(math.log2(nodes)))
