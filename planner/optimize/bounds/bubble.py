"""What whole layers, the head and the pipeline's filling add to a family's work, if memory is no limit.

Rank r is idle while the first micro-batch passes r chunks, and again while the last gradient goes back through them.
The first of those chunks may be empty, so rank r waits for at least r - 1. A late rank can make up for that by holding
fewer layers, and so can the rank with the head. But then another rank holds one more, for every micro-batch.

Arrays are by option (a sharding with a schedule) and expert grid.
"""

from typing import NamedTuple

import numpy as np

from planner.optimize.balance.stretches import Array

# The head's rank is tried with so many layers fewer than the even share.
FEWER_AT_HEAD = np.arange(4.0)[:, None, None]


class Filling(NamedTuple):
    pp: Array
    micro_batches: Array
    chunk_s: Array  # the least by which an inner chunk delays the ranks after it
    head_rank: Array


def mean_wait_s(filling: Filling) -> Array:
    pp = filling.pp
    return (pp - 1) * (pp - 2) / (2 * pp) * filling.chunk_s


def slowest_rank_s(filling: Filling, layers: float, layer_s: Array, head_s: Array) -> Array:
    """For a model of so many `layers`, each of which takes at least `layer_s`.

    Take any number n. Either the head's rank holds more than n layers, or the other ranks share all but n. The lesser
    of the two times is thus a bound, for every n.
    """
    one_more_s = filling.micro_batches * layer_s
    head_alone_s = filling.micro_batches * head_s + np.maximum(filling.head_rank - 1, 0) * filling.chunk_s
    at_head = np.maximum(np.ceil(layers / filling.pp) - FEWER_AT_HEAD, 0)  # from here on the first axis is n
    head_rank_s = head_alone_s + (at_head + 1) * one_more_s

    other_ranks = np.maximum(filling.pp - 1, 1)
    share = np.ceil((layers - at_head) / other_ranks)
    # Unless some rank holds even more, so many hold that share. At best they are the first ranks.
    full_ranks = layers - at_head - (share - 1) * other_ranks
    wait_s = np.maximum(full_ranks - 2, 0) * filling.chunk_s
    other_rank_s = share * one_more_s + np.minimum(wait_s, one_more_s)
    bound_s: Array = np.maximum(np.minimum(head_rank_s, other_rank_s).max(axis=0), head_alone_s)
    return bound_s
