"""Which plans `planner tune` tries, on clusters that are the simulator under other constants."""

import json
import sys
from pathlib import Path

import pytest

import planner

JOB = {"device": "h100", "gpus": 32, "seq_len": 4096, "global_batch": 64, "cp": 1}
SLOW_NETWORK = {"network_efficiency": 1 / 8, "p2p_efficiency": 1 / 8}
# The first five share their weights across nodes, and lead on a healthy network.
LAYOUTS = [
    *({"tp": tp, "pp": 1, "zero": 3, "micro_batch": size} for tp, size in [(1, 2), (1, 1), (2, 2), (2, 4)]),
    {"tp": 1, "pp": 1, "zero": 2, "micro_batch": 1},
    {"tp": 1, "pp": 4, "vpp": 4, "zero": 1, "micro_batch": 1},
]
ANSWER = """import json, os
plan = json.load(open(os.environ["PLANNER_PLAN"]))
json.dump({"step_time_s": json.load(open("times.json"))[plan["id"]]}, open(os.environ["PLANNER_RESULT"], "w"))
"""


@pytest.fixture
def tune(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def call(truth, folder, *flags, layouts=LAYOUTS, crashing=None):
        plans = [planner.estimate("llama3-8b", **JOB | layout).replace(id=n) for n, layout in enumerate(layouts)]
        real = [planner.estimate(plan, calibration={"device": "h100", "factors": truth}) for plan in plans]
        times_s = [plan.predicted.step_time_s for plan in real]
        Path("times.json").write_text(json.dumps(["crash" if n == crashing else s for n, s in enumerate(times_s)]))
        Path("plans.jsonl").write_text("".join(json.dumps(plan.to_dict()) + "\n" for plan in plans))
        command = [sys.executable, "-S", "-c", ANSWER]
        done = cli(
            "tune", "--candidates", "plans.jsonl", "--dir", folder, "--launcher", "local", *flags, "--", *command
        )
        assert done.status == 0, done.err
        return done, times_s

    return call


def tried(done):
    return [trial["id"] for trial in done.json()["trials"]]


def test_after_a_slow_trial_it_tries_a_plan_that_needs_less_of_the_network(tune):
    healthy, _ = tune({}, "healthy", "--trials", 2, "--json")
    done, times_s = tune(SLOW_NETWORK, "slow", "--trials", 2, "--json")
    fastest = times_s.index(min(times_s))
    assert fastest not in tried(healthy)
    assert done.json()["plan"]["id"] == fastest


def test_of_the_plans_that_a_calibration_has_timed_only_the_fastest_runs_again(tune):
    first, _ = tune({}, "first", "--trials", 3, "--json")
    second, _ = tune({}, "second", "--trials", 3, "--json", "--calibration", "first/calibration.yaml")
    assert len(tried(first)) == 3
    assert set(tried(first)) & set(tried(second)) == {first.json()["plan"]["id"]}


def test_if_that_one_now_fails_the_next_fastest_runs(tune):
    first, times_s = tune({}, "first", "--trials", 3, "--json")
    fastest, runner_up, _ = sorted(tried(first), key=times_s.__getitem__)
    second, _ = tune({}, "second", "--trials", 3, "--json", "--calibration", "first/calibration.yaml", crashing=fastest)
    assert second.json()["plan"]["id"] == runner_up


def test_the_table_names_the_switches_in_which_trials_differ(tune):
    layouts = [LAYOUTS[-1] | {"cuda_graphs": is_on} for is_on in (False, True)]
    done, _ = tune({"time_scale": 1.5}, "trials", "--trials", 2, layouts=layouts)
    assert "cuda_graphs true" in done.out and "cuda_graphs false" in done.out
