"""axolotl 0.19's YAML."""

import re
from typing import Any

from planner.frameworks.transformers.readers.arguments import read_trainer, refuse_online_rl
from planner.frameworks.transformers.readers.factory import KTO_NOTE
from planner.frameworks.transformers.readers.place import Place
from planner.inputs.accounting import account
from planner.inputs.reading import Reading
from planner.inputs.settings import DIFFERS, Settings

_DEFAULTS = {"max_length": 512, "per_device_train_batch_size": 1, "num_train_epochs": 1, "tf32": "auto"}
_NAMES = {
    "model_name_or_path": "base_model_config base_model",
    "max_length": "sequence_len",
    "per_device_train_batch_size": "micro_batch_size",
    "num_train_epochs": "num_epochs",
    "optim": "optimizer",
    "packing": "sample_packing",
    "pad_to_max_length": "pad_to_sequence_len",
    "double_quantization": "bnb_config_kwargs.bnb_4bit_use_double_quant",
    "per_device_eval_batch_size": "eval_batch_size",
}
_OBJECTIVES = {"": "sft", "dpo": "dpo", "ipo": "dpo", "kto": "dpo", "orpo": "pairs", "simpo": "pairs"}
_ONLINE = ("grpo", "gdpo", "ebft")
_KNOWN_PLUGIN = re.compile("liger|cut_cross_entropy|swanlab|lm_eval")
LIGER_PLUGIN = "axolotl.integrations.liger.LigerPlugin"
LIGER_LAYERS = ("liger_rope", "liger_rms_norm", "liger_glu_activation")


def read(settings: Settings, place: Place) -> Reading:
    if (method := settings.word("rl")) in _ONLINE:
        refuse_online_rl("axolotl", method)
    settings.count("fsdp_version", most=2)
    arguments = _as_trainer_arguments(settings)
    own = Reading({}, [KTO_NOTE] if method == "kto" else [])
    _read_kernels(settings, own)
    _read_mesh(settings, place, own)
    reading = read_trainer(arguments, place, "axolotl", own)
    account(reading, arguments, "axolotl")
    return reading


def _as_trainer_arguments(settings: Settings) -> Settings:
    def is_auto() -> bool:
        return settings.word("bf16", default="auto") == "auto"

    def bf16() -> bool:
        return not is_auto() and settings.on("bf16")

    def dtype() -> str:
        if settings.on("fp16", "float16") and not bf16():
            return "float16"
        return "bfloat16" if is_auto() or settings.on("bf16", "bfloat16") else "float32"

    def accumulation() -> Any:
        if settings.has("batch_size") and not settings.has("gradient_accumulation_steps"):
            return settings.need("batch_size") // settings.count("micro_batch_size", default=1)
        return settings.raw("gradient_accumulation_steps")

    def objective() -> str:
        kind = settings.choice("rl", _OBJECTIVES, "")
        is_precomputed = kind == "dpo" and settings.on("precompute_ref_log_probs")
        return "pairs" if is_precomputed or settings.on("reward_model") else kind

    def checkpointing() -> bool:
        # Offloading takes its place under adapters, and comes with it otherwise.
        mode = settings.word("activation_offloading")
        if settings.uses("activation_offloading"):
            return mode in ("hidden_states", "legacy") or not settings.uses("adapter")
        return settings.uses("gradient_checkpointing")

    def attention() -> Any:
        return "eager" if settings.on("eager_attention") else settings.raw("attn_implementation")

    return (
        settings.renamed(_NAMES)
        .with_defaults(_DEFAULTS | {"per_device_eval_batch_size": settings.peek("micro_batch_size") or 1})
        .with_rules(
            {
                "gradient_accumulation_steps": accumulation,
                "objective": objective,
                "do_eval": lambda: settings.uses("val_set_size", "test_datasets"),
                "bf16": bf16,
                "fp16": lambda: settings.on("fp16") and not bf16(),
                "mixed_if_possible": is_auto,
                "dtype": dtype,
                "use_peft": lambda: settings.uses("adapter"),
                "lora_target_modules": lambda: (
                    "all" if settings.on("lora_target_linear") else settings.raw("lora_target_modules")
                ),
                "gradient_checkpointing": checkpointing,
                "activation_offloading": lambda: (
                    settings.uses("activation_offloading") or "offload" in settings.word("gradient_checkpointing")
                ),
                "attn_implementation": attention,
                "padding_free": lambda: settings.uses("batch_flattening", "dpo_padding_free"),
                "torch_compile": lambda: settings.uses("torch_compile"),
                "fsdp": lambda: settings.raw("fsdp") or settings.uses("fsdp_config"),
            }
        )
    )


def _read_kernels(settings: Settings, reading: Reading) -> None:
    """A plugin's settings count only if it is listed."""
    plugins = settings.typed("plugins", "a list of text", [])
    has_liger = any("liger" in plugin.lower() for plugin in plugins)
    has_cut_loss = any("cut_cross_entropy" in plugin for plugin in plugins)
    if others := [plugin for plugin in plugins if not _KNOWN_PLUGIN.search(plugin)]:
        reading.notes.append(f"not modelled: the plugins {', '.join(others[:4])} ({DIFFERS})")

    def loss() -> str | None:
        if settings.on("reward_model"):  # its head gives one score, so there are no logits either
            return "linear"
        if settings.uses("rl"):
            return "linear" if settings.on("dpo_use_liger_kernel") else None
        if has_cut_loss and settings.on("cut_cross_entropy", default=True):
            return "linear"
        if has_liger and settings.on("liger_fused_linear_cross_entropy"):
            return "linear"
        if settings.on("chunked_cross_entropy") or (has_liger and settings.on("liger_cross_entropy")):
            return "chunked"
        return None

    def layers() -> bool | None:
        if not has_liger or not settings.has("liger_rms_norm"):
            return None
        return settings.on("liger_rms_norm") and settings.on("liger_glu_activation", "liger_swiglu")

    reading.fill(
        "job",
        fused_kernels=layers,
        loss_kernel=loss,
        fused_cross_entropy=lambda: True if loss() else None,
        precision=lambda: "fp8" if settings.on("fp8") else None,
    )


def _read_mesh(settings: Settings, place: Place, reading: Reading) -> None:
    def above_one(*names: str) -> int | None:
        size = settings.count(*names, default=1)
        return size if size > 1 else None

    def cp() -> int | None:
        return above_one("context_parallel_size", "sequence_parallel_degree")

    def cp_mode() -> str | None:
        if not cp():
            return None
        return "all_gather" if settings.on("sample_packing") else "ring"

    def shard_group() -> int | None:
        gpus = place.gpus()
        if shards := above_one("dp_shard_size"):
            group = shards * (cp() or 1)
        else:
            group = (gpus or 0) // settings.count("dp_replicate_size", default=1)
        return group if gpus and 0 < group < gpus else None

    reading.fill(
        "strategy", cp=cp, cp_mode=cp_mode, zero_group=shard_group, tp=lambda: above_one("tensor_parallel_size")
    )
