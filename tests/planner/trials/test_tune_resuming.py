"""What a tuning makes of its earlier trials, after the user has changed a script, a limit, a log or the folder."""

import hashlib
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

# Its first two steps are slow, as real ones are.
TORCHRUN = """#!/bin/bash
[ -z "$FAIL" ] || { echo "$FAIL"; exit 1; }
eval "$FIRST"
for i in $(seq "${STEPS:-6}"); do
  echo " iteration $i/ 99 | elapsed time per iteration (ms): $((i < 3 ? 45000 : ${MS:-3000})).0 |"
done
"""
SCRIPT = """#!/bin/bash
source ./env.sh
torchrun --nproc_per_node 8 pretrain_gpt.py --num-layers 8 --hidden-size 1024 --num-attention-heads 8 \\
  --seq-length 1024 --max-position-embeddings 1024 --vocab-size 32768 --bf16 --use-distributed-optimizer \\
  --micro-batch-size 1 --global-batch-size 64 --train-iters 5000 --mock-data --num-workers 0
"""
NARROW = ("--device", "h100", "--tp", 1, "--pp", 1, "--cp", 1, "--trials", 1, "--trial-steps", 6)
LOCAL = ("--launcher", "local")
OUT_OF_MEMORY = "torch.OutOfMemoryError: CUDA out of memory."


@pytest.fixture
def tune(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}{os.pathsep}{os.environ['PATH']}")
    Path("bin").mkdir()
    for name, text in {"bin/torchrun": TORCHRUN, "train.sh": SCRIPT, "env.sh": "", "pretrain_gpt.py": ""}.items():
        Path(name).write_text(text)
    Path("bin/torchrun").chmod(0o755)

    def call(*flags, folder="trials"):
        done = cli("tune", "train.sh", *NARROW, "--dir", folder, "--launcher", "none", "--json", *flags)
        assert done.status in (0, 1), done.err
        return done.json()

    return call


def results(found):
    """Each ended trial's step time, or how it failed."""
    measured = [trial["measured"] for trial in found["trials"]]
    return [one.get("step_time_s") or one.get("failure", "out of memory") for one in measured]


def notes(found):
    return " ".join(found["notes"])


def edit(name, old, new):
    text = Path(name).read_text()
    assert old in text
    Path(name).write_text(text.replace(old, new))


@pytest.mark.parametrize(
    ("name", "old", "new"),
    [
        ("train.sh", "--num-workers 0", "--num-workers 8"),
        ("train.sh", "source", "#SBATCH --constraint=nvlink\nsource"),
        ("env.sh", "", "export NCCL_ALGO=Tree"),
        ("pretrain_gpt.py", "", "import faster"),
    ],
)
def test_a_time_from_another_version_is_kept_and_warned_of(tune, monkeypatch, name, old, new):
    assert "another version" not in notes(tune(*LOCAL))
    edit(name, old, new)
    monkeypatch.setenv("MS", "1000")
    found = tune(*LOCAL)
    assert results(found) == [3]
    assert "trial 1 ran under another version" in notes(found) and "new --dir" in notes(found)


def test_comments_and_blanks_make_no_other_version(tune, monkeypatch):
    monkeypatch.setenv("FAIL", "RuntimeError: no")
    tune(*LOCAL)
    monkeypatch.delenv("FAIL")
    edit("train.sh", "source ./env.sh", "\n# The network's settings\n  source   ./env.sh  # it's short\n")
    edit("train.sh", " --bf16", " \\\n    --bf16")
    edit("env.sh", "", "# None yet\n")
    edit("pretrain_gpt.py", "", "\n# To do\n")
    assert results(tune(*LOCAL)) == ["crashed"]


def test_a_mended_script_gives_back_a_trial_that_ran_out_of_memory(tune):
    edit("train.sh", "source", f"export FAIL='{OUT_OF_MEMORY}'\nsource")
    assert results(tune(*LOCAL)) == ["out of memory"]
    Path("train.sh").write_text(SCRIPT)
    found = tune(*LOCAL)
    assert results(found) == [3] and "trial 1 ran out of memory under another version" in notes(found)
    assert [run["measured"]["oom"] for job in found["calibration"]["jobs"] for run in job["runs"]] == [False]


