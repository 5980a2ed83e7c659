"""Writes a simulated step's trace and memory files, and sums them up."""

import re
from collections import Counter
from collections.abc import Iterable
from os import PathLike

from pydantic import Field

from planner.files import make_folder, replacing, write_data
from planner.plan import Plan
from planner.report import terminal, words
from planner.report.views.chrome_trace import TraceWriter
from planner.report.views.memory_files import MemoryWriter, RankPeak
from planner.report.views.torch_snapshot import write_snapshot
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.soundness import checked_strategy
from simulator.spec import Record
from simulator.step.estimate import Step
from simulator.timeline.step import Timeline

FILES = ("tracing_logs.json", "simu_memory_snapshot.json", "simu_memory_viz_snapshot.pickle", "simu_memory_result.json")
# An event takes about 250 bytes, and chrome://tracing opens files of up to 256 MB.
USUAL_EVENTS = 200_000
MAX_EVENTS = 1_000_000
EVENTS_OF_A_PASS = 9  # at most: its slice, a bubble, a send and a receive with their arrows, and three counters


class Simulation(Record):
    """What `planner simulate` wrote."""

    files: tuple[str, ...]
    slices: int
    duration_s: float
    peak_allocated_gib: float = Field(description="Of the ranks written")
    micro_batches: int
    detailed_micro_batches: int = Field(description="Drawn operator by operator; the others are one slice a stage")
    ranks: tuple[RankPeak, ...]
    notes: tuple[str, ...] = ()


def write_simulation(
    plan: Plan,
    folder: str | PathLike[str],
    *,
    ranks: str | Iterable[int] | None = None,
    micro_batches: int | None = None,
    hook: Hook | None = None,
) -> Simulation:
    """Simulate one step, and write its trace and memory files into `folder`.

    `ranks` are global ranks, as numbers, as text such as "0,8-11", or "all"; the default is the first of each pipeline
    rank. The first `micro_batches` are drawn operator by operator; the default is as many as a viewer opens quickly.
    """
    scenario = scenario_of(plan, hook)
    timeline = Timeline(Step(scenario, checked_strategy(scenario, plan.chosen)))
    width = plan.cluster.gpus // timeline.shape.pp
    count = timeline.shape.micro_batches
    chosen = _ranks(range(0, plan.cluster.gpus, width) if ranks is None else ranks, plan.cluster.gpus)
    detailed = _detail(timeline, Counter(rank // width for rank in chosen), micro_batches)
    notes = []
    if detailed < count and micro_batches is None:
        notes.append(
            f"to keep the trace small, only the first {detailed:,} of {count:,} micro-batches are drawn operator by "
            "operator, and the others as one slice a stage; change that with --detailed-micro-batches or --ranks"
        )
    folder = make_folder(folder)
    paths = [folder / name for name in FILES]
    about = {"model": plan.model.name, "layout": words.layout(plan.chosen), "detailed_micro_batches": detailed}
    with replacing(paths[0]) as slices, replacing(paths[1]) as events, replacing(paths[2], binary=True) as snapshot:
        trace = TraceWriter(slices, timeline, detailed, about)
        memory = MemoryWriter(events, trace, timeline, detailed)
        peaks = []
        written = set(chosen)
        for rank in chosen:
            trace.rank(rank, written)
            peaks.append(memory.rank(rank, rank // width))
        trace.close()
        memory.close()
        write_snapshot(snapshot, memory.devices)
        write_data(paths[3], memory.result())
    return Simulation(
        files=tuple(map(str, paths)),
        slices=trace.slices,
        duration_s=timeline.step_s,
        peak_allocated_gib=max(peak.peak_allocated_gib for peak in peaks),
        micro_batches=count,
        detailed_micro_batches=detailed,
        ranks=tuple(peaks),
        notes=tuple(notes),
    )


def _ranks(given: str | Iterable[int], gpus: int) -> list[int]:
    spans = []
    for item in given.split(",") if isinstance(given, str) else given:
        text = str(item).strip().lower()
        if text == "all":
            return list(range(gpus))
        if not (match := re.fullmatch(r"([0-9]{1,9})(?:\s*-\s*([0-9]{1,9}))?", text)):
            raise InputError(f"ranks: expected numbers and ranges such as 0,8-11, or all, not {text[:40]!r}")
        low = int(match[1])
        high = int(match[2] or match[1])
        if not low <= high < gpus:
            raise InputError(f"ranks: {text} is not a rank or a rising range within 0-{gpus - 1}")
        spans.append((low, high))
    if not spans:
        raise InputError("ranks: none is given")
    chosen: list[int] = []
    for low, high in sorted(spans):
        chosen += range(max(low, chosen[-1] + 1) if chosen else low, high + 1)
    return chosen


def _detail(timeline: Timeline, copies: Counter[int], wanted: int | None) -> int:
    """How many micro-batches to draw in full. It counts events before any is made, so that a refusal is immediate."""
    if wanted is not None and (isinstance(wanted, bool) or not isinstance(wanted, int) or wanted < 0):
        raise InputError(f"micro-batches should be a whole number from 0 up, not {wanted!r}")
    count = timeline.shape.micro_batches
    fixed = 0
    each = 0
    for rank, times in copies.items():
        passes = [by_stage[stage] for by_stage in timeline.scenes for stage in timeline.owned[rank]]
        fixed += times * sum(EVENTS_OF_A_PASS * count + len(scenes) for scenes in passes)
        each += times * sum(1 + len(s.script.slices) + len(s.script.changes) for scenes in passes for s in scenes)
    limit = f"the limit of {MAX_EVENTS:,} events"
    if fixed > MAX_EVENTS:
        raise InputError(
            f"{copies.total():,} ranks over {count:,} micro-batches pass {limit}, even without operators; "
            "choose fewer with --ranks, or a smaller --global-batch"
        )
    most = min(count, (MAX_EVENTS - fixed) // each)
    if wanted is None:
        return min(most, max(1, (USUAL_EVENTS - fixed) // each))
    if min(wanted, count) > most:
        raise InputError(
            f"{wanted:,} micro-batches pass {limit}; give --detailed-micro-batches {most}, or fewer --ranks"
        )
    return min(wanted, count)


def simulation_text(summary: Simulation) -> str:
    peak = max(summary.ranks, key=lambda rank: rank.peak_allocated_gib)
    during = words.printable(peak.op + (f" in {peak.layer}" if peak.layer else ""))
    if peak.stage is not None:
        during += f", stage {peak.stage}, micro-batch {peak.micro_batch}"
    ranks = f"{len(summary.ranks):,} {'rank' if len(summary.ranks) == 1 else 'ranks'}"
    detail = f"{summary.detailed_micro_batches:,} of {summary.micro_batches:,} micro-batches operator by operator"
    rows = [
        ("Slices", f"{summary.slices:,} on {ranks}; {detail}"),
        ("Duration", words.seconds(summary.duration_s)),
        ("Peak", f"{peak.peak_allocated_gib:.2f} GiB allocated on rank {peak.rank}, at {words.seconds(peak.time_s)}"),
        ("Operator", during),
        ("Trace", f"{summary.files[0]} (open it at ui.perfetto.dev)"),
        ("Memory", f"{summary.files[2]} (open it at pytorch.org/memory_viz)"),
        ("", summary.files[1]),
        ("", summary.files[3]),
    ]
    return terminal.table(rows, left=(0, 1))
