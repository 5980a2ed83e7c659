"""A schedule as a graph of work, and the time at which each piece of work ends.

A piece of work is one micro-batch's forward, backward or weight gradient on one stage. It waits for two things: for its
rank to finish the work before it, and for the result that it needs to arrive from a neighbouring stage.

Under EP overlap a backward and the forward after it run as one *pair*, which starts when both inputs are there and
sends both results at its end (megatron-core's `TransformerModelChunkSchedulePlan.run`). That takes the slack out of a
pipeline: its ranks move in step, and a small chunk waits for its neighbour's larger one.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import count, repeat
from typing import NamedTuple

from simulator.errors import InputError
from simulator.schedules import BACKWARD, DIRECTIONS, FORWARD, SCHEDULES, WEIGHT, Shape, stages_by_rank
from simulator.schedules.schedule import Work

MAX_OPERATIONS = 4_000_000
START = 0  # the node that stands for the start of the step
_NOT_YET = -1  # in place of a node that has not been added
_DONE = object()


class Graph(NamedTuple):
    """Nodes in an order that respects every dependency. Each list has one entry for each node.

    A pair has three. The first only waits for the forward's input: it has that stage's slot for weight gradients,
    which takes no time in such a schedule. Then comes the backward, and last the forward, which has both results.
    """

    previous: list[int]  # the node before, on the same rank
    source: list[int]  # the node whose result it needs
    link: list[int]  # the boundary between stages that this result crosses; `stages` for none
    slot: list[int]  # direction * stages + stage: the index of its duration
    micro_batch: list[int]
    last_period: list[tuple[int, int]]  # for each stage: its last forward, and the one pp micro-batches before
    last_nodes: list[int]  # one for each rank, rising


class _Need(NamedTuple):
    slot: int  # whose result a slot's work needs, for the same micro-batch
    link: int


def _needs(stages: int) -> list[_Need]:
    """By slot. The slot after the last one stands for the input, which is there from the start."""
    no_link = stages
    backwards = BACKWARD * stages
    forward = [_Need(len(DIRECTIONS) * stages, no_link)]
    forward += [_Need(stage - 1, link=stage - 1) for stage in range(1, stages)]
    backward = [_Need(backwards + stage + 1, link=stage) for stage in range(stages - 1)]
    backward.append(_Need(FORWARD * stages + stages - 1, no_link))  # the last stage turns round at the loss
    weight = [_Need(backwards + stage, no_link) for stage in range(stages)]
    return forward + backward + weight


def _with_partners(shape: Shape, rank: int) -> Iterator[tuple[Work, Work | None]]:
    """The rank's order, in which a backward that is half of a pair comes with its forward."""
    order = SCHEDULES[shape.schedule].order(shape, rank)
    if not shape.has_pairs:
        return zip(order, repeat(None))
    steps: list[tuple[Work, Work | None]] = []
    last_direction = FORWARD
    for work in order:
        direction, _, _ = work
        if (last_direction, direction) == (BACKWARD, FORWARD):
            backward, _ = steps.pop()
            steps.append((backward, work))
        else:
            steps.append((work, None))
        last_direction = direction
    return iter(steps)


@lru_cache(maxsize=64)
def graph(shape: Shape) -> Graph:
    """Lets each rank in turn go through its order, until it needs a result that is not there yet."""
    stages = shape.stages
    slots = len(DIRECTIONS) * stages
    if slots * shape.micro_batches > MAX_OPERATIONS:
        raise InputError(
            f"replaying {stages} stages over {shape.micro_batches} micro-batches "
            f"passes the limit of {MAX_OPERATIONS:,} operations"
        )
    owned = stages_by_rank(shape.schedule, shape.pp, shape.vpp)
    needs = _needs(stages)
    node_of = [[_NOT_YET] * shape.micro_batches for _ in range(slots)]  # by slot and micro-batch
    node_of.append([START] * shape.micro_batches)
    results_for = [node_of[need.slot] for need in needs]
    link_of = [need.link for need in needs]
    no_link = stages
    fields = [START, START, no_link, 0, 0]  # of each node in turn: previous, source, link, slot and micro-batch
    numbers = count(START + 1)
    last_nodes = []

    def work_of(rank: int) -> Iterator[None]:
        """Adds the rank's nodes, and pauses whenever it has to wait."""
        slot_of = [[direction * stages + stage for stage in owned[rank]] for direction in DIRECTIONS]
        node = START
        for (direction, chunk, micro_batch), partner in _with_partners(shape, rank):
            slot = slot_of[direction][chunk]
            if partner:
                _, forward_chunk, forward_micro_batch = partner
                forward_slot = slot_of[FORWARD][forward_chunk]
                while (source := results_for[forward_slot][forward_micro_batch]) == _NOT_YET:
                    yield
                idle_slot = slot_of[WEIGHT][forward_chunk]
                fields.extend((node, source, link_of[forward_slot], idle_slot, forward_micro_batch))
                node = next(numbers)
            while (source := results_for[slot][micro_batch]) == _NOT_YET:
                yield
            fields.extend((node, source, link_of[slot], slot, micro_batch))
            node = next(numbers)
            if partner:
                fields.extend((node, START, no_link, forward_slot, forward_micro_batch))
                node = next(numbers)
                node_of[forward_slot][forward_micro_batch] = node
            node_of[slot][micro_batch] = node
        last_nodes.append(node)

    # Forwards go down the ranks and backwards come up, so the turns alternate in direction.
    unfinished = [work_of(rank) for rank in range(shape.pp)]
    while unfinished:
        fields_before = len(fields)
        unfinished = [work for work in unfinished if next(work, _DONE) is not _DONE][::-1]
        assert len(fields) > fields_before, f"{shape} deadlocks"

    last_period = []
    if shape.micro_batches > shape.pp:
        last_period = [(forwards[-1], forwards[-1 - shape.pp]) for forwards in node_of[:stages]]
    previous, sources, links, node_slots, micro_batches = (fields[place::5] for place in range(5))
    return Graph(previous, sources, links, node_slots, micro_batches, last_period, last_nodes)


def link_delays_s(hops_s: Sequence[float]) -> list[float]:
    """By `Graph.link`. No boundary follows the last stage, and the entry after it is for results that cross none."""
    return [*hops_s, 0.0, 0.0]


def end_times(work: Graph, durations_s: Sequence[float], hops_s: Sequence[float]) -> list[float]:
    """When each node ends. `hops_s` has the transfer time after each stage but the last."""
    delays_s = link_delays_s(hops_s)
    ends_s = [0.0]
    nodes = zip(work.previous, work.source, work.link, work.slot, strict=True)
    next(nodes)  # the start
    for previous, source, link, slot in nodes:
        rank_free_s = ends_s[previous]
        input_ready_s = ends_s[source] + delays_s[link]
        # This is the simulator's innermost loop, and calling `max` would double its time.
        start_s = rank_free_s if rank_free_s > input_ready_s else input_ready_s
        ends_s.append(start_s + durations_s[slot])
    return ends_s
