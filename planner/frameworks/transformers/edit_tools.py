"""A plan in the settings of each fine-tuning tool, as a config's keys or as a command's flags."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from planner.frameworks.editing.dialect import Dialect, Values, Written
from planner.frameworks.transformers import edit_arguments as shared
from planner.frameworks.transformers import write_deepspeed
from planner.frameworks.transformers.edit_arguments import File
from planner.frameworks.transformers.edit_launch import FRAMEWORKS, deepspeed_file
from planner.frameworks.transformers.names import ALL_LINEAR, lora_modules
from planner.frameworks.transformers.readers.axolotl import LIGER_LAYERS, LIGER_PLUGIN
from planner.frameworks.transformers.readers.file import tool_of
from planner.frameworks.transformers.readers.script import NAMES, TRL_KEYS
from planner.frameworks.transformers.readers.swift import ZERO_PRESET
from planner.frameworks.transformers.write_accelerate import mesh_environment
from planner.frameworks.transformers.write_arguments import (
    attention_name,
    experts_name,
    head_environment,
    liger_arguments,
    loss_of,
    mixed_precision,
    optimizer_name,
    samples_per_device,
    script_arguments,
    shard_group,
    uses_deepspeed,
    uses_fsdp,
)
from planner.frameworks.writing.target import Run
from searchspaces.rules.trainer import loss_needs_logits

Settings = dict[str, Any]
_BITS = {"nf4": 4, "int8": 8}
_MODULES_TRAINED_WHOLE = ("modules_to_save", "lora_modules_to_save", "additional_target")
_NO_MESH = {
    "ACCELERATE_USE_PARALLELISM_CONFIG": "false",
    **{f"PARALLELISM_CONFIG_{name}_SIZE": "1" for name in ("DP_REPLICATE", "DP_SHARD", "CP", "SP")},
}


def _double_quantisation(run: Run, file: File, name: str) -> Settings:
    """nf4 is priced with it, so a file that turns to nf4 gets it. It is on unless the file names it."""
    if not file.has(name):
        return {}
    return {name: True if run.job.base_weights == "nf4" else file.get(name)}


def _factory(run: Run, file: File) -> Settings:
    job = run.job
    settings = {
        "cutoff_len": job.seq_len,
        **shared.batch_and_optimizer(run, file),
        "pure_bf16": job.master_weights == "none",
        "disable_gradient_checkpointing": not run.recomputes_all,
        "use_unsloth_gc": job.activation_offload,
        "flash_attn": shared.attention(run, file.get("flash_attn"), eager="disabled", automatic="auto"),
        "finetuning_type": "lora" if job.lora_rank else "full",
        "quantization_bit": _BITS.get(job.base_weights),
        **_double_quantisation(run, file, "double_quantization"),
        "packing": job.packing,
        **shared.trainer_sharding(run, file),
    }
    if file.has("gradient_checkpointing"):
        settings["gradient_checkpointing"] = run.recomputes_all
    if job.lora_rank:
        settings |= {"lora_rank": job.lora_rank, "lora_target": ",".join(lora_modules(run.scenario) or ["all"])}
    # Its own switch is for all of Liger. The Trainer's can take a part.
    loss = "linear" if job.fused_kernels and not loss_needs_logits(job) else "plain"
    if loss_of(job) == loss and not file.has("use_liger_kernel"):
        return settings | {"enable_liger_kernel": job.fused_kernels}
    return settings | {"enable_liger_kernel": False} | liger_arguments(job, as_flags=file.is_command)


def _axolotl(run: Run, file: File) -> Settings:
    job, strategy = run.job, run.strategy
    is_pure_bf16 = job.precision == "bf16" and mixed_precision(run) == "no"
    settings = {
        "sequence_len": job.seq_len,
        "micro_batch_size": samples_per_device(run),
        "gradient_accumulation_steps": run.micro_batches,
        "gradient_checkpointing": run.recomputes_all,
        "activation_offloading": _axolotl_offloading(run),
        "bf16": mixed_precision(run) == "bf16",
        "bfloat16": is_pure_bf16 or None,
        "fp16": job.precision == "fp16",
        "optimizer": optimizer_name(run),
        "torch_compile": job.compile,
        "sample_packing": job.packing,
        "adapter": None,
        "load_in_4bit": job.base_weights == "nf4",
        "load_in_8bit": job.base_weights == "int8",
        **_double_quantisation(run, file, "bnb_config_kwargs.bnb_4bit_use_double_quant"),
        file.name_among("context_parallel_size sequence_parallel_degree"): strategy.cp if strategy.cp > 1 else None,
        "attn_implementation": shared.attention(run, file.get("attn_implementation")),
        "experts_implementation": experts_name(run, file.get("experts_implementation")),
        **_axolotl_kernels(run, file),
        **shared.gradient_sync(run, file),
    }
    if file.has("batch_size"):  # it takes this or the accumulation
        settings["batch_size"] = samples_per_device(run) * settings.pop("gradient_accumulation_steps")
    if strategy.cp > 1 and not file.get("flash_attention"):
        settings |= {"attn_implementation": "flash_attention_2", "sdp_attention": None}
    if job.lora_rank:
        settings |= {
            "adapter": "qlora" if job.base_weights == "nf4" else "lora",
            "lora_r": job.lora_rank,
            "lora_alpha": file.get("lora_alpha") or job.lora_rank,
            "lora_target_linear": None if lora_modules(run.scenario) else True,
            "lora_target_modules": lora_modules(run.scenario),
        }
    if file.has_accelerate:
        return settings
    return settings | _axolotl_fsdp(run, file) | shared.trainer_deepspeed(run, file)


def _axolotl_offloading(run: Run) -> str | bool:
    """Under adapters, plain offloading switches the checkpointing off."""
    if run.job.activation_offload and run.job.lora_rank and run.recomputes_all:
        return "hidden_states"
    return run.job.activation_offload


def _axolotl_kernels(run: Run, file: File) -> Settings:
    job = run.job
    loss = loss_of(job)
    plugins = list(file.get("plugins") or ())
    has_cut_loss = any("cut_cross_entropy" in plugin for plugin in plugins)
    has_liger_loss = loss == "linear" and job.objective == "sft" and not has_cut_loss
    if (job.fused_kernels or has_liger_loss) and not any("liger" in plugin.lower() for plugin in plugins):
        plugins.append(LIGER_PLUGIN)
    settings: Settings = {"plugins": plugins or None, **dict.fromkeys(LIGER_LAYERS, job.fused_kernels)}
    if job.objective != "sft":
        return settings | {"dpo_use_liger_kernel": loss == "linear"}
    chunked = "liger_cross_entropy" if file.get("liger_cross_entropy") else "chunked_cross_entropy"
    linear = "cut_cross_entropy" if has_cut_loss else "liger_fused_linear_cross_entropy"
    return settings | {linear: loss == "linear", chunked: loss == "chunked"}


def _axolotl_fsdp(run: Run, file: File) -> Settings:
    if not uses_fsdp(run):
        return dict.fromkeys(("fsdp", "fsdp_version", "fsdp_config", "dp_shard_size", "dp_replicate_size"))
    section = file.section("fsdp_config")
    stated_version = file.get("fsdp_version") or section.get("fsdp_version") or section.get("version")
    version = int(stated_version or (1 if section or file.has("fsdp") else 2))
    entries = shared.fsdp_entries(run, section, version)
    if "fsdp_offload_params" not in section:
        entries["offload_params"] = run.job.weight_offload
    if not section:
        entries["auto_wrap_policy"] = "TRANSFORMER_BASED_WRAP"
    has_mesh = version == 2 and (shared.is_hybrid(run) or file.has("dp_shard_size"))
    return {
        "fsdp": [shared.fsdp1_strategy(run, has_mesh), "auto_wrap"] if file.has("fsdp") else None,
        "fsdp_version": version,
        **file.within("fsdp_config", entries),
        "dp_shard_size": shard_group(run) // run.strategy.cp if has_mesh else None,
        "dp_replicate_size": run.strategy.gpus // shard_group(run) if has_mesh else None,
    }


def _swift(run: Run, file: File) -> Settings:
    job = run.job
    settings = {
        file.name_among("max_length packing_length"): job.seq_len,
        **shared.batch_and_optimizer(run, file),
        "torch_dtype": shared.dtype(run, file.get("torch_dtype")),
        "gradient_checkpointing": run.recomputes_all,
        "attn_impl": shared.attention(run, file.get("attn_impl")),
        "experts_impl": experts_name(run, file.get("experts_impl")),
        "sequence_parallel_size": run.strategy.cp,
        file.name_among("tuner_type train_type"): "lora" if job.lora_rank else "full",
        "quant_method": "bnb" if job.base_weights in _BITS else None,
        "quant_bits": _BITS.get(job.base_weights),
        **_double_quantisation(run, file, "bnb_4bit_use_double_quant"),
        "bnb_4bit_quant_storage": script_arguments(run).get("bnb_4bit_quant_storage"),
        **liger_arguments(job, as_flags=file.is_command),
        "fsdp": _swift_fsdp(run, file),
        **shared.trainer_deepspeed(run, file),
    }
    if job.lora_rank:
        settings |= {"lora_rank": job.lora_rank, "target_modules": lora_modules(run.scenario) or ALL_LINEAR}
    if uses_deepspeed(run) and ZERO_PRESET.fullmatch(str(file.get("deepspeed") or "zero0")):
        settings["deepspeed"] = _swift_zero(run) or write_deepspeed.config(run)
    return settings


def _swift_zero(run: Run) -> str | None:
    """The name of the config that it ships for this plan, if there is one."""
    job, zero = run.job, run.strategy.zero
    if job.grad_dtype == "fp32" or (run.strategy.overlap_dp and run.strategy.gpus > 1):
        return None
    if not job.optimizer_offload and not job.weight_offload:
        return f"zero{zero}"
    return f"zero{zero}_offload" if zero > 1 and job.optimizer_offload and job.weight_offload == (zero == 3) else None


def _swift_fsdp(run: Run, file: File) -> Any:
    """It takes a preset, a file, or that file's JSON."""
    if not uses_fsdp(run):
        return None
    if run.strategy.zero == 3 and run.recomputes_all and not shared.is_hybrid(run) and not run.job.weight_offload:
        return "fsdp2"
    version = 1 if shared.is_hybrid(run) else 2
    words = [shared.fsdp1_strategy(run), "auto_wrap", *(["offload"] if run.job.weight_offload else [])]
    return {"fsdp": " ".join(words), "fsdp_config": {"fsdp_version": version}}


