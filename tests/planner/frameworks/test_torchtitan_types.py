"""The types in which torchtitan keeps its tensors, in the estimate and in the export, and its LoRA targets."""

import ast
import re

import pytest

import planner
from simulator.errors import InputError

GIB = 2**30
GPUS = 8
TOKENS = 4096
LAYERS = 32
PARAMETERS = 8_030_261_248  # of Llama 3 8B
# At rank 1, each matrix's inputs and outputs: wqkv, wo, w13 and w2.
ADAPTERS = LAYERS * ((4096 + 6144) + (4096 + 4096) + (4096 + 2 * 14336) + (14336 + 4096))
JOB = {"framework": "torchtitan", "framework_version": "0.4.0", "device": "b200", "gpus": GPUS, "zero": 3}
JOB |= {"seq_len": TOKENS, "global_batch": 32}
PURE_BF16 = {"master_weights": "none", "grad_dtype": "bf16", "optimizer_dtype": "bf16"}
OLD = {"framework_version": "0.2.2"}


def predicted(**settings):
    return planner.estimate("llama3-8b", **JOB | settings).predicted


def exported(model="llama3-8b", **settings):
    return planner.export(model, **JOB | settings)


@pytest.mark.parametrize(("settings", "width"), [({}, 4), (PURE_BF16, 2)])
def test_frozen_weights_have_the_type_of_the_adapters(settings, width):
    rank = predicted(lora_rank=16, **settings).memory_by_rank[0]
    assert GIB * rank.weights_gib == pytest.approx(width * (PARAMETERS + 16 * ADAPTERS) / GPUS, rel=1e-3)


@pytest.mark.parametrize(("release", "width"), [({}, 2), (OLD, 4)])
def test_in_pure_bf16_only_0_2_2_accumulates_in_fp32(release, width):
    """A pipeline keeps its gradients whole until the last micro-batch."""
    ranks = predicted(pp=2, **PURE_BF16, **release).memory_by_rank
    assert GIB * sum(rank.gradients_gib for rank in ranks) == pytest.approx(width * PARAMETERS, rel=1e-3)


def test_bf16_gradients_are_asked_of_the_release_that_has_them():
    assert 'mixed_precision_reduce="bfloat16"' in exported(**PURE_BF16).text
    assert "mixed_precision_reduce" not in exported(master_weights="none").text
    assert "mixed_precision_reduce" not in exported(**PURE_BF16, **OLD).text


def test_mxfp8_saves_the_activations_of_bf16():
    mxfp8 = predicted(precision="fp8", fp8_recipe="mxfp8").memory_by_rank[0]
    assert mxfp8.activations_gib == pytest.approx(predicted().memory_by_rank[0].activations_gib)


ATTENTION = ["qkv_linear.wqkv", "attention.wo"]
MLP = ["feed_forward.w13", "feed_forward.w2"]
SHARED = ["shared_experts.w13", "shared_experts.w2"]


@pytest.mark.parametrize(
    ("model", "targets", "modules"),
    [
        ("llama3.2-1b", None, ATTENTION + MLP),
        ("qwen3-30b-a3b", None, ATTENTION),
        ("deepseek-v3", None, ["attention.wq_b", "inner_attention.wkv_b", "attention.wo", *MLP, *SHARED]),
        ("deepseek-v2-lite", "down", ["feed_forward.w2", "shared_experts.w2"]),
    ],
)
def test_a_recipe_lists_its_lora_targets(model, targets, modules):
    recipe = exported(model, lora_rank=16, lora_targets=targets).text
    assert ast.literal_eval(re.search(r"target_modules=(\[.*\])", recipe)[1]) == modules


def test_targets_that_only_routed_experts_have_are_refused():
    with pytest.raises(InputError, match="routed experts get no adapters"):
        exported("qwen3-30b-a3b", lora_rank=16, lora_targets="gate,up,down")


def test_nvfp4_leaves_out_the_latent_projection_of_576_outputs():
    recipe = exported("deepseek-v3", precision="nvfp4", ep=8).text
    parts = ast.literal_eval(re.search(r"fqns=(\[.*\])", recipe)[1])
    paths = {name: f"layers.0.attention.{name}" for name in ("wq_a", "wq_b", "wkv_a", "inner_attention.wkv_b", "wo")}
    assert [name for name, path in paths.items() if not any(part in path for part in parts)] == ["wkv_a"]
