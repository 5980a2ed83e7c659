"""Trains plans from their exports on one GPU, and writes each with what was measured.

A plan for several GPUs runs as one of its ranks, with real kernels, streams and allocator but no peers. Its memory is
then real, and its time is that of the rank's own work. The input is JSON Lines of plans, such as `readings/`.
`meta.pipeline_rank` chooses the rank, and `meta.own_arguments` adds to the export.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import sys
import tempfile
import time
import traceback
from collections import deque
from importlib import import_module, metadata
from pathlib import Path

import absent_peers
import torch
from meter import Enough, Meter

import planner
from planner.evidence.drivers import shipped_device
from planner.frameworks.megatron import write_environment
from planner.frameworks.writing.target import Run
from planner.scenarios import scenario_of

DRIVERS = {
    "transformers": ("under_trainer", "torch", "transformers", "accelerate"),
    "transformers-deepspeed": ("under_trainer", "torch", "transformers", "deepspeed"),
    "torchtitan": ("under_torchtitan", "torch", "torchtitan"),
    "megatron": ("under_megatron", "torch", "megatron-core", "transformer-engine"),
}  # the module that trains, and the packages whose versions are kept
INPUT_KEYS = ("framework", "framework_version", "model", "cluster", "job", "strategy")
LONGEST_RUN_S = 90
IMPORTING_AHEAD = 2  # an import takes as long as a run, so the next plans' processes do theirs meanwhile
PRELOADED = ("torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils", "transformers.trainer")


def environment(run, framework):
    if framework == "megatron":
        return write_environment.environment(run)
    return {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{bool(run.job.expandable_segments)}"}


def train(row, folder, details, turn):
    """In a process of its own, so that no plan inherits another's patches or cached memory."""
    os.chdir(folder)
    with Path("log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    meta = row.get("meta", {})
    plan = planner.estimate({key: row[key] for key in INPUT_KEYS if key in row})
    run = Run(scenario_of(plan), plan.chosen)
    gpus = run.strategy.gpus
    os.environ.update(environment(run, plan.framework))
    has_group = gpus > 1 or plan.framework != "transformers"
    if has_group:
        absent_peers.replace_collectives()
    driver = import_module(DRIVERS[plan.framework][0])
    turn.wait()
    if has_group:
        absent_peers.join(meta.get("pipeline_rank", 0) * gpus // run.strategy.pp, gpus)
    meter = Meter(details and details / f"{row['id']}.json")
    try:
        driver.train(run, meter, meta.get("own_arguments", {}))
    except Enough:
        result = meter.result(has_peers=gpus > 1)
    except torch.OutOfMemoryError:
        traceback.print_exc()
        result = {"measured": {"oom": True}, "meta": {}}
    card = torch.cuda.get_device_properties(0)
    result["device"] = shipped_device(card.name, card.total_memory) or card.name
    Path("result.json").write_text(json.dumps(result))
    sys.stdout.flush()
    os._exit(0)  # the framework's threads would wait for a training that has ended


class Recording:
    """A plan's process, which imports its framework at once and trains when it is asked for the reading."""

    def __init__(self, row, details):
        context = multiprocessing.get_context("fork")
        self.row = row
        self.details = details
        self.folder = Path(tempfile.mkdtemp())
        self.turn = context.Event()
        self.process = context.Process(target=train, args=(row, self.folder, details, self.turn))
        self.process.start()

    def reading(self):
        self.turn.set()
        self.process.join(LONGEST_RUN_S)
        self.process.kill()
        self.process.join()
        log = (self.folder / "log").read_text(errors="replace")
        result_file = self.folder / "result.json"
        result = json.loads(result_file.read_text()) if result_file.exists() else None
        shutil.rmtree(self.folder)
        if self.details:
            (self.details / f"{self.row['id']}.log").write_text(log)
        if result is None:
            print(log[-3000:], file=sys.stderr)
            return None
        software = {name: metadata.version(name) for name in DRIVERS[self.row["framework"]][1:]}
        return self.row | {
            "cluster": self.row["cluster"] | {"device": result["device"]},
            "measured": result["measured"],
            "meta": self.row.get("meta", {}) | result["meta"] | {"software": software},
        }


def recordings(rows, details):
    waiting = deque()
    for row in rows:
        waiting.append(Recording(row, details))
        if len(waiting) > IMPORTING_AHEAD:
            yield waiting.popleft()
    yield from waiting


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="JSON Lines, which is added to")
    parser.add_argument("--details", type=Path, help="a folder for each plan's log, kernels and allocations")
    arguments = parser.parse_args()
    details = arguments.details and arguments.details.resolve()
    rows = [json.loads(line) for line in arguments.plans.read_text().splitlines()]
    # Imported once, before any fork. Nothing here may start CUDA, which a forked process cannot use.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in PRELOADED:
        import_module(name)
    if torch.cuda.is_initialized():
        sys.exit("an import has started CUDA")
    failures = 0
    for recording in recordings(rows, details):
        start_s = time.perf_counter()
        reading = recording.reading()
        took_s = time.perf_counter() - start_s
        print(recording.row["id"], reading and reading["measured"], f"in {took_s:.0f} s", flush=True)
        if reading is None:
            failures += 1
            continue
        with arguments.output.open("a") as output:
            output.write(json.dumps(reading) + "\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
