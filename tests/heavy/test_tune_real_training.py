"""`planner tune` on a tiny real job: the transformers Trainer on two CPU ranks, here and under a real Slurm."""

import getpass
import ipaddress
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

import planner

pytestmark = pytest.mark.heavy
BIN = Path(sys.executable).parent
TRAINER = Path(__file__).parent / "drivers/train_tiny.py"
ON_CPU = ["--use_cpu", "--ddp_backend", "gloo", "--bf16", "false"]
MODEL = {"layers": 2, "hidden": 64, "ffn_hidden": 128, "heads": 2, "vocab": 256}
JOB = {"framework": "transformers", "device": "a100", "gpus": 2, "seq_len": 64, "global_batch": 8, "zero": 0}
SLURM_CONF = """ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoCtldInAddrAny,NoInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={root}/munge.socket
StateSaveLocation={root}/state
SlurmdSpoolDir={root}/spool
SlurmctldPidFile={root}/slurmctld.pid
SlurmdPidFile={root}/slurmd.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SlurmdParameters=config_overrides
GresTypes=gpu
KillWait=2
NodeName={host} NodeAddr=127.0.0.1 CPUs=2 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES
"""


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.2)


def output(*command):
    return subprocess.run(command, capture_output=True, text=True).stdout.strip()


