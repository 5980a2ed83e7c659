"""DeepSpeed's JSON config. JSON has no comments, so what it leaves to the user's code is told in warnings."""

import json
from collections.abc import Iterator
from typing import Any

from planner.frameworks.writing.environment import CUDA_ALLOCATOR, allocator
from planner.frameworks.writing.target import Export, Run, Start, Target
from planner.frameworks.writing.text import content_name, routing_notes, shell_exports, shell_file
from planner.frameworks.writing.unplanned import source_note
from simulator.cost.state import calls_for_bf16_optimizer
from simulator.scenario import Scenario
from simulator.spec import Job, Model

_LOSSES = {
    "best": "a fused cross-entropy",
    "linear": "the head and the loss in one kernel, as Liger's",
    "chunked": "a loss that runs in pieces over 16-bit logits",
}


def _config(run: Run) -> dict[str, Any]:
    s = run.strategy
    job = run.job
    zero: dict[str, Any] = {"stage": s.zero, "overlap_comm": s.overlap_dp}
    config: dict[str, Any] = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": s.micro_batch,
        "gradient_accumulation_steps": run.micro_batches,
        "zero_optimization": zero,
    }
    if job.precision != "fp32":
        config[job.precision] = {"enabled": True}
        config["data_types"] = {"grad_accum_dtype": "fp32" if job.grad_dtype == "fp32" else job.precision}
    if calls_for_bf16_optimizer(job, s.zero):  # which otherwise keeps the 16-bit gradients beside the fp32 ones
        config["bf16"]["immediate_grad_update"] = job.immediate_grad_update
    if job.optimizer_offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if job.weight_offload:
        zero["offload_param"] = {"device": "cpu", "pin_memory": True}
    if job.optimizer == "adam8bit":
        config["zero_allow_untested_optimizer"] = True
    if s.tp > 1:
        config["tensor_parallel"] = _tensor_parallel(run)
        del config["train_batch_size"]  # DeepSpeed checks it before it knows that TP ranks share a batch
    if s.ep > 1:
        config["expert_parallel"] = {"enabled": True, "autoep_size": s.ep}
        if preset := _expert_preset(run.model):
            config["expert_parallel"]["preset_model"] = preset
        if job.moe_dispatcher == "deepep":
            tokens = s.micro_batch * job.seq_len
            config["expert_parallel"] |= {"comm_backend": "deepep", "comm_max_tokens_per_rank": tokens}
    if run.recomputes_all:
        config["activation_checkpointing"] = {"partition_activations": False, "cpu_checkpointing": False}
    return config


def _tensor_parallel(run: Run) -> dict[str, Any]:
    """By default AutoTP gathers the logits, and every rank keeps an untied embedding whole."""
    settings: dict[str, Any] = {"autotp_size": run.strategy.tp, "vocab_parallel_lm_head": True}
    if not run.model.tied_embeddings:
        settings["vocab_parallel_embedding"] = True
    if run.job.fused_cross_entropy:  # AutoTP puts its own loss in place of the model's
        settings["vocab_parallel_ce_backend"] = "fused_linear" if run.job.loss_kernel == "linear" else "liger"
    return settings


def _expert_preset(model: Model) -> str | None:
    """AutoEP finds its own families by their type, but raises for others built like them, as GLM-4.5 and Qwen3-Next."""
    moe = model.moe
    if not (moe and moe.shared_ffn_hidden):
        return None
    if moe.balancing == "bias" and not model.numerics.activation_limit:  # its experts do not clamp
        return "deepseek_v3"
    return "qwen3_5_moe" if moe.shared_gate and model.linear_attention else None


def _loss(job: Job) -> str:
    if not job.fused_cross_entropy:
        return "the plain cross-entropy"
    return _LOSSES[job.loss_kernel]


def _optimizer(job: Job) -> str:
    if job.optimizer_offload:  # it raises for any other
        return "deepspeed.ops.adam.DeepSpeedCPUAdam, or an optimizer section in this config"
    if job.optimizer == "adam8bit":
        return "an 8-bit Adam"
    return "a fused Adam" if job.fused_optimizer else "PyTorch's foreach Adam"


