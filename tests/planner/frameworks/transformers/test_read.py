"""Expected values are the tools' own defaults and rules, from their source."""

import json
import shutil
from functools import reduce
from pathlib import Path

import pytest
import yaml

import planner
from simulator.errors import InputError

CONFIGS = Path(__file__).parent / "configs"
FACTORY = {"model_name_or_path": "Qwen/Qwen3-8B", "finetuning_type": "lora", "bf16": True}
AXOLOTL = {"base_model": "Qwen/Qwen3-8B", "datasets": []}
FULL = {"finetuning_type": "full"}
PURE = {"job.master_weights": "none", "job.grad_dtype": "bf16", "job.optimizer_dtype": "bf16"}
TRL = "trl sft --model_name_or_path Qwen/Qwen3-8B --num_processes 8"
SWIFT = "NPROC_PER_NODE=4 swift sft --model Qwen/Qwen3-8B --max_length 2048"
SCRIPT = "train.py --model_name_or_path Qwen/Qwen3-8B --max_seq_length 512 --per_device_train_batch_size 2"


@pytest.fixture
def load(tmp_path, monkeypatch):
    """Reads a config's values or a command, beside the sample configs."""
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    shutil.copytree(CONFIGS, tmp_path, dirs_exist_ok=True)

    def call(given, *others, **settings):
        if isinstance(given, dict):
            path = tmp_path / "given.yaml"
            path.write_text(yaml.safe_dump(given))
            settings.setdefault("gpus", 8)
        elif " " in given:
            path = tmp_path / "given.sh"
            path.write_text(given + "\n")
        else:
            path = tmp_path / given
        return planner.load([path, *(tmp_path / name for name in others)], **{"device": "h100"} | settings)

    return call


