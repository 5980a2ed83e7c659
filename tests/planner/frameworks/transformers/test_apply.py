"""tests/heavy/test_fine_tuning_parsers.py gives the same edited files to the tools' own parsers."""

import json
import shutil
from pathlib import Path

import pytest

import planner
from planner.frameworks.apply import apply

CONFIGS = Path(__file__).parent / "configs"
GIVEN = {
    "factory.yaml": {"gpus": 16},
    "axolotl.yaml": {"gpus": 16},
    "accelerate.yaml": {"model": "qwen3-8b", "seq_len": 4096, "global_batch": 64},
}
LIGER = {"fused_kernels": True, "fused_cross_entropy": True, "loss_kernel": "linear"}
OFFLOAD = {"optimizer_offload": True, "weight_offload": True}
FP32_STATE = {"master_weights": "fp32", "grad_dtype": "fp32", "optimizer_dtype": "fp32"}
FSDP = {"framework": "transformers", "zero": 3, "overlap_dp": True, "sync_each_batch": True, **FP32_STATE}
DDP = {"framework": "transformers", "zero": 0, "overlap_dp": True, **FP32_STATE}
ZERO = {"framework": "transformers-deepspeed", "zero": 2, **FP32_STATE, "grad_dtype": "bf16"}
QLORA = {"lora_rank": 16, "base_weights": "nf4", "lora_targets": ("q", "v")}
CASES = [
    ("factory.yaml", {"micro_batch": 1, "recompute_layers": 0, **LIGER}),
    ("factory.yaml", {"zero": 3, **OFFLOAD}),
    ("factory.yaml", FSDP),
    ("factory.yaml", FSDP | {"zero_group": 8}),
    ("factory.yaml", DDP | QLORA),
    ("axolotl.yaml", {"micro_batch": 4, "recompute_layers": 0, **LIGER}),
    ("axolotl.yaml", {"zero": 3, "sync_each_batch": True}),
    ("axolotl.yaml", FSDP | {"zero": 2, "optimizer": "adam8bit"}),
    ("axolotl.yaml", FSDP | {"zero_group": 8, **OFFLOAD}),
    ("axolotl.yaml", FSDP | QLORA),
    ("axolotl.yaml", ZERO),
    ("accelerate.yaml", {"zero": 2, "recompute_layers": "all"}),
    ("accelerate.yaml", {"zero": 0}),
    ("accelerate.yaml", {"zero_group": 8, **OFFLOAD}),
    ("accelerate.yaml", ZERO | {"zero": 3}),
    ("trl.sh", {"zero": 2, "micro_batch": 1, "recompute_layers": 0, "sync_each_batch": True}),
    ("trl.sh", {"cp": 2, "dp": 8, "cp_mode": "all_gather", "fused_kernels": True}),
    ("trl.sh", {"zero": 0, **QLORA}),
    ("trl.sh", ZERO | {"zero": 3}),
    ("trainer.sh", {"zero": 2, "micro_batch": 1, "recompute_layers": 0, "sync_each_batch": True, **LIGER}),
    ("trainer.sh", {"zero_group": 4, "activation_offload": True}),
    ("trainer.sh", {"zero": 0}),
    ("trainer.sh", ZERO),
    ("swift.sh", {"zero": 2, "micro_batch": 2, "recompute_layers": 0, **LIGER}),
    ("swift.sh", {"zero": 2, "overlap_dp": True, "cp": 2, "dp": 4, "cp_mode": "a2a"}),
    ("swift.sh", OFFLOAD),
    ("swift.sh", FSDP),
    ("swift.sh", FSDP | {"zero": 2, "recompute_layers": 0}),
    ("swift.sh", DDP | QLORA),
]


def own_plan(path):
    return planner.load(path, device="h100", **GIVEN.get(path.name, {}))


def changed(plan, changes):
    sections = {
        name: record.replace(**{key: value for key, value in changes.items() if key in type(record).model_fields})
        for name, record in (("job", plan.job), ("strategy", plan.strategy))
    }
    framework = changes.get("framework", plan.framework)
    return plan.replace(framework=framework, framework_version=None, **sections)


def edited(path, changes):
    """Edits the file in place, and returns the plan."""
    plan = changed(own_plan(path), changes)
    for written, text in apply(plan, path).files.items():
        written.write_text(text)
    return plan


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    return shutil.copytree(CONFIGS, tmp_path / "configs")


