"""The sizes that the planner assumes where the input gives none."""

import math
from collections.abc import Mapping
from typing import Any

from planner import catalog
from searchspaces.layouts import divisors
from searchspaces.rules import rules_of
from simulator.layers.counts import stored_parameters
from simulator.samples import LENGTH_SPREAD
from simulator.spec import GIB, Device, Framework, Job, Model, Strategy

DEFAULT_SEQ_LEN = 4096
LORA_RANK = 16  # of the adapters that advice suggests
STEP_TOKENS = 2**22  # what most published pre-training runs use
LORA_STEP_TOKENS = 2**19
FEWEST_TOKENS_A_GPU = 4096  # in a step; with fewer, the gradients' traffic takes over
FINE_TUNING_BATCH = 128  # sequences in a step, as in most published instruction tuning
DEFAULT_SAMPLES = 100_000  # a data set of middling size, for sizing a run whose length is not given
ALL_TARGETS = "all"  # as `lora_targets`, until the model is known
# Asked for all matrices, these tools give peft the names of the linear modules that they find. Stacks are none.
TOOLS_THAT_LIST_MODULES = ("llama-factory", "axolotl", "ms-swift")


def is_hugging_face(framework: str) -> bool:
    return framework in catalog.names("frameworks") and catalog.framework(framework).hugging_face


def is_fine_tuning(framework: str, job: Job) -> bool:
    """Whether the job is thought of in samples, epochs and hours, and not in tokens and days."""
    return is_hugging_face(framework) or bool(job.lora_rank or job.samples or job.objective != "sft")


def usual_kernels(job: Mapping[str, Any], device: Device, framework: Framework) -> dict[str, Any]:
    """The job's keys whose default depends on the device or the framework."""
    keys: dict[str, Any] = {}
    if not device.has_bf16:  # FlashAttention-2 needs Ampere too
        keys["precision"] = "fp16"
        # SDPA has an older kernel that saves no scores either, and runs at about FlashAttention-1's speed.
        keys["attention"] = "flash1" if is_hugging_face(framework.name) else "unfused"
    if not is_hugging_face(framework.name):
        return keys
    if not device.has_bf16 or framework.is_before("5.0"):  # the grouped matmul needs Ampere, and transformers 5
        keys["expert_kernel"] = "loop"
    if framework.is_before("5.0"):  # its Trainer has no such setting
        keys["sync_each_batch"] = False
    if str(job.get("trainer")).lower() == "trl":  # its trainers never build the logits
        keys["loss_kernel"] = "linear"
    elif "loss_kernel" not in job:
        keys["fused_cross_entropy"] = False
    if framework.name == "transformers-deepspeed":  # as DeepSpeed has it
        keys["grad_dtype"] = "bf16"
    if job.get("packing") and str(job.get("sample_tokens")).isdecimal():
        # A token is more likely to lie in a long sample than in a short one.
        keys["document_tokens"] = round(int(job["sample_tokens"]) * (1 + LENGTH_SPREAD**2))
    return keys


def all_linear_misses_experts(model: Model, trainer: str, framework: Framework) -> bool:
    """Whether the tool's word for all matrices means only the attention's."""
    moe = model.moe
    if not (moe and framework.stacks_experts and trainer in TOOLS_THAT_LIST_MODULES):
        return False
    has_linear_mlp = moe.shared_ffn_hidden or moe.dense_layers  # whose names the experts share
    return not has_linear_mlp


def usual_adapters(job: Mapping[str, Any], model: Model, framework: Framework) -> dict[str, Any]:
    """Where no matrices are named, LoRA adapts all that the trainer finds."""
    if job.get("lora_rank") and all_linear_misses_experts(model, str(job.get("trainer")).lower(), framework):
        return {"lora_targets": ("q", "k", "v", "o")}
    return {}


def expert_cautions(model: Model, job: Job, framework: str) -> list[str]:
    if model.moe is None or not is_hugging_face(framework):
        return []
    lines = []
    if job.expert_kernel == "loop":
        lines.append(
            "the experts run one by one in a Python loop, which is 3 to 13 times slower than grouped ones; "
            "transformers 5 groups them on Ampere or newer, unless experts_implementation is eager"
        )
    elif job.base_weights in ("nf4", "int8"):
        lines.append("bitsandbytes quantises only linear layers, so the grouped experts stay in 16 bits")
    return lines


def ample_gpus(model: Model, job: Mapping[str, Any], device: Device, per_node: int) -> int:
    """A power of two of nodes on which the fully sharded training state takes at most a third of the memory.

    LoRA may take a part of one node.
    """
    lora = job.get("lora_rank")
    gpus = 3 * stored_parameters(model) * (3 if lora else 18) / (device.memory_gib * GIB)
    if lora and gpus < per_node:
        return next(count for count in divisors(per_node) if count >= gpus)
    return per_node << max(0, math.ceil(math.log2(gpus / per_node)))


def usual_micro_batch(job: Mapping[str, Any]) -> int:
    """One sample, which in preference training is two sequences."""
    return 1 if str(job.get("objective", "sft")).lower() == "sft" else 2


def usual_batch(job: Mapping[str, Any], seq_len: int, gpus: int, strategy: Strategy | None, framework: str) -> int:
    """Without a strategy, a multiple or a divisor of the device count, so that most layouts can split it."""
    tokens = LORA_STEP_TOKENS if job.get("lora_rank") else STEP_TOKENS
    wanted = max(tokens, FEWEST_TOKENS_A_GPU * gpus) // seq_len
    if is_hugging_face(framework):
        wanted = max(min(wanted, FINE_TUNING_BATCH), gpus * usual_micro_batch(job))
    unit = strategy.dp * strategy.micro_batch if strategy else gpus * usual_micro_batch(job)
    if strategy or wanted >= gpus or "cp" not in rules_of(framework).degrees:
        return unit * max(1, wanted // unit)
    return next(count for count in divisors(gpus) if count >= wanted)
