"""What CUDA graphs hold beyond a layer's own tensors. A graph replays fixed addresses, so nothing in it is freed."""

from simulator.layers.shard import Shard
from simulator.layers.stack import LayerKind
from simulator.spec import Job

# A graph of each layer and micro-batch in flight has fixed tensors for what enters and leaves it.
# For DeepSeek-V3 on GB200 that makes the 7 GB that NVIDIA reports.
GRAPH_BUFFERS = 2


def has_layer_graphs(job: Job) -> bool:
    return job.cuda_graphs and job.cuda_graph_scope == "layers"


def input_buffer_bytes(shard: Shard, kind: LayerKind, input_bytes: float) -> float:
    """For each layer and micro-batch in flight.

    Megatron gives each graph of attention a dense mask as an input, a byte for each pair of tokens, although the
    kernel ignores it (`get_layer_static_inputs`). On long sequences that outweighs all the activations.
    """
    if not has_layer_graphs(shard.job):
        return 0.0
    held_bytes = GRAPH_BUFFERS * input_bytes
    if shard.framework.transformer_engine and kind.has_self_attention:
        held_bytes += shard.tokens * shard.seq_len
    return held_bytes


def router_output_bytes(shard: Shard, kind: LayerKind, modules: tuple[str, ...]) -> float:
    """Likewise. Megatron's graph ends before the dispatch, and what it hands on stays until its backward."""
    moe = shard.model.moe
    if not (moe and shard.framework.transformer_engine and has_layer_graphs(shard.job)):
        return 0.0
    if not any(part.routed for part in kind.parts):
        return 0.0
    if shard.job.moe_dispatcher == "alltoall":  # the tokens, copied for each of their experts
        return shard.value_bytes * shard.own_tokens * moe.top_k * (moe.latent_hidden or shard.model.hidden)
    if "layernorm" in modules and not moe.latent_hidden:  # the norm's output itself, so it is not recomputed
        return shard.hidden_bytes
    return 0.0
