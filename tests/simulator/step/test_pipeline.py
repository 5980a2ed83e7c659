"""The schedules against their papers' closed forms, and against a plain replay of every operation."""

import random
from itertools import product

import pytest

from simulator.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHT, Shape, stages_by_rank
from simulator.step.in_flight import first_backward, peak_moments
from simulator.step.pipeline import busy_path, critical_path

SPLIT = ("zb-h1", "zbv", "dualpipev")


def replay_s(shape, durations_s, hops_s):
    """Each rank starts its next operation once the result that it needs has arrived."""
    stages, ends = shape.stages, {}
    owned = stages_by_rank(*shape[:3])
    queues = [list(SCHEDULES[shape.schedule].order(shape, rank))[::-1] for rank in range(shape.pp)]
    clocks = [0.0] * shape.pp
    while any(queues):
        done = len(ends)
        for rank, queue in enumerate(queues):
            while queue:
                direction, chunk, micro_batch = queue[-1]
                stage = owned[rank][chunk]
                if direction == FORWARD:
                    needs, hop_s = ((FORWARD, stage - 1), hops_s[stage - 1]) if stage else (None, 0)
                elif direction == WEIGHT:
                    needs, hop_s = (BACKWARD, stage), 0
                else:
                    needs, hop_s = (
                        ((BACKWARD, stage + 1), hops_s[stage]) if stage < stages - 1 else ((FORWARD, stage), 0)
                    )
                if needs and (*needs, micro_batch) not in ends:
                    break
                start_s = max(clocks[rank], ends[*needs, micro_batch] + hop_s if needs else 0)
                clocks[rank] = ends[direction, stage, micro_batch] = start_s + durations_s[direction * stages + stage]
                queue.pop()
        assert len(ends) > done, f"{shape} deadlocks"
    return max(clocks)


def step_s(shape, durations_s, hops_s):
    return critical_path(shape, durations_s, hops_s).length_s(durations_s, hops_s)


def bubble_s(shape, forward_s, backward_s, weight_s=0):
    """With equal chunks of these times, and free links."""
    durations_s = [time_s for time_s in (forward_s, backward_s, weight_s) for _ in range(shape.stages)]
    busy_s = shape.micro_batches * shape.vpp * (forward_s + backward_s + weight_s)
    return step_s(shape, durations_s, [0] * (shape.stages - 1)) - busy_s


def in_flight(shape):
    return [max(sum(moment.held) for moment in moments) for moments in peak_moments(shape)]


@pytest.mark.parametrize(("pp", "count"), list(product([1, 2, 5, 8], [1, 3, 8, 1001])))
def test_1f1b_and_gpipe(pp, count):
    """Narayanan et al. 2021, section 2.2.1."""
    for name in ("1f1b", "gpipe"):
        assert bubble_s(Shape(name, pp, 1, count), 1, 2.5) == pytest.approx((pp - 1) * 3.5, abs=1e-6)
    assert in_flight(Shape("1f1b", pp, 1, count)) == [min(count, pp - rank) for rank in range(pp)]
    assert in_flight(Shape("gpipe", pp, 1, count)) == [count] * pp


@pytest.mark.parametrize(("pp", "vpp", "groups"), list(product([2, 3, 8], [2, 5], [1, 2, 100])))
def test_interleaving(pp, vpp, groups):
    """The bubble is that of one chunk. Korthikanti et al. 2022: rank 0 holds 1 + (pp - 1) / (pp vpp) models."""
    shape = Shape("interleaved", pp, vpp, groups * pp)
    assert bubble_s(shape, 1, 2) == pytest.approx((pp - 1) * 3)
    most = [pp * vpp + pp - 1 - 2 * rank for rank in range(pp)]
    assert in_flight(shape) == [min(held, groups * pp * vpp) for held in most]


@pytest.mark.parametrize(("pp", "groups"), list(product([2, 3, 4, 8], [2, 3, 100])))
def test_schedules_that_put_weight_gradients_off(pp, groups):
    count = groups * pp
    # Qi et al. 2024, table 2: ZB-H1 idles for (p - 1)(F + B - W), in 1F1B's peak memory.
    h1 = Shape("zb-h1", pp, 1, count)
    for forward_s, backward_s, weight_s in ((1, 1, 1), (1, 1.3, 0.8)):
        expected_s = (pp - 1) * (forward_s + backward_s - weight_s)
        assert bubble_s(h1, forward_s, backward_s, weight_s) == pytest.approx(expected_s)
    assert in_flight(h1) == [pp] * pp
    # Its section 6: with equal times no rank of ZB-V idles once it has started, and each holds 1F1B's peak.
    v = Shape("zbv", pp, 2, count)
    assert bubble_s(v, 1, 1, 1) == pytest.approx(pp - 1)
    assert in_flight(v) == [2 * pp] * pp
    # DualPipe's README, for PP = 2 pp stages: (PP / 2 - 1)(F&B + B - 3W) and PP + 1. Its B includes W.
    dual = Shape("dualpipev", pp, 2, count)
    assert bubble_s(dual, 1, 1, 1) <= (pp - 1) * (3 + 2 - 3) + 1e-6
    assert bubble_s(dual, 1, 1, 1) >= pp - 1 - 1e-6
    assert in_flight(dual) == [2 * pp + 1] * pp


