"""A mixture of experts: the router and shared experts, then the routed experts on their own grid."""

from simulator.arithmetic import ceil_div
from simulator.layers.mlp import feed_forward, up_width
from simulator.layers.op import Collective, Op
from simulator.layers.shard import FP8, FP32, WORD, Shard, Traffic
from simulator.spec.model import Moe

WHOLE = ("moe",)  # the recompute module that reruns all of this
ROUTING_KERNELS = 8  # softmax, top-k, the balancing loss and the routing map; each passes over the scores
FUSED_EXCHANGE_LAUNCHES = 3
PLAIN_EXCHANGE_LAUNCHES = 6  # it also exchanges token counts, and sorts twice


def router(shard: Shard) -> list[Op]:
    model = shard.model
    moe = model.moe
    assert moe
    score_bytes = FP32 * shard.own_tokens * moe.experts
    outputs = moe.experts + 1 if moe.shared_gate else moe.experts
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
        Op(
            "top_k",
            moved_bytes=ROUTING_KERNELS * score_bytes,
            saved_bytes=2 * score_bytes,
            rerun_by=WHOLE,
            dropped_by=WHOLE,
            launches=ROUTING_KERNELS,
        ),
    ]
    if moe.shared_ffn_hidden:
        modules = (*WHOLE, "shared_experts")
        ops += feed_forward(shard, "shared", moe.shared_ffn_hidden, modules, bias=False, saves_input=False)
    return ops


def experts(shard: Shard) -> list[Op]:
    """Depends on the split only through `own_tokens`, `ep` and `etp`; the cost cache relies on that."""
    model = shard.model
    moe = model.moe
    assert moe
    width = ceil_div(moe.expert_ffn_hidden, shard.etp)
    with_activation = (*WHOLE, "moe_act")
    traffic = _dispatch_traffic(shard, moe)
    return [
        _exchange(shard, moe, "dispatch", traffic),
        _grouped_matmul(shard, moe, "experts_up", model.hidden, up_width(model, width), dropped_by=WHOLE),
        shard.activation("experts_act", _routed_rows(shard, moe), width, rerun_by=with_activation, dropped_by=WHOLE),
        _grouped_matmul(shard, moe, "experts_down", width, model.hidden, dropped_by=with_activation),
        # Combining is the dispatch's backward.
        _exchange(shard, moe, "combine", Traffic(forward=traffic.backward, backward=traffic.forward)),
    ]


def _routed_rows(shard: Shard, moe: Moe) -> int:
    """The rows that reach this rank's experts under even routing. ETP ranks each need all their group's rows."""
    return shard.own_tokens * moe.top_k * shard.etp


def _local_experts(shard: Shard, moe: Moe) -> int:
    return ceil_div(moe.experts, shard.ep)


def _has_fused_dispatcher(shard: Shard) -> bool:
    return shard.job.moe_dispatcher != "alltoall"


def _dispatch_traffic(shard: Shard, moe: Moe) -> Traffic:
    sent_bytes = shard.hidden_bytes * moe.top_k
    forward = []
    backward = []
    if shard.ep > 1:
        # A fused dispatcher knows that a token's rows are copies, and sends only one to each destination.
        copies = moe.top_k if _has_fused_dispatcher(shard) else 1
        forward.append(Collective("all_to_all", "ep", sent_bytes, copies=copies))
        backward.append(Collective("all_to_all", "ep", sent_bytes, copies=copies))
    if shard.etp > 1:
        forward.append(Collective("all_gather", "etp", sent_bytes * shard.etp))
        backward.insert(0, Collective("reduce_scatter", "etp", sent_bytes * shard.etp))
    return Traffic(tuple(forward), tuple(backward))


def _exchange(shard: Shard, moe: Moe, name: str, traffic: Traffic) -> Op:
    """Sorts tokens to their experts and sends them there, or the reverse."""
    routed_bytes = WORD * _routed_rows(shard, moe) * shard.model.hidden
    moved_bytes = shard.hidden_bytes + routed_bytes
    fused = _has_fused_dispatcher(shard)
    if not fused and _local_experts(shard, moe) > 1:
        moved_bytes += 2 * routed_bytes  # it sorts by rank before the exchange, and again by expert after it
    return Op(
        name,
        "permute",
        moved_bytes=moved_bytes,
        temp_bytes=2 * routed_bytes,
        forward_comm=traffic.forward,
        backward_comm=traffic.backward,
        rerun_by=WHOLE,
        launches=FUSED_EXCHANGE_LAUNCHES if fused else PLAIN_EXCHANGE_LAUNCHES,
    )


def _grouped_matmul(shard: Shard, moe: Moe, name: str, inputs: int, outputs: int, dropped_by: tuple[str, ...]) -> Op:
    rows = _routed_rows(shard, moe)
    local_experts = _local_experts(shard, moe)
    weights = local_experts * inputs * outputs
    if moe.bias:
        weights += local_experts * outputs
    trainable = shard.trained(weights)
    fp8 = shard.job.precision == "fp8"
    saved_bytes = 0
    if trainable:
        saved_bytes = (FP8 if fp8 else WORD) * rows * inputs
    return Op(
        name,
        "matmul",
        flops=2 * rows * inputs * outputs,
        moved_bytes=WORD * (rows * (inputs + outputs) + weights),
        shape=(max(1, round(rows / local_experts)), outputs, inputs, local_experts),
        parameters=weights,
        trainable=trainable,
        saved_bytes=saved_bytes,
        temp_bytes=WORD * rows * (inputs + outputs),
        rerun_by=WHOLE,
        dropped_by=dropped_by,
        fp8=fp8,
        launches=3 if fp8 else 2,  # splitting the rows by expert, the matmul, and fp8's cast
    )
