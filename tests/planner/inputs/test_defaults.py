"""What is assumed where the input is silent, and the hints for input that is nearly right."""

import pytest

import planner
from planner import InputError


@pytest.mark.parametrize(
    ("settings", "batch"),
    [
        ({"gpus": 64}, 2**22 // 4096),
        ({"gpus": 64, "seq_len": 131072}, 2**22 // 131072),
        ({"gpus": 64, "seq_len": 131072, "framework": "fsdp"}, 64),  # every rank needs a sequence of its own
        ({"gpus": 16384, "seq_len": 8192}, 16384 // 2),
        ({"gpus": 7, "seq_len": 2**20}, 7),
        ({"gpus": 8, "lora_rank": 16}, 2**19 // 4096),
    ],
)
def test_the_batch(settings, batch):
    assert planner.load("llama3-8b", device="h100", **settings).job.global_batch == batch


def test_lora_takes_part_of_a_node():
    assert planner.load("llama3-8b", device="h100", lora_rank=16).cluster.gpus == 1
    assert planner.load("llama3-8b", device="h100").cluster.gpus == 8


def test_a_device_before_ampere_has_no_flash_attention():
    job = planner.load("gpt2", device="v100").job
    assert (job.precision, job.attention) == ("fp16", "unfused")


@pytest.mark.parametrize(
    ("printed", "name"),
    [
        ("NVIDIA H100 80GB HBM3", "h100-sxm"),
        ("NVIDIA A100-SXM4-40GB", "a100-sxm-40gb"),
        ("AMD Instinct MI300X", "mi300x"),
    ],
)
def test_a_device_as_its_driver_names_it(printed, name):
    assert planner.load("gpt2", device=printed).cluster.device == name


@pytest.mark.parametrize(
    ("values", "hint"),
    [
        ({"num_layers": 4}, "did you mean 'layers'"),
        ({"model": {"num_attention_heads": 4}}, "did you mean 'heads'"),
        ({"model": "gpt2", "gpus": 8}, "gpus belongs in the `cluster` section"),
        ({"model": "gpt2", "job": {"micro_batch": 2}}, "job.micro_batch belongs in the `strategy` section"),
    ],
)
def test_a_misplaced_key_is_sent_to_its_place(values, hint):
    with pytest.raises(InputError, match=hint):
        planner.load(values, device="a100")


def test_an_unknown_device_is_not_taken_for_one_with_a_like_name():
    with pytest.raises(InputError, match="give a YAML file") as error:
        planner.load("gpt2", device="a10")
    assert "did you mean" not in str(error.value)


def test_a_batch_that_looks_like_tokens_is_questioned():
    assert "give 1024" in planner.load("llama3-8b", device="h100", global_batch=2**22).cautions()[0]
    assert not planner.load("llama3-8b", device="h100", global_batch=15360).cautions()


def test_a_new_tp_does_not_inherit_a_switch_that_had_no_effect():
    saved = planner.estimate("llama3-8b", device="h100", gpus=8, tp=1, sequence_parallel=False)
    assert planner.load(saved, tp=2).strategy.sequence_parallel
    assert not planner.load(saved, tp=2, sequence_parallel=False).strategy.sequence_parallel


def test_the_default_zero_is_one_that_the_framework_has():
    assert not planner.estimate("llama3-8b", device="h100", gpus=8, tp=2, framework="torchtitan").objections


def test_a_huge_assumed_batch_is_questioned():
    assert "67M tokens" in planner.load("llama3.1-405b", device="h100", gpus=16384).cautions()[0]


def test_no_cap_on_a_ranks_experts_hides_a_faster_plan():
    def best(**settings):
        return planner.search(
            "qwen3-30b-a3b", device="h100", gpus=16, zero=3, tp=1, cp=1, alternatives=0, **settings
        ).plan

    assert best().predicted.step_time_s <= 1.01 * best(ep=1).predicted.step_time_s
