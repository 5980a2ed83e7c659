"""The operators of a layer that is known from a trace.

Its matrices and its attention are priced as the ledger's own are, so LoRA, 4-bit weights and the choice of attention
kernel apply to them. All the rest is one operator, with the traffic, the kernels and the saved bytes that were traced.
"""

from simulator.layers.attention_core import attention_core
from simulator.layers.hugging_face_experts import TARGETS_OF_MATMUL, with_folded_adapter
from simulator.layers.op import Op
from simulator.layers.shard import WORD, Shard
from simulator.spec.traced import TracedAttention, TracedLayer, TracedMatrix

# A small eager kernel takes the host about half as long as a plain operator, as the ledger's eager norm assumes too.
KERNELS_PER_OPERATOR = 2
BACKWARD_FACTOR = 1.7  # element-wise gradients read two tensors where the forward reads one


def traced_layer(layer: TracedLayer, shard: Shard) -> list[Op]:
    ops = [op for matrix in layer.matrices for op in _with_stack_adapter(_matrix(matrix, shard), matrix, shard)]
    for call in layer.attention:
        ops += _attention(call, shard)
    # It comes first, so that the backward still holds what it saved while the other operators run.
    return [_rest(layer, shard), *ops]


def _rest(layer: TracedLayer, shard: Shard) -> Op:
    sequences = shard.tokens / shard.seq_len  # on this rank
    width_share = shard.value_bytes / WORD  # it was traced in 16 bits
    saved = layer.saved_bytes if shard.trained(1) else layer.frozen_saved_bytes
    return Op(
        layer.name,
        "traced",
        flops=sequences * layer.flops.at(shard.seq_len),
        moved_bytes=sequences * width_share * layer.moved_bytes.at(shard.seq_len),
        backward_factor=BACKWARD_FACTOR,
        parameters=layer.parameters,
        trainable=shard.trained(layer.parameters),
        saved_bytes=sequences * width_share * saved.at(shard.seq_len),
        launches=layer.launches / KERNELS_PER_OPERATOR,
    )


def _matrix(matrix: TracedMatrix, shard: Shard) -> Op:
    rows = max(1, round(shard.tokens * matrix.rows_per_token / matrix.experts))
    one_sequence = shard._replace(seq_len=rows, micro_batch=1, cp=1)
    if matrix.experts > 1:
        return _grouped(matrix, one_sequence)
    # `lora_targets` knows the usual names, such as q for q_proj.
    target = matrix.name.removesuffix("_proj")
    named = {target: 1.0} if target in ("q", "k", "v", "o", "gate", "up", "down") else None
    return one_sequence.linear(
        matrix.name, matrix.inputs, matrix.outputs, bias=matrix.bias, saves_input=matrix.saves_input, matrices=named
    )


def _grouped(matrix: TracedMatrix, one_expert: Shard) -> Op:
    """The trace has already counted what the experts save."""
    single = one_expert.linear(matrix.name, matrix.inputs, matrix.outputs, saves_input=False, low_precision=False)
    experts = matrix.experts
    return single._replace(
        flops=experts * single.flops,
        moved_bytes=experts * single.moved_bytes,
        shape=(one_expert.tokens, matrix.outputs, matrix.inputs, experts),
        parameters=experts * single.parameters,
        trainable=experts * single.trainable,
        temp_bytes=experts * single.temp_bytes,
    )


def _with_stack_adapter(matmul: Op, matrix: TracedMatrix, shard: Shard) -> list[Op]:
    """A trace has no names for the experts' stacks. The one that reads the hidden states is the gate and the up."""
    if matrix.experts == 1 or not (shard.lora_rank and shard.framework.stacks_experts):
        return [matmul]
    targets = TARGETS_OF_MATMUL["experts_up" if matrix.inputs == shard.model.hidden else "experts_down"]
    adapters = len(targets.intersection(shard.job.lora_targets))
    return with_folded_adapter(matmul, shard, adapters) if adapters else [matmul]


def _attention(call: TracedAttention, shard: Shard) -> list[Op]:
    seen = shard._replace(model=shard.model.replace(heads=call.heads))
    ops = attention_core(
        seen,
        keys=shard.seq_len,
        window=call.window,
        kv_heads=call.kv_heads,
        qk_dim=call.qk_dim,
        v_dim=call.v_dim,
    )
    # The trace has counted the kernel's inputs and output, but not the scores that unfused attention adds.
    return [op if op.name == "scores" else op._replace(saved_bytes=0) for op in ops]
