"""Replays a schedule in its dependency order, to find when the last work ends and the path that decides it."""

from collections import deque
from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby, pairwise
from operator import le, mul, sub
from typing import NamedTuple

from simulator.errors import InputError
from simulator.schedules import BACKWARD, FORWARD, SCHEDULES, WEIGHT, Shape, stages_by_rank

MAX_OPERATIONS = 4_000_000
STEADY_PERIODS = 4  # of pp micro-batches each; the warm-up and cool-down are among them
MOST_PERIODS = 16
TOLERANCE = 0.003  # of the step, that extrapolating may lose


class Graph(NamedTuple):
    """Work in an order that respects every dependency. Node 0 is the start of the step."""

    previous: list[int]  # the node before, on the same rank
    source: list[int]  # the node whose result it needs
    link: list[int]  # the boundary between stages that this result crosses; `stages` for none
    slot: list[int]  # direction * stages + stage: the index of its duration
    micro_batch: list[int]
    last_period: list[tuple[int, int]]  # for each stage: its last forward, and the one pp micro-batches before


class Path(NamedTuple):
    """How often a chain of dependent work meets each duration and each boundary. No step can be shorter."""

    slots: tuple[float, ...]
    links: tuple[float, ...]

    def length_s(self, durations_s: Sequence[float], hops_s: Sequence[float]) -> float:
        return float(sum(map(mul, self.slots, durations_s)) + sum(map(mul, self.links, hops_s)))


@lru_cache(maxsize=64)
def graph(shape: Shape) -> Graph:
    stages, schedule = shape.stages, SCHEDULES[shape.schedule]
    if 3 * stages * shape.micro_batches > MAX_OPERATIONS:
        raise InputError(
            f"replaying {stages} stages over {shape.micro_batches} micro-batches "
            f"passes the limit of {MAX_OPERATIONS:,} operations"
        )
    owned = stages_by_rank(shape.schedule, shape.pp, shape.vpp)
    queues = [list(schedule.order(shape, rank))[::-1] for rank in range(shape.pp)]
    # For each slot: the slot whose result it needs, and the boundary in between.
    needs = [(stage - 1, stage - 1) if stage else (-1, stages) for stage in range(stages)]
    needs += [(stages + stage + 1, stage) for stage in range(stages - 1)] + [(stages - 1, stages)]
    needs += [(stages + stage, stages) for stage in range(stages)]
    nodes = [[-1] * shape.micro_batches for _ in range(3 * stages)] + [[0] * shape.micro_batches]
    neighbours = [((rank - 1) % shape.pp, (rank + 1) % shape.pp) for rank in range(shape.pp)]
    rows, count, latest, ready = [0, 0, stages, 0, 0], 0, [0] * shape.pp, deque(range(shape.pp))
    while ready:
        rank = ready.popleft()
        queue, own, node, before = queues[rank], owned[rank], latest[rank], count
        while queue:
            direction, chunk, micro_batch = queue[-1]
            slot = direction * stages + own[chunk]
            needed, link = needs[slot]
            if (source := nodes[needed][micro_batch]) < 0:
                break
            queue.pop()
            rows += node, source, link, slot, micro_batch
            nodes[slot][micro_batch] = node = count = count + 1
        if count > before:
            latest[rank] = node
            ready += neighbours[rank]
    assert not any(queues), f"{shape} deadlocks"
    last_period = [(own[-1], own[-1 - shape.pp]) for own in nodes[:stages] if len(own) > shape.pp]
    return Graph(rows[0::5], rows[1::5], rows[2::5], rows[3::5], rows[4::5], last_period)


def end_times(work: Graph, durations_s: Sequence[float], hops_s: Sequence[float]) -> list[float]:
    """When each node ends. `hops_s` has the transfer time after each stage but the last."""
    delays, ends = [*hops_s, 0.0, 0.0], [0.0]
    rows = zip(work.previous, work.source, work.link, work.slot, strict=True)
    next(rows)
    for previous, source, link, slot in rows:
        free, fed = ends[previous], ends[source] + delays[link]
        ends.append((free if free > fed else fed) + durations_s[slot])
    return ends


