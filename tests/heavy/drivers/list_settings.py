"""Prints, as JSON, the name of every setting that a framework's own parser takes.

Usage: list_settings.py FRAMEWORK FOLDER, where the folder holds that release. A framework that cannot be imported
without an accelerator is asked through the source of its dataclasses.
"""

import argparse
import ast
import dataclasses
import json
import sys
import typing
import warnings
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import typing_extensions

SMALL_MODEL = (
    "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --max-position-embeddings 64 "
    "--micro-batch-size 1 --bf16"
)


def megatron(_):
    if sys.version_info < (3, 12):  # two things of Python 3.12 that Megatron uses
        typing.override = typing_extensions.override
        warnings.warn = lambda *_, **__: None
    from megatron.core.transformer.transformer_config import MLATransformerConfig
    from megatron.training.arguments import add_megatron_arguments, parse_args, validate_args

    for action in add_megatron_arguments(argparse.ArgumentParser(add_help=False))._actions:
        yield action.dest
        yield from (flag.removeprefix("--").replace("-", "_") for flag in action.option_strings)
    yield from (field.name for field in dataclasses.fields(MLATransformerConfig))
    # A log prints the namespace after validation, which adds to it.
    sys.argv[1:] = SMALL_MODEL.split()
    with mock.patch("torch.cuda.get_device_properties", return_value=SimpleNamespace(major=9)):
        yield from vars(validate_args(parse_args()))


def nested_fields(record, prefix=""):
    for field in dataclasses.fields(record):
        value = getattr(record, field.name)
        if dataclasses.is_dataclass(value):
            yield from nested_fields(value, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def torchtitan(_):
    from torchtitan.config.job_config import JobConfig

    yield from nested_fields(JobConfig())


def deepspeed(_):
    from deepspeed.runtime import config
    from deepspeed.runtime.precision_config import DeepSpeedBF16Config, DeepSpeedFP16Config
    from deepspeed.runtime.tensor_parallel.config import TPTrainingConfig
    from deepspeed.runtime.zero.config import DeepSpeedZeroConfig
    from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadOptimizerConfig as OffloadOptimizer
    from deepspeed.runtime.zero.offload_config import DeepSpeedZeroOffloadParamConfig as OffloadParam

    class Asked(dict):
        """The top level has no class. Its parser looks keys up one by one."""

        def get(self, key, default=None):
            asked.add(key)
            return super().get(key, default)

        def __contains__(self, key):
            asked.add(key)
            return super().__contains__(key)

    asked = set()
    config.DeepSpeedConfig.__new__(config.DeepSpeedConfig)._initialize_params(Asked())
    yield from asked
    sections = {
        "zero_optimization": DeepSpeedZeroConfig,
        "zero_optimization.offload_param": OffloadParam,
        "zero_optimization.offload_optimizer": OffloadOptimizer,
        "bf16": DeepSpeedBF16Config,
        "fp16": DeepSpeedFP16Config,
        "tensor_parallel": TPTrainingConfig,
    }
    for section, record in sections.items():
        yield from (f"{section}.{field.alias or name}" for name, field in record.model_fields.items())


def declared(path, *classes):
    """The annotated fields of some classes of a file, or of all."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ClassDef) and (node.name in classes or not classes):
            yield from (line.target.id for line in node.body if isinstance(line, ast.AnnAssign))


def bridge(folder):
    package = folder / "megatron/bridge"
    yield from declared(package / "training/config.py", "ConfigContainer", "TrainingConfig", "OptimizerConfig")
    yield from declared(package / "training/mixed_precision.py")
    yield from declared(package / "training/comm_overlap.py", "CommOverlapConfig")
    yield from declared(package / "models/gpt_provider.py")
    yield from (f"peft.{name}" for name in declared(package / "peft/lora.py"))


def swift(folder):
    for path in (folder / "swift/arguments/base_args").glob("*.py"):
        yield from declared(path)
    for name in ("megatron_args.py", "megatron_base_args.py", "sft_args.py"):
        yield from declared(folder / "swift/megatron/arguments" / name)


def mindformers(folder):
    yield from declared(folder / "mindformers/parallel_core/transformer_config.py")
    for node in ast.parse((folder / "mindformers/tools/register/template.py").read_text()).body:
        lines = node.body if isinstance(node, ast.ClassDef) else []
        values = {line.targets[0].id: line.value for line in lines if isinstance(line, ast.Assign)}
        section = ast.literal_eval(values["_name"]) if "_name" in values else ""
        if section not in ("", "callbacks"):
            prefix = "" if section == "general_config" else f"{section}."
            yield from (prefix + name for name in values if not name.startswith("_"))


def nanotron(folder):
    config = folder / "nanotron/config"
    yield from (f"parallelism.{name}" for name in declared(config / "parallelism_config.py"))
    yield from (f"model.model_config.{name}" for name in declared(config / "models_config.py", "LlamaConfig"))
    for section, record in {"model": "ModelArgs", "tokens": "TokensArgs", "optimizer": "OptimizerArgs"}.items():
        yield from (f"{section}.{name}" for name in declared(config / "config.py", record))


if __name__ == "__main__":
    framework, folder = sys.argv[1:]
    sys.path.insert(0, folder)
    print(json.dumps(sorted(set(globals()[framework](Path(folder))))))
