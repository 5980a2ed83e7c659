"""What a search spends, counted in work and never in time. One that gives up claims only what it has proven."""

import math
import subprocess
import sys

import pytest

import planner
from planner.optimize import nothing_fits, winner
from planner.optimize.problem import objective_of
from planner.optimize.result import Options
from planner.optimize.study import search
from planner.questions.longest import longest_sequence
from searchspaces.layout import Layout
from simulator.errors import NothingFitsError

NARROW = {"framework": "mindspeed", "seq_len": 8192, "global_batch": 2048, "device": "t4"}
SMALL = {"device": "a100", "gpus": 4, "seq_len": 4096, "global_batch": 64, "optimizer_offload": False}


def test_the_searches_for_a_remedy_share_a_limit_of_work(monkeypatch):
    attempts = []

    def counted(*arguments):
        attempts.append(winner.best_plan(*arguments))
        return attempts[-1]

    monkeypatch.setattr(nothing_fits, "best_plan", counted)
    monkeypatch.setattr(nothing_fits, "MOST_WORK_S", 0.01)
    with pytest.raises(NothingFitsError) as refusal:
        planner.search("llama3-70b", space="3d", **SMALL | {"seq_len": 2**17})
    assert any(attempt.gave_up for attempt in attempts)
    assert sum(attempt.work_s for attempt in attempts) < 0.01 + 0.1 * len(attempts)  # each tries a few lean layouts
    assert str(refusal.value).startswith("nothing fits")
    assert "Nor does it fit" not in str(refusal.value)


def test_a_layer_that_cannot_be_rebuilt_is_ruled_out_by_the_bounds():
    """Recomputed, a layer saves 16 MB here, but its backward needs 6 GB of the device's 8 that are free."""
    objective = objective_of(planner.load("qwen3-235b-a22b", gpus=2048, **NARROW), Options(), None)
    layouts = objective.layouts
    grid, sharding = next(
        (grid, sharding)
        for grid, sharding in layouts.families()
        if (grid.dense.tp, grid.experts.ep, grid.experts.etp, sharding.pp) == (4, 32, 1, 64)
    )
    layout = Layout(grid, sharding)
    assert objective.solve(layout, 0, use_bounds=False).bound_s == math.inf
    assert not list(objective.leaves(layout))


def test_a_search_that_gives_up_does_not_say_that_nothing_fits(monkeypatch):
    monkeypatch.setattr(search, "USUAL_WORK_S", -1)
    with pytest.raises(NothingFitsError, match=r"^no plan that fits .* --time-limit"):
        planner.search("llama3-70b", space="3d", **SMALL)
    with pytest.raises(NothingFitsError, match=r"^nothing fits"):
        planner.search("llama3-70b", space="3d", time_limit_s=600, **SMALL)
    assert winner.find_winner(planner.load("llama3-70b", **SMALL), Options(), None).outcome == "not searched"
    assert longest_sequence(planner.load("llama3-8b", **SMALL), Options()).limited_by == "effort limit"


def test_a_plain_search_imports_neither_optuna_nor_the_solver():
    search_alone = "import planner, sys; planner.search('llama3-8b', device='a100', gpus=8); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", search_alone], capture_output=True, text=True, check=True).stdout
    assert "numpy" in loaded.split()
    assert {"optuna", "ortools", "scipy"}.isdisjoint(loaded.split())


def test_a_search_with_no_work_left_still_finds_a_lean_plan():
    attempt = winner.best_plan(planner.load("llama3-8b", **SMALL), Options(), most_work_s=-1)
    assert attempt.plan.predicted.safe and not attempt.plan.objections
