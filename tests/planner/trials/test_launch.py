import json
import os
import subprocess
import sys

import pytest

from planner.trials.launch import prepare
from simulator.errors import InputError

ALLOCATOR = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
COMMAND = ["python", "pretrain_gpt.py"]


def torchrun(rank, world=16):
    return {"RANK": str(rank), "WORLD_SIZE": str(world), "LOCAL_RANK": str(rank % 8)}


def test_each_rank_gets_the_recompute_of_its_stage(make_plan):
    plan = make_plan(tp=2, pp=4, recompute_layers=[4, 3, 2, 1])
    commands = [prepare(plan, COMMAND, torchrun(rank)).command for rank in range(16)]
    assert "".join(words[words.index("--recompute-num-layers") + 1] for words in commands) == "4444333322221111"


def test_srun_variables_become_those_that_megatron_reads(make_plan):
    slurm = {"SLURM_PROCID": "9", "SLURM_NTASKS": "16", "SLURM_LOCALID": "1"}
    process = prepare(make_plan(tp=2, pp=2), COMMAND, slurm)
    assert (process.pipeline_rank, process.env) == (1, torchrun(9) | {"CUDA_DEVICE_MAX_CONNECTIONS": "1", **ALLOCATOR})
    under_both = {"SLURM_PROCID": "1", "SLURM_NTASKS": "2"} | torchrun(3)
    assert prepare(make_plan(pp=2), COMMAND, under_both).pipeline_rank == 0


@pytest.mark.parametrize(
    ("environ", "reason"),
    [
        (torchrun(0, 8), "for 16 GPUs, but WORLD_SIZE is 8"),
        ({"SLURM_PROCID": "0", "SLURM_NTASKS": "2"}, "SLURM_NTASKS is 2"),
        ({}, "neither RANK nor SLURM_PROCID"),
        ({"RANK": "0"}, "WORLD_SIZE is not set"),
        (torchrun(16), "RANK is 16"),
        (torchrun(-1), "RANK should be a whole number"),
    ],
)
def test_a_wrong_place_is_refused(make_plan, environ, reason):
    with pytest.raises(InputError, match=reason):
        prepare(make_plan(), COMMAND, environ)


def test_flags_that_the_command_already_sets_are_reported(make_plan):
    own = ["--tensor-model-parallel-size=4", "--bf16", "--recompute-activations", "--position-embedding-type", "yarn"]
    process = prepare(
        make_plan(tp=2), [*COMMAND, *own, "--lr", "1"], torchrun(0) | {"CUDA_DEVICE_MAX_CONNECTIONS": "8"}
    )
    said = "\n".join(process.warnings)
    assert "--tensor-model-parallel-size 4 is replaced by the plan's 2" in said
    assert "--recompute-activations is removed" in said
    assert process.command.count("--bf16") == 1
    assert not {"--tensor-model-parallel-size=4", "--recompute-activations"} & set(process.command)
    assert "CUDA_DEVICE_MAX_CONNECTIONS was '8'" in said
    assert "--lr" not in said
    assert "rope" not in process.command


def test_another_spelling_of_the_split_is_removed(make_plan):
    own = ["--num-layers-per-virtual-pipeline-stage", "4", "--fp8-format", "hybrid", "--delay-wgrad-compute"]
    own += ["--lr", "1", "--add-qkv-bias"]
    process = prepare(make_plan(pp=2, layers_per_stage=[17, 15]), [*COMMAND, *own], torchrun(0))
    assert process.command[:5] == [*COMMAND, "--lr", "1", "--add-qkv-bias"]
    assert "--pipeline-model-parallel-layout" in process.command
    assert any("--add-qkv-bias, which the plan leaves off; it stays" in line for line in process.warnings)


@pytest.mark.parametrize(("zero", "own", "fitting"), [(2, "torch_dist", "fsdp_dtensor"), (1, "fsdp_dtensor", "torch")])
def test_a_checkpoint_format_that_the_sharding_cannot_write_is_refused(make_plan, zero, own, fitting):
    with pytest.raises(InputError, match=f"--ckpt-format {own}.*convert any checkpoint"):
        prepare(make_plan(zero=zero), [*COMMAND, "--ckpt-format", own], torchrun(0))
    assert fitting in prepare(make_plan(zero=zero), [*COMMAND, "--ckpt-format", fitting], torchrun(0)).command


