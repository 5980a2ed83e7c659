import json

import pytest

from planner import catalog
from planner.inputs.loading import complete, gather
from planner.scenarios import scenario_of
from searchspaces.rules import job_objections, objections, without_idle_overlaps
from simulator.soundness import checked_strategy

MOE = "mixtral-8x7b"
TP_OVERLAP = {"tp": 2, "overlap_tp": True}
MXFP8 = {"device": "b200", "precision": "fp8", "fp8_recipe": "mxfp8"}
EP_OVERLAP = {"ep": 8, "overlap_ep": True}
OLD_TITAN = {"zero": 3, "framework_version": "0.2.2"}
TITAN = {"zero": 3}
NVFP4 = {"device": "b200", "precision": "nvfp4"}
PURE_OLD_TITAN = OLD_TITAN | {"master_weights": "none"}
STEP_GRAPH = {"cuda_graphs": True, "cuda_graph_scope": "step"}

WITHOUT_TP = {"fsdp", "transformers", "transformers-deepspeed"}


def objected(framework, model, **settings):
    defaults = {"framework": framework, "device": "h100", "gpus": 32, "seq_len": 4096, "global_batch": 128, "tp": 1}
    plan = complete(gather(model, defaults | settings))
    scenario = scenario_of(plan)
    return "; ".join(objections(scenario, checked_strategy(scenario, plan.chosen)))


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
        ("megatron", "qwen3-next-80b-a3b", MXFP8 | {"tp": 2}, {"tp": 4}, "leaves 3088 of linear attention's input"),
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
        ("megatron", "llama3-8b", TP_OVERLAP | {"precision": "fp8"}, {"fp8_recipe": "blockwise"}, "blockwise"),
        ("megatron", "llama3-8b", TP_OVERLAP | MXFP8, {"seq_len": 4096 + 128}, "multiple of 128 tokens"),
        ("megatron", "qwen2.5-72b", MXFP8 | {"tp": 4}, {"tp": 8}, "multiples of 32, and tp 8 leaves 3696"),
        ("megatron", "llama3-8b", {"precision": "fp8", "fp8_recipe": "blockwise"}, {"device": "l40s"}, "Hopper"),
        ("megatron", "llama3-8b", {"precision": "nvfp4", "device": "b200"}, {"device": "h100"}, "Blackwell"),
        ("megatron", "deepseek-v3", {"tp": 2}, {"overlap_tp": True}, "latent attention turns overlap_tp off"),
        ("megatron", "nemotron-h-56b", {"tp": 8}, {"activation_offload": True}, "ignores activation offload"),
        ("megatron", MOE, {"ep": 8, "moe_dispatcher": "hybridep"}, {"device": "mi300x"}, "does not run on mi300x"),
        ("megatron", MOE, {"ep": 8, "moe_dispatcher": "deepep"}, {"device": "l40s"}, "does not run on l40s"),
        ("megatron", MOE, {"ep": 8, "cuda_graphs": True}, {"cuda_graph_scope": "step"}, "hybridep"),
        ("megatron", "llama3-8b", STEP_GRAPH | {"recompute_layers": 2}, {"cuda_graph_scope": "layers"}, "CUDA graphs"),
        ("megatron", "llama3-8b", {"cuda_graphs": True}, {"zero": 3}, "puts hooks on the layers"),
        ("megatron", "llama3-8b", {"cuda_graphs": True}, {"precision": "fp16"}, "captured on bf16 inputs"),
        ("megatron", "gpt-oss-20b", {"ep": 8}, {"cuda_graphs": True}, "without YaRN"),
        ("megatron", MOE, {"ep": 8, "overlap_ep": True}, {"activation_offload": True}, "bypasses activation offload"),
        ("megatron", MOE, EP_OVERLAP | {"recompute_layers": 2}, {"zero": 3}, "excludes recomputing whole layers"),
        ("megatron", MOE, EP_OVERLAP | {"zero": 3}, {"fsdp_double_buffer": True}, "double buffer"),
        ("megatron", "deepseek-v3", EP_OVERLAP, {"document_tokens": 1024}, "excludes masking by document"),
        ("megatron", "llama3-8b", {"optimizer": "muon"}, {"zero_group": 4}, "excludes a smaller zero_group"),
        ("megatron", "llama3-8b", {"optimizer": "muon"}, {"zero": 3}, "excludes Megatron FSDP"),
        ("megatron", MOE, {"ep": 8, "overlap_ep": True, "recompute_layers": 2}, {"framework_version": "0.19"}, "0.19"),
        ("deepspeed", "llama3-8b", {"zero": 1}, {"overlap_dp": True}, "has no overlap_dp"),
        ("mindspeed", "deepseek-v3", {"pp": 8}, {"pp": 16}, "3 leading dense layers"),
        ("mindspeed", "deepseek-v3", {"pp": 2, "layers_per_stage": "3,58"}, {"layers_per_stage": "2,59"}, "hold 3"),
        ("torchtitan", "qwen3-8b", {"zero": 3, "pp": 2}, {"framework_version": "0.2.2"}, "no pipeline for Qwen3"),
        ("torchtitan", "qwen3-30b-a3b", OLD_TITAN | {"ep": 8}, {"moe_dispatcher": "deepep"}, "ignores deepep"),
        ("torchtitan", "gpt-oss-20b", OLD_TITAN | {"ep": 8}, {"moe_dispatcher": "deepep"}, "ignores deepep"),
        ("torchtitan", "gpt-oss-20b", OLD_TITAN, {"compile": True}, "does not compile"),
        ("torchtitan", "deepseek-v2-lite", OLD_TITAN | {"ep": 8, "moe_dispatcher": "deepep"}, {"ep": 1}, "above 1"),
        ("torchtitan", "llama3-8b", OLD_TITAN | {"tp": 8}, {"gpus": 8}, "would train in fp32"),
        ("torchtitan", "llama3-8b", OLD_TITAN | {"pp": 4}, {"zero_group": 1}, "would train in fp32"),
        ("torchtitan", "llama3-8b", OLD_TITAN | {"optimizer_offload": True}, {"gpus": 1}, "offloading needs two"),
        ("torchtitan", "llama3-8b", OLD_TITAN | {"zero_group": 1}, {"optimizer_offload": True}, "offloading needs"),
        ("torchtitan", "llama3-8b", PURE_OLD_TITAN | {"tp": 8, "gpus": 8, "zero_group": 1}, {"gpus": 16}, "DDP"),
        ("torchtitan", "llama3-8b", PURE_OLD_TITAN | {"pp": 2}, {"zero_group": 1}, "DDP"),
        ("torchtitan", "deepseek-v2-lite", PURE_OLD_TITAN | {"tp": 8, "ep": 8}, {"gpus": 8}, "EP needs FSDP"),
        ("torchtitan", "deepseek-v2-lite", OLD_TITAN | {"pp": 2}, {"precision": "fp8"}, "no PP or CP for experts"),
        ("torchtitan", MOE, OLD_TITAN | MXFP8 | {"cp": 2, "cp_mode": "all_gather"}, {"fp8_recipe": "tensorwise"}, "CP"),
        ("torchtitan", "llama3-8b", OLD_TITAN | MXFP8 | {"tp": 2}, {"compile": True}, "does not compile mxfp8"),
        ("torchtitan", "gpt-oss-20b", TITAN | {"cp": 2, "cp_mode": "all_gather"}, {"cp_mode": "a2a"}, "sinks"),
        ("torchtitan", "gpt-oss-20b", TITAN | MXFP8, NVFP4, "multiples of 128, and the model has 2880"),
        ("torchtitan", "deepseek-v2-lite", TITAN | MXFP8, NVFP4, "the model has 10944"),
        ("torchtitan", "qwen2.5-14b", TITAN | NVFP4 | {"tp": 4}, {"tp": 8}, "tp 8 leaves 1728"),
        ("torchtitan", "deepseek-v2-lite", TITAN | MXFP8 | {"tp": 2, "ep": 4}, {"tp": 4}, "32, and tp 4 leaves 2736"),
        ("torchtitan", "llama3-8b", TITAN | NVFP4, {"seq_len": 4000}, "multiple of 128 tokens"),
        ("torchtitan", "llama3-8b", TITAN | TP_OVERLAP, MXFP8, "ignores overlap_tp"),
        ("torchtitan", "llama3-8b", TITAN | TP_OVERLAP, NVFP4, "ignores overlap_tp"),
        ("torchtitan", "llama3-8b", TITAN | {"cuda_graphs": True}, {"device": "mi300x"}, "ignores CUDA graphs"),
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
        assert objections(scenario, checked_strategy(scenario, plan.chosen)) == [], run["id"]


@pytest.mark.parametrize(("device", "kept"), [("h100", False), ("b200", True)])
def test_tp_overlap_is_idle_under_fsdp_before_blackwell(device, kept):
    plan = complete(gather("llama3-8b", TP_OVERLAP | {"device": device, "gpus": 8, "zero": 3}))
    scenario = scenario_of(plan)
    assert without_idle_overlaps(scenario, plan.chosen).overlap_tp == kept
    assert without_idle_overlaps(scenario, plan.chosen, {"overlap_tp"}).overlap_tp


def test_a_job_is_judged_without_a_strategy():
    plan = complete(gather(MOE, {"device": "mi300x", "gpus": 8, "moe_dispatcher": "hybridep"}))
    assert job_objections(scenario_of(plan)) == ["the hybridep dispatcher does not run on mi300x"]
