"""What one framework or kernel library does otherwise than the rest, as edits of a part's operators."""

from simulator.layers.hugging_face_experts import is_gpt_oss_kind, with_expert_habits
from simulator.layers.op import Collective, Op
from simulator.layers.pytorch_habits import with_pytorch_habits
from simulator.layers.shard import WORD, Shard

NF4 = 0.5 + 1 / 64  # four bits, and an 8-bit scale for each 64 weights
QUANTISED_WIDTHS = {"nf4": NF4, "int8": 1.0}
DEQUANTISE_LAUNCHES = 2  # the scales, then the weights
UNQUANTISED_MATMULS = ("head", "router")
# Transformer Engine builds each of these norms into the matmul beside it. Those before experts and MLA stand alone.
FUSED_WITH_MATMUL = ("mlp_norm", "mlp_up", "qkv", "mamba_norm", "mamba_in", "linear_norm", "linear_in")
# Its offloading takes only the tensors that its own modules mark. Routing and the grouped matmuls mark none.
UNMARKED = ("router", "top_k", "experts_up", "experts_clamp", "experts_act", "experts_act_steps", "experts_down")
UNMARKED_UNDER_CP = ("qkv_heads", "attention")
# Megatron clamps the gate and the up-projection apart, and joins them again. In units of both together:
CLAMP_FORWARD_PASSES = 4
CLAMP_BACKWARD_PASSES = 7  # the comparisons, the masked gradients, and their join
CLAMP_LAUNCHES = 1.5


def with_habits(ops: list[Op], shard: Shard) -> list[Op]:
    framework = shard.framework
    if framework.transformer_engine:
        ops = [_without_norm_recompute(op) if _is_fused_norm(op, shard) else op for op in ops]
    if framework.transformer_engine and _clamps_apart(shard):
        ops = [each for op in ops for each in (*_clamp_before(op), op)]
    if framework.transformer_engine:
        ops = [each for op in ops for each in _with_activation_steps(op, shard)]
    if framework.combine_saved_bytes:
        ops = [_saving_expert_outputs(op, shard) if op.name == "combine" else op for op in ops]
    if framework.combines_gathered_tokens:
        ops = [_saving_other_ranks_tokens(op, shard) if op.name == "top_k" else op for op in ops]
    if _gathers_for_router(shard):
        ops = [_with_gathered_routing(op, shard) for op in ops]
    if shard.lora_rank and shard.job.base_weights in QUANTISED_WIDTHS:
        ops = [each for op in ops for each in (*_dequantising(op, shard), op)]
    ops = with_pytorch_habits(with_expert_habits(ops, shard), shard)
    if framework.per_op_policy == "regions":
        return [_under_region_policy(op, shard) for op in ops]
    return [_under_alternate_policy(op, shard) for op in ops]


def stays_on_device(op: Op, shard: Shard) -> bool:
    """Whether activation offload passes over what it saves."""
    if not shard.framework.transformer_engine:
        return False
    return op.name in UNMARKED or (shard.cp > 1 and op.name in UNMARKED_UNDER_CP)


def _clamps_apart(shard: Shard) -> bool:
    """A graph of the whole step runs the experts as one fused block, which clamps as it goes."""
    model = shard.model
    if not (model.moe and model.gated_mlp and is_gpt_oss_kind(model.moe)):
        return False
    is_fused_block = shard.job.has_step_graph
    return model.numerics.activation in (None, "quick_gelu") and not is_fused_block


def _clamp_before(op: Op) -> list[Op]:
    """In `weighted_bias_quick_geglu_impl` the clamp saves the matmul's output, and the activation the clamped copy."""
    if op.name != "experts_act":
        return []
    input_bytes = op.moved_bytes * 2 / 3  # the activation reads two tensors and writes one
    clamp = Op(
        "experts_clamp",
        "counted",
        moved_bytes=CLAMP_FORWARD_PASSES * input_bytes,
        backward_factor=CLAMP_BACKWARD_PASSES / CLAMP_FORWARD_PASSES,
        saved_bytes=input_bytes,
        temp_bytes=2 * input_bytes,
        rerun_by=op.rerun_by,
        dropped_by=op.rerun_by,
        launches=CLAMP_LAUNCHES,
    )
    return [clamp]


