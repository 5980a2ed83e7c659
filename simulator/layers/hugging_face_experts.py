"""What the routed experts of a Hugging Face model do otherwise than those of other frameworks.

When LoRA targets the MLP's matrices, peft 0.22 gives each expert adapters of its own. Since transformers 5 a layer's
experts are stacked into two tensors, and peft adds the adapters to a copy of each stack before its matmul. The backward
keeps that copy, and makes its whole gradient.
"""

from simulator.layers.op import Op
from simulator.layers.shard import Shard
from simulator.spec import Framework, Job, Model
from simulator.spec.model import Moe

TARGETS_OF_MATMUL = {"experts_up": {"gate", "up"}, "experts_down": {"down"}}
MLP_TARGETS = {"gate", "up", "down"}
FOLD_LAUNCHES = 3  # the adapters' casts and reshapes, and the product that is added to the stack
# For each value of a clamped activation: its two inputs, the clamped gate, its sigmoid, their product, and the sum.
CLAMPED_SAVED_TENSORS = 6
PLAIN_SAVED_TENSORS = 3


def is_gpt_oss_kind(moe: Moe) -> bool:
    """Experts with biases are written apart: always as stacks, and with a clamped activation."""
    return moe.bias


def with_expert_habits(ops: list[Op], shard: Shard) -> list[Op]:
    moe = shard.model.moe
    if not (moe and shard.framework.hugging_face):
        return ops
    if is_gpt_oss_kind(moe) and not shard.has_fused_activation:
        return [_clamped(op) if op.name == "experts_act" else op for op in ops]
    return _with_adapters(ops, shard)


def _clamped(activation: Op) -> Op:
    factor = CLAMPED_SAVED_TENSORS / PLAIN_SAVED_TENSORS
    return activation._replace(saved_bytes=factor * activation.saved_bytes, moved_bytes=factor * activation.moved_bytes)


def adapted_expert_matrices(model: Model, job: Job, framework: Framework) -> set[str]:
    """Those of `gate`, `up` and `down` that get adapters in the routed experts."""
    moe = model.moe
    if not (moe and job.lora_rank and framework.hugging_face):
        return set()
    if is_gpt_oss_kind(moe):  # peft finds stacks by the names that their modules once had
        return set()
    return MLP_TARGETS.intersection(job.lora_targets)


def _with_adapters(ops: list[Op], shard: Shard) -> list[Op]:
    adapted = adapted_expert_matrices(shard.model, shard.job, shard.framework)
    if not (adapted and shard.lora_rank):
        return ops
    edited = []
    for op in ops:
        adapters = len(adapted & TARGETS_OF_MATMUL.get(op.name, set()))
        if not adapters:
            edited.append(op)
        elif shard.framework.stacks_experts:
            edited += with_folded_adapter(op, shard, adapters)
        else:
            edited.append(_adapted_one_by_one(op, shard, adapters))
    return edited


def _input_bytes(matmul: Op, shard: Shard) -> float:
    rows, _, inputs, experts = matmul.shape
    return shard.value_bytes * rows * experts * inputs


def _adapted_one_by_one(matmul: Op, shard: Shard, adapters: int) -> Op:
    _, outputs, inputs, experts = matmul.shape
    matrices = 2 if matmul.name == "experts_up" and shard.model.gated_mlp else 1
    adapter_weights = experts * adapters * shard.lora_rank * (inputs + outputs / matrices)
    return matmul._replace(
        parameters=matmul.parameters + adapter_weights,
        trainable=adapter_weights,
        saved_bytes=_input_bytes(matmul, shard),
        launches=matmul.launches + 2 * adapters * experts,
    )


def with_folded_adapter(matmul: Op, shard: Shard, adapters: int) -> list[Op]:
    """The gate and the up-projection share a stack, whose one adapter has twice the rank."""
    _, outputs, inputs, experts = matmul.shape
    weights = matmul.parameters
    adapter_weights = experts * adapters * shard.lora_rank * (inputs + outputs)
    stack_bytes = shard.value_bytes * weights
    fold = Op(
        f"{matmul.name}_adapters",
        "counted",
        moved_bytes=2 * stack_bytes,  # the backward reads the stack's gradient once for each of the two factors
        parameters=weights + adapter_weights,
        trainable=adapter_weights,
        rerun_by=matmul.rerun_by,
        launches=FOLD_LAUNCHES,
    )
    # The matmul has no weights of its own any more, and trains the copy.
    on_the_copy = matmul._replace(
        parameters=0,
        trainable=weights,
        saved_bytes=_input_bytes(matmul, shard) + stack_bytes,
        temp_bytes=matmul.temp_bytes + stack_bytes,
    )
    return [fold, on_the_copy]
