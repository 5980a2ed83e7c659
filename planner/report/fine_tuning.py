"""What a fine-tuning plan assumes about its data and its modules, and how long its run takes."""

from planner import catalog
from planner.frameworks.transformers import write_attention
from planner.inputs.defaults import is_hugging_face
from planner.plan import Plan
from simulator.layers.hugging_face_experts import adapted_expert_matrices
from simulator.samples import run_steps, timed_tokens
from simulator.spec import Job

MINUTE_S = 60
HOUR_S = 3600
_ONE_RANK = {
    **dict.fromkeys(("transformers", "trl"), "start it with torchrun or accelerate launch"),
    "axolotl": "start it with `axolotl train --launcher torchrun`",
    "llama-factory": "set FORCE_TORCHRUN=1",
    "ms-swift": "set NPROC_PER_NODE=1",
}
_FOR_HUGGING_FACE = {"deepspeed": "transformers-deepspeed", "fsdp": "transformers"}


def adapters_text(job: Job) -> str:
    """Empty for full training. Unquantised weights that are not fp32 have the job's own precision."""
    if not job.lora_rank:
        return ""
    base = job.precision if job.base_weights == "bf16" and job.precision in ("fp16", "fp32") else job.base_weights
    return f"LoRA rank {job.lora_rank} on {base} weights"


def assumption_lines(plan: Plan) -> list[str]:
    job = plan.job
    lines = []
    if plan.framework in _FOR_HUGGING_FACE:
        lines.append(
            "Assumes your own modules, with fused norms. Hugging Face models need more memory: "
            f"for them, give --framework {_FOR_HUGGING_FACE[plan.framework]}."
        )
    if is_hugging_face(plan.framework) or job.sample_tokens:
        lines.append(_lengths(plan))
    if job.objective != "sft":
        reference = " The reference model runs in every step." if job.objective == "dpo" else ""
        lines.append(f"A pair counts as two sequences, so a step has {job.global_batch // 2:,} pairs.{reference}")
    if is_hugging_face(plan.framework):
        lines += [*_attention_lines(plan), *_expert_lines(plan)]
    if is_hugging_face(plan.framework) and plan.cluster.gpus == 1 and plan.predicted and plan.chosen.zero:
        lines.append(f"FSDP and ZeRO need a distributed launch even on one GPU: {_ONE_RANK[job.trainer]}.")
    return lines


def _attention_lines(plan: Plan) -> list[str]:
    part = write_attention.beyond_sdpa(plan.model)
    if not part or plan.job.attention == "unfused":
        return []
    name = write_attention.implementation(plan.model, plan.job)
    return [f"Assumes attn_implementation {name}. SDPA cannot compute {part}, and eager needs far more memory."]


def _expert_lines(plan: Plan) -> list[str]:
    moe = plan.model.moe
    if not moe:
        return []
    framework = catalog.framework(plan.framework, plan.framework_version)
    lines = []
    if plan.job.expert_kernel == "grouped":
        lines.append("Experts run as grouped matmuls, as from transformers 5; for 4, give --expert-kernel loop.")
    if adapted_expert_matrices(plan.model, plan.job, framework):
        lines.append("Every expert gets adapters of its own. --lora-targets q,k,v,o needs far less memory.")
    if framework.shards_by_expert and plan.cluster.gpus > moe.experts:
        lines.append(
            f"FSDP spreads {moe.experts} experts over at most {moe.experts} GPUs. "
            "ZeRO-3 has no such limit: try --framework transformers-deepspeed."
        )
    return lines


def _lengths(plan: Plan) -> str:
    job = plan.job
    if job.packing:
        return "Samples are packed, so every sequence is full."
    if job.padding == "max_length":
        return "Samples are not packed, and each is padded to the full length."
    if job.sample_tokens is None:
        return "Samples are not packed, and each is timed as the longest; give their mean length with --sample-tokens."
    line = f"Samples are not packed. Memory is for the longest, and time for a mean of {job.sample_tokens:,} tokens"
    padded = timed_tokens(job, plan.strategy.micro_batch) if plan.strategy and plan.predicted else 0
    return line + (f", padded to {padded:,}." if padded > job.sample_tokens else ".")


def run_text(plan: Plan) -> str:
    """Empty if the job does not say how long it is."""
    job = plan.job
    steps = run_steps(job)
    if steps is None or plan.predicted is None:
        return ""
    time_s = steps * plan.predicted.step_time_s
    duration = f"{time_s / HOUR_S:,.1f} hours" if time_s >= HOUR_S else f"{time_s / MINUTE_S:.1f} minutes"
    if job.max_steps:
        return f"{duration} for {steps:,} steps"
    epochs = "1 epoch" if job.epochs == 1 else f"{job.epochs:g} epochs"
    return f"{duration} for {epochs} of {job.samples:,} samples, in {steps:,} steps"