def _with_activation_steps(op: Op, shard: Shard) -> list[Op]:
    """Megatron's unfused activation saves the results of its steps. Any recompute of it keeps only its input."""
    if not op.name.endswith("_act"):
        return [op]
    is_gated = shard.model.gated_mlp
    is_routed = op.name == "experts_act"
    if is_gated and not shard.has_fused_activation:
        width_bytes = op.saved_bytes / 3  # the gate, the up-projection and the activated gate
        # After a clamp the two halves are tensors of their own, and nothing saves the up-projection's.
        inputs = 1 if is_routed and _clamps_apart(shard) else 2
        steps = 2  # the activated gate, and the up-projection plus `glu_linear_offset`, even if that is 0
    elif is_routed and not is_gated:
        width_bytes = op.saved_bytes
        inputs = 1
        steps = 0
    else:
        return [op]
    if is_routed:
        steps += 1  # the result, before the router's probabilities scale it
    saved_steps = Op(
        f"{op.name}_steps", saved_bytes=steps * width_bytes, rerun_by=op.rerun_by, dropped_by=op.rerun_by, launches=0
    )
    return [op._replace(saved_bytes=inputs * width_bytes), saved_steps]


def _is_fused_norm(op: Op, shard: Shard) -> bool:
    return op.name in FUSED_WITH_MATMUL or (op.name == "attention_norm" and not shard.model.mla)


def _without_norm_recompute(op: Op) -> Op:
    """Megatron's `layernorm` recompute applies only to a norm that is a module of its own."""
    return op._replace(
        rerun_by=tuple(module for module in op.rerun_by if module != "layernorm"),
        dropped_by=tuple(module for module in op.dropped_by if module != "layernorm"),
    )


def routed_values(shard: Shard) -> int:
    """This rank's tokens, copied for each of their experts."""
    assert shard.model.moe
    return shard.own_tokens * shard.model.moe.top_k * (shard.model.moe.latent_hidden or shard.model.hidden)


def _saving_expert_outputs(combine: Op, shard: Shard) -> Op:
    """The router's gradient needs them. Megatron instead folds its weights into the activation, and saves nothing."""
    saved_bytes = combine.saved_bytes + shard.framework.combine_saved_bytes * routed_values(shard)
    return combine._replace(saved_bytes=saved_bytes, dropped_by=combine.rerun_by)


def _saving_other_ranks_tokens(top_k: Op, shard: Shard) -> Op:
    """The router's input and the experts' outputs, for the tokens that sequence parallelism gives to other ranks.

    They are listed with the router, as the experts' own operators must not depend on TP.
    """
    own_bytes = shard.hidden_bytes + shard.framework.combine_saved_bytes * routed_values(shard)
    other_bytes = own_bytes * (shard.tokens / shard.own_tokens - 1)
    return top_k._replace(saved_bytes=top_k.saved_bytes + other_bytes, moved_bytes=top_k.moved_bytes + other_bytes)


def _gathers_for_router(shard: Shard) -> bool:
    """Shared experts would already list that all-gather and reduce-scatter as their own."""
    moe = shard.model.moe
    has_gather = shard.framework.combines_gathered_tokens and shard.sequence_parallel
    return has_gather and moe is not None and not moe.shared_ffn_hidden


def _with_gathered_routing(op: Op, shard: Shard) -> Op:
    """torchtitan 0.2.2 gathers an MoE's input over TP, and reduce-scatters its output.

    It takes the input's gradient to be the same on all ranks, so the backward only gathers that of the output.
    """
    gather = Collective("all_gather", "tp", shard.tp * shard.hidden_bytes)
    if op.name == "router":
        return op._replace(forward_comm=(gather,))
    if op.name == "top_k":  # in place of `combine`, which must not depend on TP
        return op._replace(forward_comm=(gather._replace(kind="reduce_scatter"),), backward_comm=(gather,))
    return op


