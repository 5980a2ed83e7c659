"""EP overlap in a pipeline, against a replay of the loop in megatron-core's `schedules.py`."""

import random
from statistics import mean

import pytest

from planner.optimize.bounds.paired import mean_hop_wait_s
from simulator.schedules import Shape
from simulator.step.pipeline import busy_path, critical_path


def megatron_turns(shape, rank):
    """Each turn is a forward, a backward or both, as (stage, micro-batch). The warm-up has one more forward."""
    pp, vpp = shape.pp, shape.vpp
    table = [(c, first + n) for first in range(0, shape.micro_batches, pp) for c in range(vpp) for n in range(pp)]
    forwards = [(chunk * pp + rank, micro_batch) for chunk, micro_batch in table]
    backwards = [((vpp - 1 - chunk) * pp + rank, micro_batch) for chunk, micro_batch in table]
    warm_up = min(len(table), (pp - rank - 1) * 2 + (vpp - 1) * pp + 1)
    return list(zip([*forwards, *[None] * warm_up], [*[None] * warm_up, *backwards], strict=True))


def replay_s(shape, forwards_s, backwards_s, hops_s):
    """A turn starts when all its inputs have arrived, and sends all its results at its end."""
    last = shape.stages - 1
    queues = [megatron_turns(shape, rank)[::-1] for rank in range(shape.pp)]
    arrivals = {("forward", 0, micro_batch): 0.0 for micro_batch in range(shape.micro_batches)}
    clocks = [0.0] * shape.pp
    while any(queues):
        for rank, queue in enumerate(queues):
            while queue:
                passes = [(name, *work) for name, work in zip(("forward", "backward"), queue[-1], strict=True) if work]
                if not all(one in arrivals for one in passes):
                    break
                queue.pop()
                work_s = sum((forwards_s if name == "forward" else backwards_s)[stage] for name, stage, _ in passes)
                clocks[rank] = end_s = max(clocks[rank], *(arrivals[one] for one in passes)) + work_s
                for name, stage, micro_batch in passes:
                    if name == "backward":
                        arrivals[name, stage - 1, micro_batch] = end_s + hops_s[stage - 1]
                    elif stage < last:
                        arrivals[name, stage + 1, micro_batch] = end_s + hops_s[stage]
                    else:
                        arrivals["backward", stage, micro_batch] = end_s
    return max(clocks)


def step_s(shape, forwards_s, backwards_s, hops_s):
    durations_s = [*forwards_s, *backwards_s, *[0] * shape.stages]
    return critical_path(shape, durations_s, hops_s).length_s(durations_s, hops_s)


@pytest.mark.parametrize("seed", range(60))
def test_the_step_is_that_of_megatrons_loop(seed):
    draw = random.Random(seed)
    pp = draw.randint(2, 8)
    shape = Shape("interleaved", pp, draw.randint(2, 4), pp * draw.choice([1, 2, 3, 7, 40]), pairs_passes=True)
    forwards_s = [draw.choice([2, 3]) for _ in range(shape.stages)]
    backwards_s = [time_s * draw.choice([2, 2, 3]) for time_s in forwards_s]
    hops_s = [draw.choice([0, 0.05, 1])] * (shape.stages - 1)
    expected_s = replay_s(shape, forwards_s, backwards_s, hops_s)
    assert step_s(shape, forwards_s, backwards_s, hops_s) == pytest.approx(expected_s, rel=0.005)
    busy_times_s = []
    for rank in range(pp):
        busy_s = busy_path(shape, rank).length_s([*forwards_s, *backwards_s, *[0] * shape.stages], hops_s)
        assert busy_s <= expected_s * (1 + 1e-9)
        busy_times_s.append(busy_s)
    assert mean(busy_times_s) + mean_hop_wait_s(shape, hops_s) <= expected_s * (1 + 1e-9)


@pytest.mark.parametrize(("pairs_passes", "waited_s"), [(False, 0), (True, 0.25)])
def test_in_the_steady_state_only_a_pair_waits_for_a_hop(pairs_passes, waited_s):
    short, long = (Shape("interleaved", 4, 3, count, pairs_passes=pairs_passes) for count in (40, 80))
    times = ([1] * 12, [2] * 12, [0.25] * 11)
    assert step_s(long, *times) - step_s(short, *times) == pytest.approx(40 * 3 * (1 + 2 + waited_s))
