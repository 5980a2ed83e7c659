"""The order of work on each rank against torch.distributed.pipelining, which torchtitan runs."""

from itertools import product
from unittest.mock import Mock

import pytest

from simulator.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHT, Shape, stages_by_rank

pytestmark = pytest.mark.heavy

CLASSES = {
    "1f1b": "Schedule1F1B",
    "gpipe": "ScheduleGPipe",
    "interleaved": "ScheduleInterleaved1F1B",
    "zbv": "ScheduleZBVZeroBubble",
    "dualpipev": "ScheduleDualPipeV",
}
DIRECTIONS = {"F": [FORWARD], "I": [BACKWARD], "W": [WEIGHT], "B": [BACKWARD, WEIGHT], "REDUCE_GRAD": []}


def torch_orders(shape):
    """For each rank: direction, stage and micro-batch. A full backward counts as its two halves."""
    from torch.distributed.pipelining import schedules

    stages = [
        Mock(stage_index=stage, num_stages=shape.stages, group_size=shape.pp, group_rank=0, submod=None)
        for stage in stages_by_rank(*shape[:3])[0]
    ]
    built = getattr(schedules, CLASSES[shape.schedule])(stages if shape.vpp > 1 else stages[0], shape.micro_batches)
    for rank in range(shape.pp):
        actions = [
            part for action in filter(None, built.pipeline_order[rank]) for part in action.sub_actions or [action]
        ]
        yield [
            (direction, action.stage_index, action.microbatch_index)
            for action in actions
            for direction in DIRECTIONS[action.computation_type.value]
            if direction != WEIGHT or SCHEDULES[shape.schedule].splits_backward
        ]


def counts(name, pp):
    """Those that torch accepts."""
    least = {"1f1b": pp, "interleaved": pp, "dualpipev": 2 * pp}.get(name, 1)
    return range(least, 5 * pp + 1, pp if name == "interleaved" else 1)


@pytest.mark.parametrize(("name", "pp"), list(product(CLASSES, [2, 3, 4, 8])))
def test_each_rank_works_in_torchs_order(name, pp):
    schedule = SCHEDULES[name]
    for vpp, count in product([schedule.chunks] if schedule.chunks else [2, 3, 5], counts(name, pp)):
        shape = Shape(name, pp, vpp, count)
        for rank, theirs in enumerate(torch_orders(shape)):
            own = stages_by_rank(name, pp, vpp)[rank]
            ours = [(direction, own[chunk], number) for direction, chunk, number in schedule.order(shape, rank)]
            if name == "1f1b" and rank == pp - 1:
                # torch lists this rank's forwards from 1, which is not what it runs, and so loses one.
                assert ours == [(direction, rank, n) for n in range(count) for direction in (FORWARD, BACKWARD)]
                assert [work for work in theirs if work[0] == BACKWARD] == ours[1::2]
            else:
                assert ours == theirs, (shape, rank)
