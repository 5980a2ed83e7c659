"""The lists of even splits, and the sieve that thins them out, against trying every split."""

import random
import runpy
from itertools import groupby, product
from pathlib import Path

import pytest

from planner.optimize.balance import listing, sieve
from planner.optimize.balance.balancer import Balancer, Budget
from planner.optimize.balance.even_chunks import consecutive_chunks, freely_ordered_chunks
from planner.optimize.balance.splits import Range, SplitRules
from simulator.cost.table import stage_runs
from simulator.step.memory import peaks
from simulator.step.timing import time_step

random_table = runpy.run_path(str(Path(__file__).with_name("test_balancer.py")))["random_table"]


def even_sizes(ranges, layers):
    for sizes in product(*(range(least, most + 1) for least, most in ranges)):
        inner = sizes[1:-1]
        if sum(sizes) == layers and max(sizes) <= min(inner) + 1:
            yield sizes


def without_the_ends(lengths):
    return {(first - 1, *inner, last - 1) for first, *inner, last in lengths.tolist()}


@pytest.mark.parametrize(
    ("stages", "layers", "inner"), [(3, 7, (1, 4)), (4, 9, (2, 2)), (6, 13, (1, 3)), (7, 18, (2, 4)), (8, 9, (1, 2))]
)
def test_the_lists_hold_every_even_split_and_no_other(stages, layers, inner):
    ranges = (Range(0, inner[1]), *[Range(*inner)] * (stages - 2), Range(1, inner[1]))
    expected = set(even_sizes(ranges, layers))
    assert without_the_ends(freely_ordered_chunks(ranges, layers).joined()) == expected

    def larger_runs(sizes):
        return sum(size > min(sizes) for size, _ in groupby(sizes))

    in_one_run = {sizes for sizes in expected if larger_runs(sizes[1:-1]) <= 1}
    assert without_the_ends(consecutive_chunks(ranges, layers)) == in_one_run


@pytest.mark.parametrize(("seed", "schedule"), list(product(range(4), ["interleaved", "zbv", "dualpipev"])))
def test_neither_the_sieve_nor_a_sample_loses_the_best_split(seed, schedule, monkeypatch):
    monkeypatch.setattr(sieve, "FEW_SPLITS", 0)
    monkeypatch.setattr(listing, "LONG_LIST", 4)
    monkeypatch.setattr(listing, "SAMPLE_CELLS", 12)
    draw = random.Random(seed)
    table = random_table(draw, schedule)
    table = table._replace(
        shape=table.shape._replace(pp=3, micro_batches=draw.choice([3, 6, 12])),
        layers=(*table.layers, *draw.choices(table.layers, k=15 - len(table.layers))),
        hops_s=(0.1,) * 5,
    )
    count = seed % 2
    costs = []
    for sizes in even_sizes([(0, 5), *[(1, 5)] * 4, (0, 5)], 15):
        runs = stage_runs(table, tuple((min(size, count), max(0, size - count)) for size in sizes))
        costs.append((time_step(table, runs).step_s, max(peak.allocated_bytes for peak in peaks(table, runs))))

    balancer = Balancer()  # one for all limits, so that the later lists meet known paths
    for need in sorted(need for _, need in costs)[::-8]:
        limit = 1.0001 * need
        best_s = min(step_s for step_s, own in costs if own <= limit)
        found = balancer.balance(table, [limit] * 3, SplitRules("shared", (count,)), gap=0, budget=Budget(solver_s=0))
        assert (found.step_s, found.bound_s) == pytest.approx((best_s, best_s), rel=2e-5)
