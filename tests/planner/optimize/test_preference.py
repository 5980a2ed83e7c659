"""Within the gap, the plan that is surest; and what is said beside it."""

from dataclasses import replace

import pytest

import planner
from planner.optimize.fewer_gpus import rounder_counts
from planner.optimize.outlook import reversals
from planner.optimize.problem import objective_of
from planner.optimize.result import Options
from planner.questions.why import why
from planner.report.search import search_text
from searchspaces.space import Space

MODEL = {"layers": 47, "hidden": 4096, "ffn_hidden": 14336, "heads": 32, "kv_heads": 8, "vocab": 32000}


def step_s(plan):
    return plan.predicted.step_time_s


def test_a_split_is_near_even_if_that_is_as_fast():
    job = {"device": "a100", "gpus": 16, "tp": 1, "cp": 1, "pp": 4, "vpp": 1, "alternatives": 0}
    found = planner.search({"model": MODEL}, **job)
    assert sorted(found.plan.strategy.layers_per_stage) == [11, 12, 12, 12]
    assert step_s(found.plan) <= (1 + found.gap + 1e-5) * step_s(planner.search({"model": MODEL}, **job, gap=0).plan)
    assert found.gap <= 0.01


def test_a_tie_keeps_the_checkpoint_format():
    """With one large micro-batch a step, all ways of sharding hide their traffic about as well."""
    job = {"device": "a100", "gpus": 8, "seq_len": 16384, "global_batch": 8, "tp": 1, "cp": 1, "pp": 1}
    times_s = {zero: step_s(planner.search("llama3.2-1b", **job, zero=zero, gap=0).plan) for zero in (1, 2)}
    assert times_s[1] == pytest.approx(times_s[2], rel=0.005)
    assert planner.search("llama3.2-1b", **job).plan.strategy.zero == 1
    with_fsdp = planner.estimate("llama3.2-1b", **job, zero=2)
    assert planner.search(with_fsdp, tp=1, cp=1, pp=1).plan.strategy.zero == 2


def test_a_new_checkpoint_format_is_announced():
    found = planner.search("llama3.2-1b", device="a100", gpus=2, global_batch=2, zero=3, alternatives=0)
    assert found.changes_checkpoints and "fsdp_dtensor" in search_text(found)


def test_a_winner_that_leans_on_the_network_is_named_with_the_plan_that_would_beat_it():
    job = {"device": "h100", "gpus": 64, "global_batch": 128, "inter_node_gbit_per_gpu": 200}
    found = planner.search("llama3-70b", **job, tp=8, pp=8, vpp=1, alternatives=0)
    sharded = planner.estimate("llama3-70b", **job, zero=3)  # all its weights cross the network in every pass
    objective = objective_of(found.plan, Options(), None)
    assert not [some for some in reversals(objective, found.plan, [sharded]) if some.cause == "network"]
    (reversal,) = (some for some in reversals(objective, sharded, [found.plan]) if some.cause == "network")
    slow_s = [step_s(planner.estimate(plan, inter_node_gbit_per_gpu=100)) for plan in (sharded, found.plan)]
    assert 1 + reversal.gain == pytest.approx(slow_s[0] / slow_s[1], rel=0.03)
    turned = replace(found, plan=sharded, alternatives=(found.plan,), reversals=(reversal,))
    assert "On a network half as fast" in search_text(turned)


def test_a_limit_that_the_winner_touches_is_named():
    model = MODEL | {"layers": 2, "heads": 64, "kv_heads": 64}
    found = planner.search({"model": model}, device="h100", gpus=32, global_batch=1, cp=1, pp="1,2", alternatives=0)
    assert (found.plan.strategy.tp, found.limits_touched) == (16, {})  # tp 32 would leave no room for its pp 2
    mamba = {"heads": 64, "head_dim": 64, "state_dim": 128, "groups": 8}
    model = MODEL | {"layers": 48, "mamba": mamba, "layer_pattern": ["mamba", "mlp", "attention", "mlp"]}
    hybrid = planner.search({"model": model}, device="h100", gpus=4, global_batch=4, tp=1, cp=1, pp=4, alternatives=0)
    assert (hybrid.plan.strategy.vpp, hybrid.limits_touched) == (2, {"vpp": 3})
    assert "--vpp 3 goes further" in search_text(hybrid)


def test_an_awkward_count_is_told_to_leave_a_node_idle():
    job = {"device": "h100", "global_batch": 96, "alternatives": 0}
    found = planner.search("llama3-8b", gpus=104, **job)
    assert found.fewer_gpus.cluster.gpus == 96 and found.fewer_gpus.job.global_batch == 96
    assert step_s(planner.estimate(found.fewer_gpus)) <= step_s(found.plan)
    assert "leave 8 idle with --gpus 96" in search_text(found)
    assert rounder_counts(planner.load("llama3-8b", device="h100", gpus=96, global_batch=96)) == []


def test_offloading_unasked_must_gain_a_tenth():
    job = {"device": "a100", "gpus": 64, "global_batch": 256, "pp": 1, "cp": 1, "zero": 3, "alternatives": 0}
    found = planner.search("llama3-70b", **job)
    without, asked = (planner.search("llama3-70b", **job, activation_offload=on, gap=0).plan for on in (False, True))
    assert found.plan.job.activation_offload == (1.1 * step_s(asked) < step_s(without))
    assert "count as 10% slower, unless --activation-offload is given" in search_text(found)


def test_a_suggested_gain_leaves_out_the_winners_handicap():
    """Against this input FSDP counts as 5% slower, with fp8 as without."""
    layout = {"tp": 1, "pp": 1, "cp": 1, "micro_batch": 2, "recompute_layers": "all", "cuda_graphs": False}
    found = planner.search("llama3-70b", device="h100", gpus=32, global_batch=64, **layout)
    assert found.plan.strategy.zero >= 2
    (gain,) = (suggestion.gain for suggestion in found.suggestions if suggestion.changes_numerics)
    in_fp8 = planner.estimate(found.plan, precision="fp8")
    assert gain == pytest.approx(step_s(found.plan) / step_s(in_fp8) - 1, abs=0.005)


def test_why_puts_no_handicap_on_leaving_a_winners_fsdp():
    job = {"device": "h100", "gpus": 64, "global_batch": 512, "tp": 1, "cp": 1, "moe_dispatcher": "alltoall"}
    winner = planner.search("qwen3-30b-a3b", **job, zero=3, ep=1).plan
    options = Options(Space.parse({"tp": 1, "cp": 1}))
    anything, narrower = (why(winner, {"ep": "8", **more}, options) for more in ({}, {"zero": "1"}))
    assert step_s(anything.plan) <= 1.01 * step_s(narrower.plan)
