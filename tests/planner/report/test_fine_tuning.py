import pytest

import planner

JOB = {"framework": "transformers", "device": "a100", "gpus": 8, "zero": 3, "seq_len": 4096, "global_batch": 16}
LINE = [word for key, value in JOB.items() for word in (f"--{key.replace('_', '-')}", value)]


def predicted(**keys):
    return planner.estimate("llama3-8b", **JOB | keys).predicted


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "each is timed as the longest"),
        ("--packing", "Samples are packed"),
        ("--sample-tokens 500", "Memory is for the longest, and time for a mean of 500 tokens."),
        ("--sample-tokens 500 --micro-batch 2", "padded to 656"),
        ("--objective dpo", "a step has 8 pairs. The reference model"),
        ("--samples 1600 --epochs 2", "for 2 epochs of 1,600 samples, in 200 steps"),
        ("--gpus 1 --trainer llama-factory", "set FORCE_TORCHRUN=1"),
        ("--framework fsdp", "give --framework transformers."),
        ("--framework deepspeed", "give --framework transformers-deepspeed."),
    ],
)
def test_the_output_says_what_was_assumed(cli, flags, words):
    done = cli("estimate", "llama3-8b", *LINE, *flags.split())
    assert words in done.out
    assert "would refuse" not in done.err


def test_memory_is_for_the_longest_sample_and_time_for_the_mean():
    mixed = predicted(sample_tokens=1024)
    assert mixed.peak_allocated_gib == predicted().peak_allocated_gib
    assert mixed.step_time_s == pytest.approx(predicted(seq_len=1024).step_time_s, rel=0.02)
    assert predicted(sample_tokens=1024, packing=True).step_time_s == pytest.approx(predicted().step_time_s, rel=0.1)


def test_dpo_adds_a_forward_pass_and_a_copy_of_the_weights_unless_it_has_adapters():
    pairs, dpo = predicted(objective="pairs"), predicted(objective="dpo")
    shard_gib = 8.03e9 * 2 / 8 / 2**30
    assert dpo.memory_by_rank[0].weights_gib - pairs.memory_by_rank[0].weights_gib == pytest.approx(shard_gib, rel=0.02)
    assert dpo.step_time_s / pairs.step_time_s == pytest.approx(4 / 3, rel=0.08)
    with_adapters = [predicted(objective=objective, lora_rank=8) for objective in ("pairs", "dpo")]
    assert len({some.memory_by_rank[0].weights_gib for some in with_adapters}) == 1


def test_offloading_leaves_gathered_weights_on_a_lone_gpu_too():
    job = JOB | {"gpus": 1, "lora_rank": 16, "optimizer_offload": True, "weight_offload": True}
    job |= {"seq_len": 512, "recompute_layers": "all"}
    kept = planner.estimate("llama3-70b", **job | {"zero": 2}).predicted
    assert kept.memory_by_rank[0].weights_gib == pytest.approx(2 * 70.6e9 / 2**30, rel=0.01)
    assert not kept.fits
    freed = planner.estimate("llama3-70b", **job).predicted
    embedding_and_head_gib = 2 * 2 * 128256 * 8192 / 2**30
    assert freed.fits
    assert freed.memory_by_rank[0].temporary_gib > embedding_and_head_gib


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("", "a step, bf16\n"),
        ("--lora-rank 32 --base-weights nf4", "a step, bf16, LoRA rank 32 on nf4 weights\n"),
        ("--optimizer-offload --weight-offload", "optimizer and weights offloaded"),
        ("--activation-offload --recompute-layers all", "activations offloaded"),
        ("--objective dpo", ", reference model "),
        ("--objective dpo --recompute-layers all", "recompute and reference model "),
    ],
)
def test_the_output_names_adapters_offloading_and_the_reference_model(cli, flags, words):
    assert words in cli("estimate", "llama3-8b", *LINE, *flags.split()).out
