"""The attention kernel itself, from queries, keys and values to its output, with context parallelism."""

from simulator.arithmetic import ceil_div
from simulator.layers.op import Collective, Op
from simulator.layers.shard import FP32, Shard, Traffic

CORE = ("core_attn",)  # the recompute module
KERNEL_LAUNCHES = 2
RING_STEP_LAUNCHES = 4  # a send, a receive, the kernel and the merge
# PyTorch's ring merges a step's output in plain fp32 operations: a cast, two differences, a product and a join move
# 46 bytes a value, and the causal mask leaves a step three quarters of the queries on average.
EAGER_MERGE_BYTES = 0.75 * 46
EAGER_RING_STEP_LAUNCHES = 12  # about 25 small operations
REORDER_LAUNCHES = 6
RING_KV_BUFFERS = 3  # the gradients of the keys and values, and a buffer in each direction

# Unfused attention. The saved bytes of a score are from Korthikanti et al. 2022, section 4.1.
SCORE_BYTES_WITH_DROPOUT = 5  # the softmax's output, the mask, and the dropout's output
SCORE_BYTES_WITHOUT_DROPOUT = 2
MASK_BYTES = 1
SCORE_TRAFFIC_WITHOUT_DROPOUT = 0.65  # of `Constants.score_bytes`, which counts dropout's reads and writes
SCORE_BACKWARD_FACTOR = 1.7
# Hugging Face's moves 28 bytes against those 13: the matmuls' 4, scaling 4, the mask 6, softmax 8, and the cast 6.
HUGGING_FACE_SCORE_TRAFFIC = 28 / 13


def attention_core(shard: Shard, *, keys: int, window: int, kv_heads: int, qk_dim: int, v_dim: int) -> list[Op]:
    """`keys` is the length of a whole sequence of keys, and `kv_heads` is this rank's."""
    model = shard.model
    tokens = shard.tokens
    heads = ceil_div(model.heads, shard.tp)
    own_keys = ceil_div(keys, shard.cp)
    q_bytes = shard.value_bytes * tokens * heads * qk_dim
    kv_bytes = shard.value_bytes * shard.micro_batch * own_keys * kv_heads * (qk_dim + v_dim)
    out_bytes = shard.value_bytes * tokens * heads * v_dim
    log_sum_exp_bytes = FP32 * tokens * heads

    document = keys  # the keys that a query could see, were it not for the window and causality
    if shard.causal and shard.job.document_tokens and shard.job.attention != "unfused":
        document = min(keys, shard.job.document_tokens)
    span = min(window or document, document)
    kernel_span = span  # the keys of one call of the kernel
    launches = KERNEL_LAUNCHES
    is_ring = _is_ring(shard)
    merges_eagerly = shard.framework.data_parallel == "pytorch"
    if is_ring:
        kernel_span = min(span, own_keys)
        launches += (EAGER_RING_STEP_LAUNCHES if merges_eagerly else RING_STEP_LAUNCHES) * (shard.cp - 1)

    traffic = _cp_traffic(shard, q_bytes + out_bytes, kv_bytes)
    sinks = heads if model.attention_sinks else 0
    input_bytes = q_bytes + kv_bytes
    copied_bytes = _copied_input_bytes(shard, q_bytes, kv_bytes, out_bytes)
    if saves_gathered_keys(shard):
        input_bytes = q_bytes + shard.cp * kv_bytes
        if not model.mla:  # the all-gather is part of the kernel's module, so `per_op` keeps what it delivered
            copied_bytes = shard.cp * kv_bytes
    ops = [
        Op(
            "qkv_heads",
            saved_bytes=input_bytes - copied_bytes,
            dropped_by=("mla_up_proj",) if model.mla else (),
            launches=0,
        ),
        Op(
            "attention",
            "attention",
            flops=2 * tokens * _keys_seen(shard, document, span) * heads * (qk_dim + v_dim),
            moved_bytes=q_bytes + kv_bytes + out_bytes,
            shape=(tokens, kernel_span, heads, qk_dim),
            parameters=sinks,
            trainable=shard.trained(sinks),
            saved_bytes=out_bytes + log_sum_exp_bytes + copied_bytes,
            temp_bytes=out_bytes + q_bytes + kv_bytes * _kv_buffers(shard),
            forward_comm=traffic.forward,
            backward_comm=traffic.backward,
            rerun_by=CORE,
            launches=launches,
        ),
    ]
    if is_ring and merges_eagerly:
        merged_bytes = (shard.cp - 1) * EAGER_MERGE_BYTES * tokens * heads * v_dim
        ops.append(Op("ring_merge", "counted", moved_bytes=merged_bytes, rerun_by=CORE, launches=0))
    elif is_ring:  # each step's partial output, or partial gradient, is added to the running one
        merged_bytes = (shard.cp - 1) * 2 * (out_bytes + kv_bytes)
        ops.append(Op("ring_merge", moved_bytes=merged_bytes, rerun_by=CORE, launches=0))
    elif shard.cp > 1 and not _gathers_once(shard):
        # What is exchanged is put in order, as causal CP gives each rank a piece from each end.
        exchanged_bytes = q_bytes + kv_bytes + out_bytes if shard.cp_mode == "a2a" else shard.cp * kv_bytes
        ops.append(Op("cp_reorder", moved_bytes=2 * exchanged_bytes, rerun_by=CORE, launches=REORDER_LAUNCHES))
    if shard.job.attention == "unfused":
        ops.append(_scores(shard, keys, heads, qk_dim))
    return ops


