"""Which fine-tuning tool a config is for. Every input comes here, so a reader is imported only on a match."""

from collections.abc import Callable, Collection
from functools import partial
from pkgutil import resolve_name

from planner.frameworks.transformers.readers.place import Place, read_twice
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings

_READERS = {"llama-factory": "factory", "axolotl": "axolotl", "ms-swift": "swift", "trl": "script"}
_FACTORY_KEYS = {"finetuning_type", "cutoff_len", "lora_target", "stage", "template"}
_AXOLOTL_KEYS = {"sequence_len", "micro_batch_size", "datasets", "adapter", "sample_packing", "pretraining_dataset"}
_SWIFT_KEYS = {"tuner_type", "train_type", "rlhf_type"}
_SWIFT_MEGATRON_KEYS = {"micro_batch_size", "global_batch_size", "tensor_model_parallel_size"}
_TRAINER_KEYS = {"per_device_train_batch_size", "num_train_epochs", "dataset_name", "output_dir", "learning_rate"}


def tool_of(names: Collection[str]) -> str | None:
    """The tool whose settings these are. "trl" stands for any script on the Trainer."""
    keys = set(names)
    if "base_model" in keys and keys & _AXOLOTL_KEYS and "per_device_train_batch_size" not in keys:
        return "axolotl"
    if "model_name_or_path" in keys and ("finetuning_type" in keys or len(keys & _FACTORY_KEYS) > 1):
        return "llama-factory"
    if "model" in keys and keys & _SWIFT_KEYS and not keys & _SWIFT_MEGATRON_KEYS:
        return "ms-swift"
    if "per_device_train_batch_size" in keys or ("model_name_or_path" in keys and keys & _TRAINER_KEYS):
        return "trl"
    return None


def reader_of(tool: str) -> Callable[..., Reading]:
    """It takes the settings and their `Place`."""
    reader: Callable[..., Reading] = resolve_name(f"{__package__}.{_READERS[tool]}:read")
    return reader


def read(source: Source) -> Reading | None:
    keys = source.keys_at()
    if "distributed_type" in keys:
        from planner.frameworks.transformers.readers import accelerate

        return accelerate.read(source)
    if (tool := tool_of(keys)) is None:
        return None
    return read_twice(partial(reader_of(tool), Settings(source.data)), Place(source.path))
