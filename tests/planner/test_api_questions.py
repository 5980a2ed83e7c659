"""The Python API answers as the commands do."""

import json
import sys

import pytest

import planner

JOB = {"device": "h100", "gpus": 2, "global_batch": 16}
FLAGS = ("llama3.2-1b", "--device", "h100", "--global-batch", 16, "--json")


def plain(data):
    return json.loads(json.dumps(data))


def test_size(cli):
    sizing = planner.size(
        "llama3.2-1b", **JOB | {"gpus": [1, 2]}, tokens=1e9, price_per_gpu_hour={"h100": 2.5}, restart_s=60, tp=1
    )
    flags = ("--gpus", "1,2", "--tokens", "1B", "--price-per-gpu-hour", 2.5, "--restart-time", "1min", "--tp", 1)
    assert plain(sizing.to_dict()) == cli("search", *FLAGS, *flags).json()
    with pytest.raises(planner.InputError, match="deadline"):
        planner.size("llama3.2-1b", **JOB, tokens="1B", deadline_days=-1)


def test_why(cli):
    best = planner.search("llama3.2-1b", **JOB).plan
    asked = cli("search", *FLAGS, "--gpus", 2, "--why", "tp=2").json()["why"][0]
    assert plain(planner.why(best, tp=2).to_dict()) == asked
    assert planner.why(best, tp=3).outcome == "illegal"


def test_calibrate():
    runs = [planner.estimate("llama3.2-1b", **JOB, micro_batch=size) for size in (1, 2, 4)]
    slow = [run.replace(measured={"step_time_s": 1.5 * run.predicted.step_time_s}) for run in runs]
    calibration = planner.calibrate(slow).calibration
    plain_s, calibrated_s = (
        planner.estimate("llama3.2-1b", **JOB, micro_batch=8, calibration=given).predicted.step_time_s
        for given in (None, calibration)
    )
    assert calibrated_s / plain_s == pytest.approx(1.5, rel=0.1)


def test_tune(tmp_path, capsys):
    trial = "import os; open(os.environ['PLANNER_RESULT'], 'w').write('{\"oom\": false, \"step_time_s\": 0.75}')"
    result = planner.tune("llama3.2-1b", tmp_path, trials=1, command=[sys.executable, "-c", trial], **JOB)
    assert result.plan.measured["step_time_s"] == 0.75
    assert capsys.readouterr() == ("", "")


def test_apply_writes_only_when_it_is_saved(tmp_path):
    script = tmp_path / "train.sh"
    script.write_text(planner.export("llama3.2-1b", "torchrun", **JOB, tp=1).text)
    before = script.read_text()
    applied = planner.apply(planner.estimate(script, **JOB, tp=2), script)
    assert script.read_text() == before
    applied.save()
    assert planner.load(script, **JOB).strategy.tp == 2


def test_verify_names_what_it_cannot_trace():
    with pytest.raises(planner.InputError, match="only on an accelerator"):
        planner.verify("llama3.2-1b", **JOB, tp=1)
