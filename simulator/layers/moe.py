"""A mixture of experts: the router and shared experts, then the routed experts on their own grid."""

from typing import NamedTuple

from simulator.arithmetic import ceil_div
from simulator.layers.mlp import feed_forward, up_width
from simulator.layers.op import Collective, Op
from simulator.layers.shard import FP8, FP32, WORD, Shard, Traffic
from simulator.spec.model import Moe

WHOLE = ("moe",)  # the recompute module that reruns all of this
ROUTING_KERNELS = 8  # softmax, top-k, the balancing loss and the routing map; each passes over the scores
ROUTING_LAUNCHES = 4  # they are plain tensor operations, which cost the host half of what a module does
FP8_ROW_SHARE = (FP8 + FP32 / 128) / WORD  # of a 16-bit row's bytes; 128 values share a scale
# No grouped matmul adds a bias that the router's weight scales. It takes a product, a sum and a cast in fp32.
EXPERT_BIAS_TRAFFIC_BYTES = 24  # for each value
EXPERT_BIAS_LAUNCHES = 1  # for each expert
PADDING_PASSES = 2  # Megatron copies all routed rows to pad them, and again to take the padding off
LOOP_LAUNCHES = 12  # for each expert in a Python loop: find its tokens, gather, three matmuls, scale and scatter


class Dispatcher(NamedTuple):
    sorting_passes: float  # over the routed rows, beside one over the tokens
    launches: int


DISPATCHERS = {
    "alltoall": Dispatcher(sorting_passes=3, launches=4),  # sorts by rank, exchanges counts and rows, sorts by expert
    "deepep": Dispatcher(sorting_passes=1.5, launches=4),  # copies tokens to their experts once they have arrived
    "hybridep": Dispatcher(sorting_passes=1, launches=2),  # writes them straight to their places
}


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
            launches=ROUTING_LAUNCHES,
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
        *_loose_work(shard, moe),
        # Combining is the dispatch's backward.
        _exchange(shard, moe, "combine", Traffic(forward=traffic.backward, backward=traffic.forward)),
    ]


def _loose_work(shard: Shard, moe: Moe) -> list[Op]:
    """What runs expert by expert, outside the grouped matmuls."""
    values = _routed_rows(shard, moe) * shard.model.hidden
    local_experts = _local_experts(shard, moe)
    if shard.job.expert_kernel == "loop":
        # The backward of each expert's gather fills a tensor of all the tokens.
        moved_bytes = WORD * values + local_experts * shard.hidden_bytes
        return [Op("experts_loop", moved_bytes=moved_bytes, rerun_by=WHOLE, launches=LOOP_LAUNCHES * local_experts)]
    if moe.bias:
        moved_bytes = EXPERT_BIAS_TRAFFIC_BYTES * values
        launches = EXPERT_BIAS_LAUNCHES * local_experts
        return [Op("experts_bias", moved_bytes=moved_bytes, rerun_by=WHOLE, launches=launches)]
    return []


def _routed_rows(shard: Shard, moe: Moe) -> int:
    """The rows that reach this rank's experts under even routing. ETP ranks each need all their group's rows."""
    return shard.own_tokens * moe.top_k * shard.etp


def _local_experts(shard: Shard, moe: Moe) -> int:
    return ceil_div(moe.experts, shard.ep)


def dispatcher_of(shard: Shard) -> str:
    """Without EP there is no exchange to fuse, and all are priced as the plain one."""
    return shard.job.moe_dispatcher if shard.ep > 1 else "alltoall"


def _all_to_all(shard: Shard, moe: Moe, size_bytes: float) -> Collective:
    if shard.job.moe_dispatcher == "alltoall":
        return Collective("all_to_all", "ep", size_bytes)
    # A fused dispatcher knows that a token's rows are copies, and sends only one to each destination.
    return Collective(
        "all_to_all",
        "ep",
        size_bytes,
        copies=moe.top_k,
        groups=moe.groups or 1,
        top_groups=moe.top_groups or 1,
        tokens=shard.own_tokens,
    )


def _dispatch_traffic(shard: Shard, moe: Moe) -> Traffic:
    sent_bytes = shard.hidden_bytes * moe.top_k
    forward = []
    backward = []
    if shard.ep > 1:
        # Only what goes out to the experts may be in fp8. What comes back is added up, in 16 bits.
        in_fp8 = shard.job.fp8_dispatch and shard.job.moe_dispatcher != "alltoall"
        forward.append(_all_to_all(shard, moe, FP8_ROW_SHARE * sent_bytes if in_fp8 else sent_bytes))
        backward.append(_all_to_all(shard, moe, sent_bytes))
    if shard.etp > 1:
        forward.append(Collective("all_gather", "etp", sent_bytes * shard.etp))
        backward.insert(0, Collective("reduce_scatter", "etp", sent_bytes * shard.etp))
    return Traffic(tuple(forward), tuple(backward))


def _exchange(shard: Shard, moe: Moe, name: str, traffic: Traffic) -> Op:
    """Sorts tokens to their experts and sends them there, or the reverse."""
    routed_bytes = WORD * _routed_rows(shard, moe) * shard.model.hidden
    dispatcher = DISPATCHERS[dispatcher_of(shard)]
    sorting_passes = dispatcher.sorting_passes
    if _local_experts(shard, moe) == 1 or shard.ep * shard.etp == 1:  # the order by rank is the order by expert
        sorting_passes = 1
    if _pads_rows(shard):
        sorting_passes += PADDING_PASSES
    moved_bytes = shard.hidden_bytes + sorting_passes * routed_bytes
    return Op(
        name,
        "permute",
        moved_bytes=moved_bytes,
        temp_bytes=2 * routed_bytes,
        forward_comm=traffic.forward,
        backward_comm=traffic.backward,
        rerun_by=WHOLE,
        launches=dispatcher.launches,
    )


def _pads_rows(shard: Shard) -> bool:
    """Quantised matmuls take whole blocks of an expert's rows. The fused dispatchers leave gaps as they sort."""
    return shard.job.is_quantised and shard.framework.transformer_engine and dispatcher_of(shard) == "alltoall"


def _grouped_matmul(shard: Shard, moe: Moe, name: str, inputs: int, outputs: int, dropped_by: tuple[str, ...]) -> Op:
    rows = _routed_rows(shard, moe)
    local_experts = _local_experts(shard, moe)
    weights = local_experts * inputs * outputs
    if moe.bias:
        weights += local_experts * outputs
    trainable = shard.trained(weights)
    fp8 = shard.job.is_quantised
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
        launches=2,  # splitting the rows by expert, and the matmul
    )
