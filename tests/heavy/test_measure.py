"""`planner measure` on the CPU, against a clock of the test's own."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import planner

pytestmark = pytest.mark.heavy
BIN = Path(sys.executable).parent
MOE = {"experts": 16, "top_k": 2, "expert_ffn_hidden": 256}
MODEL = {"layers": 2, "hidden": 512, "ffn_hidden": 2048, "heads": 4, "vocab": 1024, "moe": MOE | {"dense_layers": 1}}


def test_an_unknown_device_gets_a_file_that_predicts_its_matmuls(cli, tmp_path):
    import torch

    (tmp_path / "model.json").write_text(json.dumps({"model": MODEL}))
    done = cli("measure", tmp_path / "model.json", "--seq-len", 512, "-o", tmp_path / "c.yaml", "--json")
    subjects = " ".join(reading["subject"] for reading in done.json()["readings"])
    assert all(word in subjects for word in ("copy", "512 x 512 x 4096", "groups", "attention", "launches"))
    error = done.json()["errors"]["kernels"]
    assert error["after"] <= error["before"]

    dense = {key: value for key, value in MODEL.items() if key != "moe"}
    settings = {"device": done.json()["device_file"], "calibration": tmp_path / "c.yaml", "grad_dtype": "bf16"}
    plan = planner.estimate({"model": dense}, gpus=1, tp=1, seq_len=512, global_batch=1, **settings)
    assert not plan.cautions()
    assert plan.predicted.capacity_gib == pytest.approx(
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / 2**30, abs=0.01
    )
    weights = 2 * (4 * 512 * 512 + 3 * 512 * 2048) + 512 * 1024
    left, right = torch.randn(512, 512), torch.randn(512, 3 * weights // 512)  # as many FLOPs as the step's matmuls
    left @ right
    start_s = time.perf_counter()
    left @ right
    assert 1 / 4 < plan.predicted.time_by_cause_s["matmul"] / (time.perf_counter() - start_s) < 4


def test_under_torchrun_it_times_the_collectives(tmp_path):
    env = os.environ | {"PET_LOCAL_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    measure = ["-m", "planner", "measure", "--seq-len", "64", "--seconds", "0.5", "-o", "c.yaml", "--json"]
    command = [BIN / "torchrun", "--standalone", "--nproc-per-node", "2", *measure]
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr[-2000:]
    readings = json.loads(done.stdout)["readings"]  # of one rank only
    kinds = {reading["subject"].split()[0] for reading in readings if reading["key"] == "collectives"}
    assert kinds == {"all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"}
    assert "gpus_per_node: 2" in (tmp_path / "c-device.yaml").read_text()


def test_the_gpu_check_runs_on_a_cpu():
    check = Path(__file__).parents[1] / "gpu/against_real_training.py"
    done = subprocess.run([sys.executable, check, "--cpu"], capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr[-2000:]
    assert done.stdout.count("verify: allocated") == done.stdout.count(" measured ") == 2
