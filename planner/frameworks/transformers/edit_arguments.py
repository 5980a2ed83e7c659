"""What the fine-tuning tools' dialects share: the Trainer's own arguments, and FSDP's and ZeRO's sections."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from planner.frameworks.editing.dialect import ABSENT, Values, Written
from planner.frameworks.transformers import write_attention, write_deepspeed
from planner.frameworks.transformers.write_arguments import (
    as_word,
    attention_name,
    mixed_precision,
    optimizer_name,
    samples_per_device,
    shard_group,
    uses_deepspeed,
    uses_fsdp,
)
from planner.frameworks.writing.target import Run
from planner.inputs.reading import Unknown

_SYNC = "gradient_accumulation_kwargs.sync_each_batch"


@dataclass(frozen=True)
class File:
    """A tool's settings, be they a config's keys or a command's flags. Names here are bare, and None removes one."""

    written: Written

    @property
    def is_command(self) -> bool:
        return not self.written.suffix

    @property
    def has_accelerate(self) -> bool:
        """Whether the sharding stands in Accelerate's config or options, and not among these settings."""
        by_launcher = {"config_file", "use_fsdp", "use_deepspeed"} & set(self.written.launcher)
        return bool(by_launcher) and not self.has("fsdp", "deepspeed")

    def get(self, name: str) -> Any:
        value = self.written.get(f"--{name}" if self.is_command else name)
        return None if value is ABSENT else value

    def has(self, *names: str) -> bool:
        return any(self.get(name) is not None for name in names)

    def name_among(self, names: str) -> str:
        """The one that the file uses, or else the first. They have spaces between them."""
        return next((name for name in names.split() if self.has(name)), names.split()[0])

    def section(self, name: str) -> Mapping[str, Any]:
        value = self.get(name)
        if isinstance(value, str):
            with suppress(ValueError):
                value = json.loads(value)
        return value if isinstance(value, Mapping) else {}

    def within(self, name: str, entries: Mapping[str, Any] | None) -> dict[str, Any]:
        """Settings that put these dotted entries into a section and keep its others. None removes the section."""
        if entries is None:
            return {name: None}
        if isinstance(self.get(name), str | Unknown) and not self.section(name):
            return {name: self.get(name)}  # it names a file
        if self.is_command or isinstance(self.get(name), str):
            return {name: _overlaid(self.section(name), entries) or None}
        # The section itself is listed as it stands, so that it differs from a section that is removed.
        return {name: self.get(name), **{f"{name}.{key}": value for key, value in entries.items()}}

    def spelt(self, settings: Mapping[str, Any]) -> Values:
        """As a dialect gives them. A flag that is off says so, since some tools have it on by default."""
        values: Values = {}
        for name, value in settings.items():
            if isinstance(value, Unknown):  # the file's own value, which its caller gives
                continue
            if name.startswith("$") or not self.is_command:
                values[name] = ABSENT if value is None else value
            elif value is None:
                values[f"--{name}"] = ABSENT
            else:
                values[f"--{name}"] = tuple(value) if isinstance(value, list) else as_word(value)
        return values


def _overlaid(section: Mapping[str, Any], entries: Mapping[str, Any]) -> dict[str, Any]:
    result = dict(section)
    for name, value in entries.items():
        key, _, inner = name.partition(".")
        if inner:
            value = _overlaid(result.get(key) or {}, {inner: value}) or None
        if value is None:
            result.pop(key, None)
        else:
            result[key] = value
    return result


def batch_and_optimizer(run: Run, file: File) -> dict[str, Any]:
    return {
        "per_device_train_batch_size": samples_per_device(run),
        "gradient_accumulation_steps": run.micro_batches,
        "bf16": mixed_precision(run) == "bf16",
        "fp16": mixed_precision(run) == "fp16",
        "optim": optimizer_name(run),
        "torch_compile": run.job.compile,
        **gradient_sync(run, file),
    }


def gradient_sync(run: Run, file: File) -> dict[str, Any]:
    """Only FSDP needs it, so otherwise it stays as it is."""
    entry = Written("", file.section("accelerator_config")).get(_SYNC)
    current = None if entry is ABSENT else entry
    return file.within("accelerator_config", {_SYNC: (run.job.sync_each_batch or None) if uses_fsdp(run) else current})


def checkpointing(run: Run, file: File) -> dict[str, Any]:
    name = file.name_among("gradient_checkpointing activation_checkpointing")
    offloads_inputs = run.job.activation_offload and run.recomputes_all
    options = file.name_among("gradient_checkpointing_kwargs activation_checkpointing_kwargs")
    return {name: run.recomputes_all, **file.within(options, {"offload": offloads_inputs or None})}


def attention(run: Run, current: Any, eager: str = "eager", automatic: str | None = None) -> Any:
    """The file's own kernel, unless the plan rules it out. With `automatic`, a tool picks one that suits the model."""
    if run.job.attention == "unfused":
        return eager
    runs_without_flash = current in (eager, "sdpa") or (current is None and automatic is None)
    if write_attention.beyond_sdpa(run.model) and runs_without_flash:
        return automatic or attention_name(run)
    return "sdpa" if current == eager else current


