"""DeepSpeed's JSON config. JSON has no comments, so what it leaves to the user's code is told in warnings."""

import json
from collections.abc import Iterator
from typing import Any

from planner.frameworks.writing.target import Export, Run, Start, Target
from planner.frameworks.writing.text import content_name, routing_notes, shell_file
from planner.frameworks.writing.unplanned import source_note
from simulator.scenario import Scenario


def _config(run: Run) -> dict[str, Any]:
    s, job = run.strategy, run.job
    zero: dict[str, Any] = {"stage": s.zero, "overlap_comm": s.overlap_dp}
    config: dict[str, Any] = {
        "train_batch_size": job.global_batch,
        "train_micro_batch_size_per_gpu": s.micro_batch,
        "gradient_accumulation_steps": run.micro_batches,
        job.precision: {"enabled": True},
        "data_types": {"grad_accum_dtype": "fp32" if job.grad_dtype == "fp32" else job.precision},
        "zero_optimization": zero,
    }
    if job.optimizer_offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": True}
    if s.tp > 1:
        config["tensor_parallel"] = {"autotp_size": s.tp}
        del config["train_batch_size"]  # DeepSpeed checks it before it knows that TP ranks share a batch
    if s.ep > 1:
        config["expert_parallel"] = {"enabled": True, "autoep_size": s.ep}
        if job.moe_dispatcher == "deepep":
            tokens = s.micro_batch * job.seq_len
            config["expert_parallel"] |= {"comm_backend": "deepep", "comm_max_tokens_per_rank": tokens}
    if run.recomputes_all:
        config["activation_checkpointing"] = {"partition_activations": False, "cpu_checkpointing": False}
    return config


def _left_to_code(run: Run) -> str:
    job = run.job
    settings = {
        f"sequences of {job.seq_len} tokens": True,
        f"{job.attention} attention": True,
        f"{'a fused' if job.fused_cross_entropy else 'the plain'} cross-entropy": True,
        f"the loss in {job.cross_entropy_chunks} pieces": job.cross_entropy_chunks > 1,
        "recompute of every layer, as by model.gradient_checkpointing_enable()": run.recomputes_all,
        "torch.compile, as by engine.compile()": job.compile,
        f"LoRA of rank {job.lora_rank}": job.lora_rank > 0,
    }
    return f"your training code must provide: {'; '.join(setting for setting, used in settings.items() if used)}"


def _write(run: Run) -> Export:
    config = _config(run)
    notes = (source_note(run.model, "your training code"), _left_to_code(run), *routing_notes(run))
    return Export(json.dumps(config, indent=2) + "\n", config, notes)


def _start(run: Run) -> Start:
    written = _write(run)
    name = f"{content_name('deepspeed', written.text)}.json"
    setup = f'export DEEPSPEED_CONFIG="$PWD/{name}"\n{shell_file(name, written.text)}'
    usage = "your training script and its flags. It gets the config after the flag in CONFIG_FLAG, or --deepspeed"
    program = '"${1:?name your training script}" "${@:2}" "${CONFIG_FLAG:---deepspeed}" "$DEEPSPEED_CONFIG"'
    return Start(usage, setup, program, written.warnings)


def _limits(scenario: Scenario) -> Iterator[str]:
    if scenario.job.precision == "fp8":
        yield "job.precision: it is exported in bf16 or fp16 only"
    if scenario.model.moe and scenario.job.moe_dispatcher == "hybridep":
        yield "job.moe_dispatcher: it has no hybridep"


TARGET = Target(
    "deepspeed",
    _write,
    job_keys=frozenset(
        {
            *("seq_len", "global_batch", "precision", "fp8_recipe", "attention", "grad_dtype", "fused_cross_entropy"),
            *("moe_routing", "moe_dispatcher", "compile", "lora_rank", "optimizer_offload", "cross_entropy_chunks"),
        }
    ),
    reasons={
        "job.optimizer_dtype": "its bf16 moments come only with bf16 master weights",
        "job.activation_offload": "its config offloads only the inputs of recomputed layers",
    },
    limits=_limits,
    start=_start,
)
