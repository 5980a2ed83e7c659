"""Settings that change memory or time, and that a plan has no key for. Defaults are from each tool's source."""

import json
import re

import pytest
import yaml

import planner
from planner.frameworks.apply import apply
from planner.frameworks.tracing import limits
from planner.frameworks.tracing.records import Event, Trace
from planner.trials import verify
from simulator.errors import InputError
from simulator.spec import GIB

# Llama 3.1 8B
PARAMETERS = 8_030_261_248
HIDDEN = 4096
VOCAB = 128_256
IN_LAYERS = PARAMETERS - 2 * VOCAB * HIDDEN
AUTO_BUCKET = HIDDEN**2

MODEL = "meta-llama/Llama-3.1-8B"
TRAINER = {"model_name_or_path": MODEL, "per_device_train_batch_size": 2, "max_length": 4096, "bf16": True}
FACTORY = {"model_name_or_path": MODEL, "finetuning_type": "lora", "bf16": True}
AXOLOTL = {"base_model": MODEL, "datasets": []}
SWIFT = {"model": MODEL, "tuner_type": "lora", "max_length": 512}
# transformers' documented config for stage 3, whose sizes LLaMA-Factory and ms-swift ship too.
STOCK = {
    "stage": 3,
    "sub_group_size": 1e9,
    "reduce_bucket_size": "auto",
    "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto",
    "stage3_max_live_parameters": 1e9,
    "stage3_max_reuse_distance": 1e9,
}
EXPORTED = {"device": "h100", "gpus": 8, "zero": 3}


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def call(*configs, **settings):
        paths = [tmp_path / f"given{index}.yaml" for index in range(len(configs))]
        for path, config in zip(paths, configs, strict=True):
            path.write_text(yaml.safe_dump(config))
        return planner.load(paths, **{"device": "h100", "gpus": 8} | settings)

    return call


def added_gib(plan):
    """Each doubt, with the figure in its warning."""
    figures = {}
    for doubt in plan.doubts or ():
        (note,) = [note for note in plan.notes if doubt in note]
        figures[doubt] = float(re.search(r"up to ([\d.]+) GiB", note)[1])
    return figures


def in_gib(added_bytes):
    return {name: round(size / GIB, 1) for name, size in added_bytes.items()}


def under_zero(sizes):
    return TRAINER | {"deepspeed": {"zero_optimization": {key: size for key, size in (STOCK | sizes).items() if size}}}


@pytest.mark.parametrize(
    ("sizes", "added_bytes"),
    [
        ({}, {}),
        ({"stage3_max_live_parameters": 1e8, "stage3_max_reuse_distance": 2e9, "allgather_bucket_size": 5e9}, {}),
        ({"reduce_bucket_size": 5e7}, {}),
        ({"reduce_bucket_size": "1e9"}, {"reduce_bucket_size": 2 * 2 * (1e9 - AUTO_BUCKET)}),
        ({"reduce_bucket_size": None}, {"reduce_bucket_size": 2 * 2 * (5e8 - AUTO_BUCKET)}),
        (
            {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 5e8},
            {"reduce_bucket_size": 3 * 2 * (5e8 - AUTO_BUCKET)},
        ),
        ({"stage": 2, "stage3_max_live_parameters": 1e10}, {}),
        ({"stage": 2, "overlap_comm": False, "reduce_bucket_size": 2e8}, {}),  # ms-swift's zero2
        ({"stage": 0, "reduce_bucket_size": 1e9}, {}),
        ({"stage3_max_live_parameters": 3e9}, {"stage3_max_live_parameters": 2 * 2e9}),
        ({"stage3_max_live_parameters": None, "max_live_parameters": 3e9}, {"max_live_parameters": 2 * 2e9}),
        ({"stage3_max_reuse_distance": 1e10}, {"stage3_max_reuse_distance": 2 * 4e9}),
        ({"stage3_max_reuse_distance": 1e12}, {"stage3_max_reuse_distance": 2 * (PARAMETERS - 1e9)}),
        ({"stage3_prefetch_bucket_size": 5e9}, {"stage3_prefetch_bucket_size": 2 * (1e9 - 5e7)}),
        ({"stage3_param_persistence_threshold": 1e6}, {}),
        # The keys' and the values' projections have 4.2e6 weights each.
        ({"stage3_param_persistence_threshold": 1e7}, {"stage3_param_persistence_threshold": 2 * 64 * 1024 * HIDDEN}),
        ({"stage3_param_persistence_threshold": 1e7, "stage3_model_persistence_threshold": 1e7}, {}),
        ({"sub_group_size": 1e12}, {}),  # a rank's shard is no larger than the default
    ],
    ids=str,
)
def test_zeros_sizes_are_doubts_where_they_add_memory(load, sizes, added_bytes):
    assert added_gib(load(under_zero(sizes))) == in_gib(added_bytes)


