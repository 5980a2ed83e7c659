"""The critical path of a pipeline: the chain of dependent work that decides when the step ends.

A step may have thousands of micro-batches, but after its warm-up a schedule repeats itself. So only a few periods are
replayed, and the slowest cycle on their critical path is repeated for the micro-batches that were left out. The result
is a real path of the whole schedule, so it can only fall short of the true time. The replay is doubled while the
slowest stage's pace shows that it might fall short by more than `TOLERANCE`.
"""

import math
from collections.abc import Sequence
from operator import mul
from typing import NamedTuple

from simulator.schedules import BACKWARD, DIRECTIONS, FORWARD, SCHEDULES, WEIGHT, Shape, stages_by_rank
from simulator.step.graph import START, Graph, end_times, graph, link_delays_s

STEADY_PERIODS = 4  # of pp micro-batches each; the warm-up and cool-down are among them
MOST_PERIODS = 16
TOLERANCE = 0.003  # of the step, that extrapolating may lose

Chain = list[tuple[int, int]]  # nodes from the end of the step backwards, each with the link by which it was reached


class Path(NamedTuple):
    """How often a chain of dependent work meets each duration and each boundary. No step can be shorter."""

    slots: tuple[float, ...]
    links: tuple[float, ...]

    def length_s(self, durations_s: Sequence[float], hops_s: Sequence[float]) -> float:
        return float(sum(map(mul, self.slots, durations_s)) + sum(map(mul, self.links, hops_s)))


class _Cycle(NamedTuple):
    """A stretch of a chain that returns to the same work for a later micro-batch."""

    pace_s: float  # its time for each micro-batch that it advances
    start: int  # in the chain
    end: int
    micro_batches: int


def shortened(shape: Shape, periods: int = STEADY_PERIODS) -> Shape:
    """The same schedule with only enough micro-batches to show its steady state."""
    ramp = SCHEDULES[shape.schedule].ramp
    if ramp is None:
        return shape
    incomplete_period = shape.micro_batches % shape.pp
    enough = (periods + 2 * ramp) * shape.pp + incomplete_period
    return shape if shape.micro_batches <= enough else shape._replace(micro_batches=enough)


def critical_path(
    shape: Shape, durations_s: Sequence[float], hops_s: Sequence[float], enough_s: float = math.inf
) -> Path:
    """Or else any path of at least `enough_s`, for a caller who only asks whether the pipeline is faster than that."""
    periods = STEADY_PERIODS
    while periods <= MOST_PERIODS:
        path, ceiling_s = _extrapolate(shape, shortened(shape, periods), durations_s, hops_s)
        length_s = path.length_s(durations_s, hops_s)
        if ceiling_s <= (1 + TOLERANCE) * length_s or length_s >= enough_s:
            break
        periods *= 2  # a cycle that is only slightly slower may not be critical yet in a short replay
    busiest = _busiest_path(shape, durations_s, hops_s)
    return max(path, busiest, key=lambda some: some.length_s(durations_s, hops_s))


def _extrapolate(
    shape: Shape, short: Shape, durations_s: Sequence[float], hops_s: Sequence[float]
) -> tuple[Path, float]:
    """The path, and the step's time if the stage that advanced most slowly in the last period set the pace."""
    work = graph(short)
    ends_s = end_times(work, durations_s, hops_s)
    last_node = max(work.last_nodes, key=ends_s.__getitem__)
    ceiling_s = ends_s[last_node]
    chain = _critical_chain(work, ends_s, hops_s, last_node, no_link=shape.stages)
    pieces = [(chain, 1.0)]
    left_out = shape.micro_batches - short.micro_batches
    if left_out:
        cycle = _slowest_cycle(short, work, ends_s, chain)
        pieces.append((chain[cycle.start : cycle.end], left_out / cycle.micro_batches))
        slowest_period_s = max(ends_s[late] - ends_s[early] for late, early in work.last_period)
        ceiling_s += left_out / shape.pp * slowest_period_s

    slot_visits = [0.0] * (len(DIRECTIONS) * shape.stages)
    link_visits = [0.0] * (shape.stages + 1)
    slot_of = work.slot
    for piece, repeats in pieces:
        for node, link in piece:
            slot_visits[slot_of[node]] += repeats
            link_visits[link] += repeats
    return Path(tuple(slot_visits), tuple(link_visits[: shape.stages - 1])), ceiling_s


