"""Trains plans from their exports on one GPU, and writes each with what was measured.

A plan for several GPUs runs as its first rank, with real kernels, streams and allocator but no peers. Its memory is
then real and its time is not, so only its memory is kept. The input is JSON Lines of plans, such as `readings/`.
"""

import argparse
import json
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
from importlib import import_module, metadata
from pathlib import Path

import torch
from meter import Enough, Meter

import planner
from planner.evidence.drivers import shipped_device
from planner.frameworks.writing.target import Run
from planner.scenarios import scenario_of

DRIVERS = {"transformers": "under_trainer", "transformers-deepspeed": "under_trainer", "torchtitan": "under_torchtitan"}
PACKAGES = {
    "transformers": ("torch", "transformers", "accelerate"),
    "transformers-deepspeed": ("torch", "transformers", "deepspeed"),
    "torchtitan": ("torch", "torchtitan"),
}
INPUT_KEYS = ("framework", "framework_version", "model", "cluster", "job", "strategy")
LONGEST_RUN_S = 90
PRELOADED = ("torch._dynamo", "torch.distributed.fsdp", "transformers.modeling_utils", "transformers.trainer")


def join_absent_peers(world_size):
    """torch's fake group leaves results unwritten. Copies keep them finite, so no step is skipped for an overflow."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE=str(world_size), MASTER_ADDR="localhost", MASTER_PORT="0")
    torch.distributed.init_process_group("fake", rank=0, world_size=world_size, store=FakeStore())
    reduce_scatter = torch.distributed.reduce_scatter_tensor

    def keep_own_part(output, input, *args, **kwargs):
        output.view(-1).copy_(input.view(-1)[: output.numel()])
        return reduce_scatter(output, input, *args, **kwargs)

    torch.distributed.reduce_scatter_tensor = keep_own_part


def train(row, folder, details):
    """In a process of its own, so that no plan inherits another's patches or cached memory."""
    os.chdir(folder)
    with Path("log").open("w") as log:
        os.dup2(log.fileno(), sys.stdout.fileno())
        os.dup2(log.fileno(), sys.stderr.fileno())
    plan = planner.estimate({key: row[key] for key in INPUT_KEYS if key in row})
    run = Run(scenario_of(plan), plan.chosen)
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = f"expandable_segments:{bool(plan.job.expandable_segments)}"
    if run.strategy.gpus > 1 or plan.framework != "transformers":
        join_absent_peers(run.strategy.gpus)
    meter = Meter(details and details / f"{row['id']}.json")
    try:
        import_module(DRIVERS[plan.framework]).train(run, meter, row.get("meta", {}).get("own_arguments", {}))
    except Enough:
        result = meter.result(is_timed=run.strategy.gpus == 1)
    except torch.OutOfMemoryError:
        traceback.print_exc()
        result = {"measured": {"oom": True}, "meta": {}}
    card = torch.cuda.get_device_properties(0)
    result["device"] = shipped_device(card.name, card.total_memory) or card.name
    Path("result.json").write_text(json.dumps(result))


def measured(row, details):
    with tempfile.TemporaryDirectory() as folder:
        process = multiprocessing.get_context("fork").Process(target=train, args=(row, folder, details))
        process.start()
        process.join(LONGEST_RUN_S)
        process.kill()
        process.join()
        result_file = Path(folder, "result.json")
        if not result_file.exists():
            print(Path(folder, "log").read_text()[-3000:], file=sys.stderr)
            return None
        result = json.loads(result_file.read_text())
    software = {name: metadata.version(name) for name in PACKAGES[row["framework"]]}
    return row | {
        "cluster": row["cluster"] | {"device": result["device"]},
        "measured": result["measured"],
        "meta": row.get("meta", {}) | result["meta"] | {"software": software},
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("plans", type=Path)
    parser.add_argument("-o", "--output", type=Path, required=True, help="JSON Lines, which is added to")
    parser.add_argument("--details", type=Path, help="a folder for each plan's kernels and allocations")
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
    for row in rows:
        start_s = time.perf_counter()
        reading = measured(row, details)
        print(row["id"], reading and reading["measured"], f"in {time.perf_counter() - start_s:.0f} s", flush=True)
        if reading is None:
            failures += 1
            continue
        with arguments.output.open("a") as output:
            output.write(json.dumps(reading) + "\n")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main())
