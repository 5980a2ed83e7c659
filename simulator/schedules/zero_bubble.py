"""ZB-H1 and ZB-V (Qi et al. 2024): late weight gradients fill the bubble."""

from collections.abc import Iterable, Iterator

from simulator.schedules.schedule import BACKWARD, FORWARD, WEIGHT, Schedule, Shape, Work

Step = tuple[int, int]  # direction and chunk
# The forward, backward and weight gradient of a rank's first and second chunk, as the papers write them.
F0, F1, B0, B1, W0, W1 = ((direction, chunk) for direction in (FORWARD, BACKWARD, WEIGHT) for chunk in (0, 1))


def numbered(steps: Iterable[Step], count: int) -> Iterator[Work]:
    """Give each kind of step its next micro-batch, and skip it once there is none."""
    done = dict.fromkeys((F0, F1, B0, B1, W0, W1), 0)
    for step in steps:
        if done[step] < count:
            yield *step, done[step]
            done[step] += 1


def _h1_order(shape: Shape, rank: int) -> Iterator[Work]:
    """1F1B, in which rank r keeps r weight gradients back."""
    count = shape.micro_batches
    warm_up = shape.pp - rank - 1
    for step in range(count + shape.pp - 1):
        for direction, micro_batch in ((FORWARD, step), (BACKWARD, step - warm_up), (WEIGHT, step - warm_up - rank)):
            if 0 <= micro_batch < count:
                yield direction, 0, micro_batch


def _v_order(shape: Shape, rank: int) -> Iterator[Work]:
    after = shape.pp - rank
    steady = max(shape.micro_batches, 2 * shape.pp - 1) - shape.pp
    steps = [F0] * (2 * after - 1) + [F1, F0] * rank + [F1, B1, W1] * after  # the warm-up
    steps += [F0, B0, W0, F1, B1, W1] * steady
    steps += [B0, B1] * rank + [B0, W0] * after + [W1] * rank + [W0] * rank  # the cool-down
    return numbered(steps, shape.micro_batches)


H1 = Schedule(_h1_order, splits_backward=True)
V = Schedule(_v_order, chunks=2, folded=True, splits_backward=True, ramp=2)
