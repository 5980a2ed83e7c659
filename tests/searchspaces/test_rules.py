import json

import pytest

from planner import catalog
from planner.inputs.loading import complete, gather
from planner.scenarios import scenario_of
from searchspaces.rules import objections
from simulator.soundness import settle

MOE = "mixtral-8x7b"

WITHOUT_TP = {"fsdp", "transformers", "transformers-deepspeed"}


def objected(framework, model, **settings):
    defaults = {"framework": framework, "device": "h100", "gpus": 32, "seq_len": 4096, "global_batch": 128}
    plan = complete(gather(model, defaults | settings))
    scenario = scenario_of(plan)
    return "; ".join(objections(scenario, settle(scenario, plan.chosen)))


@pytest.mark.parametrize("framework", sorted(set(catalog.names("frameworks")) - WITHOUT_TP))
def test_tp_8_names_the_28_heads_of_qwen(framework):
    assert "tp 8 does not divide the 28 heads" in objected(framework, "qwen2.5-7b", tp=8)


def test_tp_above_the_kv_heads():
    assert objected("megatron", "llama3-8b", tp=16) == ""
    assert "8 KV heads" in objected("torchtitan", "llama3-8b", tp=16, zero=3)


@pytest.mark.parametrize(
    ("framework", "model", "legal", "change", "reason"),
    [
        ("megatron", "llama3-8b", {"zero": 3}, {"pp": 2}, "without a pipeline"),
        ("megatron", "llama3-8b", {"zero": 3}, {"overlap_dp": False}, "always has overlap_dp"),
        ("megatron", "llama3-8b", {"pp": 4, "global_batch": 48}, {"vpp": 2}, "pp 4 to divide the 6 micro-batches"),
        ("megatron", "llama3-8b", {"tp": 1}, {"vpp": 2}, "pp of 2 or more"),
        ("megatron", "llama3-8b", {"tp": 2, "activation_offload": True}, {"pp": 2}, "offload excludes"),
        (
            "megatron",
            "llama3-8b",
            {"tp": 2, "activation_offload": True},
            {"recompute_modules": "mlp"},
            "offload excludes",
        ),
        ("megatron", "llama3-8b", {"zero": 1, "optimizer_offload": True}, {"zero": 0}, "zero 1 or more"),
        ("megatron", "llama3-8b", {"recompute_layers": 2}, {"cuda_graphs": True}, "CUDA graphs"),
        (
            "megatron",
            "llama3-8b",
            {"recompute_layers": 2},
            {"recompute_modules": "mlp"},
            "both whole layers and modules",
        ),
        ("megatron", "llama2-7b", {"tp": 32}, {"precision": "fp8"}, "multiples of 16"),
        ("megatron", "gpt-oss-20b", {"cp": 2, "cp_mode": "a2a"}, {"cp_mode": "all_gather"}, "sinks"),
        ("megatron", "gemma2-9b", {"cp": 2, "cp_mode": "all_gather"}, {"cp_mode": "ring"}, "sliding window"),
        ("megatron", "deepseek-v3", {"cp": 2, "cp_mode": "a2a"}, {"seq_len": 4098}, "2 x cp 2"),
        ("megatron", "qwen3-next-80b-a3b", {"cp": 16}, {"cp": 32}, "linear-attention key heads"),
        ("megatron", MOE, {"ep": 8, "zero_group": 8}, {"zero_group": 4}, "does not divide zero_group 4"),
        ("megatron", MOE, {"ep": 8, "overlap_ep": True, "recompute_layers": 2}, {"pp": 2}, "vpp above 1"),
        ("megatron", MOE, {"ep": 8, "overlap_ep": True, "zero": 3}, {"cuda_graphs": True}, "FSDP excludes CUDA graphs"),
        ("megatron", MOE, {"ep": 8, "recompute_modules": "moe"}, {"overlap_ep": True}, "module moe"),
        ("megatron", MOE, {"ep": 1, "moe_dispatcher": "hybridep"}, {"moe_dispatcher": "deepep"}, "ep or etp above 1"),
        ("megatron", MOE, {"tp": 2}, {"sequence_parallel": False}, "needs sequence parallelism"),
        ("torchtitan", MOE, {"zero": 3, "tp": 2, "ep": 2}, {"ep": 1}, "at least tp 2"),
        (
            "torchtitan",
            "llama3-8b",
            {"zero": 3, "cp": 4, "cp_mode": "a2a"},
            {"zero_group": 2},
            "must divide zero_group",
        ),
        ("torchtitan", "llama3-8b", {"zero": 3, "pp": 8}, {"global_batch": 16}, "needs 8 micro-batches"),
        (
            "torchtitan",
            "llama3-8b",
            {"zero": 3, "recompute_layers": "all"},
            {"recompute_layers": 3},
            "all layers or none",
        ),
        ("deepspeed", "llama3-8b", {"zero": 0, "grad_dtype": "bf16"}, {"grad_dtype": "fp32"}, "fp32 gradients"),
        (
            "mindformers",
            "llama3-8b",
            {"pp": 4, "layers_per_stage": "0,16,16,0"},
            {"layers_per_stage": "16,0,16,0"},
            "first and last",
        ),
        ("mindformers", "deepseek-v3", {"recompute_modules": "mlp,moe"}, {"recompute_modules": "moe"}, "together"),
        (
            "mindspeed",
            "llama3-8b",
            {"pp": 2, "recompute_layers": 2, "recompute_modules": "layernorm"},
            {"recompute_layers": "2,1"},
            "one count",
        ),
    ],
)
def test_one_change_makes_a_legal_strategy_illegal(framework, model, legal, change, reason):
    assert objected(framework, model, **legal) == ""
    assert reason in objected(framework, model, **legal | change)


@pytest.mark.parametrize("source", ["dgxc", "megatron-bridge", "moe-modelzoo"])
def test_recipes_that_really_ran_raise_no_objection(shared, source):
    for run in map(json.loads, (shared / "measured" / f"{source}.jsonl").read_text().splitlines()):
        plan = complete(gather(run, {}))
        scenario = scenario_of(plan)
        assert objections(scenario, settle(scenario, plan.chosen)) == [], run["id"]
