"""Offloading must fit in the host's memory, where the cluster gives it."""

import pytest

import planner
from planner.evidence.calibrating import calibrate

JOB = {"framework": "transformers-deepspeed", "device": "a100", "gpus": 8, "seq_len": 4096, "global_batch": 64}
# Adam's fp32 weights and two moments alone take 12 bytes of each of 72.7 billion parameters: 812 GiB.
SMALL_HOST = JOB | {"host_memory_gib": 512}
OFFLOADED = {"optimizer_offload": True, "weight_offload": True}


def test_a_plan_that_overfills_the_host_is_not_safe_and_its_export_says_so():
    plan = planner.estimate("qwen2.5-72b", **SMALL_HOST, **OFFLOADED, zero=3, recompute_layers="all")
    assert plan.predicted.fits and not plan.predicted.safe
    assert any("does not fit in a node's memory" in line for line in planner.export(plan, plan.framework).warnings)


def test_it_fails_the_fit_flag(cli):
    flags = ["--device", "h100", "--gpus", 8, "--zero", 1, "--optimizer-offload", "--fit", "--host-memory-gib"]
    assert cli("estimate", "llama3-8b", *flags, 1000).status == 0
    done = cli("estimate", "llama3-8b", *flags, 50)
    assert done.status == 1 and "to a host that has 50" in done.out


def test_no_advice_leads_to_such_a_plan():
    with pytest.raises(planner.NothingFitsError) as refusal:
        planner.search("qwen2.5-72b", **SMALL_HOST)
    assert "On these GPUs it fits with" not in str(refusal.value)


@pytest.mark.parametrize("framework", ["transformers-deepspeed", "megatron"])
def test_a_search_that_must_offload_names_the_host(framework):
    with pytest.raises(planner.NothingFitsError, match=r"^nothing fits.*to a host that has 512"):
        planner.search("qwen2.5-72b", **SMALL_HOST | {"framework": framework}, optimizer_offload=True)


def test_offloaded_activations_are_cut_down_to_the_host():
    job = JOB | {"framework": "transformers", "activation_offload": True}
    roomy = planner.search("llama3-8b", **job).plan.predicted
    tight = planner.search("llama3-8b", **job, host_memory_gib=0.9 * roomy.host_memory_gib).plan.predicted
    assert tight.host_fits and tight.safe


def test_an_even_split_is_found_where_the_fastest_one_overfills_the_host():
    job = {"device": "h100", "gpus": 8, "seq_len": 4096, "global_batch": 256, "optimizer_offload": True}
    job |= {"pp": 2, "vpp": 1, "tp": 1, "cp": 1, "micro_batch": 1, "zero": 1}
    fastest = planner.search("llama3-8b", **job).plan
    even = planner.estimate("llama3-8b", **job, layers_per_stage="16,16")
    host_gib = (fastest.predicted.host_memory_gib + even.predicted.host_memory_gib) / 2
    assert planner.search("llama3-8b", **job, host_memory_gib=host_gib).plan.strategy.layers_per_stage == (16, 16)


def test_a_run_on_a_larger_host_does_not_vouch_for_a_smaller():
    job = JOB | {"zero": 3, "optimizer_offload": True, "recompute_layers": "all"}
    run = planner.estimate("llama3-8b", **job, host_memory_gib=2000).replace(measured={"step_time_s": 9.0})
    calibration = calibrate([run], {}).calibration
    assert not planner.estimate("llama3-8b", **job, host_memory_gib=32, calibration=calibration).predicted.safe
