"""The keys of a job that a search turns, and what it says about them."""

import math

import pytest

import planner
from planner import catalog
from planner.optimize.problem import last_resorts, objective_of
from planner.optimize.result import Options
from planner.report.search import search_text
from searchspaces.knobs import KNOBS, job_settings
from simulator.spec import Job

EXPERTS = {"experts": 64, "top_k": 8, "expert_ffn_hidden": 768}
MOE = {"model": {"layers": 4, "hidden": 2048, "ffn_hidden": 6144, "heads": 16, "vocab": 32000, "moe": EXPERTS}}
ACROSS_NODES = {
    "device": "h100",
    "gpus": 32,
    "global_batch": 256,
    "ep": 32,
    "tp": 1,
    "cp": 1,
    "pp": 1,
    "micro_batch": 2,
}
TINY = {"model": {"layers": 12, "hidden": 512, "ffn_hidden": 2048, "heads": 8, "vocab": 8000}}
HOST_BOUND = {"device": "h100", "gpus": 2, "global_batch": 16, "seq_len": 512, "micro_batch": 1}
# Whatever else a knob set would change the arithmetic, or what is trained.
HARMLESS = {"moe_dispatcher", "cuda_graphs", "fused_cross_entropy", "loss_kernel", "fused_kernels", "sync_each_batch"}
HARMLESS |= {"activation_offload", "optimizer_offload", "weight_offload"}


def step_s(plan):
    return plan.predicted.step_time_s


def test_the_dispatcher_is_the_best_of_those_that_could_be_given():
    found = planner.search(MOE, **ACROSS_NODES, gap=0)
    given = {name: planner.search(MOE, **ACROSS_NODES, moe_dispatcher=name, gap=0) for name in ("alltoall", "deepep")}
    assert step_s(found.plan) <= step_s(given["deepep"].plan) * 1.00001 < step_s(given["alltoall"].plan)
    assert len(found.libraries) == 1 and f"needs {found.libraries[0]} installed" in search_text(found)
    assert found.without_libraries.job.moe_dispatcher == "alltoall"
    assert step_s(found.without_libraries) == pytest.approx(step_s(given["alltoall"].plan), rel=0.03)

    fixed = given["alltoall"]
    assert fixed.plan.job.moe_dispatcher == "alltoall" and not fixed.libraries
    (advice,) = (some for some in fixed.suggestions if "--moe-dispatcher" in some.flags)
    assert 0.01 < advice.gain <= step_s(fixed.plan) / step_s(found.plan) - 1 + 1e-3


def test_graphs_are_turned_on_where_the_host_is_the_limit_and_only_there():
    found = planner.search(TINY, **HOST_BOUND)
    assert found.plan.job.cuda_graphs and found.choices == ("CUDA graphs",)
    assert "--cuda-graph-impl" in planner.export(found.plan).text
    assert not planner.search("llama3-8b", device="a100", gpus=8, global_batch=8, tp=1, pp=1).plan.job.cuda_graphs


def test_a_saved_plan_and_a_launch_script_fix_the_keys_that_they_state(tmp_path):
    stated = planner.search(TINY, **HOST_BOUND, cuda_graphs=False).plan
    stated.save(tmp_path / "plan.yaml")
    (tmp_path / "train.sh").write_text(planner.export(stated, "torchrun").text)
    for name in ("plan.yaml", "train.sh"):
        again = planner.search(tmp_path / name, **HOST_BOUND)
        assert not again.plan.job.cuda_graphs
        assert "--cuda-graphs would make this layout" in search_text(again)


def test_fp8_is_suggested_and_never_chosen():
    found = planner.search("llama3-8b", device="h100", gpus=8, global_batch=8, tp=1, pp=1, alternatives=0)
    (advice,) = (some for some in found.suggestions if some.changes_numerics)
    assert found.plan.job.precision == "bf16" and advice.flags == "--precision fp8"
    assert step_s(found.plan) / step_s(planner.estimate(found.plan, precision="fp8")) - 1 <= advice.gain + 1e-3


def test_liger_is_one_switch_under_the_trainer():
    found = planner.search("llama3.2-1b", device="a100", gpus=2, global_batch=16, framework="transformers")
    job = found.plan.job
    assert (job.fused_kernels, job.fused_cross_entropy, job.loss_kernel) == (True, True, "linear")
    assert found.libraries == ("liger-kernel",) and not found.without_libraries.job.fused_kernels