def _left_to_code(run: Run) -> str:
    job = run.job
    adapters = f"LoRA of rank {job.lora_rank} on {', '.join(job.lora_targets)}, with dropout {job.lora_dropout:g}"
    settings = {
        f"sequences of {job.seq_len} tokens": True,
        f"{job.attention_kernel or job.attention} attention": True,
        "experts that run one by one": job.expert_kernel == "loop",
        "attention masked by document": job.document_tokens is not None,
        _loss(job): True,
        f"the loss in {job.cross_entropy_chunks} pieces": job.cross_entropy_chunks > 1,
        "Liger's kernels": job.fused_kernels,
        "a fused gated activation": job.fused_activation,
        _optimizer(job): True,
        "the model's own loss, by passing `labels`, since TP splits the logits": run.strategy.tp > 1,
        "Hugging Face's experts of a family that AutoEP knows, or it trains without EP": run.strategy.ep > 1,
        "parameter groups from deepspeed.moe.utils.configure_moe_param_groups": run.strategy.ep > 1,
        "a model built under deepspeed.zero.Init": run.strategy.zero == 3 and job.meta_device_init,
        "recompute of every layer, as by model.gradient_checkpointing_enable()": run.recomputes_all,
        "torch.compile, as by engine.compile()": job.compile,
        adapters: job.lora_rank > 0,
        "frozen weights in NF4": job.base_weights == "nf4",
    }
    return f"your training code must provide: {'; '.join(setting for setting, used in settings.items() if used)}"


def _trainer_note(run: Run) -> str:
    precision = "" if run.job.precision == "fp32" else f" --{run.job.precision}"
    return (
        "Hugging Face's Trainer stops unless its own flags agree: "
        f"--per_device_train_batch_size {run.strategy.micro_batch} "
        f"--gradient_accumulation_steps {run.micro_batches}{precision}"
    )


def _write(run: Run) -> Export:
    config = _config(run)
    notes = [source_note(run.model, "your training code"), _left_to_code(run), _trainer_note(run), *routing_notes(run)]
    if run.job.expandable_segments:
        notes.append(f"the figures assume {CUDA_ALLOCATOR}=expandable_segments:True in the environment")
    return Export(json.dumps(config, indent=2) + "\n", config, tuple(notes))


def _start(run: Run) -> Start:
    written = _write(run)
    name = f"{content_name('deepspeed', written.text)}.json"
    setup = shell_exports(allocator(run))
    setup += f'export DEEPSPEED_CONFIG="$PWD/{name}"\n{shell_file(name, written.text)}'
    usage = "your training script and its flags. It gets the config after the flag in CONFIG_FLAG, or --deepspeed"
    program = '"${1:?name your training script}" "${@:2}" "${CONFIG_FLAG:---deepspeed}" "$DEEPSPEED_CONFIG"'
    return Start(usage, setup, program, written.warnings)


def _limits(scenario: Scenario) -> Iterator[str]:
    job = scenario.job
    if job.precision == "fp32" and job.grad_dtype != "fp32":
        yield "job.grad_dtype: fp32 weights have fp32 gradients"
    if job.optimizer_offload and (job.optimizer != "adam" or not job.fused_optimizer):
        yield "job.optimizer_offload: it runs only DeepSpeed's own Adam on the host"


TARGET = Target(
    "deepspeed",
    _write,
    job_keys=frozenset(
        {
            *("seq_len", "global_batch", "document_tokens", "precision", "grad_dtype", "immediate_grad_update"),
            *("attention", "attention_kernel", "expert_kernel"),
            *("fused_cross_entropy", "loss_kernel", "cross_entropy_chunks"),
            *("fused_kernels", "fused_activation", "compile", "moe_routing", "moe_dispatcher"),
            *("lora_rank", "lora_targets", "lora_dropout", "base_weights"),
            *("optimizer", "fused_optimizer", "optimizer_offload", "weight_offload"),
            *("meta_device_init", "expandable_segments"),
        }
    ),
    job_values={
        "precision": ("bf16", "fp16", "fp32"),
        "grad_dtype": ("fp32", "bf16"),
        "attention": ("flash", "flash1", "unfused"),
        "attention_kernel": ("flash2", "flash3", "flash4", "cudnn"),
        "expert_kernel": ("grouped", "loop"),
        "loss_kernel": tuple(_LOSSES),
        "moe_routing": ("dropless", "balanced"),
        "moe_dispatcher": ("alltoall", "deepep"),
        "base_weights": ("bf16", "nf4"),
        "optimizer": ("adam", "adam8bit"),
    },
    reasons={
        "job.optimizer_dtype": "its bf16 moments come only with bf16 master weights",
        "job.master_weights": "it always keeps master weights",
        "job.activation_offload": "its config offloads only the inputs of recomputed layers",
    },
    limits=_limits,
    start=_start,
)
