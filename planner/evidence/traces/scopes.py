"""Measures a merged Megatron trace, whose scopes open and close with B and E events."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from planner.evidence.records import WARM_UP_STEPS
from planner.evidence.traces import chrome
from planner.evidence.traces.measurement import MeasuredRank, Measurement, TimeSpan, busy_times
from simulator.errors import InputError

_ACTIVITY_OF = {"forward": "forward", "loss": "forward", "backward": "backward", "optimizer": "optimizer"}
_ACTIVITY_OF |= dict.fromkeys(("send", "recv", "exchange", "allreduce", "grad"), "communication")
# A tracer that samples leaves whole untraced iterations between two traced ones.
UNTRACED_GAP = 1.8


class _Rank:
    """Holds one iteration at a time."""

    def __init__(self, pid: int, tid: int) -> None:
        self.result = MeasuredRank(f"pid {pid}, tid {tid}", pid)
        self.iteration = -1
        self.opened = list[tuple[str, float]]()
        self._spans: list[TimeSpan] = []
        self._passes: dict[tuple[str, int | None], list[float]] = defaultdict(list)

    def close(self, end_s: float, args: dict[str, Any]) -> None:
        name, start_s = self.opened.pop()
        if self.result.pipeline_rank is None:
            self.result.pipeline_rank = chrome.index(args.get("pp_rank", args.get("pp_rk")))
        activity = _ACTIVITY_OF.get(name.partition("-")[0])
        if activity is None or end_s < start_s:
            return
        self._spans.append(TimeSpan(start_s, end_s, activity, name))
        is_inner = any(outer.startswith(activity) for outer, _ in self.opened)
        if activity in ("forward", "backward") and name != "loss" and not is_inner:
            for chunk in {None, chrome.index(args.get("model_chunk"))}:
                self._passes[activity, chunk].append(end_s - start_s)

    def finish(self, start_s: float) -> None:
        if self._spans and not self.opened:
            result = self.result
            result.busy_s[self.iteration] = busy_times(self._spans)
            result.passes_s[self.iteration] = {key: array("d", times) for key, times in self._passes.items()}
            if len(result.busy_s) <= WARM_UP_STEPS + 1:
                result.forward_passes = len(self._passes["forward", None])
                result.shown = [s._replace(start_s=s.start_s - start_s, end_s=s.end_s - start_s) for s in self._spans]
        self.opened = []
        self._spans = []
        self._passes = defaultdict(list)


def measure(events: Iterable[chrome.Event], durations_s: Sequence[float], notes: list[str]) -> Measurement:
    """`durations_s` has each iteration's own time, if the per-rank files are at hand; it is read last."""
    ranks: dict[tuple[int, int], _Rank] = {}
    starts: dict[int, float] = {}
    ends: dict[int, float] = {}
    skipped = 0
    for event in events:
        if (phase := event.get("ph")) not in ("B", "E"):
            continue
        args = chrome.arguments(event)
        time_us = chrome.number(event.get("ts"))
        pid, tid, iteration = map(chrome.index, (event.get("pid"), event.get("tid"), args.get("iteration")))
        if pid is None or tid is None or iteration is None or time_us is None:
            skipped += 1
            continue
        time_s = time_us / 1e6
        rank = ranks.get((pid, tid)) or ranks.setdefault((pid, tid), _Rank(pid, tid))
        if iteration != rank.iteration:
            rank.finish(starts.get(rank.iteration, 0))
            rank.iteration = iteration
        starts[iteration] = min(starts.get(iteration, time_s), time_s)
        ends[iteration] = max(ends.get(iteration, time_s), time_s)
        if phase == "B":
            rank.opened.append((str(event.get("name")), time_s))
        elif rank.opened:
            rank.close(time_s, args)
        else:
            skipped += 1
    for rank in ranks.values():
        rank.finish(starts[rank.iteration])
    results = [rank.result for _, rank in sorted(ranks.items()) if rank.result.busy_s]
    if skipped:
        notes.append(f"skipped {skipped:,} events that lack a rank, a time, an iteration or their start")
    whole = [number for number in sorted(starts) if all(number in rank.busy_s for rank in results)]
    if not results or not whole:
        raise InputError("holds no iteration whose forward and backward scopes are whole on every rank")
    steady = [number for number in whole if number >= WARM_UP_STEPS] or whole[-1:]
    if steady == [0]:
        notes.append("the only whole iteration is the first, which is several times slower than the rest")
    extents = {number: ends[number] - starts[number] for number in steady}
    periods = {number: starts[number + 1] - starts[number] for number in steady if number + 1 in starts}
    periods = {
        number: time_s for number, time_s in periods.items() if 1 <= time_s / (extents[number] or 1) < UNTRACED_GAP
    }
    if durations_s:
        steps_s = {number: durations_s[number] for number in steady}
    elif len(periods) >= len(steady) // 2 and periods:
        steps_s = periods
    else:
        steps_s = extents
        notes.append("no two iterations follow each other, so a step ends with its last event; give the folder instead")
    return Measurement("megatron", results, steps_s, notes=notes)