@pytest.mark.parametrize(("name", "changes"), CASES, ids=str)
def test_the_edited_file_is_the_plan(folder, name, changes):
    plan = edited(folder / name, changes)
    back = own_plan(folder / name)
    values = {"framework": back.framework, **dict(back.job), **dict(back.strategy)}
    if name == "accelerate.yaml":
        changes = {key: value for key, value in changes.items() if key not in FP32_STATE}
    assert {key: values[key] for key in changes} == changes
    assert (back.job.global_batch, back.job.master_weights) == (plan.job.global_batch, plan.job.master_weights)
    # Accelerate's own ZeRO config has no way to set the bucket.
    expected = [
        "is taken to load",
        *(["reduce_bucket_size"] if name in ("accelerate.yaml", "trl.sh") else []),
    ]
    assert [note for note in back.notes if not any(words in note for words in expected)] == []


@pytest.mark.parametrize("name", sorted({name for name, _ in CASES}))
def test_a_files_own_plan_changes_nothing(folder, name):
    assert apply(own_plan(folder / name), folder / name).changes == ()


def test_only_the_needed_lines_change(folder):
    before = (folder / "axolotl.yaml").read_text()
    edited(folder / "axolotl.yaml", {"micro_batch": 1})
    expected = before.replace("batch_size: 2  #", "batch_size: 1  #").replace("steps: 4", "steps: 8")
    assert (folder / "axolotl.yaml").read_text() == expected


def test_a_new_file_gets_its_own_copy_of_the_deepspeed_config(folder, cli):
    changed(own_plan(folder / "factory.yaml"), {"zero": 3}).save(folder / "plan.yaml")
    assert cli("apply", folder / "plan.yaml", folder / "factory.yaml", "-o", folder / "new.yaml").status == 0
    assert (folder / "zero.json").read_text() == (CONFIGS / "zero.json").read_text()
    assert json.loads((folder / "zero.new.json").read_text())["zero_optimization"]["stage"] == 3
    assert "deepspeed: zero.new.json  # shared with other jobs" in (folder / "new.yaml").read_text()


@pytest.mark.parametrize("name", ["factory.yaml", "axolotl.yaml", "trl.sh", "trainer.sh", "swift.sh"])
def test_a_searchs_winner_goes_into_the_file_that_it_was_found_for(folder, cli, name):
    flags = ["--device", "a100-sxm-40gb", *(["--gpus", "16"] if name in GIVEN else [])]
    found = cli("search", folder / name, *flags, "--alternatives", 0, "-o", folder / "plan.yaml", "--json").json()
    assert cli("apply", folder / "plan.yaml", folder / name, "--in-place").status == 0
    predicted = cli("estimate", folder / name, *flags, "--json").json()["predicted"]
    assert predicted["safe"]
    assert predicted["step_time_s"] == pytest.approx(found["plan"]["predicted"]["step_time_s"])


def test_what_accelerates_config_cannot_hold_is_left_to_the_user(folder):
    path = folder / "accelerate.yaml"
    applied = apply(changed(own_plan(path), {"zero": 2, "micro_batch": 2}), path)
    assert "fsdp_reshard_after_forward: false" in applied.text
    assert any("micro_batch 2" in warning for warning in applied.warnings)


def test_on_one_gpu_axolotl_keeps_fsdp_for_its_master_weights_and_otherwise_goes_without():
    job = {"framework": "transformers", "trainer": "axolotl", "device": "h100", "gpus": 1, "global_batch": 4}
    assert planner.search("llama3.2-1b", **job).plan.strategy.zero > 0
    assert planner.search("llama3.2-1b", **job, master_weights="none").plan.strategy.zero == 0


def test_a_value_that_the_caller_gives_and_the_plan_does_not_decide_stays(folder):
    script = folder / "trl.sh"
    script.write_text(script.read_text().replace("--max_length", '--attn_implementation "$1" --max_length'))
    settings = {"device": "h100", "attention": "flash", "attention_kernel": "flash2"}
    plan = changed(planner.load(script, **settings), {"micro_batch": 1})
    assert '--attn_implementation "$1"' in apply(plan, script).text


def test_a_change_to_adapters_is_named_as_a_change_of_the_training(tmp_path):
    path = tmp_path / "full.yaml"
    path.write_text("model_name_or_path: meta-llama/Llama-3.2-1B\nstage: sft\nfinetuning_type: full\nbf16: true\n")
    plan = planner.estimate(path, device="h100", gpus=8, lora_rank=16)
    assert any("changes what is trained: job.lora_rank from 0 to 16" in note for note in apply(plan, path).warnings)
