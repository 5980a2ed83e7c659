"""A study that outlives its process, and that processes share."""

import errno
import json
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend
from optuna.trial import TrialState

import planner
from planner.optimize.result import Options
from planner.optimize.run import search

JOB = ["search", "llama3.2-1b", "--device", "a100-40gb", "--gpus", "8", "--seq-len", "4096", "--global-batch", "8"]
JOB += ["--cp", "1", "--pp", "4", "--vpp", "1,2", "--gap", "0", "--alternatives", "0", "--json"]
# The command line, but that it stops inside the Nth trial, says so, and waits for a line of input.
PAUSING = """
import itertools, sys
from planner.cli.main import run
from planner.optimize.objective import Objective

solve, calls = Objective.solve, itertools.count(1)

def pausing(*arguments, **keywords):
    if next(calls) == int(sys.argv[1]):
        print("paused", flush=True)
        sys.stdin.readline()
    return solve(*arguments, **keywords)

Objective.solve = pausing
sys.exit(run(sys.argv[2:]))
"""


@pytest.fixture(params=["journal", "sqlite"])
def storage(request, tmp_path):
    return str(tmp_path / "study.log") if request.param == "journal" else f"sqlite:///{tmp_path / 'study.db'}"


def opened(storage):
    return storage if "://" in storage else optuna.storages.JournalStorage(JournalFileBackend(storage))


def study_in(storage):
    return optuna.load_study(study_name="planner", storage=opened(storage))


def step_s(answer):
    return answer["plan"]["predicted"]["step_time_s"]


@pytest.fixture
def paused():
    started = []

    def start(storage, trial):
        command = [sys.executable, "-c", PAUSING, str(trial), *JOB, "--storage", storage]
        started.append(process := subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True))
        assert process.stdout.readline() == "paused\n"
        return process

    yield start
    for process in started:
        with process:
            process.kill()


def test_optuna_opens_the_study_and_a_second_run_adds_no_trial(cli, storage):
    first = cli(*JOB, "--storage", storage).json()
    study = study_in(storage)
    trials = study.trials
    assert first["plan"] == cli(*JOB).json()["plan"]
    assert study.best_value == pytest.approx(step_s(first))
    assert all(study.best_params[name] == first["plan"]["strategy"][name] for name in ("tp", "pp", "micro_batch"))
    again = cli(*JOB, "--storage", storage).json()
    assert again["plan"] == first["plan"] and again["search"]["gap"] == first["search"]["gap"] == 0
    assert len(study_in(storage).trials) == len(trials)


def test_a_killed_search_resumes_and_redoes_only_the_unfinished_trial(cli, storage, paused, tmp_path):
    whole = cli(*JOB, "--storage", tmp_path / "whole.log").json()
    winner = study_in(str(tmp_path / "whole.log")).best_trial
    process = paused(storage, winner.number + 1)
    process.kill()
    assert process.wait() == -signal.SIGKILL
    *finished, unfinished = study_in(storage).trials
    assert unfinished.state == TrialState.RUNNING and unfinished.params == winner.params
    resumed = cli(*JOB, "--storage", storage).json()
    assert step_s(resumed) == pytest.approx(step_s(whole), rel=2e-5) and resumed["search"]["gap"] == 0
    later = study_in(storage).trials[unfinished.number + 1 :]
    assert winner.params in [trial.params for trial in later]
    # A layout may be taken further, but no trial only repeats what an earlier one showed.
    shown = [(trial.params, trial.value, trial.user_attrs["result"]["bound_s"]) for trial in (*finished, *later)]
    assert all(shown.count(result) == 1 for result in shown)


def test_two_processes_share_one_study(cli, storage, paused):
    other = paused(storage, 2)
    here = cli(*JOB, "--storage", storage).json()
    before = study_in(storage).trials
    assert [trial.number for trial in before if trial.state == TrialState.RUNNING] == [1]
    there = json.loads(other.communicate("\n")[0])
    assert other.returncode == 0
    assert step_s(here) == pytest.approx(step_s(cli(*JOB).json()), rel=2e-5) == step_s(there)
    after = study_in(storage).trials
    assert len(after) == len(before) and all(trial.state.is_finished() for trial in after)


def test_two_jobs_find_what_one_does(cli):
    command = [sys.executable, "-m", "planner", *JOB, "--jobs", "2"]
    shared = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert step_s(shared) == pytest.approx(step_s(cli(*JOB).json()), rel=2e-5) and shared["search"]["gap"] == 0