def saves_gathered_keys(shard: Shard) -> bool:
    return shard.cp > 1 and shard.cp_mode == "all_gather" and shard.framework.saves_gathered_keys


def _gathers_once(shard: Shard) -> bool:
    """Flex attention reads the gathered keys as they are, since its mask knows their order.

    No release of torchtitan runs latent attention in a ring.
    """
    return saves_gathered_keys(shard) and (shard.framework.attends_to_gathered_keys or shard.model.mla is not None)


def _is_ring(shard: Shard) -> bool:
    """Whether the kernel runs once for each rank's keys."""
    if shard.cp == 1 or _gathers_once(shard):
        return False
    # PyTorch's all-gather only replaces the ring's sends.
    gathers_for_ring = shard.cp_mode == "all_gather" and shard.framework.attention_kernel != "vendor"
    return shard.cp_mode == "ring" or gathers_for_ring


def pads_values(shard: Shard) -> bool:
    """For packed documents, Megatron pads latent attention's values to the keys' width, and trims the output."""
    return bool(shard.model.mla and shard.job.document_tokens and shard.framework.transformer_engine)


def _copied_input_bytes(shard: Shard, q_bytes: int, kv_bytes: int, v_bytes: int) -> int:
    """The inputs of which the kernel saves copies of its own, so that recomputing `mla_up_proj` cannot free them."""
    if not (shard.model.mla and shard.framework.transformer_engine):
        return 0
    if shard.cp > 1 and shard.cp_mode == "a2a":  # what the exchange delivered
        return q_bytes + kv_bytes
    if shard.cp > 1 and shard.cp_mode == "ring":  # joined, to be sent as one
        return kv_bytes
    return v_bytes if pads_values(shard) else 0


def _keys_seen(shard: Shard, keys: int, span: int) -> float:
    """The keys that the mean query is multiplied with."""
    if shard.job.attention == "unfused":  # it computes every score, and masks afterwards
        return keys
    if not shard.causal:
        return span
    # The first `span` queries see half the span on average, and the later ones all of it.
    return span * (1 - span / (2 * keys))


def _kv_buffers(shard: Shard) -> int:
    """How many tensors of the size of this rank's keys and values the backward makes."""
    if shard.cp == 1:
        return 1  # their gradients
    if shard.cp_mode == "all_gather":
        return 2 * shard.cp  # those of the whole sequence, and their gradients
    return RING_KV_BUFFERS


def _eager_score_bytes(shard: Shard) -> tuple[int, int]:
    """What Hugging Face's `eager_attention_forward` saves of each score, and what its backward adds."""
    model = shard.model
    value_bytes = shard.value_bytes
    softmax_bytes = value_bytes if model.attention_sinks else FP32  # only gpt-oss's does not cast to fp32 and back
    later_bytes = 0  # saved after the softmax, and so freed before its backward
    if model.dropout:
        later_bytes = MASK_BYTES + value_bytes
    elif softmax_bytes != value_bytes:  # the copy that the second matmul reads
        later_bytes = value_bytes
    saved_bytes = softmax_bytes + later_bytes
    if model.numerics and model.numerics.attention_softcap:  # tanh saves its output
        saved_bytes += value_bytes
    return saved_bytes, 2 * softmax_bytes - later_bytes


