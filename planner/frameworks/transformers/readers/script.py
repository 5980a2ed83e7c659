"""The flags of a training script on the Trainer or on TRL 1.20, or a YAML file of them."""

from planner.frameworks.transformers.readers.arguments import read_trainer, refuse_online_rl
from planner.frameworks.transformers.readers.factory import KTO_NOTE
from planner.frameworks.transformers.readers.place import Place
from planner.inputs.accounting import account
from planner.inputs.reading import Reading
from planner.inputs.settings import Settings

# Only TRL's parser has these.
TRL_KEYS = {"use_peft", "dataset_text_field", "packing_strategy", "assistant_only_loss", "completion_only_loss"}
_TRL_DEFAULTS = {"max_length": 1024, "gradient_checkpointing": True, "lora_r": 16, "lora_dropout": 0.05}
# Scripts name what the Trainer leaves to them in several ways.
NAMES = {
    "model_name_or_path": "model_name_or_path model_name model_path model_id",
    "max_length": "max_length max_seq_length model_max_length max_seq_len block_size cutoff_len",
    "dtype": "model_init_kwargs.dtype model_init_kwargs.torch_dtype dtype torch_dtype",
    "attn_implementation": "model_init_kwargs.attn_implementation attn_implementation",
    "experts_implementation": "model_init_kwargs.experts_implementation experts_implementation",
    "use_peft": "use_peft use_lora lora_enable use_peft_lora",
    "lora_r": "lora_r lora_rank",
    "lora_target_modules": "lora_target_modules target_modules",
    "load_in_4bit": "load_in_4bit q_lora use_4bit_quantization",
    "double_quantization": "use_bnb_nested_quant use_nested_quant double_quant bnb_4bit_use_double_quant",
}
OBJECTIVES = {"sft": "sft", "dpo": "dpo", "kto": "dpo", "reward": "pairs", "orpo": "pairs", "cpo": "pairs"}
ONLINE = ("grpo", "rloo", "ppo", "online_dpo", "xpo", "nash_md")
_ONLINE_KEYS = {"num_generations", "reward_funcs", "num_ppo_epochs"}


def read(settings: Settings, place: Place, method: str = "", is_trl: bool = False) -> Reading:
    """`method` is what the program's name says it trains with. `is_trl` says that the program is TRL's own."""
    keys = set(settings.values)
    if method in ONLINE or keys & _ONLINE_KEYS:
        refuse_online_rl("TRL", method if method in ONLINE else "grpo or a like method")
    if not method and keys & {"beta", "precompute_ref_log_probs"}:
        method = "dpo"
    own = Reading({}, [KTO_NOTE] if method == "kto" else [])
    if isinstance(settings.peek("model_init_kwargs"), str):
        settings = settings.with_values({"model_init_kwargs": place.table(settings, "model_init_kwargs")})
    arguments = settings.renamed(NAMES)

    def objective() -> str:
        return "pairs" if settings.on("precompute_ref_log_probs") else OBJECTIVES.get(method, "sft")

    if is_trl or keys & TRL_KEYS:
        arguments = arguments.with_defaults(_TRL_DEFAULTS | {"dtype": "float32", "double_quantization": False})
        is_bf16_by_default = not settings.has("bf16") and not settings.uses("fp16")
        arguments = arguments.with_values({"bf16": True}) if is_bf16_by_default else arguments
        if not is_trl and not arguments.has("use_liger_kernel"):
            own.notes.append("the loss is taken to be the plain one; TRL 1.20 fuses it, so for that give --trainer trl")
    elif arguments.has("lora_r"):  # a script with no switch for its adapters
        arguments = arguments.with_defaults({"use_peft": True})
    arguments = arguments.with_rules({"objective": objective})
    if arguments.has("bits") and not arguments.has("load_in_4bit", "load_in_8bit"):  # as in LLaVA's and QLoRA's scripts
        arguments = arguments.with_rules(
            {"load_in_4bit": lambda: settings.count("bits") == 4, "load_in_8bit": lambda: settings.count("bits") == 8}
        )
    reading = read_trainer(arguments, place, "trl" if is_trl else "transformers", own)
    account(reading, arguments, "trl")
    return reading
