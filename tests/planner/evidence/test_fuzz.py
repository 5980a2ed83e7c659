"""Any input ends in a result or an InputError. FUZZ_ROUNDS sets a longer run."""

import contextlib
import gzip
import json
import os
import random
import re
import struct

import pytest

from planner.evidence.replay.job import read_job
from planner.evidence.replay.matching import Matching
from planner.evidence.replay.script import benchmarks, script_for
from planner.evidence.replay.summary import check_plan, pricing_for, summarise
from planner.evidence.sources import read_evidence
from planner.evidence.traces import chrome
from planner.evidence.traces.compare import Comparer
from planner.evidence.traces.layer_times import measured_table
from planner.evidence.traces.merge import merge
from planner.evidence.traces.reading import measure
from planner.inputs.loading import complete, gather
from planner.report.replay import summary_lines
from planner.report.trace_comparison import comparison_lines
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.soundness import checked_strategy
from simulator.step.estimate import Step

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", 60))
WORDS = [b"0", b"1", b"2", b"3", b"-1", b"1e999", b"1e-300", b"0.5", b"9" * 18, b"9" * 5000, b"NaN", b"null", b"true"]
WORDS += [b"[]", b"{}", b'"x"', b'"\\ud800"', b"", b"1e" + b"9" * 30, b"\xff", "\u0663".encode()]


def mutate(data, chance):
    for _ in range(chance.choice([1, 1, 2, 6])):
        at, way = chance.randrange(len(data) + 1), chance.randrange(12)
        words = list(re.finditer(rb'\d+(\.\d+)?|"\w+"' if way % 2 else rb"\d+", data))
        lines = data.splitlines(keepends=True)
        if way < 6 and words and b"\0" not in data:
            word = chance.choice(words)
            data = data[: word.start()] + chance.choice(WORDS) + data[word.end() :]
        elif way < 7:
            data = data[:at] + bytes([chance.choice([0, 1, 2, 9, 255, chance.randrange(256)])]) + data[at + 1 :]
        elif way == 7:
            data = data[:at] if chance.random() < 0.5 else data[:at] + data[at + chance.randrange(200) :]
        elif lines:
            line = lines.pop(chance.randrange(len(lines)))
            for _ in range(way % 3):
                lines.insert(chance.randrange(len(lines) + 1), line)
            data = b"".join(lines)
    return gzip.compress(data)[: chance.choice([None, -9])] if chance.random() < 0.1 else data


def survives(path, original, action):
    """The clean file must be read, and so must some damaged ones, or the damage never gets far."""
    original = original if isinstance(original, bytes) else original.encode()
    path.write_bytes(original)
    action()
    results = 0
    for seed in range(ROUNDS):
        path.write_bytes(mutate(original, random.Random(seed)))
        with contextlib.suppress(InputError):
            action()
            results += 1
    assert results


def by_line(data):
    return json.dumps(data).replace("}, {", "},\n{")


@pytest.mark.parametrize("kind", ["megatron_log", "torchtitan_log", "nccl_table", "records", "timings"])
def test_evidence(synthetic, tmp_path, kind):
    row = {"kind": "all_reduce", "ranks": 8, "nodes": 1, "size_bytes": 4096, "time_s": 0.5}
    top = {"replay_timings": 1, "backend": "nccl", "device": "x", "world_size": 8, "calls": 8, "replay_s": 1}
    texts = {
        "records": (json.dumps(synthetic.PLAN | {"measured": {"step_time_s": 1}}) + "\n") * 2,
        "timings": by_line(top | {"collectives": [row] * 3}),
    }
    context = gather([], {"device": "a100"})
    text = texts.get(kind) or getattr(synthetic, kind)()
    survives(tmp_path / "file", text, lambda: read_evidence(tmp_path / "file", context))


@pytest.mark.parametrize("merged", [False, True])
@pytest.mark.parametrize("kind", ["rank_records", "profile"])
def test_traces(synthetic, tmp_path, kind, merged):
    names = "run/benchmark-data-0-pipeline-{}-tensor-0.json" if kind == "rank_records" else "run/{}.json"
    paths = [synthetic.write(names.format(rank), by_line(getattr(synthetic, kind)(rank))) for rank in range(2)]
    plan, output = complete(gather([synthetic.PLAN], {})), tmp_path / "merged.json"
    step = Step(scenario_of(plan), checked_strategy(scenario_of(plan), plan.chosen))
    merge(tmp_path / "run", output)

    def action():
        if not merged:
            merge(tmp_path / "run", output)
        comparer = Comparer(step, measure(output if merged else tmp_path / "run"))
        comparison_lines(comparison := comparer.comparison())
        chrome.write(tmp_path / "both.json", comparer.timelines())
        measured_table(step, comparison)

    target = output if merged else paths[1]
    survives(target, target.read_bytes(), action)


@pytest.mark.parametrize("kind", ["debug", "text", "binary"])
def test_collective_logs(synthetic, tmp_path, kind):
    def debug(rank):
        lines = [synthetic.init(rank, rank, 2), synthetic.init(rank, rank, 2, "0xb", "parent 0xc0 color 0 key 0")]
        for number, name in enumerate(["AllGather", "Reduce", "Send", "Recv", "AllReduce", "Send", "Recv"]):
            root, comm = (1 - rank) * (name != "Reduce"), "0xb" if number > 3 else "0xc0"
            tail = f" task 0 globalrank {rank}"
            lines.append(synthetic.call(rank, name, 8, 2, max(2, min(number, 5) // 2 * 2), comm, root, tail=tail))
        return "".join(lines)

    def binary(rank):
        names = ["CommInitDev", "MemAlloc", "GroupStart", "Send", "Recv", "GroupEnd", "AllReduce", "AllToAllv"]
        records = [synthetic.record(name, rank=rank, root=1 - rank, count=4, recv=8) for name in names]
        return b"".join(records) + struct.pack("<8Q", *[2] * 8)

    write = {"debug": debug, "text": synthetic.recorder_text, "binary": binary}[kind]
    paths, given = [synthetic.write(f"job.{n + 1}.n0", write(n)) for n in range(2)], gather([synthetic.PLAN], {})

    def action():
        job = read_job(paths)
        summary = summarise(job, pricing_for(job, given), None, tmp_path / "trace.json")
        json.dumps(summary.to_dict(), allow_nan=False)
        summary_lines(summary)
        script_for(job, Matching(job), job.workers[0])
        benchmarks(job, Matching(job))
        check_plan(job, given, None, None)

    survives(paths[1], write(1), action)