@pytest.mark.parametrize("command", [(), ("--", "bash", "train.sh")])
def test_a_mended_file_that_is_sourced_gives_a_crashed_trial_back(tune, command):
    Path("env.sh").write_text('source "$(dirname "$0")/bin/network"\n')
    Path("bin/network").write_text("export FAIL='RuntimeError: bad nic'\n")
    assert results(tune(*LOCAL, *command)) == ["crashed"]
    Path("bin/network").write_text("")
    assert results(tune(*LOCAL, *command)) == [3]


def test_a_file_that_the_script_writes_makes_no_other_version(tune):
    edit("train.sh", "source", 'echo "{\\"at\\": $RANDOM}" > bin/made.json\nsource')
    edit("train.sh", "--mock-data", "--mock-data --extra-config bin/made.json")
    tune(*LOCAL)
    Path("bin/made.json").write_text("{}")
    assert "another version" not in notes(tune(*LOCAL))


@pytest.mark.parametrize(("failure", "result"), [("", 3), (OUT_OF_MEMORY, "out of memory"), ("OSError: no", "crashed")])
def test_a_study_that_knows_a_script_by_its_exact_text_resumes(tune, monkeypatch, failure, result):
    monkeypatch.setenv("FAIL", failure)
    tune(*LOCAL)
    exact = hashlib.sha256(json.dumps([SCRIPT, None, {}]).encode()).hexdigest()[:16]
    journal, count = re.subn(r'"command": ?"\w+"', f'"command":"{exact}"', Path("trials/study.log").read_text())
    Path("trials/study.log").write_text(journal)
    found = tune(*LOCAL)
    assert (count, results(found)) == (1, [result])
    assert "another version" not in notes(found) and not Path("trials/trial-2").exists()


@pytest.mark.parametrize(
    ("flag", "low", "ending"),
    [("--hang-after", 0.2, "hung"), ("--timeout", 0.2, "timed out"), ("--budget", 0.003, "timed out")],
)
def test_raising_the_limit_that_stopped_a_trial_gives_it_back(tune, monkeypatch, flag, low, ending):
    monkeypatch.setenv("FIRST", "exec sleep 60")
    assert results(tune(*LOCAL, flag, low)) == [ending]
    monkeypatch.delenv("FIRST")
    other_flag = "--timeout" if flag == "--hang-after" else "--hang-after"
    assert results(tune(*LOCAL, flag, low, other_flag, 5000)) == [ending]
    assert results(tune(*LOCAL, flag, 60)) == [3]
    assert results(tune(*LOCAL, flag, low)) == [3]


def run_by_hand(script="trials/trial-1/run.sh", **environment):
    return subprocess.run(["bash", script], env=os.environ | environment, check=False).returncode


def copy_log(steps):
    """As from a run elsewhere."""
    log = subprocess.check_output(["torchrun"], env=os.environ | {"STEPS": str(steps)})
    Path("trials/trial-1/output.log").write_bytes(log)


def waiting(found):
    return [trial["number"] for trial in found["waiting"]]


@pytest.mark.parametrize("steps", [0, 2, 5])
def test_a_part_of_a_log_leaves_its_trial_waiting(tune, steps):
    tune()
    copy_log(steps)
    found = tune()
    assert (results(found), waiting(found)) == ([], [1]) and "ends before its 6 steps" in notes(found)
    assert len(Path("trials/trial-1/output.log").read_text().splitlines()) == steps
    copy_log(6)
    assert results(tune()) == [3]


def test_a_log_is_judged_by_the_steps_that_its_trial_was_given(tune):
    tune()
    copy_log(6)
    assert results(tune("--trial-steps", 30)) == [3]


def test_warm_up_alone_is_no_measurement(tune, monkeypatch):
    monkeypatch.setenv("STEPS", "2")
    found = tune(*LOCAL)
    assert results(found) == ["crashed"] and "warm-up" in found["trials"][0]["measured"]["reason"]