def test_the_optimizer_is_offloaded_only_where_nothing_else_fits():
    job = {"device": "a100", "global_batch": 8, "framework": "deepspeed"}
    assert planner.search("llama3-8b", gpus=1, **job).plan.job.optimizer_offload  # 8B x 16 bytes is 120 GiB
    assert not planner.search("llama3-8b", gpus=4, **job).plan.job.optimizer_offload
    with pytest.raises(planner.NothingFitsError, match="--optimizer-offload"):
        planner.search("llama3-8b", gpus=1, optimizer_offload=False, **job)


@pytest.mark.parametrize("framework", catalog.names("frameworks"))
def test_no_choice_changes_numerics(framework):
    plan = planner.load(MOE, device="h100", gpus=8, framework=framework)
    variants = objective_of(plan, Options(), None).layouts.variants.all
    for choices in (*variants, last_resorts(plan, None)):
        assert job_settings(choices).keys() <= HARMLESS
    assert all(key in Job.model_fields for knob in KNOBS for key in knob.keys)


def test_a_dispatcher_is_tried_only_on_a_device_and_a_network_that_have_it():
    def dispatchers(**settings):
        variants = objective_of(planner.load(MOE, gpus=32, **settings), Options(), None).layouts.variants.all
        return {job_settings(choices).get("moe_dispatcher", "alltoall") for choices in variants}

    assert dispatchers(device="h100") == {"alltoall", "deepep", "hybridep"}
    assert dispatchers(device="l40s") == dispatchers(device="h100", network="tcp") == {"alltoall"}
    assert "hybridep" not in dispatchers(device="mi300x")


def test_short_sequences_get_a_micro_batch_above_32():
    found = planner.search("gpt2", device="b200", gpus=8, seq_len=512, cuda_graphs=False, alternatives=0)
    capped = planner.search("gpt2", device="b200", gpus=8, seq_len=512, cuda_graphs=False, micro_batch=32, gap=0)
    assert found.plan.strategy.micro_batch > 32 and step_s(found.plan) < step_s(capped.plan) < math.inf


def test_the_gap_covers_what_graphs_gain_outside_the_layers():
    """A graph of the whole step also shortens the step's own overhead."""
    job = {"device": "h100", "gpus": 16, "global_batch": 128, "micro_batch": 8, "cuda_graph_scope": "step", "cp": 1}
    found = planner.search("llama3.2-1b", **job, alternatives=0)
    graphed = planner.search("llama3.2-1b", **job, alternatives=0, cuda_graphs=True, gap=0)
    assert step_s(found.plan) <= (1 + found.gap + 2e-5) * step_s(graphed.plan)


def test_a_tip_says_what_the_inputs_offload_costs_if_the_plan_is_safe_without_it():
    job = {"framework": "transformers-deepspeed", "device": "a100", "seq_len": 1024, "global_batch": 8, "cp": 1}
    found = planner.search("llama3.2-1b", **job, gpus=2, optimizer_offload=True, alternatives=0)
    tip = next(some for some in found.suggestions if some.flags == "--no-optimizer-offload")
    free = planner.search("llama3.2-1b", **job, gpus=2, optimizer_offload=False, alternatives=0, gap=0)
    assert 0.01 < tip.gain <= step_s(found.plan) / step_s(free.plan) - 1 + 1e-3
    assert "With --no-optimizer-offload, a search finds" in search_text(found)
    job |= {"gpus": 4, "objective": "dpo", "seq_len": 2048, "global_batch": 128}
    resharded = planner.search("qwen2.5-7b", **job, optimizer_offload=True, alternatives=0)
    assert any(some.flags == "--no-optimizer-offload" for some in resharded.suggestions)
    job |= {"gpus": 1, "objective": "sft", "global_batch": 8}
    needed = planner.search("llama3-8b", **job, optimizer_offload=True, alternatives=0)
    assert not any("offload" in some.flags for some in needed.suggestions)


def test_a_router_that_must_stay_in_16_bits_gets_no_fused_dispatcher():
    job = {"device": "h100", "gpus": 32, "ep": 32, "tp": 1, "cp": 1, "alternatives": 0}
    assert planner.search("qwen3-30b-a3b", **job).plan.job.moe_dispatcher != "alltoall"
    fixed = ["qwen3-30b-a3b", {"model": {"numerics": {"router_fp32": False}}}]
    assert planner.search(fixed, **job).plan.job.moe_dispatcher == "alltoall"
