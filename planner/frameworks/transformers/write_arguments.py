"""A plan as the arguments of Hugging Face's Trainer, and as those that TRL's scripts add to them."""

import json
from typing import Any

from planner.frameworks.transformers import write_attention
from planner.frameworks.transformers.names import ALL_LINEAR, lora_modules
from planner.frameworks.writing.target import Run
from planner.frameworks.writing.text import Flags
from simulator.samples import sequences_per_sample
from simulator.spec import Job

Arguments = dict[str, Any]  # by name; None leaves one out
_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
# Without it, the Trainer accumulates under no_sync, where each FSDP rank holds whole gradients.
SYNC_EACH_BATCH = {"gradient_accumulation_kwargs": {"sync_each_batch": True}}


def uses_deepspeed(run: Run) -> bool:
    return run.scenario.framework.name == "transformers-deepspeed"


def uses_fsdp(run: Run) -> bool:
    return not uses_deepspeed(run) and run.strategy.zero > 0


def samples_per_device(run: Run) -> int:
    return run.strategy.micro_batch // sequences_per_sample(run.job)


def shard_group(run: Run) -> int:
    """The ranks over which FSDP shards one copy of the model."""
    return run.strategy.zero_group or run.strategy.gpus


def mixed_precision(run: Run) -> str:
    """Accelerate's word. Under FSDP any mixed precision makes fp32 master weights, so pure bf16 must go without."""
    job = run.job
    if job.precision == "fp32" or (job.master_weights == "none" and uses_fsdp(run)):
        return "no"
    return job.precision


def loss_of(job: Job) -> str:
    """plain; linear, which never holds the logits; or chunked, which holds them in 16 bits."""
    if not job.fused_cross_entropy:
        return "plain"
    return "linear" if job.loss_kernel == "best" else job.loss_kernel


def optimizer_name(run: Run) -> str:
    if run.job.optimizer == "adam8bit":  # bitsandbytes cannot step FSDP2's sharded tensors, and torchao can
        return "adamw_torch_8bit" if uses_fsdp(run) else "adamw_bnb_8bit"
    return "adamw_torch_fused" if run.job.fused_optimizer else "adamw_torch"


def liger_config(job: Job) -> dict[str, bool]:
    """Liger patches the layers and the loss, unless its config holds some of that back. TRL has a loss of its own."""
    loss = loss_of(job)
    if job.trainer == "trl" or not uses_liger(job):
        return {}
    config: dict[str, bool] = {}
    if not job.fused_kernels:
        config |= dict.fromkeys(("rope", "rms_norm", "swiglu", "geglu"), False)
    if loss != "linear":
        config["fused_linear_cross_entropy"] = False
    if loss == "chunked":
        config["cross_entropy"] = True
    return config


def uses_liger(job: Job) -> bool:
    return job.fused_kernels or (loss_of(job) != "plain" and job.trainer != "trl")


def liger_arguments(job: Job, *, as_flags: bool) -> Arguments:
    """The Trainer's parser stops at a config that is given as a flag."""
    config = None if as_flags else liger_config(job)
    return {"use_liger_kernel": uses_liger(job), "liger_kernel_config": config or None}


def head_environment(run: Run) -> dict[str, str]:
    """Keeps a frozen head out of FSDP where Liger's loss could not read it otherwise.

    Under adapters, Accelerate 1.16 makes the head a unit of its own, which is gathered only when it is called. Liger
    reads its weight without calling it, and the first step fails. A tied head is gathered with the embedding.
    """
    job = run.job
    has_liger_loss = loss_of(job) == "linear" and job.trainer not in ("trl", "axolotl")
    if uses_fsdp(run) and job.lora_rank and has_liger_loss and not run.model.tied_embeddings:
        return {"FSDP_IGNORED_MODULES": ".*lm_head"}
    return {}


def trainer_arguments(run: Run) -> Arguments:
    """All but the sharding, which the launcher's config or `fsdp_arguments` states."""
    job = run.job
    precision = mixed_precision(run)
    offloads_inputs = job.activation_offload and run.recomputes_all
    return {
        "per_device_train_batch_size": samples_per_device(run),
        "gradient_accumulation_steps": run.micro_batches,
        "gradient_checkpointing": run.recomputes_all,
        "gradient_checkpointing_kwargs": {"use_reentrant": False, "offload": True} if offloads_inputs else None,
        "bf16": precision == "bf16",
        "fp16": True if precision == "fp16" else None,
        "optim": optimizer_name(run),
        "torch_compile": job.compile or None,
        "accelerator_config": SYNC_EACH_BATCH if uses_fsdp(run) and job.sync_each_batch else None,
        **liger_arguments(job, as_flags=True),
    }