def _script_experts(run: Run, file: File, *, is_trl: bool) -> Settings:
    name = "experts_implementation"
    if file.has(name):
        return {name: experts_name(run, file.get(name))}
    wanted = experts_name(run, file.section("model_init_kwargs").get(name))
    if wanted and (is_trl or file.has("model_init_kwargs")):
        return file.within("model_init_kwargs", {name: wanted})
    return {}


def _script(run: Run, file: File) -> Settings:
    """What the Trainer leaves to a script is set only where the script has a flag for it, or is TRL's."""
    job = run.job
    is_trl = job.trainer == "trl" or file.has(*TRL_KEYS)
    settings = {
        **shared.batch_and_optimizer(run, file),
        **shared.checkpointing(run, file),
        **liger_arguments(job, as_flags=file.is_command),
        **shared.trainer_sharding(run, file, has_mesh=file.is_command),
    }
    if file.is_command and not file.has_accelerate:
        settings |= {f"${name}": value for name, value in (_NO_MESH | mesh_environment(run)).items()}
    if "zero_stage" in file.written.launcher:
        settings["zero_stage"] = run.strategy.zero

    def current(name: str) -> Any:
        return file.get(file.name_among(NAMES[name]))

    kernel = shared.attention(run, current("attn_implementation"))
    own = script_arguments(run) | {
        "dtype": shared.dtype(run, current("dtype")),
        "attn_implementation": attention_name(run) if run.strategy.cp > 1 else kernel,
    }
    own.pop("model_init_kwargs", None)  # a file may have other entries there, which stay
    settings |= _script_experts(run, file, is_trl=is_trl)
    for name, value in own.items():
        names = NAMES.get(name, name)
        if file.has(*names.split()):
            settings[file.name_among(names)] = value
        elif is_trl:
            settings[name] = value
    return settings


_TOOLS: Mapping[str, Callable[[Run, File], Settings]] = {
    "llama-factory": _factory,
    "axolotl": _axolotl,
    "ms-swift": _swift,
    "trl": _script,
}


def _tool(written: Written) -> str | None:
    if written.framework not in FRAMEWORKS:
        return None
    if written.suffix:
        return tool_of(written.values)
    program = str(written.values.get("program", ""))
    if program.startswith("swift"):
        return "ms-swift" if written.has("--model") else None
    if written.has("--config") or program.startswith("axolotl"):  # the config is edited, with the flags over it
        return None
    return tool_of(written.values) or ("trl" if written.has("--num_train_epochs", "--use_peft") else None)


def _settings(run: Run, written: Written) -> Values:
    file = File(written)
    settings = _TOOLS[str(_tool(written))](run, file)
    if not file.has(*_MODULES_TRAINED_WHOLE):  # a head that is trained must stay in FSDP, which sums its gradients
        settings |= {f"${name}": value for name, value in head_environment(run).items()}
    return file.spelt(settings)


DIALECT = Dialect(
    lambda written: bool(_tool(written)),
    _settings,
    frameworks=FRAMEWORKS,
    named_config=partial(deepspeed_file, "deepspeed"),
)
