"""The Python API is a good guest in a training script. Each check needs a fresh process."""

import subprocess
import sys

import pytest

import planner
from planner import catalog

STATE = """
import gc, logging, os, random, signal, sys, threading, warnings
import numpy, optuna, ortools.sat.python.cp_model  # what importing these does is their own affair

def state():
    loggers = [logging.root, logging.getLogger("optuna")]
    return {
        "logging": [(log.level, list(log.handlers), log.propagate) for log in loggers] + [logging.root.manager.disable],
        "gc": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "environment": (dict(os.environ), os.getcwd(), os.listdir(), list(sys.path), list(sys.argv)),
        "random": (random.getstate(), numpy.random.get_state()[1].tolist(), numpy.random.get_state()[2:]),
        "warnings": list(warnings.filters),
        "process": (sys.stdout, sys.stderr, sys.excepthook, sys.getrecursionlimit(), threading.active_count()),
    }

before = state()
import planner
job = dict(device="a100", gpus=8, global_batch=32)
planner.export(planner.search("llama3-8b", **job).plan)
planner.estimate(planner.load("qwen2.5-7b", tp=8, **job))
for settings, expected in (({"gpus": 1}, planner.NothingFitsError), ({"gpus": 0}, planner.InputError)):
    try:
        planner.search("llama3-70b", **job | settings)
        raise AssertionError(settings)
    except expected:
        pass
changed = [name for name, value in state().items() if value != before[name]]
assert not changed, changed
try:  # a solver can take over the signal behind Python's back
    signal.raise_signal(signal.SIGINT)
    raise AssertionError("Ctrl-C is ignored")
except KeyboardInterrupt:
    pass
"""
HEAVY = {"numpy", "optuna", "ortools", "plotly", "torch"}


def python(*arguments, cwd):
    done = subprocess.run([sys.executable, *map(str, arguments)], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 0, done.stderr[-2000:]
    return done


def test_the_api_prints_nothing_and_changes_no_global_state(tmp_path):
    done = python(
        "-c", f"import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n{STATE}", cwd=tmp_path
    )
    assert done.stdout == done.stderr == ""


@pytest.mark.parametrize(
    "arguments",
    [
        ["-c", "import planner"],
        ["-m", "planner", "--help"],
        ["-m", "planner", "estimate", "llama3-70b", "--device", "a100", "--tp", "1", "--explain"],
    ],
    ids=["import", "help", "estimate"],
)
def test_only_a_search_imports_a_solver(tmp_path, arguments):
    lines = python("-X", "importtime", *arguments, cwd=tmp_path).stderr.splitlines()
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in lines}
    assert "planner" in imported
    assert imported & HEAVY == set()


def test_the_example_runs(tmp_path):
    done = python(catalog.ROOT / "examples/embed.py", cwd=tmp_path)
    saved = planner.estimate(tmp_path / "embedded-plan.yaml")
    assert f"--tensor-model-parallel-size {saved.strategy.tp}" in done.stdout
    assert f"{saved.predicted.step_time_s:.2f} s" in done.stdout