def test_a_sub_group_grows_up_to_a_ranks_shard(load):
    plan = load(under_zero({"sub_group_size": 1e12}), gpus=4)
    assert added_gib(plan) == in_gib({"sub_group_size": 6 * (PARAMETERS / 4 - 1e9)})


def test_the_figures_cover_what_the_engine_took(load):
    """In dry runs of DeepSpeed's engine, these sizes raised the allocated peak from 30.9 to 36.4 GiB."""
    sizes = {"reduce_bucket_size": 1e9, "stage3_prefetch_bucket_size": 1e9}
    sizes |= {"stage3_max_live_parameters": 3e9, "stage3_max_reuse_distance": 3e9}
    assert 5.5 < sum(added_gib(load(under_zero(sizes))).values()) < 2 * 5.5


def test_a_size_that_is_no_number_is_named(load):
    with pytest.raises(InputError, match="reduce_bucket_size: expected a number"):
        load(under_zero({"reduce_bucket_size": "big"}))


@pytest.mark.parametrize(("bucket", "added_bytes"), [(5e8, {}), (1e9, {"reduce_bucket_size": 2 * 2 * 5e8})])
def test_without_the_trainer_the_default_bucket_is_priced(load, bucket, added_bytes):
    config = {"train_micro_batch_size_per_gpu": 1, "bf16": {"enabled": True}}
    config["zero_optimization"] = {"stage": 3, "reduce_bucket_size": bucket}
    assert added_gib(load(config, model="llama3.1-8b", seq_len=512)) == in_gib(added_bytes)


def test_accelerates_own_zero_config_has_the_default_bucket(load):
    launcher = {"distributed_type": "DEEPSPEED", "deepspeed_config": {"zero_stage": 3}}
    assert load(TRAINER, launcher).doubts == ("reduce_bucket_size",)


def test_apply_warns_of_a_size_that_counts_only_at_the_plans_stage(load, tmp_path):
    plan = load(under_zero({"stage": 2, "stage3_max_live_parameters": 3e9}))
    applied = apply(plan.replace(strategy=plan.strategy.replace(zero=3)), tmp_path / "given0.yaml")
    assert not plan.doubts
    assert any("stage3_max_live_parameters" in warning for warning in applied.warnings)


