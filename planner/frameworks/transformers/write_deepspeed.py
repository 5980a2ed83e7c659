"""The DeepSpeed config of a Trainer. What the Trainer's own arguments decide is "auto", so the two cannot clash."""

import json
from typing import Any

from planner.frameworks.writing.target import Run
from planner.frameworks.writing.text import content_name

ON_HOST = {"device": "cpu", "pin_memory": True}
# ZeRO-3 must fetch an expert block whole, or its second step can fail: it expects every step to ask for the same
# weights in the same order. DeepSpeed 0.20.3 knows only the blocks of Mixtral and Qwen.
EXPERT_BLOCKS = ("mlp",)


def config(run: Run) -> dict[str, Any]:
    job, strategy = run.job, run.strategy
    zero: dict[str, Any] = {"stage": strategy.zero, "overlap_comm": strategy.overlap_dp}
    if strategy.zero:
        zero["reduce_bucket_size"] = "auto"
    if strategy.zero == 3:
        zero["stage3_prefetch_bucket_size"] = "auto"
        zero["stage3_param_persistence_threshold"] = "auto"
        zero["stage3_gather_16bit_weights_on_model_save"] = True
    if strategy.zero == 3 and run.model.moe:
        zero["leaf_module"] = {"name_suffixes": list(EXPERT_BLOCKS)}
    if job.optimizer_offload:
        zero["offload_optimizer"] = dict(ON_HOST)
    if job.weight_offload:
        zero["offload_param"] = dict(ON_HOST)

    values: dict[str, Any] = {
        "train_batch_size": "auto",
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": "auto",
        "bf16": {"enabled": "auto"},
        "fp16": {"enabled": "auto"},
        "zero_optimization": zero,
    }
    if job.grad_dtype == "fp32" and job.precision != "fp32":
        values["data_types"] = {"grad_accum_dtype": "fp32"}
        if strategy.zero == 1 and job.precision == "bf16":
            values["bf16"]["immediate_grad_update"] = job.immediate_grad_update
    return values


def config_file(values: dict[str, Any]) -> tuple[str, str]:
    """A file's name and text."""
    text = json.dumps(values, indent=2) + "\n"
    return f"{content_name('deepspeed', text)}.json", text
