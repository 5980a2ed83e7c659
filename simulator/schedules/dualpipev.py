"""DualPipeV: the eight phases of DeepSeek's DualPipe, on a V of two chunks a rank."""

from collections import deque
from collections.abc import Iterator

from simulator.schedules.schedule import WEIGHT, Schedule, Shape, Work
from simulator.schedules.zero_bubble import B0, B1, F0, F1, W0, W1, Step, numbered


def _steps(pp: int, count: int, rank: int) -> Iterator[Step]:
    after = pp - rank - 1
    yield from [F0] * (2 * after) + [F0, F1] * (rank + 1) + [B1, W1, F1] * after
    yield from [F0, B1, W1, F1, B0, W0] * (count - 2 * pp + rank + 1)
    yield from [B1, W1, F1, B0, W0] * after
    waiting: deque[Step] = deque()
    for index, backward in enumerate([B1, B0] * (rank + 1)):
        yield backward
        if index <= rank:
            yield WEIGHT, backward[1]
        else:  # from the middle of this phase on, weight gradients wait
            waiting.append((WEIGHT, backward[1]))
    for _ in range(after):
        yield waiting.popleft()
        yield B0
        waiting.append(W0)
    yield from waiting


def _order(shape: Shape, rank: int) -> Iterator[Work]:
    return numbered(_steps(shape.pp, max(shape.micro_batches, 2 * shape.pp), rank), shape.micro_batches)


DUALPIPEV = Schedule(_order, chunks=2, folded=True, splits_backward=True, ramp=2)