def shortened(shape: Shape, periods: int = STEADY_PERIODS) -> Shape:
    """The same schedule with only enough micro-batches to show its steady state."""
    ramp = SCHEDULES[shape.schedule].ramp
    if ramp is None:
        return shape
    enough = (periods + 2 * ramp) * shape.pp + shape.micro_batches % shape.pp
    return shape._replace(micro_batches=min(enough, shape.micro_batches))


def critical_path(shape: Shape, durations_s: Sequence[float], hops_s: Sequence[float]) -> Path:
    """The longest path of a shortened schedule, with its slowest cycle repeated for the micro-batches left out."""
    periods = STEADY_PERIODS
    while True:
        path, ceiling_s = _extrapolate(shape, shortened(shape, periods), durations_s, hops_s)
        if ceiling_s <= (1 + TOLERANCE) * path.length_s(durations_s, hops_s):
            return path
        # A cycle that is only slightly slower may not be critical yet in a short replay.
        if (periods := 2 * periods) > MOST_PERIODS:
            return max(path, _busiest(shape, durations_s, hops_s), key=lambda some: some.length_s(durations_s, hops_s))


def _extrapolate(
    shape: Shape, short: Shape, durations_s: Sequence[float], hops_s: Sequence[float]
) -> tuple[Path, float]:
    """The path, and the time if the stage that advanced most slowly in the last period set the pace."""
    work = graph(short)
    ends, delays = end_times(work, durations_s, hops_s), [*hops_s, 0.0, 0.0]
    previous, sources, crossed, slot_of = work.previous, work.source, work.link, work.slot
    stages = shape.stages
    node = ends.index(ceiling_s := max(ends))
    chain = []  # from the end backwards, with the boundary by which each node was reached
    while node:
        waited = ends[sources[node]] + delays[crossed[node]] > ends[previous[node]]
        chain.append((node, crossed[node] if waited else stages))
        node = sources[node] if waited else previous[node]
    slots, links = [0.0] * (3 * stages), [0.0] * (stages + 1)
    pieces = [(chain, 1.0)]
    if left_out := shape.micro_batches - short.micro_batches:
        cycle, length = _slowest_cycle(short, work, ends, chain)
        pieces.append((cycle, left_out / length))
        ceiling_s += left_out / shape.pp * max(ends[late] - ends[early] for late, early in work.last_period)
    for piece, repeats in pieces:
        for node, link in piece:
            slots[slot_of[node]] += repeats
            links[link] += repeats
    return Path(tuple(slots), tuple(links[: stages - 1])), ceiling_s


def _slowest_cycle(
    shape: Shape, work: Graph, ends: list[float], chain: list[tuple[int, int]]
) -> tuple[list[tuple[int, int]], int]:
    """The stretch of the chain that returns to the same work in the most time a micro-batch, and its micro-batches."""
    period = shape.pp if SCHEDULES[shape.schedule].chunks is None else 1  # interleaving works in groups of pp
    edge = (SCHEDULES[shape.schedule].ramp or 0) * shape.pp
    seen: dict[tuple[int, int], int] = {}
    best = (-1.0, 0, 0, 1)
    for index, (node, _) in enumerate(chain):
        micro_batch = work.micro_batch[node]
        if not edge <= micro_batch < shape.micro_batches - edge:
            continue
        key = work.slot[node], micro_batch % period
        if key in seen:
            later = chain[seen[key]][0]
            length = work.micro_batch[later] - micro_batch
            best = max(best, ((ends[later] - ends[node]) / length, seen[key], index, length))
        seen[key] = index
    return chain[best[1] : best[2]], best[3]


