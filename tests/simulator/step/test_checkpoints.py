"""Saving and resuming, against the bytes that Megatron's and FusedAdam's own state methods allocate."""

import pytest

import planner

GIB = 2**30
# So deep, and on so few tokens, that the state dwarfs all else.
MODEL = {"layers": 256, "hidden": 1024, "ffn_hidden": 8192, "heads": 8, "vocab": 1024}
PARAMETERS = 256 * (4 * 1024**2 + 3 * 1024 * 8192)
SHORT = {"device": "h200", "gpus": 4, "tp": 1, "zero": 1, "seq_len": 8, "global_batch": 4, "micro_batch": 1}


def predicted(**settings):
    return planner.estimate({"model": MODEL}, **SHORT | settings).predicted


@pytest.mark.parametrize(
    ("settings", "saving", "resuming"),
    [({}, 0, 8), ({"master_weights": "remainders"}, 0, 10), ({"optimizer_dtype": "bf16"}, 8, 22)],
)
def test_the_bytes_for_each_owned_parameter(settings, saving, resuming):
    result = predicted(**settings)
    [rank] = result.memory_by_rank
    owned_gib = PARAMETERS / 4 / GIB
    state_gib = rank.weights_gib + rank.gradients_gib + rank.optimizer_gib
    assert rank.allocated_gib - state_gib == pytest.approx(saving * owned_gib, abs=0.25)
    assert result.resume_needed_gib - rank.needed_gib == pytest.approx((resuming - saving) * owned_gib, rel=0.05)


def test_resuming_is_not_reported_where_a_step_needs_more():
    assert predicted(seq_len=8192).resume_needed_gib is None
    assert predicted(framework="deepspeed").resume_needed_gib is None


@pytest.mark.parametrize(("gpus", "fails"), [(4, True), (8, False)])
def test_the_estimate_and_the_export_say_when_a_plan_that_fits_cannot_resume(cli, gpus, fails):
    flags = ["llama3-8b", "--device", "h100", "--gpus", gpus, "--tp", 1, "--zero", 1, "--seq-len", 128]
    estimate = cli("estimate", *flags).out
    assert "fits with" in estimate
    assert ("Resuming" in estimate) == fails
    assert ("resuming from a checkpoint" in cli("export", *flags).err) == fails
