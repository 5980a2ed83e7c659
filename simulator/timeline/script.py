"""What a rank does and allocates during a stretch of time, counted from the start of that stretch."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

Phase = Literal["forward", "recompute", "backward", "weight", "optimizer"]
Holding = Literal["saved", "rebuilt", "temporary"]

# Lanes. Compute and waits tile a rank's time; traffic runs beside them, and each of its lanes is one stream.
COMPUTE = "compute"
WAIT = "wait"
TRAFFIC = "communication"
EP_TRAFFIC = "communication ep"
DP_TRAFFIC = "communication dp"
FSDP_TRAFFIC = "communication fsdp"
HOST_TRAFFIC = "communication host"
NEGLIGIBLE_S = 2e-7  # shorter than a trace can show


class Slice(NamedTuple):
    start_s: float
    time_s: float
    lane: str
    phase: Phase
    name: str  # an operator, a collective, or the cause of a wait
    details: Mapping[str, object]


class MemoryChange(NamedTuple):
    """An allocation, or with negative bytes the end of one."""

    at_s: float
    size_bytes: int
    holding: Holding
    number: int  # with `holding`, tells a layer's allocations apart
    op: str


class PassScript(NamedTuple):
    time_s: float
    slices: list[Slice]
    changes: list[MemoryChange]  # in order


class PassDraft:
    """A script being written from start to end."""

    def __init__(self, phase: Phase) -> None:
        self.phase: Phase = phase
        self.now_s = 0.0
        self._slices: list[Slice] = []
        self._changes: list[MemoryChange] = []

    def beside(self, lane: str, name: str, time_s: float, after_s: float = 0, **details: object) -> None:
        """Traffic that may start `after_s` from now. It does not move the clock."""
        if time_s > NEGLIGIBLE_S:
            self._slices.append(Slice(self.now_s + after_s, time_s, lane, self.phase, name, details))

    def compute(self, name: str, time_s: float, **details: object) -> None:
        self.beside(COMPUTE, name, time_s, 0, **details)
        self.now_s += max(0, time_s)

    def wait(self, cause: str, time_s: float) -> None:
        self.beside(WAIT, cause, time_s)
        self.now_s += max(0, time_s)

    def change(self, size_bytes: int, holding: Holding, number: int, op: str) -> None:
        if size_bytes:
            self._changes.append(MemoryChange(self.now_s, size_bytes, holding, number, op))

    def append(self, other: "PassDraft") -> None:
        self._slices += [piece._replace(start_s=self.now_s + piece.start_s) for piece in other._slices]
        self._changes += [change._replace(at_s=self.now_s + change.at_s) for change in other._changes]
        self.now_s += other.now_s

    def finish(self) -> PassScript:
        lanes: dict[str, list[Slice]] = {}
        for piece in self._slices:
            lanes.setdefault(piece.lane, []).append(piece)
        slices = [*lanes.pop(COMPUTE, ()), *lanes.pop(WAIT, ())]
        for stream in lanes.values():
            slices += _queued(sorted(stream, key=lambda piece: piece.start_s), self.now_s)
        return PassScript(self.now_s, slices, self._changes)


def _queued(stream: list[Slice], end_s: float) -> list[Slice]:
    """One transfer at a time, all over by `end_s`.

    The estimate has already decided that this traffic is hidden, so what would run late starts earlier instead,
    and what cannot fit at all is drawn shorter.
    """
    squeeze = min(1, end_s / sum(piece.time_s for piece in stream))
    starts = []
    free_s = 0.0
    for piece in stream:
        starts.append(max(free_s, piece.start_s))
        free_s = starts[-1] + squeeze * piece.time_s
    placed = []
    for piece, start_s in zip(reversed(stream), reversed(starts), strict=True):
        end_s = max(0, min(start_s, end_s - squeeze * piece.time_s))
        placed.append(piece._replace(start_s=end_s, time_s=squeeze * piece.time_s))
    return placed[::-1]
