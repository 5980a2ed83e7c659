"""Waits in a layer that depend on the whole layout, and not only on the layer's own operators."""

import math

from simulator.cost.grid import Grid
from simulator.cost.operators import launch_share
from simulator.cost.overlap import with_launches_s
from simulator.cost.passes import Passes
from simulator.cost.sharding import Replicas
from simulator.cost.totals import Times, Totals
from simulator.layers.stack import LayerKind
from simulator.routing import expected_maximum
from simulator.scenario import Scenario
from simulator.spec import Job

FORWARD_STALL_SHARE = 1 / 3
GRAPHED_STEP_SHARE = 0.5  # of `step_s`; the rest is the optimizer's launches and the gradient norm, outside the graph
# For each pair of tokens, Megatron's two loader workers copy a byte of the mask to shared memory, and then to pinned
# memory. Timed on megatron-core 0.21's GPTDataset, at 4,096 to 16,384 tokens.
MASK_PAIR_S = 0.7e-9


def with_waits(passes: Passes, grid: Grid, kind: LayerKind, replicas: Replicas, totals: Totals) -> Totals:
    """One of the model's layers, with all the waits below that apply to it."""
    scenario = passes.scenario
    if scenario.job.document_tokens:
        totals = _with_uneven_documents(scenario, grid, replicas, totals)
    if hooks_s := _hooks_s(scenario, grid, replicas):
        totals = _with_hooks(passes, grid, kind, totals, hooks_s)
    if replicas.zero == 3 and scenario.framework.deepspeed_zero:
        # Stage 3's own `F.linear` saves its input only after the matmul, so a recompute cannot stop before that.
        totals = totals._replace(skipped_s=0.0)
    if stalls_tp(scenario, replicas.tp, replicas.pp):
        floor_s = scenario.constants.tp_stall_s * (replicas.tp + 1)
        totals = _with_host_floor(totals, FORWARD_STALL_SHARE * floor_s, (1 - FORWARD_STALL_SHARE) * floor_s)
    return totals


def with_blocking_sends(passes: Passes, grid: Grid, kind: LayerKind, totals: Totals) -> Totals:
    """In a pipeline of one chunk a rank, the host waits for every send and receive.

    It then starts each pass with no lead on its device, and no rank goes on before its neighbours' hosts do. So the
    pace of the launches is that of the slowest host of the moment, and not the mean one's.
    """
    factor = max(1, passes.scenario.constants.blocking_launch_factor)
    forward_s, backward_s = passes.launches_s(kind, grid)
    return _with_launches(totals, factor * forward_s, factor * backward_s, passes.host_sharpness(kind))


def _hooks_s(scenario: Scenario, grid: Grid, replicas: Replicas) -> float:
    """The host's time for what sharding wraps around a layer, in its forward and again in its backward."""
    constants = scenario.constants
    framework = scenario.framework
    hooks_s = 0.0
    if replicas.zero == 3 and framework.deepspeed_zero:
        hooks_s += constants.module_hooks_s
    if replicas.zero >= 2 and replicas.pp == 1 and framework.data_parallel == "pytorch":
        hooks_s += constants.unit_hooks_s
    if grid.dense.cp > 1 and framework.hugging_face:
        hooks_s += constants.split_hooks_s
    return hooks_s


def _with_hooks(passes: Passes, grid: Grid, kind: LayerKind, totals: Totals, hooks_s: float) -> Totals:
    forward_s, backward_s = passes.launches_s(kind, grid)
    if any(totals.backward):
        backward_s += hooks_s
    return _with_launches(totals, forward_s + hooks_s, backward_s, passes.host_sharpness(kind))


def _with_launches(totals: Totals, forward_s: float, backward_s: float, sharpness: float) -> Totals:
    """The layer, if the host takes so long to launch its forward and its backward."""

    def slowed(times: Times, launches_s: float) -> Times:
        return _at_least(times, with_launches_s(times.device_s, launches_s, sharpness))

    return totals._replace(forward=slowed(totals.forward, forward_s), backward=slowed(totals.backward, backward_s))


