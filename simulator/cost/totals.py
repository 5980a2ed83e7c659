"""The sums over the operators of a part, or of a whole layer, for one micro-batch on one rank."""

from collections.abc import Iterable
from typing import NamedTuple

MatrixShape = tuple[int, int]  # outputs and inputs


class Times(NamedTuple):
    """The seconds of a forward or a backward, by cause."""

    matmul: float = 0.0
    attention: float = 0.0
    elementwise: float = 0.0
    tp: float = 0.0
    cp: float = 0.0
    ep: float = 0.0
    # In a part, all the time that the host takes to launch it. In a layer, only what the device waits for.
    host: float = 0.0
    imbalance: float = 0.0

    @classmethod
    def added(cls, times: Iterable["Times"]) -> "Times":
        return cls._make(map(sum, zip(*times, strict=True)))

    @property
    def total_s(self) -> float:
        return sum(self)

    @property
    def kernels_s(self) -> float:
        return self.matmul + self.attention + self.elementwise

    @property
    def device_s(self) -> float:
        return sum(self) - self.host


CAUSES = Times._fields


class Parameters(NamedTuple):
    """Routed experts count apart, as they have fewer replicas than the rest."""

    dense: float = 0.0
    dense_trained: float = 0.0
    routed: float = 0.0
    routed_trained: float = 0.0
    vocabulary: float = 0.0  # of the dense ones: the embedding's and the head's

    @classmethod
    def of(cls, stored: float, trained: float, *, routed: bool, vocabulary: float = 0.0) -> "Parameters":
        if routed:
            return cls(routed=stored, routed_trained=trained)
        return cls(dense=stored, dense_trained=trained, vocabulary=vocabulary)

    @classmethod
    def added(cls, counts: Iterable["Parameters"]) -> "Parameters":
        return cls._make(map(sum, zip(*counts, strict=True)))

    @property
    def stored(self) -> float:
        return self.dense + self.routed

    @property
    def trained(self) -> float:
        return self.dense_trained + self.routed_trained


class Rerun(NamedTuple):
    """Time spent, or bytes spared, if any of `modules` is recomputed."""

    modules: tuple[str, ...]
    time_s: float
    spared_bytes: float


class Totals(NamedTuple):
    """Before data parallelism and recompute."""

    forward: Times
    backward: Times
    weight_s: float  # the part of the backward that computes the weights' gradients
    skipped_s: float  # the part of the forward that full recompute leaves out
    saved_bytes: float
    workspace_bytes: float  # the most that the backward needs above the saved bytes
    input_bytes: float  # all that full recompute keeps
    parameters: Parameters
    reruns: list[Rerun]
    matrices: frozenset[MatrixShape]  # of its trained weights
    unhidden_s: float = 0.0  # what EP overlap hides of the forward, and not of its recompute


def workspace_after(earlier_workspace_bytes: float, saved_bytes: float, own_workspace_bytes: float) -> float:
    """The workspace of a sequence, once one more operator or part is added to its end.

    The backward runs in reverse. By the time that it reaches the earlier ones, it has freed what the new one saved.
    """
    return max(earlier_workspace_bytes - saved_bytes, own_workspace_bytes)
