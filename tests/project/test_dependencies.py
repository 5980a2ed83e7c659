"""The dependencies that pyproject.toml lists are needed, and their lowest versions work."""

import re
import subprocess
import sys
import tomllib
import venv
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
REQUIREMENTS = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]["dependencies"]
JOB = "llama3.2-1b --device h100 --gpus 2 --global-batch 16"
SCRIPT = (
    "TP=1\ntorchrun --nproc_per_node 2 pretrain_gpt.py --tensor-model-parallel-size $TP --micro-batch-size 1 --bf16\n"
)
# Between them, these use every dependency.
COMMANDS = [
    "search --help",
    f"search {JOB} --storage study.log -o plan.yaml --report report.html",
    f"search {JOB} --storage sqlite:///study.db --sampler tpe --trials 12",
    "calibrate measured.yaml -o cluster.yaml",
    f"estimate train.sh --model {JOB} --seq-len 4096",
    f"estimate {JOB} --tp 2 -o split.yaml",
    "apply split.yaml plan.yaml",
    f"estimate {JOB} --framework torchtitan --framework-version 0.2.2 --model llama3-8b --zero 3 -o titan.yaml",
    "export titan.yaml --to torchtitan-toml -o job.toml",
    "apply titan.yaml job.toml",
    "simulate split.yaml -o step",
]


def test_something_imports_each_dependency():
    sources = "".join(path.read_text(encoding="utf-8") for path in (ROOT / "planner").rglob("*.py"))
    for requirement in REQUIREMENTS:
        name = re.match(r"[\w.-]+", requirement)[0]
        module = {"pyyaml": "yaml"}.get(name, name.replace("-", "_"))
        assert re.search(rf"(?m)^\s*(import|from) {re.escape(module)}\b", sources), name


@pytest.mark.heavy
@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="the oldest releases have wheels for the oldest Python")
def test_the_lowest_versions_work(tmp_path):
    venv.create(tmp_path / "venv", with_pip=True)
    programs = tmp_path / "venv/bin"
    lowest = [requirement.replace(">=", "==") for requirement in REQUIREMENTS]
    done = subprocess.run([programs / "pip", "install", "--quiet", ROOT, *lowest], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    (tmp_path / "train.sh").write_text(SCRIPT)
    (tmp_path / "measured.yaml").write_text(
        "{model: gpt2, cluster: {device: h100, gpus: 1}, job: {seq_len: 1024, global_batch: 64},\n"
        " strategy: {micro_batch: 8}, measured: {step_time_s: 0.5}}"
    )
    for command in COMMANDS:
        done = subprocess.run([programs / "planner", *command.split()], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{command}\n{done.stderr[-2000:]}"
