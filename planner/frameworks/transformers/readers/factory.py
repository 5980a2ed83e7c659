"""LLaMA-Factory 0.9.5's YAML, which holds the Trainer's arguments beside its own."""

from planner.frameworks.transformers.readers.arguments import read_trainer, refuse_online_rl
from planner.frameworks.transformers.readers.place import Place
from planner.inputs.accounting import account
from planner.inputs.reading import Reading
from planner.inputs.settings import DIFFERS, LESS_MEMORY, Settings
from simulator.spec.record import MAX_SIZE

_DEFAULTS = {"cutoff_len": 2048, "lora_rank": 8, "lora_target": "all", "freeze_vision_tower": True}
_NAMES = {"max_length": "cutoff_len", "lora_r": "lora_rank", "lora_target_modules": "lora_target"}
_OBJECTIVES = {"pt": "sft", "sft": "sft", "rm": "pairs", "dpo": "dpo", "kto": "dpo", "ppo": "ppo"}
_HAS_ADAPTERS = {"lora": True, "oft": True, "freeze": False, "full": False}
KTO_NOTE = f"KTO is priced as DPO, with each sample and its KL partner as a pair ({LESS_MEMORY})"


def read(settings: Settings, place: Place) -> Reading:
    if settings.word("stage") == "ppo":
        refuse_online_rl("LLaMA-Factory", "ppo")
    settings = settings.with_defaults({new: _DEFAULTS[old] for new, old in _NAMES.items()} | _DEFAULTS)
    arguments = _as_trainer_arguments(settings)
    own = Reading({})
    own.fill("job", samples=lambda: _samples(settings), document_tokens=lambda: _attended_tokens(arguments, place))
    if settings.word("stage") == "kto":
        own.notes.append(KTO_NOTE)
    if (kind := settings.word("finetuning_type")) in ("oft", "freeze"):
        priced_as, effect = ("LoRA", DIFFERS) if kind == "oft" else ("training every weight", LESS_MEMORY)
        own.notes.append(f"finetuning_type {kind} is priced as {priced_as} ({effect})")
        own.doubts.append("finetuning_type")
    if (bits := settings.count("quantization_bit", default=4)) not in (4, 8):
        own.notes.append(f"not modelled: quantization_bit {bits}, which is read as 16 bits ({LESS_MEMORY})")
    if settings.peek("quantization_method") == "bitsandbytes":  # its earlier name for bnb
        settings.accept("quantization_method")
    reading = read_trainer(arguments, place, "llama-factory", own)
    account(reading, arguments, "llama-factory")
    return reading


def _as_trainer_arguments(settings: Settings) -> Settings:
    def has_adapters() -> bool:
        return settings.choice("finetuning_type", _HAS_ADAPTERS, "lora")

    def objective() -> str:
        if settings.word("stage") == "dpo" and settings.word("pref_loss") in ("orpo", "simpo"):
            return "pairs"
        return settings.choice("stage", _OBJECTIVES, "sft")

    def checkpointing() -> bool:
        # It switches the model's own checkpointing on, whatever the Trainer's argument says.
        return settings.on("gradient_checkpointing") or not settings.on("disable_gradient_checkpointing")

    def liger() -> bool | None:
        names = ("enable_liger_kernel", "use_liger_kernel")
        return settings.on(*names) if settings.has(*names) else None

    # max_length is its own too, but only for generation.
    lengths = {key: value for key, value in settings.values.items() if key != "max_length"}
    return (
        Settings(lengths, settings.spell, settings.asked, settings.added, settings.defaults)
        .renamed(_NAMES)
        .with_rules(
            {
                "use_peft": has_adapters,
                "objective": objective,
                "loss_needs_logits": lambda: objective() != "sft",
                # It loads 16-bit weights, and casts those that it trains to fp32.
                "dtype": lambda: "bfloat16" if settings.on("pure_bf16") or has_adapters() else "float32",
                "load_in_4bit": lambda: settings.count("quantization_bit") == 4,
                "load_in_8bit": lambda: settings.count("quantization_bit") == 8,
                "attn_implementation": lambda: settings.word("flash_attn").replace("disabled", "eager"),
                "gradient_checkpointing": checkpointing,
                "activation_offloading": lambda: settings.on("use_unsloth_gc"),
                "use_liger_kernel": liger,
                "packing": lambda: (
                    settings.on("neat_packing") or settings.on("packing", default=settings.word("stage") == "pt")
                ),
                "optim": lambda: "muon" if settings.on("use_muon") else settings.raw("optim"),
            }
        )
    )


def _samples(settings: Settings) -> int | None:
    """At most this many: max_samples caps each data set."""
    most = settings.count("max_samples", most=2**62)
    count = most and most * max(1, len(settings.items("dataset")))
    return count if count and count <= MAX_SIZE else None


def _attended_tokens(arguments: Settings, place: Place) -> int | None:
    """Only neat packing masks attention between samples. Otherwise it spans the sequence, whichever input sets that."""
    if not arguments.on("packing") or arguments.on("neat_packing"):
        return None
    given_length = place.given.count("job.seq_len") if place.given else None
    return given_length or arguments.need("max_length")
