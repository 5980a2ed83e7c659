"""A mixture of experts: the router and shared experts, then the routed experts on their own grid."""

from simulator.layers.mlp import feed_forward
from simulator.layers.op import Collective, Op
from simulator.layers.shard import WORD, Shard

WHOLE = ("moe",)


def router(shard: Shard) -> list[Op]:
    model, moe = shard.model, shard.model.moe
    assert moe
    scores = 4 * shard.own_tokens * moe.experts
    outputs = moe.experts + moe.shared_gate
    ops = [
        shard.norm("moe_norm", model.hidden, rerun_by=("layernorm",)),
        shard.linear(
            "router",
            model.hidden,
            outputs,
            bias=moe.bias,
            low_precision=False,
            rerun_by=WHOLE,
            dropped_by=("layernorm",),
        ),
        # Softmax, top-k, the balancing loss and the routing map are many small kernels.
        Op("top_k", moved_bytes=8 * scores, saved_bytes=2 * scores, rerun_by=WHOLE, dropped_by=WHOLE, launches=8),
    ]
    if moe.shared_ffn_hidden:
        modules = (*WHOLE, "shared_experts")
        ops += feed_forward(shard, "shared", moe.shared_ffn_hidden, modules, bias=False, saves_input=False)
    return ops


def experts(shard: Shard) -> list[Op]:
    """Depends on the split only through `own_tokens`, `ep` and `etp`; the cost cache relies on that."""
    model, moe, job = shard.model, shard.model.moe, shard.job
    assert moe
    sent_bytes = shard.hidden_bytes * moe.top_k
    rows = shard.own_tokens * moe.top_k * shard.etp
    local, width = -(-moe.experts // shard.ep), -(-moe.expert_ffn_hidden // shard.etp)
    fused = job.moe_dispatcher != "alltoall"
    out: tuple[Collective, ...] = ()
    back: tuple[Collective, ...] = ()
    if shard.ep > 1:
        out = back = (Collective("all_to_all", "ep", sent_bytes, copies=moe.top_k if fused else 1),)
    if shard.etp > 1:
        out = (*out, Collective("all_gather", "etp", sent_bytes * shard.etp))
        back = (Collective("reduce_scatter", "etp", sent_bytes * shard.etp), *back)
    # The plain dispatcher sorts tokens by rank before the exchange and by expert after it; fused ones sort once.
    sorted_bytes = (
        shard.hidden_bytes + sent_bytes * shard.etp + (0 if fused or local == 1 else 2 * sent_bytes * shard.etp)
    )

    def exchange(name: str, forward: tuple[Collective, ...], backward: tuple[Collective, ...]) -> Op:
        return Op(
            name,
            "permute",
            moved_bytes=sorted_bytes,
            temp_bytes=2 * sent_bytes * shard.etp,
            forward_comm=forward,
            backward_comm=backward,
            rerun_by=WHOLE,
            launches=3 if fused else 6,
        )

    def grouped(name: str, inputs: int, outputs: int, dropped_by: tuple[str, ...]) -> Op:
        weights = local * (inputs + moe.bias) * outputs
        trainable, fp8 = shard.trained(weights), job.precision == "fp8"
        return Op(
            name,
            "matmul",
            flops=2 * rows * inputs * outputs,
            moved_bytes=WORD * (rows * (inputs + outputs) + weights),
            shape=(max(1, round(rows / local)), outputs, inputs, local),
            parameters=weights,
            trainable=trainable,
            saved_bytes=(1 if fp8 else WORD) * rows * inputs if trainable else 0,
            temp_bytes=WORD * rows * (inputs + outputs),
            rerun_by=WHOLE,
            dropped_by=dropped_by,
            fp8=fp8,
            launches=2 + fp8,
        )

    return [
        exchange("dispatch", out, back),
        grouped("experts_up", model.hidden, width * (2 if model.gated_mlp else 1), WHOLE),
        shard.activation("experts_act", rows, width, rerun_by=(*WHOLE, "moe_act"), dropped_by=WHOLE),
        grouped("experts_down", width, model.hidden, (*WHOLE, "moe_act")),
        exchange("combine", back, out),
    ]