def _scores(shard: Shard, keys: int, heads: int, qk_dim: int) -> Op:
    """The mask, softmax and dropout of unfused attention, on the whole matrix of scores."""
    scores = shard.tokens * keys * heads
    if shard.model.dropout:
        traffic_share = 1.0
        saved_bytes = SCORE_BYTES_WITH_DROPOUT * scores
    else:
        traffic_share = SCORE_TRAFFIC_WITHOUT_DROPOUT
        saved_bytes = SCORE_BYTES_WITHOUT_DROPOUT * scores
    temp_bytes = 2 * shard.value_bytes * scores
    if shard.framework.hugging_face:
        saved_width, temp_width = _eager_score_bytes(shard)
        saved_bytes = saved_width * scores
        temp_bytes = temp_width * scores
        traffic_share = HUGGING_FACE_SCORE_TRAFFIC
    return Op(
        "scores",
        "scores",
        moved_bytes=scores * traffic_share,  # in units of `Constants.score_bytes`
        backward_factor=SCORE_BACKWARD_FACTOR,
        shape=(shard.tokens, keys, heads, qk_dim),
        saved_bytes=saved_bytes,
        temp_bytes=temp_bytes,
        rerun_by=CORE,
        dropped_by=CORE,
        launches=3,
    )


def _cp_traffic(shard: Shard, q_and_out_bytes: int, kv_bytes: int) -> Traffic:
    cp = shard.cp
    if cp == 1:
        return Traffic()
    if shard.cp_mode == "a2a":  # queries, keys, values and the output each trade tokens for heads
        tensors = 4
        swap = Collective("all_to_all", "cp", (q_and_out_bytes + kv_bytes) / tensors, calls=tensors)
        return Traffic(forward=(swap,), backward=(swap,))
    if _gathers_once(shard):
        return _traffic_of_one_gather(shard, kv_bytes)
    if shard.framework.data_parallel == "pytorch":
        return _pytorch_ring_traffic(shard, kv_bytes)
    if shard.cp_mode == "all_gather":
        gather = Collective("all_gather", "cp", cp * kv_bytes)
        scatter = Collective("reduce_scatter", "cp", cp * kv_bytes)
        return Traffic(forward=(gather,), backward=(gather, scatter))
    # Keys and values go round the ring. In the backward their gradients go round with them.
    forward = Collective("send_recv", "cp", kv_bytes, overlapped=True, calls=cp - 1)
    backward = forward._replace(size_bytes=2 * kv_bytes)
    return Traffic(forward=(forward,), backward=(backward,))


def _traffic_of_one_gather(shard: Shard, kv_bytes: int) -> Traffic:
    """From torchtitan's `cp_all_gather_tensors`. Keys and values go apart, and their gradients are added in fp32."""
    if mla := shard.model.mla:  # only the latent and the rotated key, from which each rank makes all keys and values
        values = shard.cp * shard.tokens * (mla.kv_lora_rank + mla.qk_rope_head_dim)
    else:
        values = shard.cp * kv_bytes // shard.value_bytes
    tensors = 2
    gather = Collective("all_gather", "cp", shard.value_bytes * values / tensors, calls=tensors)
    scatter = Collective("reduce_scatter", "cp", FP32 * values / tensors, calls=tensors)
    return Traffic(forward=(gather,), backward=(scatter,))


def _pytorch_ring_traffic(shard: Shard, kv_bytes: int) -> Traffic:
    """From its `_templated_ring_attention_backward`.

    However the keys and values are fetched, their gradients go round the ring in fp32, all the way back to their own
    rank. No kernel is left to hide the last of those sends.
    """
    cp = shard.cp
    if shard.cp_mode == "all_gather":
        fetch = Collective("all_gather", "cp", cp * kv_bytes)
    else:
        fetch = Collective("send_recv", "cp", kv_bytes, overlapped=True, calls=cp - 1)
    last_send = Collective("send_recv", "cp", FP32 * kv_bytes / shard.value_bytes)
    earlier_sends = last_send._replace(overlapped=True, calls=cp - 1)
    return Traffic(forward=(fetch,), backward=(fetch, earlier_sends, last_send))
