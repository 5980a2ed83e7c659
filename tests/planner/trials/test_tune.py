"""`planner tune` with shell commands that stand in for training."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
from pathlib import Path

import optuna
import pytest

import planner
from planner.optimize.study.storage import open_storage
from planner.trials.tuning import outcomes
from planner.trials.tuning.commands import OwnCommand
from planner.trials.tuning.folder import TrialCommand
from planner.trials.tuning.pools import plan_key

JOB = {"device": "h100", "gpus": 8, "seq_len": 4096, "global_batch": 64}
# All within a few percent of each other, so that each is worth a trial.
LAYOUTS = {"a": {"tp": 1}, "b": {"zero": 0}, "c": {"recompute_modules": "layernorm"}, "d": {"micro_batch": 2}}
ID = """$(sed -E 's/.*"id": *"([a-z]+)".*/\\1/;t;d' "$PLANNER_PLAN")"""


def plan_of(name, **layout):
    return planner.estimate("llama3.2-1b", **JOB | (layout or LAYOUTS[name])).replace(id=name)


def reports(**measured):
    return f'echo {shlex.quote(json.dumps(measured))} > "$PLANNER_RESULT"'


def prints(steps, step_ms=500):
    line = f" iteration $i/ 99 | elapsed time per iteration (ms): {step_ms}.0 | global batch size: 64 |"
    return f'for i in $(seq {steps}); do echo "{line}"; done'


def by_id(**actions):
    cases = " ".join(f"{name}) {action} ;;" for name, action in actions.items())
    return ["bash", "-c", f"case {ID} in {cases} esac"]


def is_alive(pid_file):
    status = Path(f"/proc/{pid_file.read_text().strip()}/stat")
    return status.exists() and ") Z " not in status.read_text()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


@pytest.fixture
def tune(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("SLURM_JOB_ID", raising=False)

    def call(names, command, *flags, status=0, as_json=True):
        plans = [plan_of(name) if isinstance(name, str) else name for name in names]
        Path("plans.jsonl").write_text("".join(json.dumps(plan.to_dict()) + "\n" for plan in plans))
        flags = (*flags, "--json") if as_json else flags
        done = cli("tune", "--candidates", "plans.jsonl", "--dir", "trials", *flags, "--", *command)
        assert done.status == status, done.err
        return done.json() if as_json and status != 2 else done

    return call


def tried(found):
    return [trial["id"] for trial in found["trials"]]


def test_it_settles_on_the_fastest_measured_plan(tune):
    predicted = {name: plan_of(name).predicted.step_time_s for name in "abc"}
    favourite, second, third = sorted(predicted, key=predicted.get)
    slowdowns = {favourite: 1.5, second: 1.0, third: 1.2}
    times = {name: slowdown * predicted[name] for name, slowdown in slowdowns.items()}
    found = tune("abc", by_id(**{name: reports(step_time_s=time_s) for name, time_s in times.items()}))
    assert tried(found)[0] == favourite and found["plan"]["id"] == min(times, key=times.get) != favourite
    assert found["plan"]["predicted"]["step_time_s"] == found["plan"]["measured"]["step_time_s"]
    for name in tried(found):
        again = planner.estimate(plan_of(name), calibration="trials/calibration.yaml")
        assert again.predicted.step_time_s == times[name]
    study = optuna.load_study(study_name="tune", storage=open_storage("trials/study.log"))
    assert study.best_value == min(times.values())
    assert planner.load("trials/plan.yaml").id == found["plan"]["id"]


def test_it_stops_when_nothing_is_likely_to_gain(tune):
    hopeless = plan_of("z", tp=8, recompute_layers="all")
    assert hopeless.predicted.step_time_s > 1.8 * plan_of("a").predicted.step_time_s
    found = tune(["a", hopeless], by_id(a=reports(step_time_s=plan_of("a").predicted.step_time_s)))
    assert (tried(found), found["stopped"]) == (["a"], "nothing to gain")


def test_a_twin_of_a_measured_plan_is_not_the_next_trial(tune):
    first = plan_of("a", tp=2, micro_batch=2)
    twin = first.replace(id="twin")
    other = plan_of("other", tp=2, micro_batch=2, zero=0, recompute_modules="layernorm")
    assert other.predicted.step_time_s > first.predicted.step_time_s
    found = tune([first, twin, other], ["bash", "-c", reports(step_time_s=first.predicted.step_time_s)], "--trials", 2)
    assert tried(found) == ["a", "other"]


FAILURES = {
    "out of memory": "echo 'torch.OutOfMemoryError: CUDA out of memory.'; exit 1",
    "crashed": f"{prints(4)}; echo 'ValueError: no such kernel'; exit 1",
    "hung": f"{prints(4)}; sleep 60",
    "pre-empted": f"{prints(4)}; echo '*** JOB 7 ON n1 CANCELLED AT 12:00 DUE TO PREEMPTION ***'; exit 1",
}


@pytest.mark.parametrize(("ending", "action"), FAILURES.items())
def test_failures_are_told_apart_and_cost_only_their_trial(tune, tmp_path, ending, action):
    command = f"if mkdir {tmp_path}/once; then {action}; else {prints(12)}; fi"
    found = tune("abcd", ["bash", "-c", command], "--trials", 2, "--hang-after", 1 if ending == "hung" else 60)
    failed, finished = (trial["measured"] for trial in found["trials"])
    assert (failed == {"oom": True}) if ending == "out of memory" else (failed["failure"] == ending)
    assert finished["step_time_s"] == 0.5 == found["plan"]["measured"]["step_time_s"]
    assert (len(set(tried(found))) == 1) == (ending == "pre-empted")
    assert ("no such kernel" in failed.get("reason", "")) == (ending == "crashed")


def test_running_out_of_memory_teaches_the_memory_model(tune):
    needed_gib = max(rank.needed_gib for rank in plan_of("a", tp=1, micro_batch=2).predicted.memory_by_rank)
    device = {"name": "mine", "like": "h100", "memory_gib": needed_gib / 0.85}
    plans = [plan_of(name, tp=1, micro_batch=2, overlap_dp=name == "a", device=device) for name in "ab"]
    roomy = plan_of("c", tp=2, recompute_layers="all", device=device)
    found = tune([*plans, roomy], by_id(a=reports(oom=True), b=reports(oom=True), c=reports(step_time_s=2)))
    assert tried(found)[:2] == ["a", "c"] and found["plan"]["id"] == "c"
    assert not planner.estimate(plans[1], calibration=found["calibration"] | {"jobs": []}).predicted.fits


def test_a_command_that_never_ends_is_stopped_after_its_steps(tune, tmp_path, monkeypatch):
    monkeypatch.setattr(outcomes, "LINGER_S", 0)
    command = f"setsid sleep 60 & echo $! > {tmp_path}/pid; {prints(12)}; sleep 60"
    assert tune("a", ["bash", "-c", command])["plan"]["measured"]["step_time_s"] == 0.5
    assert not is_alive(tmp_path / "pid")


def test_a_log_of_another_plan_is_not_believed(tune):
    found = tune("a", ["bash", "-c", prints(12).replace("size: 64", "size: 32")], status=1)
    assert found["plan"] is None and "another plan" in found["trials"][0]["measured"]["reason"]


@pytest.mark.parametrize("result", ["{cut", "[1]", '{"step_time_s": -1}', '{"oom": false}', '{"step_time_s": NaN}'])
def test_a_bad_result_is_a_failed_trial(tune, result):
    found = tune("a", ["bash", "-c", f"echo '{result}' > $PLANNER_RESULT"], status=1)
    assert found["trials"][0]["measured"]["failure"] == "crashed"


def test_a_mended_command_gets_the_failed_trials_back(tune):
    tune("ab", ["false"], "--trials", 2, status=1)
    assert len(tune("ab", ["bash", "-c", prints(12)], "--trials", 2)["trials"]) == 2


def test_a_log_that_the_command_writes_does_not_make_it_another_command(tune, tmp_path):
    command = ["bash", "-c", f'date +%N >> "$0"; {reports(oom=True)}', str(tmp_path / "mine.log")]
    for _ in range(2):
        tune("ab", command, "--trials", 1, status=1)
    assert len((tmp_path / "mine.log").read_text().split()) == 1


def test_a_trial_reads_the_users_files_and_leaves_them_as_they_are(tune, tmp_path):
    files = {"data/a": "1", "checkpoints/latest": "7", "mine/latest_checkpointed_iteration.txt": "7", "notes": "2"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    checks = "test -f data/a && test ! -e checkpoints/latest && test ! -e mine/latest_checkpointed_iteration.txt"
    script = f"{checks} || exit 1\necho 8 > checkpoints/latest; echo 3 > notes\n{prints(12)} > train.log\n"
    (tmp_path / "train.sh").write_text(script)
    assert tune("a", ["bash", "train.sh"])["plan"]["measured"]["step_time_s"] == 0.5
    assert {name: (tmp_path / name).read_text() for name in files} == files and not (tmp_path / "train.log").exists()


def test_the_same_command_goes_on_and_another_job_is_refused(tune, tmp_path):
    command = ["bash", "-c", f"echo {ID} >> {tmp_path}/visits; {prints(12)}"]
    first = tried(tune("abcd", command, "--trials", 1))
    assert tried(tune("abcd", command, "--trials", 1)) == first
    both = tried(tune("abcd", command, "--trials", 2))
    assert both[:1] == first and (tmp_path / "visits").read_text().split() == both and len(set(both)) == 2
    assert "another job" in tune("abc", command, status=2).err


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_a_kill_leaves_no_process_and_the_trial_is_run_again(tune, tmp_path, how):
    pid = tmp_path / "pid"
    command = ["bash", "-c", f"[ -e {pid} ] || {{ setsid sleep 60 & echo $! > {pid}; wait; }}; {prints(12)}"]
    tune("ab", command, "--dry-run")
    arguments = ["tune", "--candidates", "plans.jsonl", "--dir", "trials", "--", *command]
    with subprocess.Popen(
        [sys.executable, "-m", "planner", *arguments],
        stderr=subprocess.DEVNULL,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        wait_until(lambda: pid.exists() and pid.read_text())
        process.send_signal(how)
    wait_until(lambda: not is_alive(pid))
    found = tune("ab", command, "--trials", 1)
    assert [trial["measured"]["step_time_s"] for trial in found["trials"]] == [0.5]


def test_several_at_once(tune, tmp_path):
    meet = f"touch {tmp_path}/here.$$; until [ $(ls {tmp_path}/here.* | wc -l) = 2 ]; do sleep 0.02; done"
    found = tune("abcd", ["bash", "-c", f"{meet}; {prints(12)}"], "--trials", 2, "--at-once", 2, "--timeout", 20)
    assert [trial["measured"]["step_time_s"] for trial in found["trials"]] == [0.5, 0.5]


def test_without_a_launcher_it_writes_scripts_and_reads_their_logs(tune):
    arguments = ("abcd", ["bash", "-c", prints(12)], "--launcher", "none", "--trials", 3)
    for _ in range(2):
        found = tune(*arguments)
        assert (found["plan"], [trial["number"] for trial in found["waiting"]]) == (None, [1, 2])
    assert "trial-2/run.sh" in tune(*arguments, as_json=False).out
    subprocess.run(["bash", "trials/trial-1/run.sh"], check=True)
    Path("trials/trial-2/output.log").write_text("CUDA out of memory\n")  # run elsewhere, and copied here
    found = tune(*arguments)
    assert [trial["measured"] for trial in found["trials"]] == [{"oom": False, "step_time_s": 0.5}, {"oom": True}]


def test_the_budget_limits_gpu_hours(tune):
    steps_s = 3 * plan_of("a", tp=1, seq_len=64, global_batch=8).predicted.step_time_s
    plans = [plan_of(name, tp=tp, seq_len=64, global_batch=8) for name, tp in (("a", 1), ("b", 2))]
    flags = ("--trial-steps", 3, "--budget")
    assert "does not cover" in tune(plans, ["true"], *flags, 8 * steps_s / 3600 / 10, status=2).err
    found = tune(plans, ["sleep", "60"], *flags, 8 * (steps_s + 0.3) / 3600, status=1)
    assert [trial["measured"]["failure"] for trial in found["trials"]] == ["timed out"] and found["stopped"] == "budget"


def test_a_dry_run_shows_the_command_and_leaves_nothing(tune, tmp_path):
    done = tune("abcd", ["touch", f"{tmp_path}/ran"], "--dry-run", "--launcher", "slurm", as_json=False)
    assert "sbatch --time=31" in done.out and "#SBATCH --gpus-per-node=8" in done.out and "touch " in done.out
    assert os.listdir(tmp_path) == ["plans.jsonl"]


def test_a_job_is_searched_and_other_families_are_in_reach(cli, tmp_path, monkeypatch):
    """The favourite's family is slow here, for a reason that no constant describes."""
    monkeypatch.chdir(tmp_path)
    job = JOB | {"cp": 1, "vpp": 1, "zero": 1}
    favourite = planner.search("llama3.2-1b", **job).plan
    answer = (
        "import json, os; plan = json.load(open(os.environ['PLANNER_PLAN'])); "
        f"slow = 1.6 if plan['strategy']['tp'] == {favourite.strategy.tp} else 1; "
        f"time_s = slow * {favourite.predicted.step_time_s}; "
        "json.dump({'measured': {'step_time_s': time_s}}, open(os.environ['PLANNER_RESULT'], 'w'))"
    )
    flags = [f"--{key.replace('_', '-')}={value}" for key, value in job.items()]
    done = cli("tune", "llama3.2-1b", *flags, "--dir", "trials", "--", sys.executable, "-S", "-c", answer)
    assert "Next: planner export trials/plan.yaml" in done.out and "(measured)" in done.out
    assert planner.load("trials/trial-1/plan.json").strategy == favourite.strategy
    assert planner.load("trials/plan.yaml").strategy.tp != favourite.strategy.tp


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((), "either INPUT"),
        (("gpt2", "--device", "h100", "--trials", 0), "--trials should be"),
        (("gpt2", "--device", "h100", "--launcher", "pbs"), "unknown launcher"),
        (("gpt2", "--device", "h100", "--", "no-such-program"), "no such command"),
        (("gpt2", "--device", "h100", "--gpus", 1, "--launcher", "local"), "pretrain_gpt.py is not here"),
    ],
)
def test_bad_requests_are_refused(cli, tmp_path, arguments, message):
    done = cli("tune", "--dir", tmp_path / "trials", *arguments)
    assert done.status == 2 and message in done.err


