"""The keys of a job that save memory, in the order of what they cost.

Kernels cost nothing. Offloading costs time. The rest cost accuracy, so a search never turns them, and advice lists
them from the least harm to the most: rounder sums, rounder moments, no master weights, adapters, quantised weights.
"""

from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

from planner import catalog
from planner.frameworks.export import FORMATS
from planner.frameworks.writing.target import Run
from planner.inputs.defaults import LORA_RANK, is_hugging_face
from planner.plan import Plan
from planner.scenarios import scenario_of
from searchspaces.rules.trainer import loss_needs_logits
from simulator.layers.hook import Hook

Alters = Literal["nothing", "numerics", "job"]
Changes = dict[str, Any]
LOSS_PIECES = 8


class Saver(NamedTuple):
    name: str
    alters: Alters
    wanted: Callable[[Plan], Changes]  # the job's keys with the saver on; empty if it does not apply

    def changes(self, plan: Plan) -> Changes:
        return {key: value for key, value in self.wanted(plan).items() if getattr(plan.job, key) != value}


def with_savers(plan: Plan, savers: Iterable[Saver]) -> Plan:
    for saver in savers:
        plan = plan.replace(job=plan.job.replace(**saver.changes(plan)))
    return plan


def _fused_loss(plan: Plan) -> Changes:
    job = plan.job
    if not is_hugging_face(plan.framework):
        return {"fused_cross_entropy": True} | ({"loss_kernel": "best"} if job.loss_kernel == "native" else {})
    if loss_needs_logits(job):
        return {"fused_kernels": True}
    return {"fused_cross_entropy": True, "loss_kernel": "linear", "fused_kernels": True}


def _chunked_loss(plan: Plan) -> Changes:
    if is_hugging_face(plan.framework):
        return {}
    return {"cross_entropy_chunks": max(LOSS_PIECES, plan.job.cross_entropy_chunks)}


def _flash_attention(plan: Plan) -> Changes:
    return {"attention": "flash"} if catalog.device_of(plan.cluster.device).has_bf16 else {}  # both came with Ampere


def _optimizer_offload(plan: Plan) -> Changes:
    if plan.framework == "transformers":  # FSDP has one switch for both
        return {"optimizer_offload": True, "weight_offload": True}
    return {"optimizer_offload": True}


def _weight_offload(plan: Plan) -> Changes:
    return {} if plan.framework == "transformers" else {"optimizer_offload": True, "weight_offload": True}


def _of_full_training(**changes: Any) -> Callable[[Plan], Changes]:
    """Adapters have too little state for these to matter."""
    return lambda plan: {} if plan.job.lora_rank else changes


def _pure_16_bits(plan: Plan) -> Changes:
    """Under LoRA it matters only where the frozen weights take the adapters' type."""
    if plan.job.lora_rank and not catalog.framework(plan.framework, plan.framework_version).one_weight_dtype:
        return {}
    return {"master_weights": "none", "grad_dtype": "bf16", "optimizer_dtype": "bf16"}


def _lora(plan: Plan) -> Changes:
    if plan.job.lora_rank:
        return {}
    if plan.framework == "transformers":  # peft keeps adapters in fp32, whatever the model's type
        return {"lora_rank": LORA_RANK, "master_weights": "fp32", "grad_dtype": "fp32", "optimizer_dtype": "fp32"}
    return {"lora_rank": LORA_RANK}


def _rounded_base(plan: Plan) -> Changes:
    return {"base_weights": "bf16"} if plan.job.base_weights == "fp32" else {}


def _can_quantise(plan: Plan) -> bool:
    """bitsandbytes replaces linear layers, and the grouped experts of transformers 5 are none."""
    has_grouped_experts = plan.model.moe and not catalog.framework(plan.framework, plan.framework_version).is_before(
        "5.0"
    )
    return is_hugging_face(plan.framework) and not has_grouped_experts


def _quantised_base(plan: Plan) -> Changes:
    return {"base_weights": "nf4"} if _can_quantise(plan) and plan.job.lora_rank else {}


def _qlora(plan: Plan) -> Changes:
    return _lora(plan) | {"base_weights": "nf4"} if _can_quantise(plan) and not plan.job.lora_rank else {}


KERNELS = (
    Saver("sync_each_batch", "nothing", lambda plan: {"sync_each_batch": True}),
    Saver("attention", "nothing", _flash_attention),
    Saver("fused_cross_entropy", "nothing", _fused_loss),
)
CHUNKED_LOSS = Saver("cross_entropy_chunks", "nothing", _chunked_loss)
STATE_OFFLOADS = (
    Saver("optimizer_offload", "job", _optimizer_offload),
    Saver("weight_offload", "job", _weight_offload),
)
OFFLOADS = (Saver("activation_offload", "job", lambda plan: {"activation_offload": True}), *STATE_OFFLOADS)
ROUNDINGS = (
    Saver("base_dtype", "numerics", _rounded_base),
    Saver("grad_dtype", "numerics", _of_full_training(grad_dtype="bf16")),
    Saver("optimizer_dtype", "numerics", _of_full_training(optimizer_dtype="bf16")),
    Saver("optimizer", "numerics", _of_full_training(optimizer="adam8bit")),
    Saver("master_weights", "numerics", _pure_16_bits),
)
ADAPTERS = (
    Saver("lora_rank", "job", _lora),
    Saver("base_weights", "numerics", _quantised_base),
    Saver("qlora", "job", _qlora),
)


def export_objections(plan: Plan, hook: Hook | None) -> set[str]:
    """What the framework's own formats refuse of a plan, by the format that refuses least.

    Megatron's flags have no LoRA, for one, but Bridge runs the same plan with it.
    """
    scenario = scenario_of(plan, hook)
    refused = []
    for name in FORMATS:
        if plan.framework in (name, name.partition("-")[0]) and FORMATS[name].framework == plan.framework:
            reasons = set(FORMATS[name].refusals(scenario))
            if plan.strategy:
                reasons.update(FORMATS[name].objections(Run(scenario, plan.strategy)))
            if not reasons:
                return reasons
            refused.append(reasons)
    return min(refused, key=len, default=set())


def flag_words(key: str, value: Any) -> list[str]:
    """A key of the plan as a flag of the command line."""
    name = key.replace("_", "-")
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    if isinstance(value, tuple):
        return [f"--{name}", ",".join(map(str, value)) or "none"]
    return [f"--{name}", str(value)]
