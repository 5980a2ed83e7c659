"""A replay of collective logs, as text."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import groupby

from planner.evidence.replay.calls import Call
from planner.evidence.replay.expected import PlanCheck
from planner.evidence.replay.matching import Mismatch, Side
from planner.evidence.replay.summary import CommunicatorSummary, Summary
from planner.evidence.replay.timings import Timings
from planner.report.terminal import table

MOST_SHOWN = 12
_PROBLEMS = {
    "differs": "differs between ranks",
    "missing": "is missing on some ranks, which hang or whose logs end first",
    "order": "waits in a circle, since ranks make their calls in different orders",
}


def _size(size_bytes: float) -> str:
    for power, unit in ((40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")):
        if size_bytes >= 2**power:
            return f"{size_bytes / 2**power:,.1f} {unit}"
    return f"{size_bytes:.0f} B"


def _time(time_s: float | None) -> str:
    return "-" if time_s is None else f"{time_s:,.2f} s" if time_s >= 1 else f"{1e3 * time_s:.3f} ms"


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")


def _ranges(numbers: Sequence[int]) -> str:
    """0, 1, 2, 5 becomes `0-2, 5`."""
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return ", ".join(words[:4]) + (", ..." if len(words) > 4 else "")


def summary_lines(summary: Summary) -> str:
    fullest = max(summary.devices, key=lambda device: device.peak_buffer_bytes)
    extras = {"set-up call": summary.setup_calls, "group": summary.groups, "graph launch": summary.graph_launches}
    lines = [
        f"{_counted(summary.calls, 'call')} on {_counted(len(summary.devices), 'device')} and "
        f"{_counted(len(summary.communicators), 'communicator')}"
        + "".join(f", {_counted(count, noun)}" for noun, count in extras.items() if count)
        + f"; {_counted(summary.skipped_lines, 'line')} skipped."
    ]
    if not summary.calls:
        return lines[0]
    lines += [
        f"Buffers peak at {_size(fullest.peak_buffer_bytes)}, on {fullest.name}.",
        "Give --device for times."
        if summary.time_s is None
        else f"Back to back, the calls take {_time(summary.time_s)} on the network model.",
    ]
    blocks = ["\n".join(lines), _traffic(summary.communicators), _mismatches(summary.mismatches)]
    return "\n\n".join(blocks + ([_plan_check(summary.plan_check)] if summary.plan_check else []))


def _traffic(communicators: list[CommunicatorSummary]) -> str:
    """Communicators with the same traffic, such as all the tensor-parallel ones, share their rows."""
    alike: dict[tuple[tuple[object, ...], ...], list[CommunicatorSummary]] = defaultdict(list)
    for own in sorted(communicators, key=lambda own: -sum(row.size_bytes for row in own.traffic)):
        cells = [
            (row.kind, f"{row.calls:,.1f}".removesuffix(".0"), _size(row.size_bytes), _time(row.time_s))
            for row in own.traffic
        ]
        if cells:
            alike[((own.ranks, own.nodes), *cells)].append(own)
    rows: list[Sequence[object]] = [("communicator", "ranks", "nodes", "call", "count", "size", "time")]
    for (shape, *calls), same in list(alike.items())[:MOST_SHOWN]:
        name = _ranges(sorted(own.number for own in same))
        rows += [(*(("", "", "") if index else (name, *shape)), *call) for index, call in enumerate(calls)]
    more = f"\n  and {len(alike) - MOST_SHOWN} smaller ones; --json lists them" if len(alike) > MOST_SHOWN else ""
    return "Traffic of the average rank:\n" + table(rows, left=(0, 3)) + more


def _call(call: Call | None) -> str:
    if call is None:
        return "no such call"
    fields = call.to_dict()
    return f"{fields.pop('kind')}, " + ", ".join(f"{name} {value}" for name, value in fields.items())


def _side(side: Side, mismatch: Mismatch) -> str:
    ranks = f"{'ranks' if len(side.ranks) > 1 else 'rank'} {_ranges(side.ranks)}"
    where = f" of communicator {side.communicator}" if mismatch.problem == "order" else ""
    return f"    {ranks}{where} ({side.device}{', ...' if len(side.ranks) > 1 else ''}): {_call(side.call)}"


def _mismatches(mismatches: list[Mismatch]) -> str:
    if not mismatches:
        return "The logged ranks agree on every call."
    lines = [f"{_counted(len(mismatches), 'mismatch')}:"]
    for mismatch in mismatches[:MOST_SHOWN]:
        name = f"communicator {mismatch.communicator}" + (" (its members are inferred)" if mismatch.inferred else "")
        lines.append(f"  Call {mismatch.position:,} of {name} {_PROBLEMS[mismatch.problem]}:")
        lines += [_side(side, mismatch) for side in mismatch.sides[:MOST_SHOWN]]
    return "\n".join(lines + (["  --json lists the rest."] if len(mismatches) > MOST_SHOWN else []))


def _plan_check(check: PlanCheck) -> str:
    rows = [
        (row.kind, row.ranks or "", _size(row.logged_bytes), _size(row.expected_bytes), row.verdict)
        for row in check.rows
    ]
    steps = _counted(check.steps, "step") + (", as estimated; give --steps to be sure" if check.steps_estimated else "")
    return (
        f"The traffic {'agrees with' if check.agrees else 'differs from'} the plan. A device's step, over {steps}:\n"
        + table([("call", "ranks", "logged", "expected", ""), *rows], left=(0, 4))
    )


def timing_lines(timings: Timings) -> str:
    rows = [(own.kind, own.ranks, own.nodes, _size(own.size_bytes), _time(own.time_s)) for own in timings.collectives]
    return (
        f"Executed {_counted(timings.calls, 'call')} on {timings.world_size} ranks with {timings.backend} "
        f"in {_time(timings.replay_s)}. The sizes with the most traffic, each on its own:\n"
        + table([("call", "ranks", "nodes", "size", "time"), *rows[:MOST_SHOWN]])
    )
