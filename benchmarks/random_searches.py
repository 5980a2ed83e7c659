"""Times 100 seeded searches over all presets, devices and frameworks, each as a whole process.

It prints the median, the slowest and the widest gap. CPU time is also given in units of a fixed Python loop that is
timed in the same run, so that the figures hold on other machines.
"""

import argparse
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
from statistics import median
from typing import Any, NamedTuple

import planner
from planner import catalog
from simulator.layers.counts import stored_parameters
from simulator.spec import GIB

JOBS = 100
STATE_BYTES = 18  # of a parameter in training: weight, gradient, master weight and Adam's moments
STEP_TOKENS = (2**19, 2**21, 2**22, 2**24)
ODD_FACTORS = (1, 1, 1, 1, 3, 5, 15)  # of the number of nodes; most clusters are a power of two
OUTCOMES = {0: "a plan", 1: "nothing fits", 2: "refused"}


class Job(NamedTuple):
    model: str
    settings: dict[str, Any]

    @property
    def words(self) -> list[str]:
        flags = ([f"--{key.replace('_', '-')}", str(value)] for key, value in self.settings.items())
        return [self.model, *(word for flag in flags for word in flag)]


class Timed(NamedTuple):
    job: Job
    outcome: str
    cpu_s: float
    peak_mib: float
    gap: float


def random_job(seed: int) -> Job:
    """Consecutive seeds go through all models, devices and frameworks. Memory is 2 to 32 times the least."""
    draw = random.Random(seed)

    def in_turn(kind: str) -> str:
        names = sorted(catalog.names(kind))
        random.Random(f"{kind} {seed // len(names)}").shuffle(names)
        return names[seed % len(names)]

    model = in_turn("models")
    device = catalog.device_of(device_name := in_turn("devices"))
    shape = planner.load(model, device=device_name).model
    least_gpus = STATE_BYTES * stored_parameters(shape) / (GIB * device.memory_gib)
    odd_factor = draw.choice(ODD_FACTORS)
    nodes = draw.choice([2, 4, 8, 32]) * least_gpus / device.gpus_per_node / odd_factor
    gpus = device.gpus_per_node * odd_factor * 2 ** max(0, math.ceil(math.log2(nodes)))
    seq_len = min(draw.choice([512, 2048, 4096, 4096, 8192, 32768]), shape.learned_positions or math.inf)
    settings = {
        "device": device_name,
        "framework": "megatron" if seed % 3 == 0 else in_turn("frameworks"),
        "gpus": gpus,
        "seq_len": seq_len,
        "global_batch": gpus * max(1, round(draw.choice(STEP_TOKENS) / seq_len / gpus)),
    }
    if device.fp8_tflops and draw.random() < 0.25:
        settings["precision"] = "fp8"
    return Job(model, settings)


def timed_search(job: Job) -> Timed:
    command = [sys.executable, "-m", "planner", "search", *job.words, "--json"]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=output, stderr=errors)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        output.seek(0)
        errors.seek(0)
        outcome = "a crash" if "Traceback" in errors.read() else OUTCOMES.get(process.returncode, "a crash")
        gap = json.load(output)["search"]["gap"] if outcome == "a plan" else 0
    peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    return Timed(job, outcome, usage.ru_utime + usage.ru_stime, peak_mib, gap)


def unit_s() -> float:
    start = time.process_time()
    sum(i * i % 7 for i in range(10_000_000))
    return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=range(JOBS))
    seeds = parser.parse_args().seeds
    before_s = unit_s()
    results = []
    for seed in seeds:
        results.append(result := timed_search(random_job(seed)))
        figures = f"{result.cpu_s:5.1f} s {result.peak_mib:4.0f} MiB gap {result.gap:5.1%}"
        print(f"{seed:3} {figures} {result.outcome:12} {' '.join(result.job.words)}", flush=True)
    loop_s = (before_s + unit_s()) / 2

    outcomes = [result.outcome for result in results]
    print("\n" + ", ".join(f"{outcomes.count(outcome)} {outcome}" for outcome in dict.fromkeys(outcomes)))
    times_s = [result.cpu_s for result in results]
    for name, cpu_s in (("median", median(times_s)), ("slowest", max(times_s))):
        print(f"{name}: {cpu_s:.1f} CPU s, {cpu_s / loop_s:.1f} units")
    print(f"widest gap: {max(result.gap for result in results):.1%}")
    print(f"most memory: {max(result.peak_mib for result in results):,.0f} MiB")
    sys.exit("a search crashed" if "a crash" in outcomes else 0)


if __name__ == "__main__":
    main()
