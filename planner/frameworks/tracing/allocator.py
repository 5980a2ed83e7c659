"""A model of PyTorch's CUDA caching allocator, after c10/cuda/CUDACachingAllocator.cpp with its default settings.

The allocator takes segments from the driver and never returns them unless the device is full. It keeps a pool for each
stream and size class, serves a request from the smallest free block that holds it, splits that block, and merges free
neighbours. Reserved memory exceeds allocated memory because a free block helps only requests of its own pool that are
no larger than itself.

With expandable segments a pool has one segment, which grows a page at a time, and free pages can be returned even from
its middle.
"""

from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.frameworks.tracing.records import Event
from simulator.arithmetic import round_up

MIB = 2**20
BLOCK_BYTES = 512  # every request is rounded up to a multiple
LARGEST_SMALL_BYTES = MIB
SMALL_SEGMENT_BYTES = 2 * MIB
MEDIUM_SEGMENT_BYTES = 20 * MIB  # also the page of an expandable segment of the large pool
LEAST_OWN_SEGMENT_BYTES = 10 * MIB  # from here on, a request gets a segment of its own size
SEGMENT_UNIT_BYTES = 2 * MIB


class Usage(NamedTuple):
    """As `torch.cuda.max_memory_allocated` and `max_memory_reserved` would report."""

    allocated_bytes: int
    reserved_bytes: int
    fits: bool


class _Block(NamedTuple):
    size: int  # first, so that blocks sort by best fit
    start: int

    @property
    def end(self) -> int:
        return self.start + self.size


@dataclass
class _Pool:
    """The blocks of one stream and size class, in an address space of their own."""

    free: list[_Block] = field(default_factory=list)
    free_by_start: dict[int, _Block] = field(default_factory=dict)
    free_by_end: dict[int, _Block] = field(default_factory=dict)
    segments: set[_Block] = field(default_factory=set)
    top: int = 0

    def remove(self, block: _Block) -> _Block:
        del self.free[bisect_left(self.free, block)]
        del self.free_by_start[block.start]
        del self.free_by_end[block.end]
        return block

    def release(self, block: _Block) -> None:
        if after := self.free_by_start.get(block.end):
            block = _Block(block.size + self.remove(after).size, block.start)
        if before := self.free_by_end.get(block.start):
            block = _Block(block.size + self.remove(before).size, before.start)
        insort(self.free, block)
        self.free_by_start[block.start] = block
        self.free_by_end[block.end] = block

    def best_fit(self, size: int) -> _Block | None:
        index = bisect_left(self.free, _Block(size, 0))
        return self.free[index] if index < len(self.free) else None


class _Allocator:
    """With fixed segments."""

    def __init__(self, capacity_bytes: float) -> None:
        self.capacity_bytes = capacity_bytes
        self.pools: dict[tuple[int, bool], _Pool] = defaultdict(_Pool)
        self.reserved_bytes = 0

    def take(self, size: int, stream: int) -> tuple[_Pool, _Block]:
        is_small = size <= LARGEST_SMALL_BYTES
        pool = self.pools[stream, is_small]
        block = pool.remove(pool.best_fit(size) or self._grow(pool, size))
        rest = _Block(block.size - size, block.start + size)
        if rest.size < self._least_split_bytes(is_small):
            return pool, block
        pool.release(rest)
        return pool, _Block(size, block.start)

    def held_bytes(self) -> int:
        """What the allocator cannot return to the driver now, if it is short of memory."""
        return self.reserved_bytes

    def _least_split_bytes(self, is_small: bool) -> int:
        return BLOCK_BYTES if is_small else LARGEST_SMALL_BYTES + 1

    def _grow(self, pool: _Pool, size: int) -> _Block:
        if size <= LARGEST_SMALL_BYTES:
            size = SMALL_SEGMENT_BYTES
        elif size < LEAST_OWN_SEGMENT_BYTES:
            size = MEDIUM_SEGMENT_BYTES
        else:
            size = round_up(size, SEGMENT_UNIT_BYTES)
        if self.reserved_bytes + size > self.capacity_bytes:
            self._return_idle_segments()
        segment = _Block(size, pool.top)
        pool.top = segment.end + BLOCK_BYTES  # the gap keeps segments from merging
        pool.segments.add(segment)
        pool.release(segment)
        self.reserved_bytes += size
        return segment

    def _return_idle_segments(self) -> None:
        for pool in self.pools.values():
            for segment in pool.segments.intersection(pool.free):
                pool.segments.remove(pool.remove(segment))
                self.reserved_bytes -= segment.size


class _ExpandableAllocator(_Allocator):
    def held_bytes(self) -> int:
        if self.reserved_bytes <= self.capacity_bytes:
            return self.reserved_bytes
        idle_bytes = 0
        for (_, is_small), pool in self.pools.items():
            page = SMALL_SEGMENT_BYTES if is_small else MEDIUM_SEGMENT_BYTES
            for block in pool.free:
                idle_bytes += max(0, block.end // page * page - round_up(block.start, page))
        return max(int(self.capacity_bytes), self.reserved_bytes - idle_bytes)

    def _least_split_bytes(self, is_small: bool) -> int:
        return BLOCK_BYTES

    def _grow(self, pool: _Pool, size: int) -> _Block:
        page = SMALL_SEGMENT_BYTES if size <= LARGEST_SMALL_BYTES else MEDIUM_SEGMENT_BYTES
        tail = pool.free_by_end.get(pool.top, _Block(0, pool.top))
        pages = _Block(round_up(size - tail.size, page), pool.top)
        pool.top = pages.end
        pool.release(pages)
        self.reserved_bytes += pages.size
        return pool.free_by_end[pool.top]


def replay(events: Iterable[Event], capacity_bytes: float, *, expandable: bool) -> Usage:
    """A run that does not fit is followed to its end all the same, so that its peaks say by how much."""
    allocator = _ExpandableAllocator(capacity_bytes) if expandable else _Allocator(capacity_bytes)
    in_use: dict[int, tuple[_Pool, _Block]] = {}
    allocated_bytes = most_allocated = most_held = 0
    for event in events:
        if not event.size_bytes:
            pool, block = in_use.pop(event.storage)
            pool.release(block)
            allocated_bytes -= block.size
            continue
        pool, block = allocator.take(round_up(event.size_bytes, BLOCK_BYTES), event.stream)
        in_use[event.storage] = (pool, block)
        allocated_bytes += block.size
        most_allocated = max(most_allocated, allocated_bytes)
        most_held = max(most_held, allocator.held_bytes())
    return Usage(most_allocated, most_held, fits=most_held <= capacity_bytes)
