"""The scripts run under real bash, against small stand-ins for torchrun and Slurm."""

import json
import os
import subprocess

import pytest

import planner
from planner.frameworks.export import export
from simulator.errors import InputError

STAND_INS = {
    "torchrun": 'printf "%s\\n" "node=${PET_NODE_RANK:-}" "$@"',
    "scontrol": "printf 'first\\nsecond\\n'",
    "srun": 'shift; SLURM_NODEID=1 exec "$@"',
}


@pytest.fixture
def bash(tmp_path):
    tools = tmp_path / "bin"
    tools.mkdir()
    for name, body in STAND_INS.items():
        (tools / name).write_text(f"#!/bin/sh\n{body}\n")
        (tools / name).chmod(0o755)

    def run(exported, *arguments, **env):
        (tmp_path / "job.sh").write_text(exported.text)
        env["PATH"] = f"{tools}{os.pathsep}{os.environ['PATH']}"
        return subprocess.run(["bash", "job.sh", *arguments], cwd=tmp_path, env=env, capture_output=True, text=True)

    return run


def test_torchrun_on_several_nodes(make_plan, bash):
    plan = make_plan({"layers": 61}, pp=4)
    script, flags = export(plan, "torchrun"), export(plan, "megatron").data["args"]
    assert "NODE_RANK" in bash(script).stderr
    words = bash(script, "--data-path", "a b", NODE_RANK="1", MASTER_ADDR="first").stdout.splitlines()
    assert (
        " ".join(words[1:11]) == "--nnodes 2 --nproc_per_node 8 --node_rank 1 --master_addr first --master_port 29500"
    )
    assert words[11:] == ["pretrain_gpt.py", *flags, "--data-path", "a b"]


def test_without_arguments_it_says_that_the_data_is_mock(make_plan, bash):
    done = bash(export(make_plan(gpus=4), "torchrun"))
    assert "mock data" in done.stderr
    assert {"--mock-data", "--standalone"} <= set(done.stdout.splitlines())


def test_slurm(make_plan, bash, tmp_path):
    script = export(make_plan({"name": "a b\n#SBATCH --nodes=1 $(touch hit)"}), "slurm")
    assert [line for line in script.text.splitlines() if line.startswith("#SBATCH")][:2] == [
        "#SBATCH --job-name=a_b_SBATCH_--nodes_1_touch_hit_",
        "#SBATCH --nodes=2",
    ]
    words = bash(script, "--lr", "1", SLURM_JOB_NODELIST="n[1-2]").stdout.splitlines()
    assert words[0] == "node=1"
    assert words[words.index("--master_addr") + 1] == "first"
    assert not (tmp_path / "hit").exists()


@pytest.mark.parametrize("target", ["torchrun", "slurm"])
def test_a_script_has_the_nodes_that_were_priced(make_plan, target):
    plan = make_plan(gpus=12, global_batch=12)
    with pytest.raises(InputError, match=r"8 ranks on each node and 4 on the last.*--gpus-per-node 6 for 2 nodes"):
        export(plan, target)
    assert any("4 on the last" in warning for warning in export(plan, "megatron").warnings)
    spread = planner.load(plan, gpus_per_node=6)
    assert spread.cluster == make_plan(gpus=12, global_batch=12, gpus_per_node=6).cluster
    assert spread.cluster.nvlink_domain == 6
    for own, shape in ((spread, (2, 6)), (make_plan(gpus=6, global_batch=12), (1, 6))):
        script = export(own, target)
        assert (script.data["nodes"], script.data["gpus_per_node"]) == shape
        assert not any("do not fill" in warning for warning in script.warnings)


def test_a_rack_keeps_its_fabric_on_other_nodes(make_plan):
    assert planner.load(make_plan(nvlink_domain=32), gpus_per_node=4).cluster.nvlink_domain == 32
    assert planner.load(make_plan(device="gb200"), gpus_per_node=2).cluster.nvlink_domain == 72


def test_a_script_carries_the_recipe_or_config(make_plan, bash, tmp_path):
    plan = make_plan({"name": "x\nEND_OF_FILE\ntouch hit"}, framework="torchtitan", zero=3, gpus=8)
    words = bash(export(plan, "torchrun")).stdout.splitlines()
    assert (tmp_path / f"{words[words.index('--module') + 1]}.py").read_text() == export(plan, "torchtitan").text
    assert not (tmp_path / "hit").exists()
    plan = plan.replace(framework="deepspeed")
    *_, program, flag, option, path = bash(export(plan, "torchrun"), "train.py", "--fast").stdout.splitlines()
    assert (program, flag, option) == ("train.py", "--fast", "--deepspeed")
    assert json.loads((tmp_path / path).read_text()) == export(plan, "deepspeed").data