def shapes(name):
    depths = [SCHEDULES[name].chunks] if SCHEDULES[name].chunks else [1, 2, 3]
    for pp, vpp, extra in product(range(1, 7), depths, range(1 + (name == "interleaved"))):
        yield from (Shape(name, pp, vpp, count, extra) for count in range(1, 3 * pp + 2))


@pytest.mark.parametrize("name", SCHEDULES)
def test_all_work_is_done_once_and_nothing_deadlocks(name):
    directions = (FORWARD, BACKWARD, WEIGHT) if name in SPLIT else (FORWARD, BACKWARD)
    for shape in shapes(name):
        everything = list(product(directions, range(shape.vpp), range(shape.micro_batches)))
        for rank in range(shape.pp):
            assert sorted(SCHEDULES[name].order(shape, rank)) == everything, shape
        durations_s, hops_s = [1.0] * 3 * shape.stages, [0.25] * (shape.stages - 1)
        assert step_s(shape, durations_s, hops_s) == pytest.approx(replay_s(shape, durations_s, hops_s)), shape


def random_shape(draw, seed):
    name, pp = list(SCHEDULES)[seed % len(SCHEDULES)], draw.randint(2, 8)
    count = draw.randint(1, 24 * pp)
    vpp = SCHEDULES[name].chunks or draw.randint(2, 4)
    if name != "interleaved":
        return Shape(name, pp, vpp, count)
    return Shape(name, pp, vpp, count if draw.random() < 0.2 else -(-count // pp) * pp, draw.choice([0, 0, 1]))


@pytest.mark.parametrize("seed", range(120))
def test_the_extrapolated_step_is_within_half_a_percent_of_the_full_replay(seed):
    draw = random.Random(seed)
    shape, spread = random_shape(draw, seed), draw.choice([0, 0.02, 0.2, 0.9])
    sizes = [1 + draw.uniform(-spread, spread) for _ in range(shape.stages)]
    sizes[0], sizes[-1] = sizes[0] * draw.choice([0.05, 1]), sizes[-1] * draw.choice([0.3, 1, 1.5])
    late = 0.9 * (shape.schedule in SPLIT)
    durations_s = [
        *sizes,
        *(size * (draw.choice([2, 2, 3]) - late) for size in sizes),
        *(late * size for size in sizes),
    ]
    far_s = draw.choice([0, 0.1, 1])
    hops_s = [draw.choice([0.01, far_s]) for _ in range(shape.stages - 1)]
    full_s = replay_s(shape, durations_s, hops_s)
    assert step_s(shape, durations_s, hops_s) == pytest.approx(full_s, rel=0.005), shape
    for rank in range(shape.pp):
        assert busy_path(shape, rank).length_s(durations_s, hops_s) <= full_s * (1 + 1e-9)


@pytest.mark.parametrize("seed", range(60))
def test_the_peak_moments_hold_the_peak_of_a_plain_replay(seed):
    draw = random.Random(seed)
    shape = random_shape(draw, seed)
    frees = WEIGHT if shape.schedule in SPLIT else BACKWARD
    for rank, moments in enumerate(peak_moments(shape)):
        saved = [draw.choice([0, 1, draw.uniform(0, 10)]) for _ in range(shape.vpp)]
        workspace = [draw.choice([0, draw.uniform(0, 30)]) for _ in range(shape.vpp)]
        live = peak = 0
        for direction, chunk, _ in SCHEDULES[shape.schedule].order(shape, rank):
            live += saved[chunk] * (direction == FORWARD)
            peak = max(peak, live + workspace[chunk] * (direction == BACKWARD))
            live -= saved[chunk] * (direction == frees)

        heights = [
            sum(n * size for n, size in zip(held, saved, strict=True)) + (0 if chunk is None else workspace[chunk])
            for held, chunk in (first_backward(shape, rank), *moments)
        ]
        assert max(heights[1:]) == pytest.approx(peak, abs=1e-9), shape
        assert heights[0] <= peak + 1e-9