def picked(plan, keys):
    return {key: reduce(getattr, key.split("."), plan) for key in keys}


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        (
            "factory.yaml",
            {"framework": "transformers-deepspeed", "model.name": "qwen2.5-7b", "strategy.zero": 2}
            | {"job.global_batch": 64, "job.samples": 1000, "job.epochs": 2, "strategy.recompute_layers": "all"},
        ),
        ("axolotl.yaml", {"model.name": "llama3.1-8b", "job.packing": True, "strategy.zero": 0, **PURE}),
        (
            "trl.sh",
            {"cluster.gpus": 16, "strategy.zero": 3, "job.global_batch": 64, "job.loss_kernel": "linear"}
            | {"strategy.recompute_layers": "all", "job.sync_each_batch": False, "job.master_weights": "fp32"},
        ),
        ("trainer.sh", {"job.seq_len": 4096, "job.global_batch": 64, "job.fused_cross_entropy": False}),
        ("swift.sh", {"strategy.zero": 3, "strategy.overlap_dp": False, "job.global_batch": 16, "job.samples": 1000}),
    ],
)
def test_the_samples_are_read_without_a_warning(load, name, expected):
    plan = load(name, **({"gpus": 8} if name.endswith(".yaml") else {}))
    assert picked(plan, expected) == expected
    assert plan.cautions() == []


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (FACTORY, {"job.seq_len": 2048, "job.lora_rank": 8, "job.global_batch": 64, "strategy.zero": 0}),
        (FACTORY | {"max_length": 99}, {"job.seq_len": 2048}),
        (FACTORY | {"disable_gradient_checkpointing": True}, {"strategy.recompute_layers": 0}),
        (FACTORY | {"lora_target": "qkv_proj, down_proj"}, {"job.lora_targets": ("q", "k", "v", "down")}),
        (FACTORY | {"lora_target": r"layers.\d+.(q|up)_proj"}, {"job.lora_targets": ("q", "up")}),
        (FACTORY | {"quantization_bit": 4}, {"job.base_weights": "nf4"}),
        (FACTORY | {"enable_liger_kernel": True}, {"job.fused_kernels": True, "job.loss_kernel": "linear"}),
        (FACTORY | {"enable_liger_kernel": True, "stage": "dpo"}, {"job.fused_cross_entropy": False}),
        (FACTORY | {"stage": "dpo"}, {"job.objective": "dpo", "strategy.micro_batch": 16, "job.global_batch": 128}),
        (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, {"job.objective": "pairs"}),
        (FACTORY | {"stage": "pt"}, {"job.packing": True, "job.document_tokens": 2048}),
        (FACTORY | {"flash_attn": "disabled"}, {"job.attention": "unfused"}),
        (FACTORY | {"optim": "paged_adamw_8bit", "max_steps": 50}, {"job.optimizer": "adam8bit", "job.max_steps": 50}),
        (FACTORY | FULL, {"job.lora_rank": 0, "job.master_weights": "fp32"}),
        (FACTORY | FULL | {"bf16": False}, {"job.precision": "fp32"}),
        (FACTORY | FULL | {"pure_bf16": True}, PURE),
        (FACTORY | {"deepspeed": "x/ds_z3_offload_config.json"}, {"strategy.zero": 3, "job.weight_offload": True}),
        (AXOLOTL, {"job.seq_len": 512, "job.global_batch": 8, "job.epochs": 1, "strategy.recompute_layers": 0}),
        (AXOLOTL | {"batch_size": 6, "micro_batch_size": 2}, {"job.global_batch": 48}),
        (AXOLOTL | {"adapter": "lora", "lora_r": 4}, {"job.lora_targets": ("q", "v")}),
        (AXOLOTL | {"fsdp_version": 2, "fsdp_config": {"offload_params": True}}, {"job.optimizer_offload": True}),
        (AXOLOTL | {"fsdp_config": {"fsdp_sharding_strategy": "SHARD_GRAD_OP"}}, {"strategy.zero": 2}),
        (AXOLOTL | {"fsdp": ["full_shard", "auto_wrap"]}, {"strategy.zero": 3, "job.master_weights": "fp32"}),
        (AXOLOTL | {"fsdp": ["full_shard"], "dp_shard_size": 4}, {"strategy.zero_group": 4}),
        (AXOLOTL | {"context_parallel_size": 2}, {"strategy.cp": 2, "job.global_batch": 4}),
        (AXOLOTL | {"deepspeed": {"zero_optimization": {"stage": 1}}}, {"strategy.zero": 1}),
        (AXOLOTL | {"liger_fused_linear_cross_entropy": True}, {"job.fused_cross_entropy": False}),  # no plugin
        (
            AXOLOTL | {"plugins": ["axolotl.integrations.cut_cross_entropy.CutCrossEntropyPlugin"]},
            {"job.fused_cross_entropy": True, "job.loss_kernel": "linear"},
        ),
        (AXOLOTL | {"rl": "dpo", "precompute_ref_log_probs": True}, {"job.objective": "pairs"}),
        (TRL, {"job.seq_len": 1024, "job.precision": "bf16", "job.global_batch": 64, "job.master_weights": "fp32"}),
        (TRL + " --dtype bfloat16", PURE),
        (TRL + " --use_peft", {"job.base_weights": "fp32"}),
        (TRL + " --use_peft --load_in_8bit", {"job.base_weights": "int8"}),
        (TRL + " --use_peft --dtype bfloat16", {"job.lora_rank": 16, "job.lora_dropout": 0.05}),
        (TRL + " --accelerate_config zero2", {"framework": "transformers-deepspeed", "strategy.zero": 2}),
        (TRL.replace("sft", "dpo"), {"job.objective": "dpo", "strategy.micro_batch": 16}),
        (SWIFT, {"job.lora_rank": 8, "job.global_batch": 16, "strategy.recompute_layers": "all"}),
        (SWIFT + " --per_device_train_batch_size 3", {"job.global_batch": 24}),
        (SWIFT + " --train_type full", {"job.lora_rank": 0, **PURE}),
        (SWIFT + " --tuner_type full --fsdp fsdp2", {"strategy.zero": 3, "job.master_weights": "fp32"}),
        (SWIFT + " --deepspeed zero2_offload", {"job.optimizer_offload": True, "job.weight_offload": False}),
        (SWIFT + " --sequence_parallel_size 2", {"strategy.cp": 2, "strategy.cp_mode": "a2a"}),
        (SWIFT.replace("sft", "rlhf"), {"job.objective": "dpo"}),
        (f"python {SCRIPT} --fp16", {"cluster.gpus": 1, "job.precision": "fp16", "job.global_batch": 2}),
        (f"deepspeed --num_gpus 4 {SCRIPT} --deepspeed zero.json --bf16", {"strategy.zero": 2, "cluster.gpus": 4}),
        (f"accelerate launch --num_processes 2 --use_deepspeed --zero_stage 1 {SCRIPT}", {"strategy.zero": 1}),
        (f"torchrun --nnodes 2 --nproc_per_node 4 {SCRIPT} --fsdp hybrid_shard", {"strategy.zero_group": 4}),
        (
            "CUDA_VISIBLE_DEVICES=0,1 llamafactory-cli train factory.yaml cutoff_len=1024",
            {"cluster.gpus": 2, "job.seq_len": 1024, "job.global_batch": 16},
        ),
        ("axolotl train axolotl.yaml --num-processes 4 --micro-batch-size 1", {"job.global_batch": 16}),
        (
            "accelerate launch --config_file accelerate.yaml -m axolotl.cli.train axolotl.yaml",
            {"strategy.zero": 3, "job.master_weights": "fp32", "job.global_batch": 128},
        ),
    ],
)
def test_defaults_and_meanings(load, given, expected):
    assert picked(load(given), expected) == expected