def test_a_study_made_for_other_inputs_is_refused(cli, tmp_path):
    path = tmp_path / "study.log"
    first = [*JOB, "--trials", 1, "--storage", path]
    assert cli(*first).status == 0
    count = len(study_in(str(path)).trials)
    others = {
        "job": ["--seq-len", 2048],
        "cluster": ["--device", "h100"],
        "space": ["--tp", 2],
        "framework": ["--framework", "generic"],
        "margin": ["--margin", 5],
        "recompute": ["--per-stage-recompute"],
    }
    for name, flags in others.items():
        refused = cli(*first, *flags)
        assert refused.status == 2 and "other inputs" in refused.err and name in refused.err
    assert cli("search", "llama3.2-3b", *first[2:]).status == 2
    assert len(study_in(str(path)).trials) == count
    assert cli(*first, "--tp", 2, "--study", "second").status == 0


@pytest.mark.parametrize("form", ["{}", "sqlite:///{}"])
@pytest.mark.parametrize("content", [b"model: llama3-8b\n" * 20, b'{"id": 1}\n' * 20])
def test_a_file_that_is_no_study_is_left_whole(cli, tmp_path, form, content):
    path = tmp_path / "precious"
    path.write_bytes(content)
    assert cli(*JOB, "--storage", form.format(path)).status == 2
    assert path.read_bytes() == content and list(tmp_path.iterdir()) == [path]


def test_a_journal_that_was_cut_inside_a_line_resumes(cli, tmp_path):
    """As after a kill during a write, or on a full disk."""
    path = tmp_path / "study.log"
    cli(*JOB, "--trials", 2, "--storage", path)
    path.write_bytes(path.read_bytes()[:-20])
    resumed = cli(*JOB, "--storage", path)
    assert resumed.status == 0, resumed.err
    assert step_s(resumed.json()) == pytest.approx(step_s(cli(*JOB).json()), rel=2e-5)


def test_a_study_that_knows_other_values_of_a_dimension_keeps_its_trials(cli, storage):
    """As one from an earlier release does, whose micro-batches had a cap."""
    fresh = cli(*JOB, "--storage", storage, "--study", "fresh").json()
    marks = optuna.load_study(study_name="fresh", storage=opened(storage)).user_attrs
    earlier = optuna.create_study(study_name="planner", storage=opened(storage))
    for name, value in marks.items():
        earlier.set_user_attr(name, value)
    earlier.tell(earlier.ask({"micro_batch": optuna.distributions.CategoricalDistribution([1])}), 1e-3)
    assert cli(*JOB, "--storage", storage).json()["plan"] == fresh["plan"]
    kept, *new = study_in(storage).trials
    assert (kept.params, kept.value) == ({"micro_batch": 1}, 1e-3)
    assert new and all("micro_batch.2" in trial.params for trial in new)


def test_several_can_create_one_database_at_once(tmp_path):
    storage = f"sqlite:///{tmp_path / 'new.db'}"
    plan = planner.load("llama3.2-1b", device="h100", gpus=1, global_batch=1)
    with ThreadPoolExecutor(3) as pool:
        results = list(pool.map(lambda _: search(plan, Options(storage=storage)), range(3)))
    assert len({result.plan.strategy for result in results}) == 1


def test_searches_in_threads_agree_and_leave_optunas_verbosity_as_it_was():
    optuna.logging.set_verbosity(optuna.logging.INFO)
    job = {"device": "a100", "gpus": 4, "global_batch": 8}
    with ThreadPoolExecutor(4) as pool:
        plans = list(pool.map(lambda _: planner.search("llama3.2-1b", **job).plan, range(4)))
    assert optuna.logging.get_verbosity() == optuna.logging.INFO
    assert all(plan == planner.search("llama3.2-1b", **job).plan for plan in plans[:2])


def test_workers_end_when_their_search_is_killed(tmp_path):
    path = tmp_path / "study.log"
    job = ["search", "llama3-70b", "--device", "a100", "--gpus", "64", "--exhaustive", "--jobs", "2", "--storage", path]
    with subprocess.Popen([sys.executable, "-m", "planner", *job], stdout=subprocess.PIPE) as process:
        while not (path.exists() and b'"result"' in path.read_bytes()):
            assert process.poll() is None
            time.sleep(0.1)
        process.kill()
        process.communicate(timeout=60)  # the pipe closes only when the worker, which shares it, has ended too


def test_a_journal_that_cannot_grow_is_named(cli, tmp_path, monkeypatch):
    append = JournalFileBackend.append_logs

    def until_full(backend, logs):
        if "param_name" in logs[0]:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        append(backend, logs)

    monkeypatch.setattr(JournalFileBackend, "append_logs", until_full)
    failed = cli(*JOB, "--storage", tmp_path / "study.log")
    assert failed.status == 2 and "study.log: No space left" in failed.err