def _critical_chain(work: Graph, ends_s: list[float], hops_s: Sequence[float], node: int, no_link: int) -> Chain:
    """Starts at a node, and goes back to whatever each piece of work waited for."""
    delays_s = link_delays_s(hops_s)
    previous_of = work.previous
    source_of = work.source
    link_of = work.link
    chain = []
    while node != START:
        previous = previous_of[node]
        source = source_of[node]
        link = link_of[node]
        if ends_s[source] + delays_s[link] > ends_s[previous]:
            chain.append((node, link))
            node = source
        else:
            chain.append((node, no_link))
            node = previous
    return chain


def _slowest_cycle(shape: Shape, work: Graph, ends_s: list[float], chain: Chain) -> _Cycle:
    schedule = SCHEDULES[shape.schedule]
    period = shape.pp if schedule.chunks is None else 1  # interleaving works in groups of pp micro-batches
    ramp = (schedule.ramp or 0) * shape.pp
    cool_down = shape.micro_batches - ramp
    micro_batch_of = work.micro_batch
    slot_of = work.slot
    met_at: dict[int, int] = {}  # where the chain last met a slot, at the same place in the period
    slowest = _Cycle(pace_s=-1.0, start=0, end=0, micro_batches=1)
    slowest_s = slowest.pace_s
    for index, (node, _) in enumerate(chain):
        micro_batch = micro_batch_of[node]
        if not ramp <= micro_batch < cool_down:
            continue
        place = slot_of[node] * period + micro_batch % period
        if place in met_at:
            start = met_at[place]
            later_node, _ = chain[start]
            advance = micro_batch_of[later_node] - micro_batch
            pace_s = (ends_s[later_node] - ends_s[node]) / advance
            if pace_s >= slowest_s and (pace_s > slowest_s or start > slowest.start):
                slowest = _Cycle(pace_s, start, index, advance)
                slowest_s = pace_s
        met_at[place] = index
    return slowest


def busy_path(shape: Shape, rank: int) -> Path:
    """The first micro-batch reaches the rank, the rank does all its work, and the last gradient goes back."""
    stages = shape.stages
    # With a split backward a rank ends on a weight gradient, which goes nowhere.
    goes_back = not SCHEDULES[shape.schedule].splits_backward
    directions = (FORWARD, BACKWARD) if goes_back else (FORWARD, BACKWARD, WEIGHT)
    slot_visits = [0.0] * (len(DIRECTIONS) * stages)
    for stage in stages_by_rank(shape.schedule, shape.pp, shape.vpp)[rank]:
        for direction in directions:
            slot_visits[direction * stages + stage] = shape.micro_batches

    link_visits = [0.0] * (stages - 1)
    for stage in range(rank):  # the first chunks of the earlier ranks
        slot_visits[FORWARD * stages + stage] = 1
        link_visits[stage] = 1
        if goes_back:
            slot_visits[BACKWARD * stages + stage] = 1
            link_visits[stage] = 2
    return Path(tuple(slot_visits), tuple(link_visits))


def _busiest_path(shape: Shape, durations_s: Sequence[float], hops_s: Sequence[float]) -> Path:
    """The longest `busy_path`, found without building one for each rank."""
    stages = shape.stages
    goes_back = not SCHEDULES[shape.schedule].splits_backward
    delays_s = link_delays_s(hops_s)
    way_s = 0.0  # to the rank, and back
    lengths_s = []
    for rank, own_stages in enumerate(stages_by_rank(shape.schedule, shape.pp, shape.vpp)):
        micro_batch_s = sum(sum(durations_s[stage::stages]) for stage in own_stages)
        lengths_s.append(way_s + shape.micro_batches * micro_batch_s)
        way_s += durations_s[FORWARD * stages + rank] + delays_s[rank]
        if goes_back:
            way_s += durations_s[BACKWARD * stages + rank] + delays_s[rank]
    return busy_path(shape, lengths_s.index(max(lengths_s)))