@pytest.mark.parametrize(
    ("action", "reason"),
    [
        (prints(12, step_ms=400).replace("64 |", "64 | loss scale: 1.0 | grad norm: nan |"), "not finite"),
        (prints(12, step_ms=400).replace("64 |", "64 | number of skipped iterations: 1 |"), "no optimizer step"),
        # 6 FLOPs for each of 1.2 billion weights and 2**18 tokens take 8 H100s 0.24 s at their peak.
        (prints(12, step_ms=200), "impossible"),
        (reports(step_time_s=0.2), "impossible"),
    ],
)
def test_a_trial_that_did_not_really_train_neither_wins_nor_teaches(tune, tmp_path, action, reason):
    found = tune(
        "abcd", ["bash", "-c", f"if mkdir {tmp_path}/once; then {action}; else {prints(12)}; fi"], "--trials", 2
    )
    assert reason in found["trials"][0]["measured"]["reason"] and found["plan"]["measured"]["step_time_s"] == 0.5
    assert [run["measured"]["step_time_s"] for job in found["calibration"]["jobs"] for run in job["runs"]] == [0.5]


def test_an_fp16_trial_outlasts_the_steps_that_it_skips(tune):
    line = " iteration $i/ 99 | elapsed time per iteration (ms): 500.0 | number of skipped iterations: $((i < 18)) |"
    found = tune(
        [plan_of("a", tp=1, precision="fp16")],
        ["bash", "-c", f'for i in $(seq $PLANNER_STEPS); do echo "{line}"; done'],
    )
    assert found["plan"]["measured"]["step_time_s"] == 0.5


