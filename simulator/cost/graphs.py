"""What CUDA graphs hold beyond a layer's own tensors. A graph replays fixed addresses, so nothing in it is freed."""

from simulator.cost.grid import Grid
from simulator.cost.passes import Passes
from simulator.layers.habits import routed_values
from simulator.layers.moe import dispatcher_of
from simulator.layers.recurrent import linear_attention
from simulator.layers.shard import Shard
from simulator.layers.stack import LayerKind

# A graph of each layer and micro-batch in flight has fixed tensors for what enters and leaves it.
# For DeepSeek-V3 on GB200 that makes the 7 GB that NVIDIA reports.
GRAPH_BUFFERS = 2


def fixed_bytes(shard: Shard, kind: LayerKind, input_bytes: float, modules: tuple[str, ...]) -> float:
    """The inputs and outputs of a layer's graph, for each micro-batch in flight."""
    if not shard.job.has_layer_graphs:
        return 0.0
    return input_buffer_bytes(shard, kind, input_bytes) + _router_output_bytes(shard, kind, modules)


def hold_all_activations(shard: Shard) -> bool:
    """Whether they all lie in the graphs' own pool, which nothing else can use. Routed experts' do not."""
    if not (shard.job.cuda_graphs and shard.framework.transformer_engine):
        return False
    return shard.model.moe is None or not shard.job.has_layer_graphs


def pool_bytes(passes: Passes, grid: Grid, kind: LayerKind, saved_bytes: float) -> float:
    """Of what a layer saves, the part in the graphs' pool, where routed experts run outside the graphs.

    It is that of one micro-batch, so a pipeline's further ones are left out.
    """
    shard = passes.shard(grid)
    if not shard.framework.transformer_engine:
        return 0.0
    dense_bytes = sum(passes.part(part, grid).saved_bytes for part in kind.parts if not part.routed)
    dense_bytes += fixed_bytes(shard, kind, shard.carried_bytes, modules=())
    return min(saved_bytes, passes.scenario.constants.memory_scale * dense_bytes)


def input_buffer_bytes(shard: Shard, kind: LayerKind, input_bytes: float) -> float:
    """The part of `fixed_bytes` that depends on neither the dispatcher nor recompute.

    Megatron gives each graph of attention a dense mask as an input, a byte for each pair of tokens, although the
    kernel ignores it (`get_layer_static_inputs`). On long sequences that outweighs all the activations.
    """
    if not shard.job.has_layer_graphs:
        return 0.0
    held_bytes = GRAPH_BUFFERS * input_bytes
    has_gated_delta = any(part.build is linear_attention for part in kind.parts)  # it stands in attention's place
    if shard.framework.transformer_engine and (kind.has_self_attention or has_gated_delta):
        held_bytes += shard.tokens * shard.seq_len
    return held_bytes


def _router_output_bytes(shard: Shard, kind: LayerKind, modules: tuple[str, ...]) -> float:
    """Megatron's graph ends before the dispatch, and what it hands on stays until its backward."""
    moe = shard.model.moe
    if not (moe and shard.framework.transformer_engine and kind.routes):
        return 0.0
    if dispatcher_of(shard) == "alltoall":  # the tokens, copied for each of their experts
        return shard.value_bytes * routed_values(shard)
    if "layernorm" in modules and not moe.latent_hidden:  # the norm's output itself, so it is not recomputed
        return shard.hidden_bytes
    return 0.0