@pytest.mark.parametrize("failure", ["RuntimeError: no", OUT_OF_MEMORY])
@pytest.mark.parametrize("is_read_between", [False, True])
def test_a_trial_that_is_started_again_is_judged_by_its_last_run(tune, failure, is_read_between):
    tune()
    run_by_hand(FAIL=failure)
    if is_read_between:
        assert results(tune()) in (["crashed"], ["out of memory"])
    environment = os.environ | {"FIRST": "echo started > $PIPE; read", "PIPE": os.path.abspath("bin/pipe")}
    os.mkfifo("bin/pipe")
    with subprocess.Popen(["bash", "trials/trial-1/run.sh"], env=environment, stdin=subprocess.PIPE):
        Path("bin/pipe").read_text()
        found = tune()
    assert (results(found), waiting(found)) == ([], [1])
    assert results(tune()) == [3] == results(tune())
    assert failure in Path("trials/trial-1/output.log.old").read_text()


def test_a_time_gives_way_only_to_a_newer_time(tune):
    tune()
    run_by_hand()
    assert results(tune()) == [3]
    run_by_hand(MS="2000")
    assert results(tune()) == [2]
    run_by_hand(FAIL="RuntimeError: no")
    assert results(tune()) == [2]
    shutil.rmtree("trials/trial-1")
    assert results(tune()) == [2]


def test_a_waiting_trial_follows_its_folder(tune):
    tune()
    Path("trials").rename("moved")
    assert waiting(tune(folder="moved")) == [1]
    assert run_by_hand("moved/trial-1/run.sh") == 0
    assert results(tune(folder="moved")) == [3]


@pytest.mark.parametrize(
    ("name", "old", "new"), [("train.sh", "torchrun", "MS=2000 torchrun"), ("env.sh", "", "export MS=2000")]
)
def test_a_waiting_trial_follows_the_script(tune, name, old, new):
    tune()
    edit(name, old, new)
    assert "trial 1 is written anew" in notes(tune())
    run_by_hand()
    found = tune()
    assert results(found) == [2] and "another version" not in notes(found)


def test_otherwise_a_waiting_trial_keeps_the_users_edits(tune):
    tune()
    edit("trials/trial-1/run.sh", "#!/bin/bash\n", "#!/bin/bash\n#SBATCH --account=mine\n")
    tune()
    assert "--account=mine" in Path("trials/trial-1/run.sh").read_text()


def test_a_file_that_the_user_gave_a_waiting_trial_stays(tune):
    tune()
    Path("trials/trial-1/work/hostfile").write_text("node1")
    Path("trials/trial-1/work/pretrain_gpt.py").write_text("mine")
    os.utime("pretrain_gpt.py", (0, 0))
    edit("env.sh", "", "export MS=2000")
    tune()
    assert Path("trials/trial-1/work/pretrain_gpt.py").read_text() == "mine"
    assert Path("trials/trial-1/work/hostfile").read_text() == "node1"
    assert Path("trials/trial-1/work/env.sh").read_text() == "export MS=2000"


def test_a_trial_that_was_cancelled_starts_with_a_clean_log(tune):
    tune()
    cancelled = os.environ | {"FIRST": f"echo {OUT_OF_MEMORY}; kill -TERM 0"}
    subprocess.run(["bash", "trials/trial-1/run.sh"], env=cancelled, start_new_session=True, check=False)
    assert OUT_OF_MEMORY in Path("trials/trial-1/output.log").read_text()
    run_by_hand()
    assert results(tune()) == [3]


def test_a_dry_run_reads_the_logs_and_changes_nothing(tune):
    def files():
        return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in Path().rglob("*") if path.is_file()}

    assert waiting(tune("--trials", 2)) == [1, 2]
    run_by_hand("trials/trial-2/run.sh")
    edit("train.sh", "--num-workers 0", "--num-workers 8")
    before = files()
    found = tune("--trials", 2, "--dry-run")
    assert (results(found), waiting(found)) == ([3], [1]) and files() == before
