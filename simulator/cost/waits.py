"""Waits in a layer that depend on the whole layout, and not only on the layer's own operators."""

import math

from simulator.cost.grid import Grid
from simulator.cost.sharding import Replicas
from simulator.cost.totals import Times, Totals
from simulator.routing import expected_maximum
from simulator.scenario import Scenario
from simulator.spec import Job

# For exponential lengths, the token-weighted mean of a length's cube is 3 times the cube of the weighted mean length.
LENGTH_TAIL = 3
FORWARD_STALL_SHARE = 1 / 3


def attention_spread(job: Job, micro_batch: int) -> float:
    """The standard deviation of a micro-batch's attention work, over its mean.

    A document's work is its length squared, and a micro-batch adds up independent documents. As they grow to fill
    a sequence, all micro-batches become alike again.
    """
    if job.document_tokens is None or job.attention == "unfused":
        return 0.0
    filled = min(1, job.document_tokens / job.seq_len)  # the share of a sequence that one document takes
    return math.sqrt(LENGTH_TAIL * filled * (1 - filled) / micro_batch)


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


def with_uneven_documents(scenario: Scenario, grid: Grid, replicas: Replicas, totals: Totals) -> Totals:
    """Packed documents make micro-batches uneven, and all wait for the one whose documents are longest."""
    job = scenario.job
    if job.document_tokens is None:
        return totals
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


def with_tp_stall(scenario: Scenario, replicas: Replicas, totals: Totals) -> Totals:
    """The floor under a layer's time in a framework with `pipeline_stalls_tp`. It counts as the host's."""
    if not stalls_tp(scenario, replicas.tp, replicas.pp):
        return totals
    floor_s = scenario.constants.tp_stall_s * (replicas.tp + 1)
    totals = totals._replace(forward=_at_least(totals.forward, FORWARD_STALL_SHARE * floor_s))
    if any(totals.backward):
        totals = totals._replace(backward=_at_least(totals.backward, (1 - FORWARD_STALL_SHARE) * floor_s))
    return totals


def _at_least(times: Times, floor_s: float) -> Times:
    return times._replace(host=times.host + max(0, floor_s - times.total_s))
