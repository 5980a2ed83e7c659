"""Accelerate's config, and the options of `accelerate launch`. They hold no model, sequence length or batch."""

import re
from collections.abc import Mapping
from typing import Any

from planner.frameworks.transformers.readers import sharding
from planner.frameworks.transformers.readers.place import Place, read_twice
from planner.inputs.accounting import account
from planner.inputs.merging import merge
from planner.inputs.reading import Reading, Source, Unknown
from planner.inputs.settings import MORE_MEMORY, Settings
from simulator.errors import InputError

SECTIONS = ("fsdp_config", "deepspeed_config", "parallelism_config", "dynamo_config")
_PRECISIONS = {"no": None, "false": None, "bf16": "bf16", "fp16": "fp16", "fp8": "fp8"}  # YAML reads `no` as false
_KINDS = re.compile("no|false|multi_[a-z]+|fsdp|deepspeed")
_MESH = "parallelism_config_"


def read(source: Source) -> Reading:
    return read_twice(read_alone, Place(source.path, launcher=launcher_settings(source.data, {})))


def read_alone(place: Place) -> Reading:
    """Without the Trainer's arguments."""
    launcher = read_launcher(place)
    reading = merge([place.cluster, launcher])
    if place.given is None:
        return reading
    sharding.add_warnings([launcher], place.given.values, reading)
    # The Trainer's defaults, unless another input states its arguments.
    defaults = Reading({"framework": place.given.word("framework", default="transformers")})
    if not place.given.has("strategy.zero"):
        defaults.values["strategy"] = {"zero": 0}
    if not place.given.has("job.sync_each_batch"):
        defaults.values["job"] = {"sync_each_batch": False}
    reading = merge([defaults, reading])
    of_the_script = ("strategy.micro_batch", "strategy.recompute_layers")
    reading.values["assumed"] = [key for key in of_the_script if not place.given.has(key)]
    return reading


def launcher_settings(config: Mapping[str, Any], options: Mapping[str, Any]) -> Settings:
    """The config's sections are laid side by side, as the options name them. An option overrules the config."""
    return Settings(config).flattened("", *SECTIONS).with_values(options)


def read_launcher(place: Place) -> Reading:
    """What the launcher states. It leaves out DDP, which the Trainer's own arguments may still replace."""
    launcher = place.launcher
    if launcher is None:
        return Reading({})
    kind = launcher.word("distributed_type")
    if "distributed_type" in launcher.values and not _KINDS.fullmatch(kind):
        raise InputError(f"distributed_type: the planner knows NO, MULTI_GPU, FSDP and DEEPSPEED, not {kind[:40]!r}")

    reading = Reading({})
    if launcher.on("use_deepspeed") or (kind == "deepspeed" and not launcher.on("use_fsdp")):
        reading = _deepspeed(launcher, place)
    elif launcher.on("use_fsdp") or kind == "fsdp":
        reading = sharding.fsdp(launcher, (), place)
        if not launcher.has("fsdp_auto_wrap_policy", "auto_wrap_policy"):
            note = f"without fsdp_auto_wrap_policy FSDP gathers the whole model at once ({MORE_MEMORY})"
            reading.warn_of_more_memory("fsdp_auto_wrap_policy", note)

    reading.fill("cluster", gpus=lambda: _processes(launcher, kind), gpus_per_node=lambda: _per_node(launcher))
    reading.fill(
        "job",
        precision=lambda: launcher.choice("mixed_precision", _PRECISIONS, "no"),
        compile=lambda: launcher.uses("dynamo_backend") or None,
    )
    _read_mesh(launcher, reading)
    account(reading, launcher, "accelerate")
    return reading


def _processes(launcher: Settings, kind: str) -> int | None:
    if launcher.word("num_processes") in ("", "-1"):
        return 1 if kind in ("no", "false") else None
    return launcher.count("num_processes")


def _per_node(launcher: Settings) -> int | None:
    machines = launcher.count("num_machines", default=1)
    processes = _processes(launcher, "")
    if machines == 1 or processes is None:
        return None
    if processes % machines:
        raise InputError(f"num_processes counts all nodes, but {processes} is no multiple of num_machines {machines}")
    return processes // machines


def _deepspeed(launcher: Settings, place: Place) -> Reading:
    if launcher.uses("deepspeed_config_file"):
        reading = sharding.named_deepspeed(launcher, "deepspeed_config_file", place)
    else:
        try:
            zero = {
                "stage": launcher.count("zero_stage", default=2, least=0, most=3),
                "offload_optimizer": {"device": launcher.word("offload_optimizer_device", default="none")},
                "offload_param": {"device": launcher.word("offload_param_device", default="none")},
            }
        except Unknown as why:
            return Reading({"framework": "transformers-deepspeed"}, unknown={"strategy.zero": str(why)})
        reading = sharding.zero({"zero_optimization": zero})
    if reading.values.get("strategy", {}).get("zero") == 3:
        reading.fill("job", meta_device_init=lambda: None if launcher.on("zero3_init_flag", default=True) else False)
    return reading


def _read_mesh(launcher: Settings, reading: Reading) -> None:
    def size(name: str) -> int:
        return launcher.count(f"{_MESH}{name}_size", default=1)

    def cp_mode() -> str | None:
        if size("sp") > 1:
            return "a2a"
        return "all_gather" if size("cp") > 1 else None

    def split_sequence() -> int | None:
        return size("cp") * size("sp") if cp_mode() else None

    def shard_group() -> int | None:
        return size("dp_shard") * size("cp") if size("dp_replicate") > 1 and size("dp_shard") > 1 else None

    reading.fill(
        "strategy",
        cp=split_sequence,
        cp_mode=cp_mode,
        zero_group=shard_group,
        tp=lambda: size("tp") if size("tp") > 1 else None,
    )
    launcher.accept(f"{_MESH}dp_shard_size")
