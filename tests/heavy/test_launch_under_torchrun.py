"""Real torchrun starts two local ranks, and each must get the flags of its own pipeline stage."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.heavy
BIN = Path(sys.executable).parent
TRAINER = """
import json, os, pathlib, sys
seen = {"args": sys.argv[1:], "connections": os.environ.get("CUDA_DEVICE_MAX_CONNECTIONS")}
pathlib.Path(f"rank{os.environ['RANK']}.json").write_text(json.dumps(seen))
"""
# Words that the planner's own command line would otherwise read or rewrite.
OWN = ["--data-path", "a b/$HOME's", "--json", "--help", "--compile", "--no-overlap-tp"]


@pytest.fixture
def folder(tmp_path):
    plan = {
        "model": "llama3.2-3b",
        "cluster": {"device": "a100", "gpus": 2},
        "job": {"seq_len": 2048, "global_batch": 8},
        "strategy": {"pp": 2, "layers_per_stage": [15, 13], "recompute_layers": [3, 0]},
    }
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    (tmp_path / "pretrain_gpt.py").write_text(TRAINER)
    return tmp_path


def run(folder, *command):
    # PET_ variables are torchrun's defaults for its options; this one keeps the rendezvous on the loopback.
    env = os.environ | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "PET_LOCAL_ADDR": "127.0.0.1"}
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=300)


def check_ranks(folder, done):
    assert done.returncode == 0, done.stderr[-2000:]
    first, second = (" ".join(json.loads((folder / f"rank{rank}.json").read_text())["args"]) for rank in (0, 1))
    assert "--recompute-method block --recompute-num-layers 3" in first
    assert "--recompute" not in second
    for args in (first, second):
        assert "--pipeline-model-parallel-layout Et*15|t*13L" in args
        assert " ".join(OWN) in args


@pytest.mark.parametrize("how", [("--no-python", "planner"), ("-m", "planner")])
def test_each_rank_gets_its_own_flags(folder, how):
    launch = [*how, "launch", "plan.json", "--", "python", "pretrain_gpt.py", *OWN]
    check_ranks(folder, run(folder, "torchrun", "--standalone", "--nproc_per_node", "2", *launch))


def test_another_world_size_is_refused(folder):
    launch = ["--no-python", "planner", "launch", "plan.json", "--", "python", "pretrain_gpt.py"]
    done = run(folder, "torchrun", "--standalone", "--nproc_per_node", "1", *launch)
    assert done.returncode != 0
    assert "the plan is for 2 GPUs, but WORLD_SIZE is 1" in done.stderr
    assert not (folder / "rank0.json").exists()


def test_the_exported_script_does_the_same_without_the_planner(folder, cli):
    assert cli("export", folder / "plan.json", "--to", "torchrun", "-o", folder / "train.sh").status == 0
    check_ranks(folder, run(folder, "bash", "train.sh", *OWN))
