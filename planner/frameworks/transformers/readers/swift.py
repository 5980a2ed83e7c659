"""The flags of ms-swift 4.6's `swift sft`, `swift pt` and `swift rlhf`, or a YAML file of them."""

import math
import re
from typing import Any

from planner.frameworks.transformers.readers.arguments import read_trainer, refuse_online_rl
from planner.frameworks.transformers.readers.factory import KTO_NOTE
from planner.frameworks.transformers.readers.place import Place
from planner.frameworks.transformers.readers.sharding import usual_zero_config
from planner.inputs.accounting import account
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import DIFFERS, LESS_MEMORY, Settings

_DEFAULTS = {
    "per_device_train_batch_size": 1,
    "per_device_eval_batch_size": 1,
    "gradient_checkpointing": True,
    "lora_r": 8,
    "lora_dropout": 0.05,
    "lora_target_modules": "all-linear",
    "freeze_vision_tower": True,
    "dtype": "bfloat16",
}
_NAMES = {
    "model_name_or_path": "model",
    "max_length": "packing_length max_length",
    "dtype": "torch_dtype",
    "attn_implementation": "attn_impl",
    "experts_implementation": "experts_impl",
    "lora_r": "lora_rank",
    "lora_target_modules": "target_regex target_modules",
    "freeze_vision_tower": "freeze_vit",
    "tuner_type": "tuner_type train_type",
    "double_quantization": "bnb_4bit_use_double_quant",
}
_OBJECTIVES = {"": "sft", "dpo": "dpo", "kto": "dpo", **dict.fromkeys(("orpo", "simpo", "cpo", "rm"), "pairs")}
_ONLINE = ("grpo", "ppo", "gkd")
SAMPLES_A_STEP = 16  # what its default accumulation aims at
ZERO_PRESET = re.compile(r"zero([0-3])(_offload)?")
PRESET_BUCKET = 2e8  # gradients, in its configs for stages 1 and 2
FSDP2_PRESET = {"version": 2, "reshard_after_forward": True, "activation_checkpointing": True}


def read(settings: Settings, place: Place) -> Reading:
    if (method := settings.word("rlhf_type")) in _ONLINE:
        refuse_online_rl("ms-swift", method)
    settings = settings.renamed(_NAMES).with_defaults(_DEFAULTS)
    own = Reading({}, [KTO_NOTE] if method == "kto" else [])
    if (tuner := settings.word("tuner_type", default="lora")) not in ("lora", "full"):
        own.notes.append(f"tuner_type {tuner[:40]} is priced as LoRA ({DIFFERS})")
        own.doubts.append(settings.spell("tuner_type"))
    if settings.word("quant_bits", default="4") not in ("4", "8"):
        own.notes.append(f"not modelled: {settings.spell('quant_bits')}, which is read as 16 bits ({LESS_MEMORY})")

    def cp() -> int | None:
        size = settings.count("sequence_parallel_size", default=1)
        return size if size > 1 else None

    own.fill("strategy", cp=cp, cp_mode=lambda: "a2a" if cp() else None)
    own.fill("job", samples=lambda: _samples(settings))
    own.unknown.pop("job.samples", None)
    arguments = _as_trainer_arguments(settings, place)
    reading = read_trainer(arguments, place, "ms-swift", own)
    account(reading, arguments, "ms-swift")
    return reading


def _as_trainer_arguments(settings: Settings, place: Place) -> Settings:
    def accumulation() -> Any:
        if settings.has("gradient_accumulation_steps"):
            return settings.raw("gradient_accumulation_steps")
        if (gpus := place.gpus()) is None:
            return 1  # for now: the count is read again once it is known, and without it nothing is planned
        return math.ceil(SAMPLES_A_STEP / (settings.need("per_device_train_batch_size") * gpus))

    def objective() -> str:
        return settings.choice("rlhf_type", _OBJECTIVES, "")

    def is_bf16() -> bool:
        return settings.word("dtype") == "bfloat16"

    def deepspeed() -> Any:
        preset = ZERO_PRESET.fullmatch(str(settings.raw("deepspeed")))
        if preset is None:
            return settings.raw("deepspeed")
        config = usual_zero_config(int(preset[1]), offloads=bool(preset[2]))
        config["zero_optimization"]["overlap_comm"] = False
        if preset[1] in ("1", "2"):
            config["zero_optimization"]["reduce_bucket_size"] = PRESET_BUCKET
        return config

    def fsdp_file() -> dict[str, Any]:
        """Its `fsdp` names a file that holds both of the Trainer's arguments."""
        if not settings.uses("fsdp"):
            return {}
        if settings.word("fsdp") == "fsdp2":
            return {"fsdp": True, "fsdp_config": FSDP2_PRESET}
        if (table := place.table(settings, "fsdp")) is None:
            raise Unknown(f"{settings.raw('fsdp')} was not found")
        return {"fsdp": True, **table}

    return settings.with_rules(
        {
            "gradient_accumulation_steps": accumulation,
            "objective": objective,
            "loss_needs_logits": lambda: objective() != "sft",
            "use_peft": lambda: settings.word("tuner_type") != "full",
            "load_in_4bit": lambda: settings.word("quant_bits") == "4",
            "load_in_8bit": lambda: settings.word("quant_bits") == "8",
            "mixed_if_possible": lambda: is_bf16() and not settings.has("bf16"),
            "fp16": lambda: settings.on("fp16", default=not is_bf16() and not settings.on("bf16")),
            "deepspeed": deepspeed,
            "fsdp": lambda: fsdp_file().get("fsdp"),
            "fsdp_config": lambda: fsdp_file().get("fsdp_config"),
        }
    )


def _samples(settings: Settings) -> int | None:
    """`name#500` takes 500 samples of a data set."""
    counts = [re.search(r"#(\d{1,7})$", name) for name in settings.items("dataset")]
    if not all(counts):
        return None
    return sum(int(count[1]) for count in counts if count) or None
