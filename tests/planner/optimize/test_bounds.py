"""The search skips whatever its bounds rule out, so a bound that is too high loses the best plan without a sign."""

import math
import random
import runpy
from dataclasses import replace
from itertools import combinations_with_replacement, product
from pathlib import Path

import pytest

import planner
from planner.optimize.balance.balancer import Budget
from planner.optimize.bounds.frontier import Frontier
from planner.optimize.bounds.work import WorkArrays
from planner.optimize.problem import objective_of
from planner.optimize.result import Options
from planner.optimize.run import search
from planner.scenarios import priced
from simulator.errors import NothingFitsError
from simulator.schedules import stages_by_rank

random_job = runpy.run_path(str(Path(__file__).with_name("random_jobs.py")))["random_job"]
THOROUGH = Budget(rounds=1000, solver_s=20)
ROUNDING = 1 + 2e-5
# Seeds that are listed one by one draw rare jobs: recompute that saves time, MTP with modules, awkward pinned values.


def drained(objective):
    """Each layout that the frontier hands out, with its bound."""
    frontier, bounds = Frontier(objective), {}
    while layout := frontier.peek(math.inf):
        assert layout not in bounds
        assert frontier.first_bound_s >= max(bounds.values(), default=0)
        bounds[layout] = frontier.first_bound_s
        frontier.pop()
    assert frontier.first_bound_s == math.inf
    return bounds


def bound_of(objective, bounds, layout):
    """Where a layout fits with nothing recomputed, it stands for those that offload more. So does one
    without the modules that spare nothing."""
    ladder = next(ladder for ladder in objective.layouts.ladders.values() if layout.choices in ladder)
    for choices in ladder[: ladder.index(layout.choices)]:
        plainer = layout._replace(recompute_modules=(), choices=choices)
        if plainer in bounds and objective.fits_without_recompute(plainer):
            return bounds[plainer]
    modules = objective.useful_part(layout.without_modules(), layout.recompute_modules)
    return bounds.get(layout._replace(recompute_modules=modules), math.inf)


@pytest.mark.parametrize(
    ("seed", "regime"),
    [
        *product(range(37), [None]),
        *product(range(100, 108), ["host-bound", "rare keys"]),
        *product([*range(100, 105), 107], ["large batch"]),
    ],
)
def test_every_layout_that_fits_comes_out_below_its_best_time(seed, regime):
    plan, options = random_job(seed, regime=regime)
    objective = objective_of(plan, options, None)
    bounds = drained(objective)
    legal = list(objective.layouts)
    assert not any(objective.solve(layout, 0).strategy for layout in set(bounds) - set(legal))
    for layout in legal:
        best = objective.solve(layout, 0, budget=THOROUGH, use_bounds=False)
        assert bound_of(objective, bounds, layout) <= best.step_s * ROUNDING, layout
        listed = objective.solve(layout, 0, budget=THOROUGH)
        assert listed.step_s == pytest.approx(best.step_s, rel=2e-5), layout
        if best.strategy:
            found = objective.plan_of(best)
            true_s = objective.without_handicap_s(layout, best.step_s)
            assert found.predicted.step_time_s == pytest.approx(true_s, rel=2e-5), layout
            assert found.predicted.safe and not found.objections, layout


def every_strategy(plan, options, objective, layout):
    """All splits of the layout in the space, with all the recompute that the framework's config can express."""
    base, given = layout.strategy(plan.cluster.gpus), options.space.values
    others, stages = plan.model.encoder_layers, base.stages
    total, freedom = plan.model.layers + others, objective.split_rules(layout)
    owners = {"stage": [[s] for s in range(stages)], "rank": stages_by_rank(base.schedule, base.pp, base.vpp)}
    groups = owners.get(freedom.granularity, [range(stages)])
    for cuts in combinations_with_replacement(range(total + 1), stages - 1):
        spans = list(zip((0, *cuts), (*cuts, total), strict=True))
        sizes = [end - start for start, end in spans]
        early = tuple(min(end, others) - min(start, others) for start, end in spans)
        own = tuple(size - count for size, count in zip(sizes, early, strict=True))
        if "layers_per_stage" in given:
            if own != given["layers_per_stage"][0] or early[0] != others:
                continue
        elif 0 in sizes[1:-1] or (base.vpp > 1 and stages > 2 and max(sizes) > min(sizes[1:-1]) + 1):
            continue
        allowed = given.get("recompute_layers", (0, total) if freedom.granularity == "all" else range(total + 1))
        allowed = [total if count == "all" else count for count in allowed]
        for counts in product(*({min(n, max(sizes[s] for s in group)) for n in allowed} for group in groups)):
            by_stage = {stage: count for group, count in zip(groups, counts, strict=True) for stage in group}
            full = tuple(min(by_stage[stage], sizes[stage]) for stage in range(stages))
            if any(full) and layout.recompute_modules and not objective.layouts.rules.mixes_recompute:
                continue
            yield base.replace(
                layers_per_stage=own, encoder_layers_per_stage=early if others else None, recompute_layers=full
            )


