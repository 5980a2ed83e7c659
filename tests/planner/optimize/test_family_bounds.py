"""The short cuts by which the bounds of families skip work, each against the long way."""

import math
import random
from itertools import product

import numpy as np
import pytest

import planner
from planner.optimize.bounds import depths, likeness
from planner.optimize.bounds.all_memory import LayerMemory, least_recompute_s
from planner.optimize.bounds.bubble import Filling, slowest_rank_s
from planner.optimize.bounds.families import Families
from planner.optimize.bounds.frontier import Frontier
from planner.optimize.problem import objective_of
from planner.optimize.result import Options
from searchspaces.space import Space
from simulator.cost.grid import DenseGrid, Grid
from simulator.cost.passes import Passes
from simulator.schedules import Shape

ROUNDING = 1 + 2e-5


def objective_for(model, pins=None, **settings):
    return objective_of(planner.load(model, **settings), Options(Space.parse(pins or {})), None)


def drained(objective):
    frontier = Frontier(objective)
    bounds_s = {}
    while layout := frontier.peek(math.inf):
        bounds_s[layout] = frontier.first_bound_s
        frontier.pop()
    return bounds_s


@pytest.mark.parametrize("seed", range(40))
def test_the_slowest_rank_is_no_faster_in_any_sharing_of_the_layers(seed):
    draw = random.Random(seed)
    pp = draw.randint(2, 5)
    layers = draw.randint(1, 8)
    micro_batches = draw.choice([1, 2, 5, 40])
    chunk_s = draw.choice([0, 0.7, 3])
    head_s = draw.choice([0, 0.4, 2.5])
    head_rank = draw.choice([0, pp - 1])

    def step_s(held):
        loads_s = [count + (head_s if rank == head_rank else 0) for rank, count in enumerate(held)]
        return max(micro_batches * load_s + max(0, rank - 1) * chunk_s for rank, load_s in enumerate(loads_s))

    best_s = min(step_s(held) for held in product(range(layers + 1), repeat=pp) if sum(held) == layers)
    filling = Filling(*(np.array([[float(value)]]) for value in (pp, micro_batches, chunk_s, head_rank)))
    bound_s = slowest_rank_s(filling, layers, np.array([[1.0]]), np.array([[head_s]])).item()
    assert micro_batches * math.ceil(layers / pp) <= bound_s <= best_s * ROUNDING


@pytest.mark.parametrize("schedule", ["zbv", "dualpipev", "zb-h1", "interleaved"])
def test_a_reference_raises_bounds_and_keeps_them_true(monkeypatch, schedule):
    model = {"layers": 12, "hidden": 2048, "ffn_hidden": 4096, "heads": 16, "vocab": 32000, "sliding_window": 512}
    model["layer_pattern"] = ["window+mlp", "window+mlp", "attention+mlp"]
    pins = {"pp": 4, "tp": [1, 2], "cp": [1, 2], "dp": 2, "micro_batch": 1, "schedule": schedule, "vpp": [1, 2]}
    pins |= {"recompute_modules": "none", "recompute_layers": [0, 1]}
    settings = {"device": "a100", "framework": "generic", "gpus": 16, "seq_len": 8192, "global_batch": 16}
    raised = []
    real = likeness.Likenesses.pipelines_s

    def watched(self, family):
        pipelines_s = real(self, family)
        raised.append(min(pipelines_s) > family.pipeline_s)
        return pipelines_s

    monkeypatch.setattr(likeness, "FAMILIES_A_REFERENCE", 1)
    monkeypatch.setattr(likeness.Likenesses, "pipelines_s", watched)
    objective = objective_for({"model": model}, pins, **settings)
    for layout, bound_s in drained(objective).items():
        assert bound_s <= objective.solve(layout, 0).step_s * ROUNDING, layout
    assert any(raised)


@pytest.mark.parametrize(
    ("model", "device"),
    [("llama3-8b", "mi300x"), ("gpt3-175b", "a100"), ("deepseek-v3", "h100"), ("gpt-oss-20b", "l40s")],
)
def test_twice_the_cp_never_lowers_the_least_work(model, device):
    objective = objective_for(model, device=device, gpus=3072, seq_len=6144, global_batch=3072, framework="generic")
    families = Families(objective, (), [()])
    grids = {dense for dense in objective.layouts.dense_grids if dense.micro_batch == 1}
    pairs = [(dense, doubled) for dense in grids if (doubled := dense._replace(cp=2 * dense.cp)) in grids]
    assert any(families.more_cp_bound_s(dense) for dense, _ in pairs)
    for dense, doubled in pairs:
        assert families.more_cp_bound_s(dense) <= families.dense_bound_s(doubled) * ROUNDING, dense


@pytest.mark.parametrize("scope", ["layers", "step"])
def test_variants_that_share_parts_price_them_as_they_would_alone(scope):
    settings = {"device": "b200", "gpus": 32, "precision": "fp8", "fp8_recipe": "mxfp8", "cuda_graph_scope": scope}
    objective = objective_for("deepseek-v3", **settings)
    layouts = objective.layouts
    draw = random.Random(0)
    assert len(layouts.ladders) > 1
    for choices in layouts.variants.all:
        grid = Grid(draw.choice(layouts.dense_grids), draw.choice(layouts.expert_grids_of(choices)))
        shared = objective.tables.passes(choices)
        alone = Passes(layouts.variants.scenario_of(choices))
        for kind in (*alone.stack.kinds, alone.stack.first, alone.stack.last):
            assert shared.layer(kind, grid) == alone.layer(kind, grid), (choices, grid)