@pytest.mark.parametrize(
    ("config", "version", "added_bytes"),
    [
        ({"version": 1, "forward_prefetch": True, "backward_prefetch": "backward_pre"}, None, {}),
        ({"version": 1, "limit_all_gathers": False}, None, {"fsdp_config.limit_all_gathers": 2 * PARAMETERS}),
        ({"version": 2, "limit_all_gathers": False}, None, {}),
        ({"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1e8}, None, {}),
        (
            {"auto_wrap_policy": "SIZE_BASED_WRAP", "min_num_params": 1e9},
            None,
            {"fsdp_config.min_num_params": 4 * PARAMETERS},
        ),
        ({}, "4.57", {"fsdp": 4 * PARAMETERS}),
    ],
    ids=str,
)
def test_fsdp_that_gathers_more_than_a_layer(load, config, version, added_bytes):
    plan = load(TRAINER | {"fsdp": "full_shard", "fsdp_config": config}, framework_version=version)
    assert added_gib(plan) == in_gib(added_bytes)


@pytest.mark.parametrize(
    ("config", "doubts"),
    [
        (TRAINER | {"eval_strategy": "steps"}, {"per_device_eval_batch_size": 10 * 8 * 4096 * VOCAB}),
        (TRAINER | {"eval_strategy": "steps", "per_device_eval_batch_size": 2}, {}),
        (TRAINER | {"eval_strategy": "no", "per_device_eval_batch_size": 16}, {}),
        (SWIFT | {"eval_strategy": "steps"}, {}),
        (AXOLOTL | {"val_set_size": 0.1}, {}),
        (AXOLOTL | {"val_set_size": 0.1, "eval_batch_size": 4}, {"eval_batch_size": 10 * 4 * 512 * VOCAB}),
    ],
)
def test_an_evaluation_batch_above_the_training_one(load, config, doubts):
    assert added_gib(load(config)) == in_gib(doubts)


QLORA = {
    "factory": FACTORY | {"quantization_bit": 4},
    "axolotl": AXOLOTL | {"adapter": "qlora", "lora_r": 8, "load_in_4bit": True},
    "swift": SWIFT | {"quant_bits": 4},
    "trl": TRAINER | {"use_peft": True, "load_in_4bit": True},
}


@pytest.mark.parametrize(
    ("config", "doubt"),
    [
        (QLORA["factory"], None),
        (QLORA["factory"] | {"double_quantization": False}, "double_quantization"),
        (FACTORY | {"double_quantization": False}, None),
        (QLORA["axolotl"], None),
        (
            QLORA["axolotl"] | {"bnb_config_kwargs": {"bnb_4bit_use_double_quant": False}},
            "bnb_config_kwargs.bnb_4bit_use_double_quant",
        ),
        (QLORA["swift"], None),
        (QLORA["swift"] | {"bnb_4bit_use_double_quant": False}, "bnb_4bit_use_double_quant"),
        (QLORA["trl"], "use_bnb_nested_quant"),
        (QLORA["trl"] | {"use_bnb_nested_quant": True}, None),
    ],
)
def test_qlora_without_double_quantisation(load, config, doubt):
    assert added_gib(load(config)) == in_gib({doubt: IN_LAYERS * (32 - 8) / 64 / 8} if doubt else {})


def test_apply_brings_double_quantisation_with_nf4(load, tmp_path):
    plan = load(FACTORY | {"double_quantization": False}, base_weights="nf4")
    assert yaml.safe_load(apply(plan, tmp_path / "given0.yaml").text)["double_quantization"] is True


FP32 = TRAINER | {"bf16": False}


@pytest.mark.parametrize(
    ("config", "device", "warns"),
    [
        (FP32, "h100", True),
        (FP32 | {"tf32": False}, "h100", True),
        (FP32 | {"tf32": True}, "h100", False),
        (FP32 | {"torch_compile": True}, "h100", False),
        (FP32, "v100", False),
        (TRAINER | {"tf32": False}, "h100", False),
        (AXOLOTL | {"bf16": False}, "h100", False),
        (AXOLOTL | {"bf16": False, "tf32": False}, "h100", True),
    ],
)
def test_true_fp32_is_slower_than_priced(load, config, device, warns):
    assert any("TF32" in note for note in load(config, device=device).notes) == warns


@pytest.mark.parametrize("framework", ["transformers", "transformers-deepspeed", "deepspeed"])
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_an_export_says_that_fp32_assumes_tf32(framework, precision):
    plan = planner.load("llama3-8b", **EXPORTED, framework=framework, precision=precision, grad_dtype="fp32")
    assert any("TF32" in warning for warning in planner.export(plan, framework).warnings) == (precision == "fp32")


def test_apply_says_so_too_and_leaves_tf32_off(load, tmp_path):
    applied = apply(load(TRAINER | {"tf32": False}, precision="fp32"), tmp_path / "given0.yaml")
    assert yaml.safe_load(applied.text)["tf32"] is False
    assert any("--tf32 true" in warning for warning in applied.warnings)


@pytest.mark.parametrize("framework", ["transformers", "transformers-deepspeed"])
@pytest.mark.parametrize(("tokens", "kernel"), [(512, "flash_attention_2"), (4096, "sdpa")])
def test_an_export_says_what_masking_by_document_takes(framework, tokens, kernel):
    plan = planner.load("llama3-8b", **EXPORTED, framework=framework, seq_len=4096, document_tokens=tokens)
    written = planner.export(plan, framework)
    assert kernel in written.data["script_args"]
    assert any("position_ids" in warning for warning in written.warnings) == (tokens == 512)


def test_pytorchs_cp_cannot_mask_by_document():
    plan = planner.load("llama3-8b", **EXPORTED, framework="transformers", cp=2, document_tokens=512)
    with pytest.raises(InputError, match="cannot keep documents apart"):
        planner.export(plan, "accelerate")


def test_apply_names_the_tools_switch_for_masking(load, tmp_path):
    applied = apply(load(FACTORY | {"packing": True}, document_tokens=256), tmp_path / "given0.yaml")
    assert any("neat_packing: true" in warning for warning in applied.warnings)


def test_packing_without_masks_spans_a_sequence_that_a_flag_lengthens(load):
    assert load(FACTORY | {"packing": True}, seq_len=8192).job.document_tokens == 8192


def test_a_trainers_plan_is_exported_to_deepspeed(load):
    plan = load(under_zero({}))
    assert not plan.job.sync_each_batch
    assert json.loads(planner.export(plan, "deepspeed").text)["zero_optimization"]["stage"] == 3


def test_a_dry_runs_verdict_carries_the_doubt(load, tmp_path, cli, monkeypatch):
    load(TRAINER | {"label_smoothing_factor": 0.1}).save(tmp_path / "plan.yaml")
    trace = Trace(events=[Event(0, GIB, 0)], peak_phase="forward", alive=[], stand_ins=[])
    monkeypatch.setattr(limits, "installed", lambda _: "1")
    monkeypatch.setattr(verify, "_run_worker", lambda *_: trace)
    assert re.search(r"the plan fits in .*in doubt: label_smoothing_factor", cli("verify", tmp_path / "plan.yaml").out)