@pytest.mark.parametrize("seed", [*range(1000, 1010), 1031, 1212])
def test_bounds_and_solver_agree_with_estimates_of_every_split(seed):
    plan, options = random_job(seed, most_layers=4, most_layouts=3)
    objective = objective_of(plan, options, None)
    bounds = drained(objective)
    for layout in filter(objective.split_rules, objective.layouts):
        job = objective.job_with(layout.choices)
        plans = [priced(job.replace(strategy=s)) for s in every_strategy(plan, options, objective, layout)]
        best_s = min(
            (p.predicted.step_time_s for p in plans if p.predicted.safe and not p.objections), default=math.inf
        )
        best_s *= objective.caution.factor(layout)
        assert bound_of(objective, bounds, layout) <= best_s * ROUNDING, layout
        assert objective.solve(layout, 0, budget=THOROUGH).step_s == pytest.approx(best_s, rel=2e-5), layout


def found_by(plan, options):
    try:
        result = search(plan, options)
    except NothingFitsError:
        return math.inf, 0
    offloads_unasked = result.plan.job.activation_offload and not plan.job.activation_offload
    return result.plan.predicted.step_time_s * (1.1 if offloads_unasked else 1), result.gap


@pytest.mark.parametrize("seed", [*range(2000, 2006), 2022, 2147])
def test_the_search_is_within_its_gap_of_an_exhaustive_one(seed):
    plan, options = random_job(seed, most_layouts=30)
    best_s, _ = found_by(plan, replace(options, exhaustive=True))
    for asked in (0, 0.01, 0.3):
        step_s, gap = found_by(plan, replace(options, gap=asked))
        assert gap <= asked + 2e-5
        assert best_s / ROUNDING <= step_s <= best_s * (1 + gap) * ROUNDING


@pytest.mark.parametrize(
    ("model", "device"),
    [
        *[("deepseek-v3", "a100"), ("qwen3-30b-a3b", "gb200"), ("mixtral-8x7b", "h100"), ("gpt-oss-20b", "mi355x")],
        *[("llama3-70b", "l40s"), ("gpt3-175b", "a100"), ("nemotron-h-56b", "h100")],
    ],
)
def test_a_huge_micro_batch_scaled_down_is_never_dearer_than_a_real_one(model, device):
    """The bounds lean on this to skip pricing most expert grids."""
    objective = objective_of(planner.load(model, device=device, gpus=256, global_batch=3072), Options(), None)
    layouts = objective.layouts
    arrays = WorkArrays(
        objective.tables, (), layouts.variants.grouped(list(layouts.ladders), "experts", "launches")[()]
    )
    places = list(range(len(arrays.experts)))  # with CUDA graphs too
    eager = [(grid, layouts.variants.without(choices, "launches")) for grid, choices in arrays.experts]
    stand_ins = [arrays.eager_experts.index(option) for option in eager]
    for dense in random.Random(0).sample(layouts.dense_grids, 8):
        ideal = arrays.ideal_work(dense)
        assert arrays.ideal_passes_s(dense)[1] == pytest.approx(ideal.backward_s)
        real = arrays.work(dense, places)
        for name in ("forward_s", "backward_s", "saved_bytes", "peak_bytes", "module_rerun_s"):
            assert (getattr(ideal, name)[stand_ins] <= getattr(real, name) * ROUNDING).all(), (name, dense)


def test_the_random_jobs_include_experts_under_megatron():
    plans = [random_job(seed)[0] for seed in range(37)]
    assert any(plan.framework == "megatron" and plan.model.moe for plan in plans)