def test_dominated_recompute_choices_never_have_the_least_bound(monkeypatch):
    def bounds_s():
        pins = {"pp": [4, 8], "tp": 2, "cp": 1, "etp": 1, "ep": [4, 8], "micro_batch": [1, 2, 4], "zero": 1}
        objective = objective_for("qwen3-30b-a3b", pins, device="a100-40gb", gpus=64, global_batch=256, seq_len=8192)
        layouts = objective.layouts
        families = {layout._replace(vpp=1, recompute_modules=()) for layout in layouts if layout.vpp == 2}
        return {family: objective.depth_bounds_s(family, [2, 3, 5]) for family in families}

    pruned = bounds_s()
    monkeypatch.setattr(depths, "_undominated", lambda choices, *_: np.arange(len(choices.layer_s)))
    whole = bounds_s()
    assert len({tuple(own) for own in whole.values()}) > 10
    for family, own in whole.items():
        assert pruned[family] == pytest.approx(own), family


def test_launches_do_not_grow_with_the_micro_batch_in_a_bound_on_recompute():
    """One sequence of 512 tokens is bound by the host's launches, and 256 of them are not."""
    job = {"device": "mi355x", "framework": "fsdp", "gpus": 128, "seq_len": 512, "global_batch": 32768}
    objective = objective_for("mixtral-8x22b", {"micro_batch": 256, "tp": 1, "cp": 1, "pp": 1}, **job)
    solved = {objective.solve(layout, 0): bound_s for layout, bound_s in drained(objective).items()}
    assert any(best.strategy and best.strategy.recompute_layers for best in solved)
    for best, bound_s in solved.items():
        assert bound_s <= best.step_s * ROUNDING, best.layout


def test_a_part_that_is_shared_between_modes_of_cp_costs_the_same_in_each():
    scenario = objective_for("deepseek-v3", device="h100", gpus=64).layouts.scenario
    shared = Passes(scenario)
    for mode in ("ring", "a2a", "all_gather"):
        grid = Grid(DenseGrid(tp=2, cp=4, sequence_parallel=True, cp_mode=mode))
        alone = Passes(scenario)
        for kind in (*alone.stack.kinds, alone.stack.first, alone.stack.last):
            assert shared.layer(kind, grid) == alone.layer(kind, grid), (mode, kind.name)


@pytest.mark.parametrize("seed", range(30))
def test_the_least_recompute_is_within_one_layer_of_the_best_choice_of_layers(seed):
    draw = np.random.default_rng(seed)
    kinds = draw.integers(2, size=6)
    in_flight = draw.integers(1, 5, size=6).astype(float)
    memory = LayerMemory(
        room_bytes=draw.uniform(5, 90),
        saved_bytes=draw.uniform(3, 8, size=(3, 2)),
        rerun_s=draw.uniform(0, 0.4, size=(3, 2)),
        full_saved_bytes=draw.uniform(0.5, 1.5, size=2),
        full_rerun_s=draw.uniform(1, 2, size=2),
    )
    best_s = math.inf
    for modules, is_full in product(range(3), product((False, True), repeat=6)):
        saved_bytes = np.where(is_full, memory.full_saved_bytes[kinds], memory.saved_bytes[modules, kinds])
        if saved_bytes @ in_flight <= memory.room_bytes:
            best_s = min(best_s, np.where(is_full, memory.full_rerun_s[kinds], memory.rerun_s[modules, kinds]).sum())
    assert best_s - memory.full_rerun_s.max() <= least_recompute_s(memory, kinds, in_flight) <= best_s * ROUNDING


@pytest.mark.parametrize(
    ("framework", "schedule"),
    [("megatron", "interleaved"), ("megatron", "1f1b"), *product(["generic"], ["zb-h1", "zbv", "interleaved"])],
)
def test_the_bounds_of_families_stay_true_when_memory_forces_recompute(framework, schedule):
    model = {"layers": 18, "hidden": 4096, "ffn_hidden": 8192, "heads": 32, "vocab": 32000}
    model["moe"] = {"experts": 4, "top_k": 2, "expert_ffn_hidden": 4096, "dense_layers": 2}
    pins = {"pp": [2, 4], "tp": 1, "cp": 1, "ep": 1, "etp": 1, "zero": 1, "micro_batch": [1, 2], "schedule": schedule}
    pins |= {"vpp": [1, 2, 3]}
    job = {"device": "a100-40gb", "gpus": 8, "seq_len": 16384, "global_batch": 64, "activation_offload": False}
    objective = objective_for({"model": model}, pins, framework=framework, cuda_graphs=False, **job)
    solved = {objective.solve(layout, 0): bound_s for layout, bound_s in drained(objective).items()}
    assert any(best.strategy and best.strategy.recompute_layers for best in solved)
    for best, bound_s in solved.items():
        assert bound_s <= best.step_s * ROUNDING, best.layout


@pytest.mark.parametrize(("pp", "vpp", "layers"), [(2, 2, 9), (3, 2, 14), (2, 3, 13), (3, 1, 8)])
def test_the_pipeline_recomputes_its_echoes_of_any_rank_in_every_split(pp, vpp, layers):
    shape = Shape("interleaved" if vpp > 1 else "1f1b", pp, vpp, pp)
    echoes = objective_for("llama3-8b", device="a100", gpus=8).recompute_echoes(shape)
    ratios = []
    for sizes in product(range(layers // shape.stages + 3), repeat=shape.stages):
        if sum(sizes) != layers or 0 in sizes[1:-1] or (vpp > 1 and max(sizes) > min(sizes[1:-1]) + 1):
            continue
        for count in range(1, max(sizes)):
            recomputed = np.minimum(sizes, count).reshape(vpp, pp)
            ratios.append(recomputed.sum() / recomputed.sum(axis=0).max())
    assert pp - 2 <= echoes <= min(ratios)