@pytest.fixture(autouse=True)
def offline(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    variables = {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    variables |= {"PET_LOCAL_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "PATH": f"{BIN}:{os.environ['PATH']}"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def slurm(monkeypatch):
    """A cluster of this one node, on the loopback. Two harmless device files stand for its GPUs."""
    programs = {name: shutil.which(name, path="/usr/sbin:/usr/bin") for name in ("munged", "slurmctld", "slurmd")}
    host = socket.gethostname().partition(".")[0]
    if not all(programs.values()):
        pytest.skip("needs Debian's slurm-wlm")
    if not ipaddress.ip_address(socket.gethostbyname(host)).is_loopback:
        pytest.skip("Slurm listens at the address of the host's name, which is not the loopback here")
    with ExitStack() as stack:
        root = Path(stack.enter_context(tempfile.TemporaryDirectory()))  # a socket's path must be short
        settings = {"host": host, "ports": (free_port(), free_port()), "user": getpass.getuser(), "root": root}
        (root / "slurm.conf").write_text(SLURM_CONF.format(**settings))
        (root / "gres.conf").write_text("Name=gpu File=/dev/null\nName=gpu File=/dev/zero\n")
        (root / "munge.key").write_bytes(os.urandom(128))
        (root / "munge.key").chmod(0o600)
        monkeypatch.setenv("SLURM_CONF", str(root / "slurm.conf"))

        def start(name, *options):
            daemon = stack.enter_context(subprocess.Popen([programs[name], *options]))
            stack.callback(daemon.terminate)

        files = (f"--{name}-file={root}/munge.{name}" for name in ("key", "pid", "seed", "log"))
        start("munged", "--foreground", "--force", f"--socket={root}/munge.socket", *files)
        wait_until((root / "munge.socket").exists, 20)
        start("slurmctld", "-D")
        start("slurmd", "-D", "-N", host)
        wait_until(lambda: output("sinfo", "--noheader", "--format=%T") == "idle", 60)
        yield
        output("scancel", "--partition=all")
        wait_until(lambda: not output("squeue", "--noheader"))


def candidates(*micro_batches):
    plans = [planner.load({"model": MODEL}, micro_batch=size, **JOB).replace(id=size) for size in micro_batches]
    Path("plans.jsonl").write_text("".join(json.dumps(plan.to_dict()) + "\n" for plan in plans))
    return ["--candidates", "plans.jsonl", "--dir", "trials", "--trial-steps", "6"]


def check_one_failed_and_one_finished(done):
    assert done.status == 0, done.err
    failed, finished = (trial["measured"] for trial in done.json()["trials"])
    assert failed["failure"] == "crashed" and "made to fail" in failed["reason"]
    assert done.json()["plan"]["measured"] == finished
    # The Trainer's own clock also counts the warm-up, so it bounds the steady step from above.
    log = Path("trials/trial-2/output.log").read_text()
    runtime_s = float(log.rpartition("'train_runtime': ")[2].partition(",")[0].strip("'"))
    assert runtime_s / 6 / 20 < finished["step_time_s"] < 2 * runtime_s / 6
    calibrated = planner.estimate(done.json()["plan"] | {"measured": None}, calibration="trials/calibration.yaml")
    assert calibrated.predicted.step_time_s == finished["step_time_s"]


def test_the_users_script_on_cpu_ranks(cli):
    Path("model.json").write_text(json.dumps({"model": MODEL}))
    Path("checkpoints/checkpoint-9").mkdir(parents=True)
    Path("train.sh").write_text(
        f"torchrun --standalone --nproc_per_node 2 {TRAINER} {' '.join(ON_CPU[:3])} --bf16 true --max_length 64 \\\n"
        "  --per_device_train_batch_size 1 --gradient_accumulation_steps 4 --max_steps 100000 \\\n"
        f"  --output_dir {Path.cwd()}/checkpoints --save_steps 2 --resume_from_checkpoint checkpoints/checkpoint-9\n"
    )
    flags = ["--device", "a100", "--zero", 0, "--micro-batch", "2,4", "--no-fused-kernels", "--launcher", "local"]
    flags += ["--env", "FAILING_MICRO_BATCH=4", "--trials", 2, "--trial-steps", 6]
    check_one_failed_and_one_finished(cli("tune", "train.sh", "model.json", "--dir", "trials", *flags, "--json"))
    assert os.listdir("checkpoints") == ["checkpoint-9"]


def test_the_exported_sbatch_script_as_slurm_jobs(cli, slurm, monkeypatch):
    monkeypatch.setenv("FAILING_MICRO_BATCH", "4")
    arguments = [f"--arg={word}" for word in (TRAINER, *ON_CPU)]
    done = cli("tune", *candidates(2, 4), *arguments, "--launcher", "slurm", "--at-once", 1, "--json")
    check_one_failed_and_one_finished(done)
    assert "srun " in Path("trials/trial-2/train.sh").read_text()
    assert output("squeue", "--noheader", "--states=all", "--jobs=1", "--format=%T") == "FAILED"


def test_the_exported_megatron_script_goes_straight_to_sbatch(cli, slurm):
    Path("pretrain_gpt.py").write_text(
        "import os, sys\nopen(f'rank{os.environ[\"RANK\"]}', 'w').write(str(sys.argv))\n"
    )
    cli("export", "gpt2", "--device", "a100", "--gpus", 2, "--tp", 2, "--to", "slurm", "-o", "job.sbatch")
    subprocess.run(["sbatch", "--wait", "job.sbatch"], check=True, timeout=300)
    for rank in range(2):
        assert "'--tensor-model-parallel-size', '2'" in Path(f"rank{rank}").read_text()


def test_a_cancelled_job_is_told_apart_and_a_kill_leaves_no_job(cli, slurm):
    def queue():
        return dict(line.split() for line in output("squeue", "--noheader", "--format=%i %T").splitlines())

    command = ["tune", *candidates(1, 2, 4), "--launcher", "slurm", "--trials", "3"]
    waits = ["--", "bash", "-c", "[ -e ../../go ] || sleep 600; echo '{\"step_time_s\": 1}' > $PLANNER_RESULT"]
    with subprocess.Popen(["planner", *command, *waits]) as tuning:
        wait_until(lambda: queue().get("1") == "RUNNING" and Path("trials/trial-1/started").exists())
        output("scancel", "1")
        wait_until(lambda: queue().get("2") == "RUNNING")
        tuning.send_signal(signal.SIGKILL)
    wait_until(lambda: not queue())
    Path("trials/go").touch()
    first, *others = (trial["measured"] for trial in cli(*command, "--json", *waits).json()["trials"])
    assert first["failure"] == "pre-empted" and others and all(one["step_time_s"] == 1 for one in others)
