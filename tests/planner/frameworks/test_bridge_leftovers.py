"""A Megatron-Bridge recipe keeps each setting that the overrides lack. The values are from its source, at 0.8.0."""

import pytest
import yaml

import planner
from planner.inputs.loading import gather

MOE = "qwen3-30b-a3b"


def exported(model="llama3-8b", **settings):
    return planner.export(model, "megatron-bridge", **{"device": "h100", "gpus": 64, "tp": 1} | settings)


def read(tmp_path, **sections):
    path = tmp_path / "overrides.yaml"
    config = {"model": {"tensor_model_parallel_size": 1}, "train": {"global_batch_size": 8}}
    path.write_text(yaml.safe_dump(config | sections))
    return gather(path, {"device": "h100", "gpus": 8})


@pytest.mark.parametrize(
    ("model", "settings", "activation", "rotary"),
    [
        ("qwen3-32b", {}, True, True),
        ("qwen3-32b", {"fused_activation": False}, False, True),
        ("deepseek-v3", {}, True, True),
        ("gpt-oss-20b", {}, True, False),  # YaRN outside latent attention has no fused kernel
        ("nemotron-h-56b", {}, False, False),  # squared ReLU, and no positions
        ("gemma3-27b", {}, None, None),
    ],
)
def test_fusions_are_stated_where_the_model_is_known_to_allow_them(model, settings, activation, rotary):
    export = exported(model, **settings)
    for name, expected in {"bias_activation_fusion": activation, "apply_rope_fusion": rotary}.items():
        assert export.data["model"].get(name) is expected
        assert any(name in note for note in export.warnings) == (expected is None)


@pytest.mark.parametrize("has_mask", [True, False])
def test_the_loaders_mask_is_the_plans(has_mask):
    assert exported(dataloader_mask=has_mask).data["dataset"]["create_attention_mask"] is has_mask


def test_a_plain_plan_switches_off_what_recipes_are_tuned_with():
    data = exported(MOE, ep=8, zero=1, moe_dispatcher="alltoall").data
    off = "moe_router_padding_for_quantization moe_router_padding_for_fp8 fine_grained_activation_offloading "
    off += "moe_pad_expert_input_to_capacity moe_paged_stash init_model_with_meta_device"
    null = "moe_flex_dispatcher_backend moe_expert_capacity_factor microbatch_group_size_per_vp_stage"
    expected = dict.fromkeys(off.split(), False) | dict.fromkeys(null.split())
    assert {name: data["model"][name] for name in expected} == expected
    assert data["checkpoint"]["ckpt_format"] == "torch_dist"
    assert data["env_vars"]["CUDA_DEVICE_MAX_CONNECTIONS"] == "8"


def test_a_balanced_plan_keeps_the_recipes_capacity():
    assert "moe_expert_capacity_factor" not in exported(MOE, ep=8, moe_routing="balanced").data["model"]


@pytest.mark.parametrize(("recipe", "written"), [("tensorwise", None), ("delayed", False)])
def test_bf16_ends_stay_unless_refused_and_are_named(recipe, written):
    export = exported(precision="fp8", fp8_recipe=recipe)
    assert export.data["mixed_precision"].get("first_last_layers_bf16") is written
    assert any("first_last_layers_bf16" in note for note in export.warnings)


@pytest.mark.parametrize(
    ("sections", "has_mask"),
    [
        ({}, True),
        ({"dataset": {"skip_getting_attention_mask_from_dataset": True}}, True),
        ({"dataset": {"create_attention_mask": False}}, False),
        ({"dataset": {"_target_": "megatron.bridge.training.config.MockGPTDatasetConfig"}}, True),
        ({"dataset": {"_target_": "megatron.bridge.data.builders.GPTSFTDatasetConfig"}}, False),
        ({"peft": {"dim": 8}}, False),
    ],
)
def test_pretraining_data_is_read_as_building_a_mask(tmp_path, sections, has_mask):
    reading = read(tmp_path, **sections)
    assert reading.values["job"]["dataloader_mask"] is has_mask
    assert any("copy to the GPU" in note for note in reading.notes) == has_mask


@pytest.mark.parametrize(
    ("precision", "is_named"),
    [
        ("bf16_with_fp8_current_scaling_mixed", True),
        ("nemotron_3_super_bf16_with_nvfp4_mixed", True),
        ("bf16_with_mxfp8_mixed", False),
        ("bf16_mixed", False),
        ({"fp8": "hybrid"}, True),
        ({"fp8": "hybrid", "first_last_layers_bf16": True}, True),
        ({"fp8": "hybrid", "first_last_layers_bf16": False}, False),
    ],
)
def test_the_reader_says_that_bf16_ends_are_not_priced(tmp_path, precision, is_named):
    notes = read(tmp_path, mixed_precision=precision).notes
    assert sum("first_last_layers_bf16" in note for note in notes) == is_named