def fsdp_arguments(run: Run) -> Arguments:
    """FSDP2 without a config of Accelerate's. The words of `fsdp` are the form that every release takes."""
    frees_weights = run.strategy.zero == 3
    words = ["full_shard" if frees_weights else "shard_grad_op", "auto_wrap"]
    if run.job.weight_offload:
        words.append("offload")
    config = {"version": 2, "reshard_after_forward": frees_weights}
    return {"fsdp": " ".join(words), "fsdp_config": config}


def parallelism(run: Run) -> dict[str, Any]:
    """Accelerate's device mesh, for hybrid sharding and for split sequences. Empty if there is neither."""
    strategy = run.strategy
    if uses_deepspeed(run) and strategy.cp > 1:
        return {
            "dp_replicate_size": 1,
            "dp_shard_size": strategy.dp,
            "sp_size": strategy.cp,
            "sp_backend": "deepspeed",
            "sp_seq_length_is_variable": True,
            "sp_attn_implementation": attention_name(run),
        }
    group = shard_group(run)
    if not uses_fsdp(run) or (group == strategy.gpus and strategy.cp == 1):
        return {}
    mesh: dict[str, Any] = {"dp_replicate_size": strategy.gpus // group, "dp_shard_size": group // strategy.cp}
    if strategy.cp > 1:
        mesh |= {"cp_size": strategy.cp, "cp_comm_strategy": "allgather"}
    return mesh


def attention_name(run: Run) -> str:
    return write_attention.implementation(run.model, run.job)


def experts_name(run: Run, current: Any = None) -> Any:
    """`experts_implementation`, where transformers 5 would group the experts. `current` is a file's own."""
    if not (run.model.moe and run.scenario.framework.stacks_experts):
        return current
    if run.job.expert_kernel == "loop":
        return "eager"
    return "grouped_mm" if current == "eager" else current


def loaded_dtype(run: Run) -> str:
    """The type in which the script loads the model. FSDP and ZeRO make their own fp32 master weights."""
    job = run.job
    holds_master_weights = not job.lora_rank and job.master_weights == "fp32"
    if job.base_weights == "fp32" or (holds_master_weights and not uses_deepspeed(run) and not uses_fsdp(run)):
        return "float32"
    return _DTYPES[job.precision]


def script_arguments(run: Run) -> Arguments:
    """What the Trainer leaves to the script, by the names in TRL's scripts."""
    job = run.job
    arguments: Arguments = {
        "max_length": job.seq_len,
        "dtype": loaded_dtype(run),
        "attn_implementation": attention_name(run),
        "packing": job.packing or None,
        "padding_free": True if job.padding == "none" else None,
        "pad_to_multiple_of": 2 * run.strategy.cp if run.strategy.cp > 1 else None,
        "activation_offloading": True if job.activation_offload and not run.recomputes_all else None,
    }
    if experts := experts_name(run):
        arguments["model_init_kwargs"] = {"experts_implementation": experts}
    if job.lora_rank:
        arguments |= {
            "use_peft": True,
            "lora_r": job.lora_rank,
            "lora_target_modules": lora_modules(run.scenario) or ALL_LINEAR,
            "lora_dropout": job.lora_dropout,
        }
    if job.base_weights == "int8":
        arguments["load_in_8bit"] = True
    if job.base_weights == "nf4":
        # Only weights that are stored in a floating type can be sharded.
        storage = loaded_dtype(run) if run.strategy.zero else None
        arguments |= {"load_in_4bit": True, "use_bnb_nested_quant": True, "bnb_4bit_quant_storage": storage}
    return arguments


def as_word(value: Any) -> str:
    """A value as the Trainer's parser takes it on a command line."""
    return json.dumps(value) if isinstance(value, bool | dict) else str(value)


def as_flags(arguments: Arguments) -> Flags:
    return {
        f"--{name}": tuple(value) if isinstance(value, list) else as_word(value)
        for name, value in arguments.items()
        if value is not None
    }