def dtype(run: Run, current: Any) -> Any:
    """The type in which the model is loaded. With FSDP's or ZeRO's own master weights it does not matter."""
    job = run.job
    if job.precision == "fp32":
        return "float32"
    if job.lora_rank and not uses_deepspeed(run):
        is_loaded_whole = job.base_weights == "fp32"
    elif job.master_weights == "none" or not (uses_fsdp(run) or uses_deepspeed(run)):
        is_loaded_whole = job.master_weights == "fp32"
    else:
        return current
    if is_loaded_whole:
        return "float32"
    return "float16" if job.precision == "fp16" else "bfloat16"


def is_hybrid(run: Run) -> bool:
    return uses_fsdp(run) and shard_group(run) < run.strategy.gpus


def fsdp1_strategy(run: Run, has_mesh: bool = False) -> str:
    """With `has_mesh`, hybrid sharding is stated elsewhere."""
    if is_hybrid(run) and not has_mesh:
        return "hybrid_shard" if run.strategy.zero == 3 else "hybrid_shard_zero2"
    return "full_shard" if run.strategy.zero == 3 else "shard_grad_op"


def fsdp_entries(run: Run, section: Mapping[str, Any], version: int, prefix: str = "") -> dict[str, Any]:
    """The entries of an FSDP section that follow the plan, under the names that it uses. `prefix` is for new ones."""

    def present(*names: str) -> list[str]:
        return [spelt for name in names for spelt in (name, f"fsdp_{name}") if spelt in section]

    strategy = fsdp1_strategy(run, has_mesh=version == 2).upper()
    entries: dict[str, Any] = dict.fromkeys(present("sharding_strategy"), strategy)
    resharding = present("reshard_after_forward")
    if not resharding and (version == 2 or not entries):
        resharding = [f"{prefix}reshard_after_forward" if version == 2 else f"{prefix}sharding_strategy"]
    entries |= dict.fromkeys(resharding, run.strategy.zero == 3 if version == 2 else strategy)
    entries |= dict.fromkeys(present("offload_params", "cpu_offload"), run.job.weight_offload)
    # Where FSDP does the checkpointing now, it goes on doing so. Otherwise that is left to the Trainer.
    entries |= {name: run.recomputes_all for name in present("activation_checkpointing") if section[name]}
    return entries


def trainer_fsdp(run: Run, file: File, has_mesh: bool = False) -> dict[str, Any]:
    """The Trainer's `fsdp` and `fsdp_config`. Without a mesh, only FSDP1 shards within a node."""
    if not uses_fsdp(run):
        return {"fsdp": None, "fsdp_config": None}
    section = file.section("fsdp_config")
    version_name = "fsdp_version" if "fsdp_version" in section else "version"
    version = int(section.get(version_name, 2))
    if is_hybrid(run):
        version = 2 if has_mesh else 1
    words = [fsdp1_strategy(run, has_mesh), "auto_wrap"]
    if run.job.weight_offload:
        words.append("offload")
    entries = {name: value for name, value in fsdp_entries(run, section, version).items() if name in section}
    return {"fsdp": " ".join(words), **file.within("fsdp_config", {version_name: version, **entries})}


def zero_entries(run: Run, config: Mapping[str, Any]) -> dict[str, Any]:
    """The dotted entries of a Trainer's DeepSpeed config that follow the plan."""
    job, strategy = run.job, run.strategy
    zero = config.get("zero_optimization") or {}
    entries: dict[str, Any] = {
        "zero_optimization.stage": strategy.zero,
        "zero_optimization.overlap_comm": strategy.overlap_dp,
        # Without it a checkpoint holds only shards.
        "zero_optimization.stage3_gather_16bit_weights_on_model_save": strategy.zero == 3 or None,
        "data_types.grad_accum_dtype": "fp32" if job.grad_dtype == "fp32" else None,
    }
    for name, is_on in (("offload_optimizer", job.optimizer_offload), ("offload_param", job.weight_offload)):
        own = zero.get(name) or {}
        on_host = own if own.get("device", "none") != "none" else {**write_deepspeed.ON_HOST}
        entries[f"zero_optimization.{name}"] = on_host if is_on else None
    if strategy.zero == 3 and run.model.moe and "leaf_module" not in zero:
        entries["zero_optimization.leaf_module.name_suffixes"] = list(write_deepspeed.EXPERT_BLOCKS)
    sizes = {
        "train_micro_batch_size_per_gpu": samples_per_device(run),
        "gradient_accumulation_steps": run.micro_batches,
        "train_batch_size": samples_per_device(run) * run.micro_batches * strategy.gpus,
    }
    return entries | {name: size for name, size in sizes.items() if config.get(name, "auto") != "auto"}


def trainer_deepspeed(run: Run, file: File) -> dict[str, Any]:
    """The Trainer's `deepspeed`. A file that it names is edited as a document of its own; a new config goes inline."""
    if not uses_deepspeed(run):
        return {"deepspeed": None}
    if not file.has("deepspeed"):
        return {"deepspeed": write_deepspeed.config(run)}
    return file.within("deepspeed", zero_entries(run, file.section("deepspeed")))


def trainer_sharding(run: Run, file: File, has_mesh: bool = False) -> dict[str, Any]:
    if file.has_accelerate:
        return {}
    return trainer_fsdp(run, file, has_mesh) | trainer_deepspeed(run, file)
