"""A plan in a user's own Accelerate config, and in the DeepSpeed config of a Trainer."""

from functools import partial
from pathlib import Path
from typing import Any

from planner.frameworks.editing.dialect import Dialect, Values, Written
from planner.frameworks.transformers import write_accelerate
from planner.frameworks.transformers.edit_arguments import File, fsdp_entries, is_hybrid, zero_entries
from planner.frameworks.transformers.readers.place import Place
from planner.frameworks.transformers.write_arguments import mixed_precision, uses_deepspeed, uses_fsdp
from planner.frameworks.writing.target import Run

FRAMEWORKS = ("transformers", "transformers-deepspeed")
_MESH_SIZES = [f"parallelism_config_{name}_size" for name in ("dp_replicate", "dp_shard", "cp", "sp")]


def _accelerate(run: Run, written: Written) -> Values:
    file = File(written)
    fresh = write_accelerate.config(run)
    settings = {name: fresh[name] for name in ("distributed_type", "num_processes", "num_machines")}
    if not file.has("deepspeed_config.deepspeed_config_file") or not uses_deepspeed(run):
        settings["mixed_precision"] = mixed_precision(run)
    section = file.section("fsdp_config")
    version = int(section.get("fsdp_version", 1)) if section else 2
    settings |= file.within("fsdp_config", _fsdp(run, file, version, fresh))
    settings |= file.within("deepspeed_config", _deepspeed(run, file))

    mesh = fresh.get("parallelism_config")
    if version == 1 and is_hybrid(run):
        mesh = None
    settings |= file.within("parallelism_config", mesh and dict.fromkeys(_MESH_SIZES) | mesh)
    return file.spelt(settings)


def _fsdp(run: Run, file: File, version: int, fresh: dict[str, Any]) -> dict[str, Any] | None:
    if not uses_fsdp(run):
        return None
    section = file.section("fsdp_config")
    entries = fsdp_entries(run, section, version, "fsdp_") if section else dict(fresh["fsdp_config"])
    if "offload_params" not in section:
        entries["fsdp_offload_params"] = run.job.weight_offload
    if not file.written.launcher:  # it is edited alone, so no flag of the Trainer's will do this
        entries["fsdp_activation_checkpointing"] = run.recomputes_all
    return entries


def _deepspeed(run: Run, file: File) -> dict[str, Any] | None:
    if not uses_deepspeed(run):
        return None
    entries: dict[str, Any] = {"zero3_init_flag": run.strategy.zero == 3 and run.job.meta_device_init}
    section = file.section("deepspeed_config")
    if section.get("deepspeed_config_file"):  # which is edited as a document of its own
        return entries
    if section.get("gradient_accumulation_steps", "auto") != "auto":
        entries["gradient_accumulation_steps"] = run.micro_batches
    return entries | {
        "zero_stage": run.strategy.zero,
        "zero3_save_16bit_model": run.strategy.zero == 3,
        "offload_optimizer_device": "cpu" if run.job.optimizer_offload else "none",
        "offload_param_device": "cpu" if run.job.weight_offload else "none",
    }


def _zero(run: Run, written: Written) -> Values:
    if written.framework != "transformers-deepspeed":  # the job is leaving DeepSpeed, and its file behind
        return {}
    return File(written).spelt(zero_entries(run, written.values))


def deepspeed_file(key: str, written: Written, config: Path) -> tuple[str, Path] | None:
    name = written.get(key)
    path = Place(config).file_path(name) if written.suffix and isinstance(name, str) else None
    return (key, path) if path else None


ACCELERATE = Dialect(
    lambda written: written.has("distributed_type"),
    _accelerate,
    frameworks=FRAMEWORKS,
    named_config=partial(deepspeed_file, "deepspeed_config.deepspeed_config_file"),
)
ZERO = Dialect(
    lambda written: written.framework in FRAMEWORKS and written.has("zero_optimization"),
    _zero,
)
