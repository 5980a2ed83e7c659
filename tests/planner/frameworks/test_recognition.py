"""A format is recognised by what only it has, and one that is not read is refused by name in two lines."""

import json

import pytest

from planner.inputs.loading import gather
from simulator.errors import InputError

NEOX = {
    "pipe-parallel-size": 2,
    "model-parallel-size": 4,
    "num-layers": 24,
    "seq-length": 2048,
    "train_micro_batch_size_per_gpu": 8,
    "zero_optimization": {"stage": 1},
}
TORCHTUNE = {
    "model": {"_component_": "torchtune.models.llama3.lora_llama3_8b", "lora_rank": 32},
    "batch_size": 2,
    "gradient_accumulation_steps": 8,
}
AUTOMODEL = {
    "model": {"_target_": "nemo_automodel.NeMoAutoModelForCausalLM", "pretrained_model_name_or_path": "Qwen/Qwen3-8B"},
    "step_scheduler": {"global_batch_size": 64, "local_batch_size": 2},
    "distributed": {"tp_size": 2},
}
PRIMUS = {"modules": {"pre_trainer": {"framework": "torchtitan", "overrides": {"training": {"seq_len": 8192}}}}}


def refusal(tmp_path, name, content):
    (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError) as raised:
        gather(tmp_path / name, {})
    return str(raised.value).splitlines()


@pytest.mark.parametrize(
    ("name", "content", "tool", "flags"),
    [
        ("neox.yml", NEOX, "GPT-NeoX", "--seq-len 2048 --global-batch N --micro-batch 8 --tp 4 --zero 1"),
        ("tune.yaml", TORCHTUNE, "torchtune", "--micro-batch 2 --lora-rank 32"),
        ("auto.yaml", AUTOMODEL, "Automodel", "estimate Qwen/Qwen3-8B --framework transformers"),
        ("primus.yaml", PRIMUS, "Primus", "--seq-len 8192"),
        (
            "ppo.sh",
            "python3 -m verl.trainer.main_ppo actor_rollout_ref.actor.megatron.tensor_model_parallel_size=4",
            "verl",
            "--tp 4",
        ),
        (
            "rm.sh",
            "deepspeed --module openrlhf.cli.train_rm --micro_train_batch_size 2 --zero_stage 3",
            "OpenRLHF",
            "--micro-batch 2 --zero 3",
        ),
        ("dpo.sh", "megatron rlhf --rlhf_type dpo --model qwen3-8b --max_length 4096", "ms-swift", "--seq-len 4096"),
    ],
)
def test_a_format_that_is_not_read_is_named(tmp_path, name, content, tool, flags):
    what, instead = refusal(tmp_path, name, content)
    assert tool in what
    assert flags in instead


def test_the_flags_of_a_refusal_run(cli, tmp_path):
    content = AUTOMODEL | {"model": {"pretrained_model_name_or_path": "qwen3-8b"}, "distributed": {}}
    words = refusal(tmp_path, "auto.yaml", content)[1].partition(": planner ")[2].split()
    result = cli(*["8" if word == "N" else word for word in words], "--device", "h100", "--json")
    assert (result.json()["job"]["global_batch"], result.json()["strategy"]["micro_batch"]) == (64, 2)


def test_a_value_that_is_no_plain_word_stays_out_of_the_command(tmp_path):
    content = TORCHTUNE | {"batch_size": "2; rm -r x"}
    assert "rm -r" not in refusal(tmp_path, "tune.yaml", content)[1]


@pytest.mark.parametrize(
    "content",
    [
        {"train_batch_size": 8, "learning_rate": 1e-4, "epochs": 3, "dataset": "c4"},
        {"model": {"model_config": {"width": 8}, "depth": 2}, "schedule": "cosine", "data": {}},
        {"model": {"micro_batch_size": 1, "global_batch_size": 8, "width": 64}, "runtime": {}},
        {"zero_optimization": {"stage": 1}, "width": 8, "depth": 2, "layout": [2, 2]},
        {"parallelism": {"data": 2}, "training": {"steps": 1}, "net": {}},
        {"args": ["--port", "80"], "image": "trainer", "restart": "never"},
    ],
)
def test_a_few_familiar_keys_are_no_proof(tmp_path, content):
    what, instead = refusal(tmp_path, "other.yaml", content)
    assert "not read" in what or "not in a format" in what
    assert "--seq-len" in instead


def test_a_model_under_other_tools_names_is_told_ours(tmp_path):
    (line,) = refusal(tmp_path, "model.yaml", {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4})
    assert "did you mean 'layers'" in line


def test_a_plan_with_a_typo_is_still_told_its_key(tmp_path):
    (line,) = refusal(tmp_path, "plan.yaml", {"model": "llama3-8b", "stratgy": {"tp": 2}})
    assert "did you mean 'strategy'" in line
