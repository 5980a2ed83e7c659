"""A simulated step as a Chrome trace, with the fields that scripts written for SimuMax's traces read."""

import json
from collections.abc import Iterator
from typing import IO

from simulator.schedules import FORWARD
from simulator.timeline.script import COMPUTE, WAIT, PassScript, Phase, Slice
from simulator.timeline.step import PHASES, Hop, StagePass, Timeline

RECEIVE_US = 1.0  # a receive marks the arrival; the send has the transfer's time
_LANES: dict[Phase, str] = {"forward": "forward", "optimizer": "optimizer"}  # the other phases are on "backward"


def microseconds(time_s: float) -> float:
    """Rounded down to eighths, which floats add exactly, so that slices still nest once a viewer has read them."""
    return int(time_s * 8e6 + 1e-4) / 8


def compact(data: object) -> str:
    return json.dumps(data, separators=(",", ":"))


def direction(phase: Phase) -> str:
    return "fwd" if phase == "forward" else "bwd"


def _template(piece: Slice, lane: str | None = None, stream: str | None = None) -> tuple[float, str, str]:
    """A slice's start, and its text before and after what depends on the rank and the micro-batch."""
    start_us = microseconds(piece.start_s)
    stream = stream or {COMPUTE: "compute", WAIT: "wait"}.get(piece.lane, "comm")
    name = {"wait": f"wait: {piece.name}", "comm": f"{piece.name} ({piece.details.get('group')})"}.get(stream)
    event = {
        "ph": "X",
        "name": name or (f"{piece.name} (recompute)" if piece.phase == "recompute" else piece.name),
        "cat": stream if stream in ("compute", "comm") else "scope",
        "tid": lane or (_LANES.get(piece.phase, "backward") if piece.lane == COMPUTE else piece.lane),
        "dur": microseconds(piece.start_s + piece.time_s) - start_us,
    }
    args = {"base_name": piece.name, "direction": direction(piece.phase), "phase": piece.phase, "stream_type": stream}
    below = [piece.details[key] for key in ("layer", "operator") if key in piece.details]
    # The call stack comes first in `args`, so that its outer levels can be put in front.
    return start_us, compact(event)[:-1], f"{compact([*below, piece.name])[1:]},{compact(args | {**piece.details})[1:]}"


