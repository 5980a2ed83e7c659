"""What the transfers between stages add to the mean rank's step, when EP overlap pairs a pipeline's passes.

Without pairs a rank has other work to do while a result travels. With them, pair k of a rank needs the backward of the
next rank's pair k, and that one needs the forward of this rank's pair k - 2. So two chains of dependent work zigzag
between two neighbours, one through the even pairs and one through the odd ones. Between them they take in all the work
of both ranks, and each of their steps crosses the boundary. No step is shorter than the mean of the two chains.

Ranks 0 and 1 are such neighbours, ranks 2 and 3, and so on. Thus the waits add to any bound on the mean rank's time.
"""

from collections.abc import Sequence

from simulator.schedules import Shape
from simulator.schedules.one_f_one_b import interleaved_warm_up


def mean_hop_wait_s(shape: Shape, hops_s: Sequence[float]) -> float:
    """`hops_s` has the transfer from each rank to the next, which is the same for all its chunks."""
    if not shape.has_pairs:
        return 0.0
    forwards = shape.micro_batches * shape.vpp
    waits_s = 0.0
    for rank in range(0, shape.pp - 1, 2):
        steady_forwards = max(0, forwards - interleaved_warm_up(shape, rank))
        waits_s += 2 * steady_forwards * hops_s[rank]  # one crossing in each direction
    return waits_s / shape.pp
