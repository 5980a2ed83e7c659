"""The expected sizes follow by hand from the rules in PyTorch's CUDACachingAllocator.cpp."""

import json
import math
from pathlib import Path

import pytest

from planner.frameworks.tracing.allocator import MIB, replay
from planner.frameworks.tracing.records import Event


def peaks(*requests, capacity=math.inf, expandable=False):
    """Each request is a storage, MiB (0 releases it), and perhaps a stream."""
    events = [Event(storage, int(mib * MIB), *(stream or [0])) for storage, mib, *stream in requests]
    usage = replay(events, capacity * MIB, expandable=expandable)
    return usage.allocated_bytes / MIB, usage.reserved_bytes / MIB, usage.fits


@pytest.mark.parametrize(("mib", "reserved"), [(0.5, 2), (1, 2), (1.5, 20), (9, 20), (10, 10), (100.5, 102)])
def test_a_request_gets_the_segment_of_its_size_class(mib, reserved):
    assert peaks((1, mib)) == (mib, reserved, True)


def test_a_rest_of_one_mib_or_less_stays_with_a_large_block():
    assert peaks((1, 101))[0] == 102


def test_a_free_block_is_split_and_merged_again():
    assert peaks((1, 100), (1, 0), (2, 40), (3, 60), (2, 0), (3, 0), (4, 100)) == (100, 100, True)


def test_free_blocks_of_two_segments_never_merge():
    requests = [(1, 50), (2, 50), (1, 0), (2, 0), (3, 100)]
    assert peaks(*requests) == (100, 200, True)
    assert peaks(*requests, expandable=True) == (100, 100, True)


@pytest.mark.parametrize("expandable", [False, True])
def test_a_stream_cannot_use_the_pool_of_another(expandable):
    assert peaks((1, 100, 0), (1, 0), (2, 100, 1), expandable=expandable) == (100, 200, True)


def test_idle_segments_are_returned_before_a_request_fails():
    assert peaks((1, 100, 0), (1, 0), (2, 100, 1), capacity=150) == (100, 100, True)


def test_a_small_tenant_pins_a_fixed_segment_but_not_an_expandable_one():
    requests = [(1, 100), (1, 0), (2, 20), (3, 100, 1)]
    assert peaks(*requests, capacity=150) == (120, 200, False)
    assert peaks(*requests, capacity=150, expandable=True) == (120, 150, True)
    assert not peaks(*requests, capacity=110, expandable=True)[2]


def test_the_requests_of_two_real_steps_give_the_peaks_that_an_h100_reported():
    recorded = json.loads((Path(__file__).parents[3] / "gpu/readings/allocations.json").read_text(encoding="utf-8"))
    events = []
    for number, request in enumerate(recorded["requests"], 1):
        events.append(Event(number, request, 0) if request > 0 else Event(-request, 0, 0))
    usage = replay(events, math.inf, expandable=False)
    assert usage.reserved_bytes == recorded["peak_reserved_bytes"]
    assert usage.allocated_bytes == pytest.approx(recorded["peak_allocated_bytes"], rel=1e-4)