def test_accelerates_config_shards_a_tools_config_in_either_order(load):
    one, other = load("accelerate.yaml", "axolotl.yaml"), load("axolotl.yaml", "accelerate.yaml")
    assert (one.strategy, one.job) == (other.strategy, other.job)
    assert (one.strategy.zero, one.job.master_weights, one.job.global_batch) == (3, "fp32", 128)


def test_a_card_without_bf16_gets_fp16_and_looped_experts(load):
    plan = load(AXOLOTL | {"base_model": "Qwen/Qwen3-30B-A3B"}, device="t4")
    assert (plan.job.precision, plan.job.master_weights) == ("fp16", "fp32")
    assert any("Python loop" in line for line in plan.cautions())


@pytest.mark.parametrize(
    ("more", "settings", "loops"),
    [
        ({}, {}, False),
        ({"deepspeed": "zero.json"}, {}, False),
        ({"experts_implementation": "eager"}, {}, True),
        ({}, {"framework_version": "4.57"}, True),
        ({"deepspeed": "zero.json"}, {"framework_version": "4.57"}, True),
    ],
)
def test_looped_experts_are_warned_of(load, more, settings, loops):
    plan = load(AXOLOTL | {"base_model": "Qwen/Qwen3-30B-A3B"} | more, **settings)
    assert any("Python loop" in line for line in plan.cautions()) == loops


def test_the_model_comes_from_the_folder_that_the_file_names(load, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "vocab_size": 100}
    (tmp_path / "Qwen3-8B").mkdir()
    (tmp_path / "Qwen3-8B/config.json").write_text(json.dumps({"model_type": "llama", "num_hidden_layers": 3} | sizes))
    assert load(FACTORY | {"model_name_or_path": "Qwen3-8B"}).model.layers == 3


