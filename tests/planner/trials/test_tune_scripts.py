"""Trials of the user's own script. Real bash runs it, with a torchrun that only prints a log."""

import json
import os
import tomllib
from pathlib import Path

import pytest

TORCHRUN = """#!/bin/bash
printf '%s\\n' "$@" > "$(dirname "$PLANNER_PLAN")/words"
for word in "$@"; do case "$word" in *.toml) cp "$word" "$(dirname "$PLANNER_PLAN")/config.toml" ;; esac; done
for i in 1 2 3 4; do echo " iteration $i/ 99 | elapsed time per iteration (ms): 50000.0 |"; done
"""
MEGATRON = """#!/bin/bash
#SBATCH --partition=big
#SBATCH --array=1-10%1
source "$(dirname "${BASH_SOURCE[0]}")/paths.sh"
TP=2
torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 --hidden-size 1024 --num-attention-heads 8 \\
  --seq-length 1024 --max-position-embeddings 1024 --vocab-size 32768 --bf16 --use-distributed-optimizer \\
  --tensor-model-parallel-size $TP --micro-batch-size 1 --global-batch-size 64 --train-iters 5000 \\
  --data-path "$DATA" --save $CHECKPOINTS --load $CHECKPOINTS --log-interval 100 --wandb-project real "$@"
"""
TOML = """[job]
dump_folder = "/runs/real"
[model]
name = "llama3"
flavor = "8B"
[training]
local_batch_size = 1
seq_len = 2048
steps = 5000
[checkpoint]
enable = true
"""
NARROW = ("--device", "h100", "--tp", 1, "--pp", 1, "--cp", 1, "--dir", "trials", "--trials", 1, "--trial-steps", 4)


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name, text in {"bin/torchrun": TORCHRUN, "jobs/paths.sh": "DATA=/data/text\nCHECKPOINTS=/runs/real\n"}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
    (tmp_path / "bin/torchrun").chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.chdir(tmp_path)
    return tmp_path


def test_the_script_runs_with_the_plan_and_without_its_checkpoints(cli, project):
    script = project / "jobs/train.sh"
    script.write_text(MEGATRON)
    done = cli("tune", "jobs/train.sh", *NARROW, "--launcher", "local", "--arg=--seed=7")
    assert done.status == 0, done.err
    words = " ".join(Path("trials/trial-1/words").read_text().split())
    micro_batch = json.loads(Path("trials/trial-1/plan.json").read_text())["strategy"]["micro_batch"]
    for wanted in ("--tensor-model-parallel-size 1", f"--micro-batch-size {micro_batch} ", "--data-path /data/text"):
        assert wanted in words
    assert "--exit-interval 4" in words and "--log-interval 1 " in words and "--seed=7" in words
    assert "real" not in words and script.read_text() == MEGATRON
    run = Path("trials/trial-1/run.sh").read_text()
    assert "#SBATCH --partition=big" in run and "--array" not in run
    assert "Next: planner apply trials/plan.yaml jobs/train.sh --arg=--seed=7" in done.out
    assert cli("apply", "trials/plan.yaml", "jobs/train.sh", "--arg=--seed=7").status == 0


def test_a_config_that_the_script_names_is_copied(cli, project):
    (project / "job.toml").write_text(TOML)
    (project / "run.sh").write_text("torchrun --nproc_per_node 8 -m torchtitan.train --job.config_file job.toml\n")
    done = cli("tune", "run.sh", *NARROW, "--launcher", "local")
    assert done.status == 0, done.err
    config = tomllib.loads(Path("trials/trial-1/config.toml").read_text())
    assert (config["checkpoint"]["enable"], config["training"]["steps"]) == (False, 4)
    assert config["job"]["dump_folder"] == "./trial-output" and (project / "job.toml").read_text() == TOML


@pytest.mark.parametrize(
    "line", ["clean() { rm -r $CHECKPOINTS; }", "[ -e done ] || sbatch $0", 'srun bash "$0" worker']
)
def test_a_script_that_would_do_harm_is_refused(cli, project, line):
    (project / "jobs/train.sh").write_text(f"{MEGATRON}{line}\n")
    done = cli("tune", "jobs/train.sh", *NARROW)
    assert done.status == 2 and line in done.err


def test_a_bare_toml_is_tried_with_its_own_data_and_few_steps(cli, project):
    (project / "job.toml").write_text(TOML.replace("[training]", '[training]\ndataset_path = "/data/c4"'))
    done = cli("tune", "job.toml", "--gpus", 8, *NARROW, "--launcher", "local")
    assert done.status == 0, done.err
    config = tomllib.loads(Path("trials/trial-1/config.toml").read_text())
    assert (config["training"]["dataset_path"], config["training"]["steps"]) == ("/data/c4", 4)
    assert not config["checkpoint"]["enable"] and "Next: planner apply trials/plan.yaml job.toml" in done.out


