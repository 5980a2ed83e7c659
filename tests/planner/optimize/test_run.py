"""What a search promises about its answer."""

import math
import runpy
import sys
import time
from dataclasses import replace
from itertools import combinations
from pathlib import Path

import pytest

import planner
from planner.optimize.problem import objective_of
from planner.optimize.request import load_job, load_space
from planner.optimize.result import Options
from planner.optimize.run import search
from simulator.errors import NothingFitsError

JOBS = runpy.run_path(str(Path(__file__).with_name("random_jobs.py")))
random_job, with_memory = JOBS["random_job"], JOBS["with_memory"]
ROUNDING = 1 + 2e-5
SMALL = ("llama3.2-3b", "--device", "a100-40gb", "--gpus", 8, "--seq-len", 4096, "--global-batch", 16)


def step_s(plan):
    return plan.predicted.step_time_s


def best_s(plan, options):
    try:
        return step_s(search(plan, options).plan)
    except NothingFitsError:
        return math.inf


@pytest.mark.parametrize("seed", range(4004, 4013))
def test_every_plan_is_legal_safe_whole_and_repeatable(seed, tmp_path):
    plan, options = random_job(seed, most_layers=16, most_layouts=200)
    options = replace(options, alternatives=2)
    try:
        result = search(plan, options)
    except NothingFitsError:
        plan = with_memory(plan, 2 * plan.cluster.device.memory_gib)
        result = search(plan, options)
    assert result.gap <= options.gap and result.stopped is None
    plans = [result.plan, *result.alternatives]
    for found in plans:
        s = found.strategy
        assert found.predicted.safe and not found.objections
        assert sum(s.layers_per_stage) == plan.model.layers and len(s.layers_per_stage) == s.pp * s.vpp
        assert sum(s.encoder_layers_per_stage or ()) == plan.model.encoder_layers
        assert s.tp * s.pp * s.dp * s.cp == plan.cluster.gpus
        for name in {"tp", "pp", "cp", "ep", "vpp", "zero", "micro_batch", "schedule"} & set(options.space.values):
            assert getattr(s, name) in options.space.values[name]
    assert all(step_s(result.plan) <= step_s(other) * (1 + options.gap) for other in result.alternatives)
    assert result.candidates[0].step_time_s == pytest.approx(step_s(result.plan), rel=2e-5)
    for one, other in combinations((found.strategy for found in plans), 2):
        assert any(getattr(one, name) != getattr(other, name) for name in ("tp", "pp", "cp", "ep", "zero"))
    result.plan.save(tmp_path / "plan.yaml")
    assert planner.estimate(tmp_path / "plan.yaml").predicted == result.plan.predicted
    assert search(plan, options).to_dict() == result.to_dict()


@pytest.mark.parametrize("seed", range(5001, 5007))
def test_more_room_never_makes_the_best_plan_slower(seed):
    plan, options = random_job(seed, most_layouts=60)
    cluster, device = plan.cluster, plan.cluster.device
    allowed_s = best_s(plan, options) * (1 + options.gap) * ROUNDING
    network = cluster.replace(inter_node_gbit_per_gpu=3 * cluster.inter_node_gbit_per_gpu)
    links = cluster.replace(device=device.replace(link_gb_per_s=3 * device.link_gb_per_s))
    assert best_s(with_memory(plan, 1.1 * device.memory_gib), options) <= allowed_s
    assert best_s(plan.replace(cluster=network), options) <= allowed_s
    assert best_s(plan.replace(cluster=links), options) <= allowed_s
    assert best_s(plan, replace(options, per_stage_recompute=True)) <= allowed_s


def test_the_gain_of_per_stage_recompute_is_announced_and_real(cli):
    """The first rank of 1F1B holds pp micro-batches and the last holds one, so one count wastes the last one's time."""
    job = ("llama2-13b", "--device", "a100", "--gpus", 4, "--seq-len", 16384, "--global-batch", 8, "--alternatives", 0)
    flags = (*job, "--pp", 4, "--vpp", 1, "--micro-batch", 1, "--recompute-modules", "none", "--gap", 0)
    shared, finer = (cli("search", *flags, *more, "--json").json() for more in ((), ["--per-stage-recompute"]))
    gain = shared["plan"]["predicted"]["step_time_s"] / finer["plan"]["predicted"]["step_time_s"] - 1
    assert gain > 0.02
    assert shared["search"]["per_stage_gain"] == pytest.approx(gain, abs=0.006)
    assert finer["search"]["per_stage_gain"] is None
    assert not isinstance(shared["plan"]["strategy"]["recompute_layers"], list)
    assert "--per-stage-recompute would" in cli("search", *flags).out