def test_the_hub_is_asked_only_when_no_model_is_given(load, monkeypatch):
    asked = []

    def refuse(repo_id):
        asked.append(repo_id)
        raise InputError("the repo is gated")

    monkeypatch.setattr("planner.inputs.huggingface.hub._fetch", refuse)
    config = FACTORY | {"model_name_or_path": "some-lab/their-model"}
    assert (load(config, model="gpt2").model.name, asked) == ("gpt2", [])
    with pytest.raises(InputError, match=r"gated.*give --model"):
        load(config)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (FACTORY | {"stage": "ppo"}, "LLaMA-Factory's PPO, online reinforcement"),
        (AXOLOTL | {"rl": "grpo"}, "axolotl's GRPO, online reinforcement"),
        (TRL.replace("sft", "grpo"), "GRPO"),
        (f"python {SCRIPT} --num_generations 8", "online reinforcement"),
        (SWIFT.replace("sft", "rlhf") + " --rlhf_type grpo", "GRPO"),
        (FACTORY | {"cutoff_len": "long"}, "cutoff_len: expected a whole number"),
        (FACTORY | {"fsdp": "full_shard auto_warp"}, "not 'auto_warp'"),
        ({"distributed_type": "FSDP2"}, "not 'fsdp2'"),
        (FACTORY | {"fp16": True}, "both bf16 and fp16"),
        (FACTORY | {"deepspeed": "mine.json"}, "mine.json was not found"),
        (AXOLOTL | {"adapter": "lora"}, "lora_r is not set"),
        (SWIFT.replace("--max_length 2048", ""), "seq_len is unknown"),
        ("llamafactory-cli train absent.yaml", "absent.yaml, which was not found"),
        ("llamafactory-cli train factory.yaml", "give --gpus"),
    ],
)
def test_refusals_name_their_cause(load, given, words):
    with pytest.raises(InputError, match=words):
        load(given)


@pytest.mark.parametrize("name", ["factory.yaml", "axolotl.yaml", "accelerate.yaml"])
def test_an_unknown_or_misspelt_key_is_named(load, name):
    config = yaml.safe_load((CONFIGS / name).read_text())
    for key in [*config, "no_such_thing"]:
        changed = {own: value for own, value in config.items() if own != key} | {f"{key}x": config.get(key, 1)}
        try:
            said = " ".join(load(changed, model="qwen3-8b").cautions())
        except InputError:  # the format is no longer recognised
            assert key in ("model_name_or_path", "base_model", "distributed_type")
            continue
        assert f"{key}x" in said


@pytest.mark.parametrize(
    ("given", "name"),
    [
        (FACTORY | {"use_galore": True}, "use_galore"),
        (FACTORY | {"finetuning_type": "freeze"}, "freeze"),
        (AXOLOTL | {"tiled_mlp": True}, "tiled_mlp"),
        (AXOLOTL | {"fsdp_config": {"reshard_after_forwrad": False}}, "did you mean fsdp_config.reshard_after_forward"),
        (SWIFT + " --modules_to_save lm_head", "--modules_to_save"),
        (TRL + " --optim adafactor", "adafactor"),
        (TRL + " --use_pfet", "--use_pfet"),
    ],
)
def test_what_is_not_modelled_is_named(load, given, name):
    assert name in " ".join(load(given).cautions())


@pytest.mark.parametrize(("bits", "expected"), [(4, "nf4"), (8, "int8"), (16, "bf16")])
def test_a_scripts_bits_quantise_the_frozen_weights(load, bits, expected):
    plan = load(f"python {SCRIPT} --bf16 --lora_enable True --lora_r 64 --bits {bits}")
    assert plan.job.base_weights == expected
    assert not any("bits" in note for note in plan.notes)


@pytest.mark.parametrize(
    ("given", "setting"),
    [
        (AXOLOTL | {"adapter": "lora", "lora_r": 8, "lora_modules_to_save": ["lm_head"]}, "lora_modules_to_save"),
        (FACTORY | {"additional_target": "embed_tokens"}, "additional_target"),
        (f"{SWIFT} --modules_to_save lm_head", "--modules_to_save"),
        (f"{TRL} --use_peft --use_dora", "--use_dora"),
    ],
)
def test_a_setting_that_needs_more_memory_stands_beside_the_verdict(load, given, setting):
    assert f"in doubt: {setting} may" in load(given).doubt()


def test_all_matrices_replace_an_earlier_inputs_targets(tmp_path):
    path = tmp_path / "job.yaml"
    path.write_text("model_name_or_path: meta-llama/Llama-3.2-1B\nfinetuning_type: lora\nlora_target: all\n")
    plan = planner.load([{"job": {"lora_targets": ["q", "v"]}}, path], device="h100", gpus=8)
    assert len(plan.job.lora_targets) == 7
