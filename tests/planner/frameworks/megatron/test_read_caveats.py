"""A command line that Megatron would refuse, or read otherwise than its writer meant, gets a warning."""

import pytest

import planner

FLAGS = """--num-layers 32 --hidden-size 4096 --num-attention-heads 32 --seq-length 4096 --max-position-embeddings 4096
--vocab-size 32000 --micro-batch-size 1 --global-batch-size 64 --bf16 """
MOE = "--num-experts 8 --disable-bias-linear "


def notes(tmp_path, more):
    (tmp_path / "flags.txt").write_text(FLAGS + more)
    return planner.load(tmp_path / "flags.txt", device="h100", gpus=16).notes


@pytest.mark.parametrize(
    ("more", "words"),
    [
        ("--num-layers 30 --pipeline-model-parallel-size 4", "do not divide the layers"),
        ("--pipeline-model-parallel-size 4 --num-virtual-stages-per-pipeline-rank 3", "do not divide the layers"),
        ("--tensor-model-paralel-size 4", "did you mean --tensor-model-parallel-size"),
        ("--recompute-granulariy full", "did you mean --recompute-granularity"),
        ("--recompute-modules mlp", "no effect without --recompute-granularity"),
        ("--recompute-granularity full", "needs --recompute-method"),
        ("--seq-length 8192", "above --max-position-embeddings"),
        ("--use-distributed-optimizer --overlap-param-gather", "needs --overlap-grad-reduce"),
        (MOE, "as if --moe-permute-fusion were given"),
        (MOE + "--no-moe-grouped-gemm", "--moe-grouped-gemm and --moe-permute-fusion"),
    ],
)
def test_a_mistake_is_named(tmp_path, more, words):
    assert any(words in note for note in notes(tmp_path, more))


@pytest.mark.parametrize(
    "more",
    [
        "--num-layers 30 --pipeline-model-parallel-size 4 --decoder-last-pipeline-num-layers 6",
        "--recompute-granularity full --recompute-method block --recompute-num-layers 4",
        MOE + "--moe-grouped-gemm --moe-permute-fusion --moe-token-dispatcher-type alltoall",
    ],
)
def test_sound_flags_get_no_warning(tmp_path, more):
    assert notes(tmp_path, more) == ()