def _dequantising(op: Op, shard: Shard) -> list[Op]:
    """bitsandbytes writes a matrix out in 16 bits before each matmul, in the forward and again in the backward."""
    if op.kernel != "matmul" or op.name in UNQUANTISED_MATMULS or not op.parameters:
        return []
    if op.name.startswith("experts_") and not shard.framework.quantises_experts:
        return []
    weights = op.parameters - op.trainable
    moved_bytes = (QUANTISED_WIDTHS[shard.job.base_weights] + WORD) * weights
    return [Op(f"{op.name}_dequantise", moved_bytes=moved_bytes, launches=DEQUANTISE_LAUNCHES, rerun_by=op.rerun_by)]


def _output_bytes(matmul: Op, shard: Shard) -> float:
    rows, outputs, _, groups = matmul.shape
    return shard.value_bytes * rows * outputs * groups


def _is_scattered(op: Op) -> bool:
    return any(collective.kind == "reduce_scatter" for collective in op.forward_comm)


def _under_alternate_policy(op: Op, shard: Shard) -> Op:
    """torchtitan 0.2.2 counts a layer's dense matmuls, and keeps the outputs of the odd ones and of reduce-scatters.

    The former are the queries, the values, the gate and the MLP's output. Grouped matmuls and all-gathers run again.
    """
    model = shard.model
    # That release's DeepSeek also keeps what the all-to-all delivers; its Qwen3 does not.
    if op.name in ("dispatch", "combine") and model.mla and shard.ep > 1 and shard.framework.is_before("0.3"):
        return op._replace(per_op_kept_bytes=shard.value_bytes * routed_values(shard), per_op_keeps_traffic=True)
    if op.name == "top_k" and _is_scattered(op):
        return op._replace(per_op_kept_bytes=shard.hidden_bytes, per_op_keeps_traffic=True)
    if op.kernel != "matmul" or op.name.startswith("experts_"):
        return op
    share = 0.0
    if op.name == "qkv":
        share = (model.heads + model.kv_heads) / (model.heads + 2 * model.kv_heads)
    elif op.name in ("mlp_up", "shared_up"):
        share = 0.5
    elif op.name in ("mlp_down", "shared_down"):
        share = 1.0
    elif model.mla and model.mla.q_lora_rank:  # one more matmul shifts the count
        share = 1.0 if op.name in ("latent_down", "attention_out") else 0.0
    elif op.name in ("q_up", "kv_up"):
        share = 1.0
    kept_bytes = share * _output_bytes(op, shard)
    if _is_scattered(op):
        kept_bytes += shard.hidden_bytes
    if not (kept_bytes or share):
        return op
    return op._replace(per_op_kept_bytes=kept_bytes, per_op_kept_share=share, per_op_keeps_traffic=_is_scattered(op))


def _under_region_policy(op: Op, shard: Shard) -> Op:
    """In torchtitan 0.4.0 each matmul is a region. The exported policy reruns an MLP's first, and the routed experts.

    Another region's output is kept if the code that runs again reads it. A matmul's TP collective shares its fate.
    """
    if op.kernel != "matmul" or op.name in ("mlp_up", "shared_up", "experts_up", "experts_down"):
        return op
    kept_bytes = _output_bytes(op, shard)
    if op.name in ("mlp_down", "shared_down"):
        kept_bytes = 0
    elif op.name == "attention_out":
        kept_bytes = shard.hidden_bytes
    elif op.name in ("qkv", "latent_down") and shard.sequence_parallel:
        kept_bytes += op.saved_bytes  # its gathered input
    return op._replace(per_op_kept_bytes=kept_bytes, per_op_kept_share=1, per_op_keeps_traffic=bool(op.forward_comm))
