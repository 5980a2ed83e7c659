"""Time and peak memory of reading traces and logs, at the samples' size and at multiples of it.

    python benchmarks/evidence.py SAMPLES [FACTOR...]

SAMPLES is the folder of real files that docs/evidence.md describes. Each reading is a process of its own.
"""

import gzip
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

READ = (  # what `planner calibrate` does before it fits
    "import sys, pathlib; from planner.evidence.sources import read_evidence; "
    "from planner.inputs.loading import gather; "
    "read_evidence(pathlib.Path(sys.argv[2]), gather([], {'device': 'mi300x'}))"
)
TRACED = "llama3-8b --device rtx-4090 --gpus 4 --pp 4 --vpp 4 --micro-batch 2 --global-batch 16"
PROFILED = "llama3-8b --device a100 --gpus 2 --tp 1"
DEBUG_LINES = 100_000  # no whole debug log is among the samples


def write_inputs(samples: Path, folder: Path, factor: int) -> None:
    (folder / "megatron").mkdir()
    (folder / "profile").mkdir()
    for path in (samples / "megatron-trace/data-1-pipeline-4-tensor-1-pp").glob("benchmark-*"):
        (folder / "megatron" / path.name).write_text(json.dumps(json.loads(path.read_text()) * factor, indent=2))
    profile = json.loads(gzip.decompress((samples / "kineto/a100_ddp_rank0_of_2.json.gz").read_bytes()))
    events = profile.pop("traceEvents")
    with (folder / "profile/rank0.json").open("w") as file:
        file.write(json.dumps(profile)[:-1] + ', "traceEvents": [{}')
        for copy in range(factor):  # each a second later, with steps and kernels of its own
            for event in events:
                moved = event | {"ts": event["ts"] + 1e6 * copy}
                if event["name"].startswith("ProfilerStep#"):
                    moved["name"] += f"{copy:03}"
                if "correlation" in (args := event.get("args", {})):
                    moved["args"] = args | {"correlation": args["correlation"] + 10**6 * copy}
                file.write(",\n" + json.dumps(moved))
        file.write("]}")
    (folder / "train.log").write_text((samples / "megatron-log/16gpu_gpt_megatron_deepspeed.log").read_text() * factor)
    (folder / "tests.log").write_text((samples / "nccl-tests/h100_10x8_five_collectives.txt").read_text() * factor)
    excerpt = (samples / "nccl-debug/rccl_1proc_8gpu_excerpt.txt").read_text().splitlines(keepends=True)
    calls = "".join(line for line in excerpt if "opCount" in line)
    with (folder / "debug.log").open("w") as file:
        file.writelines(calls.replace("opCount 3", f"opCount {n:x}") for n in range(DEBUG_LINES * factor // 8))


def report(name: str, factor: int, command: str, given: Path, folder: Path) -> None:
    program = [sys.executable, *(("-c", READ) if command.startswith("read ") else ("-m", "planner")), *command.split()]
    process = subprocess.Popen(program, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    errors = process.stderr.read().decode() if process.stderr else ""
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(errors)
    size = sum(path.stat().st_size for path in (given.iterdir() if given.is_dir() else [given]))
    time_s = usage.ru_utime + usage.ru_stime
    print(f"{name:24}{factor:5}x{size / 1e6:9.1f} MB{time_s:7.1f} s{usage.ru_maxrss / 1024:6.0f} MiB")


def main() -> None:
    if sys.argv[1] == "--write":  # in a process of its own, since a child starts with its parent's peak memory
        return write_inputs(Path(sys.argv[2]), Path(sys.argv[3]), int(sys.argv[4]))
    cases = [
        ("merge, Megatron", "trace merge megatron -o megatron.json", "megatron"),
        ("compare, Megatron", "trace compare {} megatron.json {}".format(*TRACED.split(" ", 1)), "megatron.json"),
        ("merge, profiler", "trace merge profile -o profile.json", "profile"),
        ("compare, profiler", "trace compare {} profile.json {}".format(*PROFILED.split(" ", 1)), "profile.json"),
        ("replay, debug lines", "replay debug.log --device mi300x", "debug.log"),
        ("read, Megatron log", "read train.log", "train.log"),
        ("read, nccl-tests", "read tests.log", "tests.log"),
    ]
    for factor in sys.argv[2:] or ["1", "10"]:
        with tempfile.TemporaryDirectory() as name:
            subprocess.run([sys.executable, __file__, "--write", sys.argv[1], name, factor], check=True)
            for title, command, given in cases:
                report(title, int(factor), command, Path(name, given), Path(name))


if __name__ == "__main__":
    main()
