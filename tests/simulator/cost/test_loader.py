"""The wait for Megatron's dense attention mask."""

import pytest
from pytest import approx

import planner

GPT2 = {"layers": 40, "hidden": 1536, "ffn_hidden": 6144, "heads": 16, "vocab": 50304, "gated_mlp": False}
LONG = {"device": "h100", "gpus": 8, "seq_len": 16384, "global_batch": 8, "cp": 8, "micro_batch": 8, "cp_mode": "a2a"}
SCRIPT = """torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 4 --hidden-size 1024 --num-attention-heads 16
--vocab-size 32000 --micro-batch-size 1 --global-batch-size 8 --bf16 --tensor-model-parallel-size 1"""


def test_a_small_model_on_long_sequences_runs_at_its_loaders_pace():
    """Megatron's GPTDataset, with two workers, delivered a sample of 16,384 tokens every 0.18 s."""
    masked = planner.estimate({"model": GPT2}, **LONG, dataloader_mask=True).predicted
    plain = planner.estimate({"model": GPT2}, **LONG).predicted
    assert plain.step_time_s < 0.6 * 8 * 0.18
    assert masked.step_time_s == approx(8 * 0.18, rel=0.15)
    assert masked.time_by_cause_s["data"] == approx(masked.step_time_s - plain.step_time_s)


def test_a_large_model_hides_its_loader():
    job = {"device": "h100", "gpus": 8, "seq_len": 8192, "global_batch": 64, "tp": 2}
    masked = planner.estimate("llama3-8b", **job, dataloader_mask=True).predicted
    assert masked.step_time_s == planner.estimate("llama3-8b", **job).predicted.step_time_s


def test_a_search_says_what_dropping_the_mask_gains():
    job = {"device": "h100", "gpus": 8, "seq_len": 65536, "global_batch": 2}
    result = planner.search({"model": GPT2}, **job, dataloader_mask=True)
    assert "--no-dataloader-mask" in [suggestion.flags for suggestion in result.suggestions]


@pytest.mark.parametrize(
    ("flags", "is_said"),
    [
        ("--seq-length 8192 --eod-mask-loss", True),
        ("--seq-length 8192 --reset-position-ids", True),
        ("--seq-length 8192", False),
        ("--seq-length 1024 --eod-mask-loss", False),
        ("--seq-length 8192 --eod-mask-loss --no-create-attention-mask-in-dataloader", False),
    ],
)
def test_a_mask_that_is_built_for_each_sample_is_named(tmp_path, flags, is_said):
    script = tmp_path / "train.sh"
    script.write_text(" ".join([*SCRIPT.split(), flags]))
    notes = planner.load(script, device="h100").notes
    assert any("builds a dense attention mask" in note for note in notes) == is_said
