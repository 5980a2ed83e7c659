"""What a search offers when nothing fits, or when only offloading does, must then fit and export."""

import re

import pytest

NO_OFFLOAD = "--no-optimizer-offload --no-activation-offload"
TRANSFORMERS = "--framework transformers --seq-len 2048 --global-batch 8"


def search(cli, line, *more):
    return cli("search", *line.split(), *more, "--alternatives", 0)


def ways_out(message):
    inline = re.findall(r"[Ii]t fits with (--[^\n]*?)\.(?:\s|$)", message)
    return [flags.split() for flags in inline + re.findall(r"(?m)^  (--.*)", message)]


@pytest.mark.parametrize(
    ("line", "expected", "exports"),
    [
        # Doubling 5 GPUs never divides the batch.
        (
            "gemma2-9b --device a100-sxm-40gb --gpus 5 --seq-len 12288 --global-batch 15 --framework fsdp",
            "--gpus 15",
            0,
        ),
        ("llama3.1-8b --device mi250x --gpus 1 --seq-len 512 --global-batch 3 --framework mindspeed", "--gpus", 1),
        ("llama3-70b --device l40s --gpus 4 --lora-rank 16 --framework fsdp --seq-len 2048", "On these GPUs", 0),
        (f"llama3-70b --device rtx-a6000 --gpus 1 {TRANSFORMERS} {NO_OFFLOAD}", "--base-weights nf4", 1),
        (f"llama3-8b --device a100 --gpus 1 {TRANSFORMERS} {NO_OFFLOAD}", "--master-weights none", 1),
    ],
)
def test_each_way_out_fits_and_exports(cli, tmp_path, line, expected, exports):
    failed = search(cli, line)
    assert failed.status == 1
    assert expected in failed.err
    assert ways_out(failed.err)
    for flags in ways_out(failed.err):
        assert search(cli, line, *flags, "-o", tmp_path / "plan.yaml").status == 0, flags
        assert not exports or cli("export", tmp_path / "plan.yaml").status == 0, flags


def test_a_search_that_must_offload_suggests_other_numerics_the_mildest_first(cli):
    line = f"llama3-8b --device a100 --gpus 1 {TRANSFORMERS}"
    found = search(cli, line, "--json").json()
    assert found["plan"]["job"]["optimizer_offload"]
    suggestions = found["instead_of_offloading"]
    dearest = [suggestion["changes"][0] for suggestion in suggestions]
    assert dearest[-3:] == ["master_weights", "lora_rank", "qlora"]
    for suggestion in suggestions:
        plan = search(cli, line, *suggestion["flags"], "--json").json()["plan"]
        assert not plan["job"]["optimizer_offload"]
        assert plan["predicted"]["step_time_s"] <= 1.02 * suggestion["step_time_s"]


def test_grouped_experts_are_not_advised_to_be_quantised(cli):
    line = f"qwen3-30b-a3b --device rtx-4090 --gpus 1 --zero 0 --lora-rank 8 {TRANSFORMERS}"
    assert "nf4" not in cli("estimate", *line.split()).out
    assert "nf4" in cli("estimate", *line.split(), "--framework-version", "4.57").out
