"""CP-SAT and the listing against brute force, on tables of made-up costs."""

import math
import random
from itertools import combinations_with_replacement, product

import pytest

from planner.optimize.balance import candidates, free_listing, free_stages, listing, splits
from planner.optimize.balance.balancer import Balancer, Budget
from planner.optimize.balance.splits import SplitRules
from simulator.cost.table import Pass, Row, Table, stage_runs
from simulator.schedules import SCHEDULES, Shape
from simulator.step.memory import peaks
from simulator.step.timing import time_step

THOROUGH = Budget(rounds=1000, solver_s=20)
CASES = list(product(SCHEDULES, ("all", "shared", "rank", "stage")))


def random_table(draw, schedule):
    def row(name, scale):
        forward_s, saved = scale * draw.uniform(0.5, 2), scale * draw.uniform(2, 10)
        plain = Pass(forward_s, 2 * forward_s, saved, draw.uniform(0, 12), draw.uniform(0.2, 1) * forward_s)
        kept = saved * draw.uniform(0.05, 0.5)
        full = plain._replace(
            backward_s=3 * forward_s, saved_bytes=kept, workspace_bytes=plain.workspace_bytes + saved - kept
        )
        return Row(name, (full, plain), scale * draw.uniform(1, 10), draw.uniform(0, 8), draw.uniform(0, 3))

    vpp = SCHEDULES[schedule].chunks or 2
    pp = draw.choice([1, 2, 3, 4]) if vpp == 1 else 2
    shape = Shape(schedule, pp, vpp, pp * draw.choice([1, 2, 12]) if vpp > 1 else draw.choice([1, 3, 8, 40]))
    kinds = draw.randint(1, 3)
    layers = (*range(kinds), *draw.choices(range(kinds), k=draw.randint(4, 6) - kinds))
    first, last = (row(name, draw.choice([0.1, 2])) for name in ("first", "last"))
    return Table(
        shape,
        tuple(row(str(kind), 1) for kind in range(kinds)),
        layers,
        first._replace(options=first.options[1:]),
        last._replace(options=last.options[1:]),
        hops_s=tuple(draw.choice([0, 0.1, 3]) for _ in range(shape.stages - 1)),
        pass_s=draw.choice([0, 0.2]),
        step_s=1,
        buffer_bytes=2,
    )


def every_split(table, rules):
    shape, total = table.shape, len(table.layers)
    stages = range(shape.stages)
    groups = {"rank": table.stages_by_rank, "stage": [[stage] for stage in stages]}.get(rules.granularity, [stages])
    for cuts in combinations_with_replacement(range(total + 1), shape.stages - 1):
        sizes = [end - start for start, end in zip((0, *cuts), (*cuts, total), strict=True)]
        if 0 in (sizes[1:-1] if rules.empty_ends else sizes):
            continue
        if shape.vpp > 1 and max(sizes) > min(sizes[1:-1]) + 1:
            continue
        allowed = rules.recompute_counts or range(total + 1)
        for counts in product(*({min(n, max(sizes[s] for s in group)) for n in allowed} for group in groups)):
            full = {s: min(count, sizes[s]) for group, count in zip(groups, counts, strict=True) for s in group}
            yield tuple((full[stage], sizes[stage] - full[stage]) for stage in stages)


@pytest.mark.parametrize("seed", range(len(CASES)))
def test_the_balancer_equals_brute_force(seed):
    draw, (schedule, granularity) = random.Random(seed), CASES[seed % len(CASES)]
    table = random_table(draw, schedule)
    counts = (0, 99) if granularity == "all" else draw.choice([None, None, None, (1,), (0, 2)])
    rules = SplitRules(granularity, counts, empty_ends=draw.random() < 0.7)
    shares = [draw.uniform(0.8, 1) for _ in range(table.shape.pp)]  # ranks have limits of their own
    costs = {}
    for split in every_split(table, rules):
        runs = stage_runs(table, split)
        need = max(peak.allocated_bytes / share for peak, share in zip(peaks(table, runs), shares, strict=True))
        costs[split] = time_step(table, runs).step_s, need
    least, enough = min(need for _, need in costs.values()), min(costs.values())[1]
    balancer = Balancer()
    for memory in (0.9999 * least, 1.0001 * least, 1.0001 * draw.uniform(least, enough), 2 * enough):
        limits = [share * memory for share in shares]
        best_s = min((step_s for step_s, need in costs.values() if need <= memory), default=math.inf)
        split, step_s, bound_s = balancer.balance(table, limits, rules, gap=0, budget=THOROUGH)
        assert (step_s, bound_s) == pytest.approx((best_s, best_s), rel=2e-5)
        if best_s == math.inf:
            assert split is None
            continue
        assert costs[split][0] == pytest.approx(step_s) and costs[split][1] <= memory
        rough = Balancer().balance(table, limits, rules, gap=0.1)
        assert rough.bound_s <= best_s * (1 + 2e-5) and rough.step_s <= 1.10002 * rough.bound_s
        beaten = Balancer().balance(table, limits, rules, gap=0, cutoff_s=0.99 * best_s, budget=THOROUGH)
        assert 0.9899 * best_s <= beaten.bound_s <= best_s * (1 + 2e-5)


