"""How a Trainer's job is sharded: by FSDP's settings, or by the DeepSpeed config that it names."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planner.files import naming
from planner.frameworks.deepspeed import read_config as deepspeed
from planner.frameworks.transformers.readers import fsdp_units
from planner.frameworks.transformers.readers.place import Place
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import MORE_MEMORY, Settings
from simulator.errors import InputError

# FSDP1's strategies, in the order of their numbers: the ZeRO stage, and whether the shards stay within a node.
_STRATEGIES = {
    "full_shard": (3, False),
    "shard_grad_op": (2, False),
    "no_shard": (0, False),
    "hybrid_shard": (3, True),
    "hybrid_shard_zero2": (2, True),
}
_MEANINGS = {
    **_STRATEGIES,
    **{str(number): meaning for number, meaning in enumerate(_STRATEGIES.values(), start=1)},
    "true": _STRATEGIES["full_shard"],  # FSDP2's reshard_after_forward
    "false": _STRATEGIES["shard_grad_op"],
}
_FSDP_NAMES = (
    *("version", "reshard_after_forward", "sharding_strategy", "auto_wrap_policy"),
    *("offload_params", "cpu_offload", "activation_checkpointing", "activation_checkpointing_offload"),
    *("min_num_params", "limit_all_gathers"),
)
_STAGE_IN_A_NAME = re.compile(r"(?<![a-z])(?:zero|z|stage)[-_]?([0-3])(?!\d)")


def add_warnings(parts: Sequence[Reading], given: Mapping[str, Any], reading: Reading) -> None:
    """What a sharding's sizes add depends on the model and the job, so its reading's `refine` gives those warnings."""
    for warnings in (part.refine(given) for part in parts if part.refine):
        reading.notes += warnings.notes
        reading.doubts += warnings.doubts


def fsdp(config: Settings, words: Sequence[str], place: Place) -> Reading:
    """`words` are those of the Trainer's `fsdp`. The config's keys may start with `fsdp_`."""
    config_of_launcher = config is place.launcher
    config = config.renamed({name: f"fsdp_{name} {name}" for name in _FSDP_NAMES})
    if others := [word for word in words if word not in (*_STRATEGIES, "offload", "auto_wrap", "true")]:
        raise InputError(f"fsdp: expected {', '.join(_STRATEGIES)}, offload or auto_wrap, not {others[0][:40]!r}")
    named = next((word for word in words if word in _STRATEGIES), "full_shard")
    reading = Reading({"framework": "transformers"})

    def strategy() -> tuple[int, bool]:
        # Accelerate writes both into a config for FSDP1, where only sharding_strategy counts.
        config.accept("reshard_after_forward")
        is_first_version = config.count("version", default=1, most=2) == 1
        is_by_strategy = config.has("sharding_strategy") and (
            is_first_version or not config.has("reshard_after_forward")
        )
        config.accept("sharding_strategy")
        return config.choice("sharding_strategy" if is_by_strategy else "reshard_after_forward", _MEANINGS, named)

    def node() -> int | None:
        per_node = place.gpus_per_node()
        spans_nodes = per_node and (place.gpus() or 0) > per_node
        return per_node if strategy()[1] and spans_nodes else None

    def offloads() -> bool | None:
        return config.on("offload_params", "cpu_offload") or "offload" in words or None

    reading.fill(
        "strategy",
        zero=lambda: strategy()[0],
        zero_group=node,
        recompute_layers=lambda: "all" if config.on("activation_checkpointing") else None,
    )
    reading.fill(
        "job",
        optimizer_offload=offloads,
        weight_offload=offloads,
        activation_offload=lambda: config.on("activation_checkpointing_offload") or None,
    )
    unwrapped = f"FSDP wraps no layers, so it gathers the whole model at once ({MORE_MEMORY})"
    for note in config.notes([(lambda own: own.word("auto_wrap_policy") == "no_wrap", unwrapped)]):
        reading.warn_of_more_memory(config.spell("auto_wrap_policy"), note)
    reading.refine = lambda given: fsdp_units.warnings(config, words, config_of_launcher, Settings(given))
    return reading


def named_deepspeed(settings: Settings, name: str, place: Place) -> Reading:
    """The DeepSpeed config in a setting, or in the file that it names."""
    reading = Reading({"framework": "transformers-deepspeed"})
    try:
        config = place.table(settings, name)
    except Unknown as why:
        reading.unknown["strategy.zero"] = str(why)
        return reading
    if config is not None:
        with naming(settings.spell(name)):
            return zero(config)

    file_name = Path(settings.raw(name)).name
    if (stage := _STAGE_IN_A_NAME.search(file_name.lower())) is None:
        reading.unknown["strategy.zero"] = f"the DeepSpeed config {file_name} was not found"
        return reading
    offloads = "offload" in file_name.lower()
    reading = zero(usual_zero_config(int(stage[1]), offloads))
    meaning = f"ZeRO stage {stage[1]}{' with offloading' if offloads else ''}"
    reading.notes.append(f"the DeepSpeed config {file_name} was not found, so its name is taken to mean {meaning}")
    return reading


def usual_zero_config(stage: int, offloads: bool) -> dict[str, Any]:
    """What the tools ship under names such as zero3_offload."""
    config: dict[str, Any] = {"stage": stage, "reduce_bucket_size": "auto"}
    if offloads:
        config["offload_optimizer"] = {"device": "cpu"}
    if offloads and stage == 3:
        config["offload_param"] = {"device": "cpu"}
    return {"zero_optimization": config}


def zero(data: Mapping[str, Any]) -> Reading:
    """The batch sizes are left out: the Trainer refuses any that are not its own."""
    reading = deepspeed.trainer_sharding(data)
    reading.values["framework"] = "transformers-deepspeed"
    config = Settings(data)

    def precision() -> str | None:
        enabled = [name for name in ("bf16", "fp16") if config.word(f"{name}.enabled") == "true"]
        if len(enabled) > 1:
            raise InputError("both bf16 and fp16 are enabled")
        return enabled[0] if enabled else None

    sums_in_fp32 = config.word("data_types.grad_accum_dtype") == "fp32"
    stage = reading.values.get("strategy", {}).get("zero")
    reading.fill(
        "job",
        precision=precision,
        grad_dtype=lambda: "fp32" if sums_in_fp32 else "bf16",
        immediate_grad_update=lambda: config.on("bf16.immediate_grad_update") if sums_in_fp32 and stage == 1 else None,
    )
    return reading
