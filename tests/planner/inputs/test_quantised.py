"""transformers loads a checkpoint as its config's quantization_config says."""

import json

import pytest

import planner
from planner.frameworks.apply import apply

SHAPE = {"model_type": "llama", "hidden_size": 512, "intermediate_size": 2048, "num_attention_heads": 8}
SHAPE |= {"num_hidden_layers": 2, "vocab_size": 8000}
NF4 = {"quant_method": "bitsandbytes", "load_in_4bit": True, "load_in_8bit": False}
INT8 = {"quant_method": "bitsandbytes", "load_in_4bit": False, "load_in_8bit": True}


@pytest.fixture
def script(tmp_path):
    def write(quantisation, flags="--use_peft"):
        (tmp_path / "stored").mkdir()
        (tmp_path / "stored/config.json").write_text(json.dumps(SHAPE | {"quantization_config": quantisation}))
        path = tmp_path / "train.sh"
        path.write_text(f"trl sft --model_name_or_path ./stored --num_processes 1 {flags}\n")
        return path

    return write


@pytest.mark.parametrize(("quantisation", "expected"), [(NF4, "nf4"), (INT8, "int8"), (None, "fp32")])
def test_adapters_train_on_the_weights_as_they_are_stored(script, quantisation, expected):
    plan = planner.load(script(quantisation), device="a100")
    assert plan.job.base_weights == expected
    assert not plan.doubts


@pytest.mark.parametrize(("quantisation", "flags"), [(NF4, ""), ({"quant_method": "awq"}, "--use_peft")])
def test_any_other_case_is_a_warning_and_a_doubt(script, quantisation, flags):
    plan = planner.load(script(quantisation, flags), device="a100")
    assert plan.doubts == ("quantization_config",)
    assert any("quantization_config" in note for note in plan.notes)


def test_the_type_follows_the_model_that_is_used_and_yields_to_a_flag(script):
    path = script(NF4)
    folder = path.parent / "stored"
    assert planner.load(path, device="a100", base_weights="int8").job.base_weights == "int8"
    assert planner.load(path, device="a100", model="llama3-8b").job.base_weights == "fp32"
    job = {"device": "a100", "framework": "transformers", "lora_rank": 8}
    assert planner.load(folder, **job).job.base_weights == "nf4"
    assert planner.load("llama3-8b", model=folder, **job).job.base_weights == "nf4"
    assert not planner.load(folder, device="a100", framework="megatron").doubts


def test_applying_a_files_own_plan_changes_nothing_and_repeats_its_doubts(script):
    path = script(NF4, "--use_peft --lora_modules_to_save lm_head")
    applied = apply(planner.estimate(path, device="a100"), path)
    assert not applied.diff
    assert any("in doubt: --lora_modules_to_save" in warning for warning in applied.warnings)
