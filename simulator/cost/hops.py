"""The transfers between one pipeline stage and the next."""

from enum import StrEnum
from functools import lru_cache
from itertools import pairwise

from simulator.hardware.network import Network
from simulator.layers.shard import Shard
from simulator.schedules import Shape, stages_by_rank
from simulator.spec import Cluster


class Reach(StrEnum):
    SAME_RANK = "same rank"  # as at the turn of a V-shaped schedule
    SAME_FABRIC = "same fabric"
    NETWORK = "network"
    OTHER_POD = "other pod"


def hop_bytes(shard: Shard) -> float:
    """What one rank sends to the next stage for a micro-batch."""
    size_bytes: float = shard.carried_bytes
    if any("cross" in kind for kind in shard.model.layer_pattern):  # a decoder also passes on the encoder's output
        size_bytes *= 2
    if shard.framework.splits_pipeline_traffic and not shard.sequence_parallel:
        size_bytes /= shard.tp
    return size_bytes


def hops_s(network: Network, cluster: Cluster, shape: Shape, size_bytes: float) -> list[float]:
    """The time of the transfer after each stage but the last."""
    time_by_reach_s = {
        Reach.SAME_RANK: 0.0,
        Reach.SAME_FABRIC: network.send_s(size_bytes, remote=False),
        Reach.NETWORK: network.send_s(size_bytes, remote=True),
        Reach.OTHER_POD: network.send_s(size_bytes, remote=True, between_pods=True),
    }
    pod_gpus = cluster.pod_gpus or cluster.gpus
    reaches = _reaches(shape.schedule, shape.pp, shape.vpp, cluster.gpus, cluster.nvlink_domain, pod_gpus)
    return [time_by_reach_s[reach] for reach in reaches]


@lru_cache(maxsize=1024)
def _reaches(schedule: str, pp: int, vpp: int, gpus: int, nvlink_domain: int, pod_gpus: int) -> tuple[Reach, ...]:
    """Each pipeline rank is a block of consecutive devices. A hop is as slow as its slowest pair of them."""
    rank_of = {stage: rank for rank, stages in enumerate(stages_by_rank(schedule, pp, vpp)) for stage in stages}
    gpus_per_rank = gpus // pp
    reaches = []
    for sender, receiver in pairwise(rank_of[stage] for stage in range(pp * vpp)):
        first_gpu = min(sender, receiver) * gpus_per_rank
        last_gpu = (max(sender, receiver) + 1) * gpus_per_rank - 1
        if sender == receiver:
            reaches.append(Reach.SAME_RANK)
        elif first_gpu // nvlink_domain == last_gpu // nvlink_domain:
            reaches.append(Reach.SAME_FABRIC)
        elif first_gpu // pod_gpus == last_gpu // pod_gpus:
            reaches.append(Reach.NETWORK)
        else:
            reaches.append(Reach.OTHER_POD)
    return tuple(reaches)