def test_nothing_fits_names_the_shortfall_and_a_count_that_works(cli, tmp_path):
    flags = ("llama3-70b", "--device", "a100", "--seq-len", 4096, "--global-batch", 64, "--space", "3d")
    flags += ("--no-optimizer-offload",)
    failed = cli("search", *flags, "--gpus", 4, "-o", tmp_path / "plan.yaml")
    assert failed.status == 1 and not (tmp_path / "plan.yaml").exists()
    words = failed.err.split()
    over_gib, enough = float(words[words.index("GiB") - 1]), int(words[words.index("--gpus") + 1].rstrip("."))
    states_gib = 70.55e9 * 18 / 4 / 2**30  # weights, fp32 gradients and Adam, spread perfectly
    assert states_gib - 80 < over_gib < 1.25 * states_gib - 80
    assert cli("search", *flags, "--gpus", enough, "--gap", 1, "--alternatives", 0).status == 0
    assert cli("search", *flags, "--gpus", enough // 2).status == 1


def test_a_space_comes_from_a_name_a_file_or_flags(cli, tmp_path):
    def answer(*flags):
        return cli("search", *SMALL, "--json", "--alternatives", 0, "--cp", 1, *flags).json()

    (tmp_path / "space.yaml").write_text("pp: 1\ntp: [2, 4]\nmicro_batch: auto\n")
    from_flags = answer("--pp", 1, "--tp", "2,4")
    assert from_flags["plan"]["strategy"]["tp"] in (2, 4) and from_flags["plan"]["strategy"]["pp"] == 1
    assert answer("--space", tmp_path / "space.yaml") == from_flags
    assert answer("--space", "no-pipeline", "--tp", "2,4") == from_flags
    assert answer("--space", tmp_path / "space.yaml", "--tp", 8)["plan"]["strategy"]["tp"] == 8
    for text, message in (("tpp: 2", "tp"), ("tp: []", "values"), ("tp: 0", "tp"), ("- 2", "keys and values")):
        (tmp_path / "space.yaml").write_text(text)
        refused = cli("search", *SMALL, "--space", tmp_path / "space.yaml")
        assert refused.status == 2 and message in refused.err and "space.yaml" in refused.err


@pytest.mark.parametrize(
    ("flags", "rule"),
    [
        (["--framework", "torchtitan", "--recompute-layers", 1], "all layers or none"),
        (["--framework", "mindspeed", "--layers-per-stage", "28,0"], "every stage needs a layer"),
    ],
)
def test_a_pinned_value_that_the_framework_refuses_is_named(cli, flags, rule):
    refused = cli("search", *SMALL, *flags)
    assert refused.status == 2 and rule in refused.err


@pytest.fixture(scope="module")
def job():
    """A search of many trials, and the time of its best plan."""
    settings = {"device": "a100-40gb", "gpus": 8, "seq_len": 4096, "global_batch": 8, "cp": 1, "pp": 4, "vpp": "1,2"}
    options = Options(load_space(None, settings), gap=0, alternatives=0)
    plan, seen = load_job("llama3.2-1b", settings, options.space), []
    optimum_s = step_s(search(plan, options, progress=seen.append).plan)
    assert len(seen) > 2
    assert all(progress.bound_s <= optimum_s * ROUNDING <= progress.best_s * ROUNDING**2 for progress in seen)
    return plan, options, optimum_s


def check_early_end(result, reason, optimum_s):
    assert result.stopped == reason and result.plan.predicted.safe
    assert 0 < result.gap < 100
    assert step_s(result.plan) <= optimum_s * (1 + result.gap) * ROUNDING


def test_a_trial_limit_gives_a_plan_and_a_true_gap(job):
    plan, options, optimum_s = job
    seen = []
    check_early_end(search(plan, replace(options, trials=1), progress=seen.append), "trial limit", optimum_s)
    assert len(seen) == 1


def test_ctrl_c_gives_a_plan_and_a_true_gap(job):
    def interrupt(progress):
        if progress.best_s < math.inf:
            raise KeyboardInterrupt

    plan, options, optimum_s = job
    check_early_end(search(plan, options, progress=interrupt), "interrupt", optimum_s)


@pytest.mark.parametrize("phase", ["prefer_the_sure_plan", "find_runners_up", "shortlist", "on_fewer_gpus"])
def test_ctrl_c_among_the_runners_up_keeps_the_winner(job, monkeypatch, phase):
    def interrupt(*_):
        raise KeyboardInterrupt

    plan, options, _ = job
    winner = search(plan, options).plan
    monkeypatch.setattr(sys.modules[search.__module__], phase, interrupt)
    result = search(plan, options)
    assert (result.plan, result.stopped) == (winner, "interrupt")


@pytest.mark.parametrize("more", [{}, {"exhaustive": True}, {"sampler": "tpe"}])
def test_a_time_limit_gives_a_plan_and_a_true_gap(job, monkeypatch, more):
    """The clock stands still, then jumps past the limit after the first trial."""
    plan, options, optimum_s = job
    seen = []
    monkeypatch.setattr(time, "monotonic", lambda: 100.0 * len(seen))
    result = search(plan, replace(options, time_limit_s=10, **more), progress=seen.append)
    check_early_end(result, "time limit", optimum_s)
    assert [progress.best_s < math.inf for progress in seen].count(True) == 1


def test_tpe_keeps_to_its_trials_and_states_a_true_gap(job):
    plan, options, optimum_s = job
    seen, options = [], replace(options, sampler="tpe", trials=14, gap=0.01)
    result = search(plan, options, progress=seen.append)
    assert len(seen) == 14 and result.plan.predicted.safe and not result.plan.objections
    assert optimum_s / ROUNDING <= step_s(result.plan) <= optimum_s * (1 + result.gap) * ROUNDING
    assert search(plan, options).plan == result.plan


def test_tpe_tries_only_layouts_of_the_space():
    """Many draws here have more stages than layers."""
    model = {"layers": 6, "hidden": 1024, "ffn_hidden": 4096, "heads": 8, "vocab": 32000}
    model["moe"] = {"experts": 128, "top_k": 2, "expert_ffn_hidden": 256}
    space = load_space({"cp": 1, "etp": 1, "micro_batch": 1, "recompute_modules": []}, {})
    plan, options = load_job(model, {"device": "a100", "gpus": 16}, space), Options(space, sampler="tpe", trials=40)
    legal = {layout.strategy(16) for layout in objective_of(plan, options, None).layouts}
    for tried in search(plan, options).candidates:
        assert tried.strategy.replace(layers_per_stage=None, recompute_layers=0) in legal