@pytest.mark.parametrize(
    ("flags", "limit"),
    [
        (("--framework", "torchtitan", "--framework-version", "0.2.2"), "--training.steps 4 --metrics.log_freq 1"),
        (("--framework", "torchtitan"), "--config trial"),
        ((), "--train-iters 4"),
        (("--arg=--train-iters=5000",), "--exit-interval 4 --log-interval 1"),
    ],
)
def test_an_exported_script_ends_after_the_trials_steps(cli, project, flags, limit):
    (project / "pretrain_gpt.py").touch()
    done = cli("tune", "llama3-8b", "--gpus", 8, *flags, *NARROW, "--launcher", "local")
    assert done.status == 0, done.err
    assert " ".join(Path("trials/trial-1/words").read_text().split()).endswith(limit)


def test_an_argument_cannot_hand_an_exported_script_the_checkpoints(cli, project):
    done = cli("tune", "gpt2", "--gpus", 2, *NARROW, "--arg=--load=/runs/real", "--dry-run")
    assert done.status == 2 and "--arg --load would hand a trial your checkpoints" in done.err


def test_nor_can_one_turn_a_tomls_checkpoints_back_on(cli, project):
    (project / "job.toml").write_text(TOML)
    done = cli("tune", "job.toml", "--gpus", 8, *NARROW, "--arg=--checkpoint.enable", "--dry-run")
    assert done.status == 2 and "--arg --checkpoint.enable would hand" in done.err


def test_a_trials_own_output_folder_replaces_the_users(cli, project):
    program = ["--arg", "train.py", "--arg=--output_dir", "--arg", "/runs/real"]
    done = cli("tune", "llama3.2-1b", "--gpus", 8, "--framework", "transformers", *NARROW, *program, "--dry-run")
    assert done.status == 0 and done.out.index("/runs/real") < done.out.index("--output_dir trial-output")


def test_a_plan_in_toml_is_not_taken_for_torchtitans(cli, project):
    (project / "job.toml").write_text('model = "gpt2"\nframework = "megatron"\n[cluster]\ngpus = 2\n')
    assert "--mock-data" in cli("tune", "job.toml", *NARROW, "--launcher", "none", "--dry-run").out


def test_a_study_resumes_where_only_the_loaders_mask_has_since_been_read(cli, project):
    tune = ("tune", "gpt2", "--gpus", 2, *NARROW, "--launcher", "local")
    (project / "pretrain_gpt.py").touch()
    assert cli(*tune).status == 0
    assert cli(*tune, "--dataloader-mask").status == 0
    assert "holds the trials of another job" in cli(*tune, "--seq-len", 512).err


def test_without_a_script_the_exported_one_trains_on_mock_data(cli, project):
    (project / "pretrain_gpt.py").touch()
    assert cli("tune", "gpt2", "--gpus", 2, *NARROW, "--launcher", "local").status == 0
    assert "--mock-data" in Path("trials/trial-1/words").read_text().split()


def test_a_fresh_router_is_warned_of(cli, project):
    model = {"layers": 2, "hidden": 256, "ffn_hidden": 512, "heads": 4, "vocab": 1024}
    moe = {"experts": 4, "top_k": 2, "expert_ffn_hidden": 256}
    (project / "moe.json").write_text(json.dumps({"model": model | {"moe": moe}}))
    assert "router is fresh" in cli("tune", "moe.json", "--gpus", 1, *NARROW, "--dry-run", "--", "true").err


AXOLOTL = """base_model: meta-llama/Llama-3.2-1B
sequence_len: 1024
micro_batch_size: 1
gradient_accumulation_steps: 2
output_dir: /runs/real
saves_per_epoch: 1
auto_resume_from_checkpoints: true
wandb_project: real
"""


def test_an_axolotl_trial_neither_saves_nor_resumes_nor_reports(cli, project):
    (project / "job.yaml").write_text(AXOLOTL)
    (project / "run.sh").write_text("#!/bin/bash\naxolotl train job.yaml\n")
    done = cli("tune", "run.sh", *NARROW, "--gpus", 8, "--launcher", "none")
    (copy,) = Path("trials").glob("job.*.yaml")
    text = copy.read_text()
    assert "max_steps: 4" in text, done.err
    assert not any(word in text for word in ("real", "saves_per_epoch", "resume"))


def test_a_tools_config_alone_is_not_started_with_the_trainers_flags(cli, project):
    (project / "job.yaml").write_text(AXOLOTL)
    done = cli("tune", "job.yaml", *NARROW, "--gpus", 8, "--dry-run", "--arg", "axolotl")
    assert "put the line that starts axolotl in a shell script" in done.err


def test_a_trainer_script_with_its_own_base_model_flag_is_not_taken_for_axolotl(cli, project):
    flags = "--model_name_or_path meta-llama/Llama-3.2-1B --base_model other --per_device_train_batch_size 1"
    flags += " --max_length 1024 --bf16 --output_dir /runs/real --report_to wandb"
    (project / "run.sh").write_text(f"torchrun --nproc_per_node 8 train.py {flags}\n")
    done = cli("tune", "run.sh", *NARROW, "--launcher", "local")
    assert done.status == 0, done.err
    words = " ".join(Path("trials/trial-1/words").read_text().split())
    assert "--max_steps 4" in words and "--report_to none" in words
    assert "real" not in words