def test_the_users_own_allocator_options_stay(make_plan):
    environ = torchrun(0) | {"PYTORCH_CUDA_ALLOC_CONF": "max_split_size_mb:512"}
    assert "PYTORCH_CUDA_ALLOC_CONF" not in prepare(make_plan(), COMMAND, environ).env


def test_settings_that_the_plan_lacks_are_asked_for_until_they_are_given(make_plan):
    plan = make_plan({"moe": {"experts": 8, "top_k": 2, "expert_ffn_hidden": 1024}, "dropout": True}, tp=4, ep=2)
    own = "--norm-epsilon 1e-6 --moe-router-score-function sigmoid --moe-aux-loss-coeff 0 --moe-router-pre-softmax "
    own += "--moe-router-dtype fp32 --hidden-dropout 0.2 --attention-dropout 0.2"
    (only,) = prepare(plan, [*COMMAND, *own.split()], torchrun(0)).warnings
    assert "--rotary-base" in only and "--norm-epsilon" not in only
    assert prepare(plan, [*COMMAND, *own.split(), "--rotary-base=500000"], torchrun(0)).warnings == []


def test_other_nodes_than_the_plans_are_reported(make_plan):
    slurm = {"SLURM_PROCID": "0", "SLURM_NTASKS": "12"}
    for environ, differs in (
        (torchrun(0, 12) | {"LOCAL_WORLD_SIZE": "6"}, True),
        (torchrun(0, 12) | {"LOCAL_WORLD_SIZE": "8", "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}, False),
        (slurm | {"SLURM_STEP_TASKS_PER_NODE": "6(x2)"}, True),
        (slurm | {"SLURM_STEP_TASKS_PER_NODE": "8,4"}, False),
    ):
        said = " ".join(prepare(make_plan(gpus=12, global_batch=12), COMMAND, environ).warnings)
        assert ("the first node runs" in said) == differs


def test_other_rank_orders_and_frameworks_are_refused(make_plan):
    with pytest.raises(InputError, match="reorders the ranks"):
        prepare(make_plan(pp=2, recompute_layers=[2, 0]), [*COMMAND, "--use-tp-pp-dp-mapping"], torchrun(0))
    with pytest.raises(InputError, match="planner export --to torchtitan"):
        prepare(make_plan(framework="torchtitan", zero=3), COMMAND, torchrun(0))


def test_it_execs_in_place(make_plan, tmp_path):
    make_plan(tp=2).save(tmp_path / "plan.yaml")
    show = "import json, os, sys; queues = os.environ['CUDA_DEVICE_MAX_CONNECTIONS']\n"
    show += "print(json.dumps([os.getpid(), queues, sys.argv])); sys.exit(7)"
    launch = [
        sys.executable,
        "-m",
        "planner",
        "launch",
        tmp_path / "plan.yaml",
        "--",
        sys.executable,
        "-c",
        show,
        "--json",
    ]
    with subprocess.Popen(launch, env=os.environ | torchrun(3), stdout=subprocess.PIPE) as started:
        pid, connections, argv = json.load(started.stdout)
    assert (pid, connections, argv[1:3], started.returncode) == (started.pid, "1", ["--json", "--num-layers"], 7)


def test_a_dry_run_and_a_missing_program(cli, make_plan, tmp_path, monkeypatch):
    make_plan(pp=2).save(path := tmp_path / "plan.yaml")
    for name, value in torchrun(8).items():
        monkeypatch.setenv(name, value)
    assert cli("launch", path, "--json", "--", *COMMAND).json()["pipeline_rank"] == 1
    assert " python 'a b.py' --num-layers 32 " in cli("launch", path, "--dry-run", "--", "python", "a b.py").out
    missing = cli("launch", path, "--", tmp_path / "absent")
    assert (missing.status, "No such file" in missing.err) == (2, True)
