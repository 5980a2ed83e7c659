"""A schedule is only an order of work on each pipeline rank."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

DIRECTIONS = range(3)
FORWARD, BACKWARD, WEIGHT = DIRECTIONS
Work = tuple[int, int, int]  # direction, chunk on this rank, micro-batch


class Shape(NamedTuple):
    """All that the order depends on."""

    schedule: str
    pp: int
    vpp: int
    micro_batches: int
    extra_warm_up: int = 0  # forwards, for overlapping one micro-batch's traffic with another's compute
    pairs_passes: bool = False  # each backward of the steady state runs together with the next forward

    @property
    def has_pairs(self) -> bool:
        """A short last group of micro-batches leaves no steady turns to pair."""
        return self.pairs_passes and self.micro_batches % self.pp == 0

    @property
    def stages(self) -> int:
        return self.pp * self.vpp


class Schedule(NamedTuple):
    order: Callable[[Shape, int], Iterator[Work]]  # for one rank
    chunks: int | None = 1  # on each rank; None: any number
    folded: bool = False  # the second chunks run back up the ranks, in a V
    splits_backward: bool = False  # the weights' gradients are work of their own
    # Micro-batches at each end, in units of pp, whose order is not the steady state's. None: there is no steady state.
    ramp: int | None = 0