class TraceWriter:
    """Streams events into a file. A layer's events are formatted once, however often it runs."""

    def __init__(self, file: IO[str], timeline: Timeline, detailed: int, about: dict[str, object]) -> None:
        self._file = file
        self._timeline = timeline
        self._detailed = detailed
        self._width = timeline.step.scenario.cluster.gpus // timeline.shape.pp
        self._templates: dict[tuple[int, str], list[tuple[float, str, str]]] = {}
        self._comma = ""
        self.slices = 0
        file.write(f'{{"displayTimeUnit":"ms","otherData":{compact(about)},"traceEvents":[\n')

    def write(self, events: list[str]) -> None:
        if events:
            self._file.write(self._comma + ",\n".join(events))
            self._comma = ",\n"

    def close(self) -> None:
        self._file.write("\n]}\n")

    def rank(self, rank: int, written: set[int]) -> None:
        """All slices of a global rank. Arrows join it to those of its neighbours that are `written` too."""
        timeline = self._timeline
        own = rank // self._width
        named = {"process_name": {"name": f"rank{rank}"}, "process_sort_index": {"sort_index": rank}}
        named["process_labels"] = {"labels": f"pipeline rank {own}"}
        self.write([compact({"ph": "M", "name": key, "pid": f"rank{rank}", "args": named[key]}) for key in named])
        for work in timeline.works(own):
            self._work(rank, work)
        self._place(list(map(_template, timeline.around(own).slices)), rank, 0, None, [])
        self._hops(rank, written)

    def _place(
        self,
        templates: list[tuple[float, str, str]],
        rank: int,
        start_us: float,
        work: StagePass | None,
        stack: list[str],
    ) -> None:
        where = f'"microbatch":{work.micro_batch},"chunk":{work.chunk},"stage":{work.stage},' if work else ""
        outer = "".join(compact(level) + "," for level in stack)
        middle = f',"pid":"rank{rank}","args":{{{where}"call_stack":[{outer}'
        self.write([f'{head},"ts":{start_us + at_us}{middle}{rest}}}' for at_us, head, rest in templates])
        self.slices += len(templates)

    def _work(self, rank: int, work: StagePass) -> None:
        phase = PHASES[work.direction]
        detailed = work.micro_batch < self._detailed
        stack = [f"microbatch {work.micro_batch}", f"stage {work.stage}"]
        time_s = (microseconds(work.end_s) - microseconds(work.start_s)) / 1e6
        if not time_s:  # the weight gradients of a stage that trains nothing
            return
        whole = Slice(0, time_s, COMPUTE, phase, f"{phase} {work.micro_batch}", {})
        self._place([_template(whole, stream="scope")], rank, microseconds(work.start_s), work, stack)
        for offset_s, layer, script in self._timeline.scenes[work.direction][work.stage] if detailed else ():
            start_us = microseconds(work.start_s + offset_s)
            if layer and script.slices:
                self._place(self._scope(script, layer, phase), rank, start_us, work, stack)
            if (key := (id(script), "")) not in self._templates:
                self._templates[key] = list(map(_template, script.slices))
            self._place(self._templates[key], rank, start_us, work, [*stack, layer] if layer else stack)

    def _scope(self, script: PassScript, layer: str, phase: Phase) -> list[tuple[float, str, str]]:
        if (key := (id(script), layer)) not in self._templates:
            self._templates[key] = [_template(Slice(0, script.time_s, COMPUTE, phase, layer, {}), stream="scope")]
        return self._templates[key]

    def _hops(self, rank: int, written: set[int]) -> None:
        timeline = self._timeline
        size = round(self._timeline.step.costing.hop_bytes())
        free_us: list[float] = []  # transfers may overlap, and slices of one lane may not
        for start_us, time_us, name, hop, other in sorted(self._ends(rank // self._width)):
            index = next((index for index, end_us in enumerate(free_us) if end_us <= start_us), len(free_us))
            free_us[index : index + 1] = [start_us + time_us]
            lane = f"pipeline {index + 1}" if index else "pipeline"
            peer = other * self._width + rank % self._width
            phase: Phase = "forward" if hop.sent.direction == FORWARD else "backward"
            piece = Slice(0, time_us / 1e6, lane, phase, name, {"group": "pp", "bytes": size, "peer": f"rank{peer}"})
            stage = hop.sent.stage if name == "send" else hop.stage
            work = hop.sent._replace(stage=stage, chunk=stage // timeline.shape.pp)
            self._place([_template(piece)], rank, start_us, work, [f"microbatch {work.micro_batch}", f"stage {stage}"])
            if peer in written:
                end = {"ph": "s"} if name == "send" else {"ph": "f", "bp": "e"}
                arrow = {"name": phase, "cat": "comm", "id": hop.number * self._width + rank % self._width}
                self.write([compact(end | arrow | {"pid": f"rank{rank}", "tid": lane, "ts": start_us + time_us / 2})])

    def _ends(self, own: int) -> Iterator[tuple[float, float, str, Hop, int]]:
        """This pipeline rank's end of each transfer, and the pipeline rank at the other."""
        rank_of = self._timeline.rank_of
        for hop in self._timeline.hops(own):
            left_us = microseconds(hop.sent.end_s)
            arrived_us = microseconds(hop.sent.end_s + hop.time_s)
            if rank_of[hop.stage] == own:
                yield arrived_us, RECEIVE_US, "recv", hop, rank_of[hop.sent.stage]
            else:
                yield left_us, arrived_us - left_us, "send", hop, rank_of[hop.stage]