@pytest.mark.parametrize("seed", range(4 * len(SCHEDULES)))
def test_listing_alone_equals_brute_force(seed):
    draw = random.Random(1000 + seed)
    table = random_table(draw, list(SCHEDULES)[seed % len(SCHEDULES)])
    rules = SplitRules("shared", (draw.choice([0, 1, 99]),), empty_ends=draw.random() < 0.7)
    costs = []
    for split in every_split(table, rules):
        runs = stage_runs(table, split)
        costs.append((time_step(table, runs).step_s, max(peak.allocated_bytes for peak in peaks(table, runs))))
    for memory in sorted({need for _, need in costs})[:6]:
        for limit in (0.9999 * memory, 1.0001 * memory):
            best_s = min((step_s for step_s, need in costs if need <= limit), default=math.inf)
            found = Balancer().balance(table, [limit] * table.shape.pp, rules, gap=0, budget=Budget(solver_s=0))
            assert (found.step_s, found.bound_s) == pytest.approx((best_s, best_s), rel=2e-5)


@pytest.mark.parametrize("schedule", ["1f1b", "zb-h1", "interleaved"])
def test_a_list_without_room_for_all_splits_still_gives_a_true_bound(schedule, monkeypatch):
    for module in (candidates, listing):
        monkeypatch.setattr(module, "MOST_CELLS", 8)
    monkeypatch.setattr(candidates, "SAMPLE", 2)
    for seed in range(10):
        table = random_table(random.Random(seed), schedule)
        rules = SplitRules("shared", (0,))
        best_s = min(time_step(table, stage_runs(table, split)).step_s for split in every_split(table, rules))
        limits = [1e9] * table.shape.pp
        alone = Balancer().balance(table, limits, rules, gap=0, budget=Budget(solver_s=0))
        assert 0 < alone.bound_s <= best_s * (1 + 2e-5) and best_s <= alone.step_s < math.inf
        assert Balancer().balance(table, limits, rules, gap=0, budget=THOROUGH).step_s == pytest.approx(
            best_s, rel=2e-5
        )


@pytest.mark.parametrize("seed", range(16))
def test_the_loops_of_a_deep_pipeline_give_a_true_and_close_bound(seed, monkeypatch):
    draw = random.Random(2000 + seed)
    table = random_table(draw, "1f1b")
    pp = draw.choice([4, 6])
    micro_batches = draw.choice([2, 5, 7, 13, 60])
    table = table._replace(
        shape=Shape("1f1b", pp, 1, micro_batches),
        layers=(*table.layers, *draw.choices(table.layers, k=9 - len(table.layers))),
        hops_s=tuple(draw.choice([0.2, 1]) for _ in range(pp - 1)),
    )
    rules = SplitRules("shared", (draw.choice([0, 0, 1]),))
    best_s = min(time_step(table, stage_runs(table, split)).step_s for split in every_split(table, rules))

    monkeypatch.setattr(candidates, "MOST_CELLS", 0)
    for cutoff_s in (math.inf, 1.01 * best_s):
        found = Balancer().balance(table, [1e9] * pp, rules, gap=0, cutoff_s=cutoff_s, budget=Budget(solver_s=0))
        assert found.bound_s <= best_s * (1 + 2e-5)
        if micro_batches == 60:
            assert found.bound_s > 0.97 * best_s


def test_fifty_stages_with_slow_transfers_are_proven_without_the_solver():
    """Two layers on each of k stages in a row make a loop of 2 + 0.2 (k - 1) / k for each micro-batch."""
    cost = Pass(forward_s=1 / 3, backward_s=2 / 3, saved_bytes=0)
    end = Row("end", (Pass(0, 0, 0),), 0)
    table = Table(Shape("1f1b", 50, 1, 5000), (Row("layer", (cost, cost), 1),), (0,) * 82, end, end, (0.1,) * 49)
    found = Balancer().balance(table, [1e9] * 50, SplitRules("shared", (0,)), gap=0.005, budget=Budget(solver_s=0))
    # Only 25 stages can hold two layers with none beside another, and 33 can in pairs.
    assert found.step_s == pytest.approx(5000 * 2.1, rel=0.02)
    assert found.step_s <= 1.005 * found.bound_s


def costs_of(table, every):
    for split in every:
        runs = stage_runs(table, split)
        yield time_step(table, runs).step_s, max(peak.allocated_bytes for peak in peaks(table, runs))


@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zbv"])
@pytest.mark.parametrize("seed", range(6))
def test_free_recompute_in_a_deep_pipeline_equals_brute_force(schedule, seed, monkeypatch):
    """Here every pipeline counts as deep."""
    monkeypatch.setattr(free_stages, "FEWEST_STAGES", 2)
    monkeypatch.setattr(splits, "MOST_FREELY_ORDERED", 2)
    draw = random.Random(3000 + seed)
    while (table := random_table(draw, schedule)).shape.pp == 1:
        pass
    rules = SplitRules("stage")
    assert free_stages.has_free_stages(table, rules) or free_listing.can_be_listed_freely(table, rules)
    ranges = rules.size_ranges(table.shape, len(table.layers))

    def is_covered(split):
        return all(size.least <= sum(own) <= size.most for own, size in zip(split, ranges, strict=True))

    costs = list(costs_of(table, filter(is_covered, every_split(table, rules))))
    least = min(need for _, need in costs)
    for limit in (0.999 * least, 1.001 * least, 1.1 * least, 1.3 * least, 9 * least):
        best_s = min((step_s for step_s, need in costs if need <= limit), default=math.inf)
        limits = [limit] * table.shape.pp
        alone = Balancer().balance(table, limits, rules, gap=0, budget=Budget(solves_after_listing=False))
        assert alone.bound_s <= best_s * (1 + 2e-5) and best_s <= alone.step_s * (1 + 2e-5)
        assert best_s == math.inf or alone.bound_s > 0.7 * best_s
        found = Balancer().balance(table, limits, rules, gap=0, budget=THOROUGH)
        assert (found.step_s, found.bound_s) == pytest.approx((best_s, best_s), rel=2e-5)
