"""What `calibrate` reads is an input of the other commands too."""

import gzip
import json

import pytest

import planner


@pytest.mark.parametrize("name", ["train.log", "slurm-7.out", "out", "train.log.gz"])
def test_a_log_gives_its_plan_with_its_measurement(cli, synthetic, name):
    text = ("+ torchrun pretrain_gpt.py --num-layers 99\n" + "noise\n" * 20_000 + synthetic.megatron_log()).encode()
    log = synthetic.write(name, gzip.compress(text) if name.endswith(".gz") else text)
    found = cli("estimate", log, "--device", "a100", "--json").json()
    assert (found["model"]["layers"], found["strategy"]["pp"], found["measured"]["step_time_s"]) == (4, 2, 1)
    error = found["predicted"]["step_time_s"] - 1
    text = cli("estimate", log, "--device", "a100").out
    assert "1.00 s a step; predicted" in text
    assert f"({error:+.1%})" in text


def test_a_search_from_a_log_counts_its_run(cli, synthetic):
    done = cli(
        "search", synthetic.write("train.log", synthetic.megatron_log(memory_ranks=())), "--device", "a100", "--json"
    )
    baseline = done.json()["baseline"]
    assert baseline["measured"]["step_time_s"] == baseline["predicted"]["step_time_s"] == 1
    assert "calibrated on the input's own measurement" in done.err


def test_an_error_log_beside_its_plan(cli, synthetic):
    errors = synthetic.write("job.err", "torch.OutOfMemoryError: CUDA out of memory.\n")
    assert "it ran out of memory, although" in cli("estimate", synthetic.plan(), errors).out


def test_of_several_runs_the_last_is_taken_with_a_warning(cli, synthetic):
    lines = [json.dumps(synthetic.PLAN | {"measured": {"step_time_s": time_s}}) for time_s in (1, 2)]
    done = cli("estimate", synthetic.write("runs.jsonl", "\n".join(lines)), "--json")
    assert done.json()["measured"]["step_time_s"] == 2 and "the last of its 2 runs" in done.err


def test_timed_collectives_calibrate_the_links(cli, synthetic, tmp_path):
    table = synthetic.write("nccl.txt", synthetic.nccl_table())
    cli("calibrate", table, "-o", tmp_path / "c.yaml")
    job = ("llama3-8b", "--device", "mi300x", "--gpus", 16, "--tp", 2, "--json")
    direct = cli("estimate", table, *job).json()["predicted"]
    assert direct == cli("estimate", *job, "--calibration", tmp_path / "c.yaml").json()["predicted"]
    assert direct != cli("estimate", *job).json()["predicted"]


def test_a_script_that_quotes_a_log_is_still_a_script(synthetic):
    flags = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 64 --vocab-size 128"
    quote = "# iteration 5/ 9 | elapsed time per iteration (ms): 12.0 |\n"
    script = synthetic.write("run", f"{quote}torchrun pretrain_gpt.py {flags} --micro-batch-size 1\n")
    assert planner.load(script, device="a100", gpus=1).measured is None


def test_a_measurement_is_not_shown_beside_another_plan(synthetic):
    log = synthetic.write("train.log", synthetic.megatron_log())
    assert planner.load(log, device="A100", pp="2", margin_gib=2).measured
    for change in ({"pp": 1}, {"seq_len": 512}, {"recompute_layers": "all"}):
        changed = planner.load(log, device="a100", **change)
        assert changed.measured is None and "measurement is left out" in changed.notes[-1]
