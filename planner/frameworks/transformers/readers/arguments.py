"""The TrainingArguments of Hugging Face's Trainer, which every fine-tuning tool here builds on.

Each tool's reader puts its settings and defaults under these names. What the Trainer leaves to the script goes by
TRL's: model_name_or_path, max_length, dtype, attn_implementation, use_peft, lora_r, packing and so on. Others are
`double_quantization`, `objective`, and `mixed_if_possible` for a tool that takes the device's best 16-bit type unless
told otherwise.
"""

import re
from dataclasses import replace
from typing import Any, NoReturn

from planner.frameworks.transformers.readers import sharding, unpriced
from planner.frameworks.transformers.readers.accelerate import read_launcher
from planner.frameworks.transformers.readers.model import named_model, read_adapters
from planner.frameworks.transformers.readers.place import Place
from planner.inputs.accounting import account
from planner.inputs.merging import merge
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import DIFFERS, LESS_MEMORY, Settings, whole
from simulator.errors import InputError
from simulator.spec import Device

DEFAULTS = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1, "num_train_epochs": 3}
_DTYPES = {
    **dict.fromkeys(("float32", "fp32", "float"), "fp32"),
    **dict.fromkeys(("bfloat16", "bf16", "auto"), "bf16"),  # checkpoints are stored in bf16
    **dict.fromkeys(("float16", "fp16", "half"), "fp16"),
    "": None,
}
_ADAMS = ("adamw_torch", "adamw_torch_fused", "adamw_hf", "adamw_apex_fused", "adamw_torch_npu_fused")
_PAGED_ADAM = "paged_adamw_32bit"  # its moments move to the host only once memory has run out
_8BIT_ADAMS = ("adamw_bnb_8bit", "adamw_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "ao_adamw_8bit")
_LIGER_LAYERS = ("rms_norm", "swiglu")


def refuse_online_rl(tool: str, method: str) -> NoReturn:
    raise InputError(
        f"this is {tool}'s {method.upper()}, online reinforcement learning, which the planner does not plan\n"
        "for the policy's training step alone, without generation, give flags: "
        "planner estimate MODEL --framework transformers --gpus N --seq-len N --global-batch N"
    )


def read_trainer(arguments: Settings, place: Place, trainer: str, own: Reading | None = None) -> Reading:
    """`own` is what the tool's reader made of the settings that only it has. The caller accounts for the rest."""
    arguments = arguments.with_defaults(DEFAULTS)
    reading = Reading({"job": {"trainer": trainer}})
    _read_batch(arguments, reading)
    _read_data(arguments, reading)
    _read_checkpointing(arguments, place, reading)
    _read_kernels(arguments, place, reading)
    _read_optimizer(arguments, reading)
    read_adapters(arguments, reading)
    if arguments.on("load_in_4bit", "load_in_8bit") and not arguments.on("use_peft"):
        reading.notes.append(f"not modelled: quantised weights without adapters ({LESS_MEMORY})")
    reading.fill("job", precision=lambda: _mixed_precision(arguments))

    parts = [place.cluster, read_launcher(place), _sharding(arguments, place), reading, own or Reading({})]
    reading = merge([*parts, named_model(arguments, place)])
    if "gpus" not in reading.values.get("cluster", {}):
        reading.unknown.setdefault("cluster.gpus", "the input has no GPU count")
    arguments.accept("dtype")
    if place.given is not None:
        _complete(arguments, place.given, place.device(), reading)
        settled = _settled(reading, place.given)
        sharding.add_warnings(parts, settled, reading)
        unpriced.warn(arguments, Settings(settled), place.device(), reading)
    return reading


def _settled(reading: Reading, given: Settings) -> dict[str, Any]:
    """What all the inputs say, with what only the second reading finds: the named model, and the weights' type."""
    settled = {**reading.values, **given.values}
    for section in ("model", "job", "strategy"):
        settled[section] = {**reading.values.get(section, {}), **given.section(section).values}
    return settled


def _read_batch(arguments: Settings, reading: Reading) -> None:
    def sequences() -> int:
        samples = arguments.need("per_device_train_batch_size")
        return samples if arguments.word("objective", default="sft") == "sft" else 2 * samples

    reading.fill("strategy", micro_batch=sequences)
    reading.count_micro_batches(lambda: arguments.need("gradient_accumulation_steps"))
    if "strategy.micro_batch" in reading.unknown:
        reading.unknown["job.global_batch"] = reading.unknown["strategy.micro_batch"]


def _read_data(arguments: Settings, reading: Reading) -> None:
    def max_steps() -> int | None:
        count = whole(arguments.raw("max_steps") or 0, arguments.spell("max_steps"), least=-1)
        return count if count > 0 else None

    def padding() -> str | None:
        if arguments.on("padding_free"):
            return "none"
        return "max_length" if arguments.on("pad_to_max_length") else None

    reading.fill(
        "job",
        seq_len=lambda: arguments.need("max_length"),
        objective=lambda: arguments.word("objective") or None,
        packing=lambda: arguments.on("packing") or None,
        padding=padding,
    )
    # The length of the run changes no step, so it may stay open.
    length = Reading({})
    length.fill("job", max_steps=max_steps, epochs=lambda: arguments.number("num_train_epochs") or None)
    reading.values["job"] |= length.values.get("job", {})


def _read_checkpointing(arguments: Settings, place: Place, reading: Reading) -> None:
    arguments = arguments.renamed(
        {"gradient_checkpointing_kwargs": "activation_checkpointing_kwargs gradient_checkpointing_kwargs"}
    )
    options = place.section(arguments, "gradient_checkpointing_kwargs", reading)

    def recomputed() -> str | None:
        arguments.accept("gradient_checkpointing")
        name = "activation_checkpointing" if arguments.has("activation_checkpointing") else "gradient_checkpointing"
        return "all" if arguments.on(name) else None

    reading.fill("strategy", recompute_layers=recomputed)
    reading.fill(
        "job", activation_offload=lambda: options.on("offload") or arguments.on("activation_offloading") or None
    )
    if options.count("every_n_layers", default=1) > 1:
        reading.notes.append("every_n_layers is read as recomputing every layer (the real run needs more memory)")
        reading.doubts.append(options.spell("every_n_layers"))

    accelerator = place.section(arguments, "accelerator_config", reading)
    reading.fill("job", sync_each_batch=lambda: accelerator.on("gradient_accumulation_kwargs.sync_each_batch"))
    account(reading, accelerator, "trainer-accelerator")


def _read_kernels(arguments: Settings, place: Place, reading: Reading) -> None:
    reading.fill(
        "job",
        attention=lambda: "unfused" if arguments.word("attn_implementation") == "eager" else None,
        attention_kernel=lambda: _attention_kernel(arguments.word("attn_implementation")),
        expert_kernel=lambda: "loop" if arguments.word("experts_implementation") == "eager" else None,
        compile=lambda: arguments.on("torch_compile") or arguments.uses("torch_compile_backend") or None,
    )
    config = place.section(arguments, "liger_kernel_config", reading)
    if not arguments.has("use_liger_kernel"):  # so a search may choose
        return

    def fused_layers() -> bool:
        return arguments.on("use_liger_kernel") and all(config.on(name, default=True) for name in _LIGER_LAYERS)

    def fused_loss() -> str | None:
        if not arguments.on("use_liger_kernel") or arguments.on("loss_needs_logits"):
            return None
        if config.on("fused_linear_cross_entropy", default=True):
            return "linear"
        return "chunked" if config.on("cross_entropy") else None

    reading.fill("job", fused_kernels=fused_layers)
    if reading.values["job"]["trainer"] != "trl":  # which has a fused loss of its own
        reading.fill("job", fused_cross_entropy=lambda: fused_loss() is not None, loss_kernel=fused_loss)


def _attention_kernel(name: str) -> str | None:
    """For names such as flash_attention_3, fa3 and kernels-community/vllm-flash-attn3. SDPA runs FlashAttention-2."""
    newer = re.search(r"(?:flash[-_]att(?:n|ention)_?|^fa)([34])", name)
    return f"flash{newer[1]}" if newer else None


def _read_optimizer(arguments: Settings, reading: Reading) -> None:
    def optimizer() -> str | None:
        name = arguments.word("optim", default="adamw_torch_fused")
        if name in _8BIT_ADAMS:
            return "adam8bit"
        if name == "muon":
            return name
        if name not in (*_ADAMS, _PAGED_ADAM):
            reading.notes.append(f"not modelled: the optimizer {name[:40]}, which is read as AdamW ({DIFFERS})")
        return None

    reading.fill(
        "job",
        optimizer=optimizer,
        fused_optimizer=lambda: False if arguments.word("optim") == "adamw_torch" else None,
    )


def _mixed_precision(arguments: Settings) -> str | None:
    enabled = [name for name in ("bf16", "fp16") if arguments.on(name)]
    if len(enabled) > 1:
        raise InputError(f"both {arguments.spell('bf16')} and {arguments.spell('fp16')} are on")
    return enabled[0] if enabled else None


def _sharding(arguments: Settings, place: Place) -> Reading:
    uses_fsdp = arguments.uses("fsdp")
    if arguments.uses("deepspeed"):
        if uses_fsdp:
            raise InputError(f"{arguments.spell('deepspeed')} and {arguments.spell('fsdp')} do not go together")
        arguments.accept("fsdp_config")
        return sharding.named_deepspeed(arguments, "deepspeed", place)
    if not uses_fsdp:
        arguments.accept("fsdp_config")  # the Trainer ignores it
        return Reading({})
    missing = Reading({})
    try:
        config = place.section(arguments, "fsdp_config", missing)
        words = [word.lower() for word in arguments.items("fsdp")]
    except Unknown as why:
        return Reading({"framework": "transformers"}, unknown={"strategy.zero": str(why)})
    if arguments.has("fsdp_min_num_params"):  # transformers 4 has it as a flag too
        config = config.with_defaults({"min_num_params": arguments.peek("fsdp_min_num_params")})
    reading = sharding.fsdp(config, words, place)
    account(reading, config, "trainer-fsdp")
    return replace(merge([missing, reading]), refine=reading.refine)


def _complete(arguments: Settings, given: Settings, device: Device | None, reading: Reading) -> None:
    """Add what depends on the other inputs, such as Accelerate's config: the sharding, and so the weights' type."""
    job, strategy = reading.values["job"], reading.values.setdefault("strategy", {})
    framework = reading.values["framework"] = given.word("framework", default="transformers")
    zero = strategy.get("zero")
    if zero is None and "strategy.zero" not in reading.unknown:
        strategy["zero"] = given.count_or_zero("strategy.zero")
        # A bare --zero asks about this same job under another sharding, so it must not change the numerics.
        zero = strategy["zero"] if given.has("framework") else 0

    try:
        loaded = arguments.choice("dtype", _DTYPES, "")
    except Unknown:
        loaded = None
    precision = given.word("job.precision")
    if not precision and arguments.on("mixed_if_possible"):
        precision = "fp16" if device and not device.has_bf16 else "bf16"
    is_mixed = bool(precision)
    if not is_mixed and "job.precision" not in reading.unknown:
        # Without mixed precision ZeRO trains in fp32, and so does a script that does not say how it loads the model.
        job["precision"] = precision = "fp32" if framework != "transformers" else loaded or "fp32"
    if framework != "transformers" or precision == "fp32":
        return

    if job.get("lora_rank"):
        if loaded == "fp32" and "base_weights" not in job:
            job["base_weights"] = "fp32"
        return
    upcasts = bool(zero) and is_mixed  # FSDP's mixed precision makes fp32 master weights
    if loaded == "bf16" and precision != "fp16" and not upcasts:
        job |= {"master_weights": "none", "grad_dtype": "bf16", "optimizer_dtype": "bf16"}
    elif loaded is None and not upcasts:
        reading.notes.append("the script is taken to load the model in fp32; for bf16, give --master-weights none")