def busy_path(shape: Shape, rank: int) -> Path:
    """The first micro-batch reaches the rank, the rank does all its work, and the last gradient goes back."""
    stages = shape.stages
    splits = SCHEDULES[shape.schedule].splits_backward  # then a rank ends on a weight gradient, which goes nowhere
    slots = [0.0] * (3 * stages)
    for stage in stages_by_rank(shape.schedule, shape.pp, shape.vpp)[rank]:
        for direction in (FORWARD, BACKWARD, WEIGHT) if splits else (FORWARD, BACKWARD):
            slots[direction * stages + stage] = shape.micro_batches
    for stage in range(rank):
        slots[stage], slots[stages + stage] = 1, not splits
    return Path(tuple(slots), (1 if splits else 2,) * rank + (0,) * (stages - 1 - rank))


def _busiest(shape: Shape, durations_s: Sequence[float], hops_s: Sequence[float]) -> Path:
    stages, splits = shape.stages, SCHEDULES[shape.schedule].splits_backward
    lead_s, lengths = 0.0, []
    for rank, own in enumerate(stages_by_rank(shape.schedule, shape.pp, shape.vpp)):
        lengths.append(lead_s + shape.micro_batches * sum(sum(durations_s[stage::stages]) for stage in own))
        hop_s = hops_s[rank] if rank < len(hops_s) else 0
        lead_s += durations_s[rank] + hop_s + (0 if splits else durations_s[stages + rank] + hop_s)
    return busy_path(shape, lengths.index(max(lengths)))


class Moment(NamedTuple):
    """A moment at which a rank's memory may peak."""

    held: tuple[int, ...]  # micro-batches in flight, for each chunk
    chunk: int | None  # the one whose backward starts, if any


@lru_cache(maxsize=1024)
def _moments(shape: Shape) -> tuple[tuple[Moment, ...], ...]:
    schedule = SCHEDULES[shape.schedule]
    frees = WEIGHT if schedule.splits_backward else BACKWARD
    by_rank = []
    for rank in range(shape.pp):
        held, found = [0] * shape.vpp, dict[int | None, list[tuple[int, ...]]]()
        for direction, chunk, _ in schedule.order(shape, rank):
            if direction == FORWARD:
                held[chunk] += 1
                continue
            found.setdefault(chunk if direction == BACKWARD else None, []).append(tuple(held))
            held[chunk] -= direction == frees
        by_rank.append(tuple(Moment(counts, chunk) for chunk, seen in found.items() for counts in _corners(seen)))
    return tuple(by_rank)


def _corners(points: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Of points in the order of time, drop those that lie midway between their neighbours, or that another exceeds."""
    points = [point for point, _ in groupby(points)]  # a steady state repeats itself
    moves = [tuple(map(sub, later, earlier)) for earlier, later in pairwise(points)]
    turns = {
        points[0],
        points[-1],
        *(point for point, (a, b) in zip(points[1:], pairwise(moves), strict=False) if a != b),
    }
    kept: list[tuple[int, ...]] = []
    for point in sorted(turns, key=lambda counts: (-sum(counts), counts)):
        if not any(all(map(le, point, other)) for other in kept):
            kept.append(point)
    return kept


@lru_cache(maxsize=65536)
def first_backward(shape: Shape, rank: int) -> Moment:
    """The end of a rank's warm-up: one of its moments, and a cheap one to find."""
    held = [0] * shape.vpp
    for direction, chunk, _ in SCHEDULES[shape.schedule].order(shape, rank):
        if direction != FORWARD:
            break
        held[chunk] += 1
    return Moment(tuple(held), chunk)


def peak_moments(shape: Shape) -> tuple[tuple[Moment, ...], ...]:
    """For each rank, the moments among which its memory peaks, whatever the stages hold."""
    return _moments(shortened(shape, 3 if shape.vpp > 1 else 2))  # the warm-up and one whole period
