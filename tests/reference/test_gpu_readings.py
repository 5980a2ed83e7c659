"""The estimate against plans that were trained on a real GPU, by tests/gpu/record.py. No constant is fitted to them."""

import json
import re
from pathlib import Path
from statistics import mean

import pytest

import planner

ROOT = Path(__file__).parents[2]
READINGS = [json.loads(line) for line in (ROOT / "tests/gpu/readings/h100.jsonl").read_text("utf-8").splitlines()]
FINISHED = [run for run in READINGS if not run["measured"]["oom"]]


def error(run, key):
    return getattr(planner.estimate(run).predicted, key) / run["measured"][key] - 1


@pytest.mark.parametrize("run", READINGS, ids=lambda run: run["id"])
def test_what_ran_is_said_to_fit_and_nothing_else(run):
    assert planner.estimate(run).predicted.fits != run["measured"]["oom"]


@pytest.mark.parametrize("run", FINISHED, ids=lambda run: run["id"])
def test_allocated_memory_is_never_far_above_the_estimate(run):
    assert error(run, "peak_allocated_gib") > -0.03


@pytest.mark.parametrize(
    ("label", "key"),
    [("Allocated", "peak_allocated_gib"), ("Reserved", "peak_reserved_gib"), ("Step time", "step_time_s")],
)
def test_the_mean_errors_in_the_manual(label, key):
    page = (ROOT / "docs/accuracy.md").read_text("utf-8")
    runs, percent = re.search(rf"\| {label} \| (\d+) \| ([\d.]+)% \|", page).groups()
    errors = [abs(error(run, key)) for run in FINISHED if key in run["measured"]]
    assert len(errors) == int(runs)
    assert 100 * mean(errors) == pytest.approx(float(percent), abs=0.15)