BUSY = (
    "CUDA out of memory. Tried to allocate 2.00 MiB. GPU 0 has a total capacity of 79.11 GiB of which 0 bytes is free. "
    "Process 7 has 77.11 GiB memory in use. Including non-PyTorch memory, this process has 2.00 GiB memory in use. "
    "Of the allocated memory 1.00 GiB is allocated by PyTorch, and 0 bytes is reserved by PyTorch but unallocated."
)


@pytest.mark.parametrize(
    ("error", "plans_tried", "words"),
    [(BUSY, 1, "a device in use"), ("FileNotFoundError: $PWD/data.json", 2, "the command's, not the plans'")],
)
def test_a_fault_that_is_not_the_plans_stops_the_tuning_until_it_is_mended(tune, tmp_path, error, plans_tried, words):
    command = ["bash", "-c", f'[ -e {tmp_path}/mended ] || {{ echo "{error}"; exit 1; }}; {prints(12)}']
    found = tune("abcd", command, "--trials", 4, status=1)
    assert (len(tried(found)), len(set(tried(found))), found["stopped"]) == (2, plans_tried, "common fault")
    assert found["calibration"] is None and words in " ".join(found["notes"])
    (tmp_path / "mended").touch()
    again = tune("abcd", command, "--trials", 1)
    assert tried(again) == tried(found)[:1] and again["plan"]["measured"]["step_time_s"] == 0.5


@pytest.mark.parametrize(
    "action", [f"echo 'ImportError: no apex'; echo ValueError: {ID}", f"{prints(1)}; echo 'ValueError: late'"]
)
def test_crashes_that_may_be_the_plans_do_not_stop_it(tune, action):
    assert len(tried(tune("abcd", ["bash", "-c", f"{action}; exit 1"], "--trials", 3, status=1))) == 3


def test_plans_with_the_same_command_and_files_are_tried_once(tune, monkeypatch):
    def command_for(maker, plan):
        config = Path(f"trials/{plan_key(plan)}.json").resolve()
        script = f"cat {config}; {prints(12)}"
        files = {config: str(plan.chosen.micro_batch)}  # only `d` has its own
        return TrialCommand(["bash", "-c", 'source "$PLANNER_SCRIPT"'], script, files=files)

    monkeypatch.setattr(OwnCommand, "command_for", command_for)
    for trials in (1, 4):  # a later call knows them too
        found = tune("abcd", ["true"], "--trials", trials)
    assert len(tried(found)) == 2 and "d" in tried(found)
