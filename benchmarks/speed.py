"""Times whole `planner` processes and prints a Markdown table. Run it with `make benchmark`, on a quiet machine.

Each figure is set against another from the same run, so that the ratios hold on other machines.
"""

import argparse
import itertools
import json
import os
import platform
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

PLANNER = [sys.executable, "-m", "planner"]
# Model, device, GPUs, sequence length, global batch.
LLAMA_8B = ("llama3-8b", "a100", 8, 4096, 32)
LLAMA_70B = ("llama3-70b", "a100", 64, 4096, 256)
GPT3 = ("gpt3-175b", "a100", 1024, 2048, 1536)
DEEPSEEK = ("deepseek-v3", "a100", 2048, 4096, 15360)
HUGE = [("llama3.1-405b", "h100", 16384, 8192, 2048), ("kimi-k2", "h100", 100_000, 4096, 100_000)]
TPE_TRIALS = 100
# Tensor and pipeline degrees and micro-batches of GPT-3's job that both tools can price.
LAYOUTS = list(itertools.product((4, 8), (16, 32), (1, 2, 3, 4, 6)))
ROUNDS = 50  # over those layouts, so that start-up does not hide the rate
LLM_ANALYSIS = """
import json, sys
from llm_analysis.analysis import train
for tp, pp, micro_batch in json.loads(sys.argv[1]):
    train("megatron-lm-175b", "a100-sxm-80gb", log_level="ERROR", seq_len=2048, global_batch_size=1536,
          total_num_gpus=1024, tp_size=tp, pp_size=pp, batch_size_per_gpu=micro_batch, ds_zero=1,
          activation_recomputation=2)  # full
"""


class Cost(NamedTuple):
    cpu_s: float
    peak_mib: float
    output: str


class Bench:
    def __init__(self, folder: Path, repeats: int) -> None:
        self.folder, self.repeats = folder, repeats

    def measure(self, *command: object) -> Cost:
        """The cheapest of several runs."""
        return min(self._once([str(word) for word in command]) for _ in range(self.repeats))

    def _once(self, command: list[str]) -> Cost:
        with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
            process = subprocess.Popen(command, stdout=output, stderr=errors, cwd=self.folder)
            _, status, usage = os.wait4(process.pid, 0)
            process.returncode = os.waitstatus_to_exitcode(status)
            output.seek(0)
            errors.seek(0)
            if process.returncode:
                sys.exit(f"{' '.join(command)[:300]} failed:\n{errors.read()}")
            peak_mib = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
            return Cost(usage.ru_utime + usage.ru_stime, peak_mib, output.read())

    def planner(self, command: str, job: tuple[str, str, int, int, int], *flags: object) -> Cost:
        model, device, gpus, seq_len, batch = job
        (self.folder / "no-mtp.yaml").write_text("mtp_layers: 0")  # the peers have none
        sizes = ["--device", device, "--gpus", gpus, "--seq-len", seq_len, "--global-batch", batch]
        return self.measure(*PLANNER, command, model, "no-mtp.yaml", *sizes, *flags, "--json")


def row(name: str, cost: Cost, against: str, base: Cost, result: str = "") -> None:
    ratios = f"{cost.cpu_s / base.cpu_s:.2f} | {cost.peak_mib / base.peak_mib:.2f}"
    print(f"| {name} | {cost.cpu_s:.2f} | {cost.peak_mib:,.0f} | {against} | {ratios} | {result} |", flush=True)


def label(job: tuple[str, str, int, int, int]) -> str:
    return f"{job[0]}, {job[2]:,} {job[1].upper()}"


def proof(cost: Cost) -> str:
    search = json.loads(cost.output)["search"]
    return f"{search['layouts']:,} layouts, gap {search['gap']:.1%}"


def step_s(cost: Cost) -> float:
    return float(json.loads(cost.output)["plan"]["predicted"]["step_time_s"])


def searches(bench: Bench) -> None:
    solvers = bench.measure(sys.executable, "-c", "import optuna, ortools.sat.python.cp_model")
    costs = {}
    for job in (LLAMA_8B, LLAMA_70B, GPT3, DEEPSEEK):
        costs[job] = cost = bench.planner("search", job)
        row(f"search {label(job)}", cost, "importing Optuna and OR-Tools", solvers, proof(cost))
    for job in HUGE:
        cost = bench.planner("search", job)
        row(f"search {label(job)}", cost, f"search {DEEPSEEK[0]}", costs[DEEPSEEK], proof(cost))
    for job in (LLAMA_70B, DEEPSEEK):
        cost = bench.planner("search", job, "--sampler", "tpe", "--trials", TPE_TRIALS)
        quality = f"its plan's step time is {step_s(cost) / step_s(costs[job]) - 1:+.1%}"
        row(f"search {label(job)}, {TPE_TRIALS} TPE trials", cost, "the default sampler", costs[job], quality)
    cost = bench.planner("simulate", LLAMA_8B, "--tp", 2, "--dp", 4, "-o", "trace")
    row(f"simulate {label(LLAMA_8B)}", cost, "its search", costs[LLAMA_8B], "tp 2, dp 4, 8 micro-batches")


def estimates(bench: Bench, llm_analysis: str | None) -> None:
    model, device, gpus, seq_len, batch = GPT3
    job = {"cluster": {"device": device, "gpus": gpus}, "job": {"seq_len": seq_len, "global_batch": batch}}

    def ours(layouts: list[tuple[int, ...]]) -> Cost:
        strategies = ({"tp": tp, "pp": pp, "micro_batch": size, "recompute_layers": "all"} for tp, pp, size in layouts)
        records = (json.dumps({"model": model, **job, "strategy": strategy}) for strategy in strategies)
        (bench.folder / "runs.jsonl").write_text("\n".join(records))
        cost = bench.measure(*PLANNER, "estimate", "--runs", "runs.jsonl", "--json")
        if cost.output.count('"step_time_s"') != len(layouts):
            sys.exit("some layouts were not priced")
        return cost

    one, many = LAYOUTS[:1], LAYOUTS * ROUNDS
    costs = {"planner": (ours(one), ours(many))}
    if llm_analysis:
        peer = [Path(llm_analysis).absolute(), "-c", LLM_ANALYSIS]
        costs["llm-analysis"] = bench.measure(*peer, json.dumps(one)), bench.measure(*peer, json.dumps(many))
    for name, (first, every) in costs.items():
        rate = f"{(len(many) - 1) / (every.cpu_s - first.cpu_s):,.0f} a second after start-up"
        row(f"{name}: 1 estimate of {label(GPT3)}", first, "planner", costs["planner"][0])
        row(
            f"{name}: {len(many):,} estimates, over {len(LAYOUTS)} layouts", every, "planner", costs["planner"][1], rate
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llm-analysis", metavar="PYTHON", help="a Python that has llm-analysis, to time it too")
    parser.add_argument("--repeats", type=int, default=3, help="runs of each command; the cheapest counts")
    parser.add_argument("--only", choices=("searches", "estimates"))
    arguments = parser.parse_args()
    print(f"Python {platform.python_version()} on {platform.system()} {platform.machine()}, {os.cpu_count()} cores\n")
    print("| Process | CPU s | Peak MiB | Against | CPU ratio | Memory ratio | Result |")
    print("|---|--:|--:|---|--:|--:|---|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(Path(folder), arguments.repeats)
        if arguments.only != "searches":
            estimates(bench, arguments.llm_analysis)
        if arguments.only != "estimates":
            searches(bench)


if __name__ == "__main__":
    main()