def pass_start_s(passes: Passes, grid: Grid, kind: LayerKind, layers_per_stage: float, *, sends_block: bool) -> float:
    """What it costs a stage to start a forward or a backward, for layers of this kind.

    The host's part of that adds to the launches of the stage's layers. Many heavy layers hide it, and one light layer
    does not. The mean stage is taken, so that the cost is the same for every split of the layers.
    """
    constants = passes.scenario.constants
    totals = passes.layer(kind, grid)
    device_s = layers_per_stage * (totals.forward.device_s + totals.backward.device_s) / 2
    launches_s = layers_per_stage * sum(passes.launches_s(kind, grid)) / 2
    if sends_block:  # the pace that `with_blocking_sends` gave the layers
        launches_s *= max(1, constants.blocking_launch_factor)
    own_s = constants.pass_launch_s * launch_share(passes.scenario, routed=False)
    sharpness = passes.host_sharpness(kind)
    waited_s = with_launches_s(device_s, launches_s + own_s, sharpness) - with_launches_s(
        device_s, launches_s, sharpness
    )
    return constants.pass_s + waited_s


def step_overhead_s(scenario: Scenario) -> float:
    """What a step takes whatever the model: the data, the gradient norm, the log."""
    job = scenario.job
    if job.has_step_graph:
        return GRAPHED_STEP_SHARE * scenario.constants.step_s
    return scenario.constants.step_s


def loader_wait_s(job: Job, micro_batch: int, busy_s: float) -> float:
    """How long a rank that is busy so long with each micro-batch waits for the next one's dense attention mask.

    Every rank of a CP group loads the whole mask, and every pipeline needs all its samples on its first rank. So
    the more ranks share a sequence, the likelier they are to outrun their loader.
    """
    return max(0.0, micro_batch * job.seq_len**2 * MASK_PAIR_S - busy_s)


def attention_spread(job: Job, micro_batch: int) -> float:
    """The standard deviation of a micro-batch's attention work, over its mean.

    A document's work is its length squared, and a micro-batch adds up independent documents. For exponential
    lengths, the squared spread is then the token-weighted mean length over the micro-batch's tokens. As documents
    grow to fill a sequence, all micro-batches become alike again.
    """
    if job.document_tokens is None or job.attention == "unfused":
        return 0.0
    filled = min(1, job.document_tokens / job.seq_len)  # the share of a sequence that one document takes
    return math.sqrt(filled * (1 - filled) / micro_batch)


def attention_wait_share(job: Job, micro_batch: int, *, in_step: int, apart: int, micro_batches: int) -> float:
    """The waiting that uneven micro-batches cause, as a share of the mean attention time.

    `in_step` micro-batches run at once and wait for each other all the time, as those in a pipeline do. `apart` such
    sets meet only at the end of the step, by when their `micro_batches` have evened out much of the difference.
    """
    spread = attention_spread(job, micro_batch)
    if not spread:
        return 0.0
    assert job.document_tokens
    deviations = expected_maximum(in_step) + expected_maximum(apart) / math.sqrt(in_step * micro_batches)
    unmasked = job.seq_len / job.document_tokens  # no micro-batch has more work than this
    return min(spread * deviations, unmasked - 1)


def _with_uneven_documents(scenario: Scenario, grid: Grid, replicas: Replicas, totals: Totals) -> Totals:
    """Packed documents make micro-batches uneven, and all wait for the one whose documents are longest."""
    job = scenario.job
    dense = grid.dense
    dp = scenario.cluster.gpus // (dense.tp * dense.cp * replicas.pp)
    # Replicas meet in every layer if they share its weights' shards, or its experts.
    sharing_ranks = grid.experts.ranks // dense.tp
    if replicas.zero == 3:
        sharing_ranks = max(sharing_ranks, replicas.zero_group or dp * dense.cp)
    meeting = max(1, sharing_ranks // dense.cp)
    share = attention_wait_share(
        job,
        dense.micro_batch,
        in_step=replicas.pp * meeting,
        apart=dp // meeting,
        micro_batches=max(1, job.global_batch // (dp * dense.micro_batch)),
    )
    return totals._replace(forward=_waiting(totals.forward, share), backward=_waiting(totals.backward, share))


def _waiting(times: Times, attention_share: float) -> Times:
    return times._replace(imbalance=times.imbalance + attention_share * times.attention)


def stalls_tp(scenario: Scenario, tp: int, pp: int) -> bool:
    remote_pipeline = pp > 1 and scenario.cluster.gpus > scenario.cluster.nvlink_domain
    return scenario.framework.pipeline_stalls_tp and remote_pipeline and tp > 1


def _with_host_floor(totals: Totals, forward_s: float, backward_s: float) -> Totals:
    totals = totals._replace(forward=_at_least(totals.forward, forward_s))
    if any(totals.backward):
        totals = totals._replace(backward=_at_least(totals.backward, backward_s))
    return totals


def _at_least(times: Times, floor_s: float) -> Times:
    return times._replace(host=times.host + max(0, floor_s - times.total_s))
