"""The transfers between one pipeline stage and the next."""

from enum import Enum
from functools import lru_cache
from itertools import pairwise

from simulator.hardware.network import Network
from simulator.layers.shard import Shard
from simulator.schedules import Shape, stages_by_rank
from simulator.spec import Cluster


class Reach(Enum):
    SAME_RANK = "same rank"  # as at the turn of a V-shaped schedule
    SAME_FABRIC = "same fabric"
    NETWORK = "network"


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
    near_s = network.send_s(size_bytes, remote=False)
    far_s = network.send_s(size_bytes, remote=True)
    times_s = []
    for reach in _reaches(shape.schedule, shape.pp, shape.vpp, cluster.gpus, cluster.nvlink_domain):
        if reach is Reach.NETWORK:
            times_s.append(far_s)
        elif reach is Reach.SAME_FABRIC:
            times_s.append(near_s)
        else:
            times_s.append(0.0)
    return times_s


@lru_cache(maxsize=1024)
def _reaches(schedule: str, pp: int, vpp: int, gpus: int, nvlink_domain: int) -> tuple[Reach, ...]:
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
        else:
            reaches.append(Reach.NETWORK)
    return tuple(reaches)
