"""A simulated step's memory in SimuMax's three files, and as counters of the trace."""

from functools import cache
from typing import IO, Any

from planner.report.views import torch_snapshot
from planner.report.views.chrome_trace import TraceWriter, compact, microseconds
from simulator.schedules import FORWARD
from simulator.spec import GIB, Record
from simulator.timeline.memory import allocations
from simulator.timeline.step import StagePass, Timeline

_CATEGORIES = {"saved": "activations", "rebuilt": "rebuilt activations", "temporary": "temporary"}


class RankPeak(Record):
    """When a rank holds the most, and what it is doing then."""

    rank: int
    pipeline_rank: int
    static_gib: float
    peak_allocated_gib: float
    time_s: float
    op: str
    layer: str | None = None
    micro_batch: int | None = None
    stage: int | None = None


class MemoryWriter:
    """Streams `simu_memory_snapshot.json` and the counters, and gathers what the other two files hold."""

    def __init__(self, file: IO[str], trace: TraceWriter, timeline: Timeline, detailed: int) -> None:
        self._file = file
        self._trace = trace
        self._timeline = timeline
        self._detailed = detailed
        self._tokens: list[str] = []
        self._static: dict[str, dict[str, int]] = {}
        self._peaks: dict[str, int] = {}
        self.devices: list[torch_snapshot.RankHistory] = []
        file.write('{"schema":"simumax_memory_snapshot_v1","events":[\n')

    def rank(self, rank: int, pipeline_rank: int) -> RankPeak:
        name = f"rank{rank}"
        by_kind = self._timeline.static_bytes(pipeline_rank)
        static = sum(by_kind.values())
        cached = 0
        temp = 0
        device = torch_snapshot.RankHistory(name, by_kind)
        quoted = cache(compact)

        def sample(at_us: float, what: str) -> tuple[str, str]:
            """The rank's memory now, as a row of the snapshot and as a counter of the trace."""
            sizes = f'"allocated_bytes":{static + cached + temp},"static_bytes":{static}'
            sizes += f',"cached_bytes":{cached},"temp_bytes":{temp}'
            counter = f'{{"ph":"C","name":"memory","pid":"{name}","ts":{at_us},"args":{{{sizes}}}}}'
            return f'{{"rank":"{name}","ts_us":{at_us},{sizes},{what}}}', counter

        row, counter = sample(0, '"phase":"init","op_name":"init","microbatch":null,"chunk":null')
        self._file.write((",\n" if self.devices else "") + row)
        self._trace.write([counter])
        live: dict[tuple[object, ...], tuple[dict[str, Any], str]] = {}
        most = 0
        peak: tuple[float, str, str, StagePass | None] = 0, "init", "", None
        for start_s, changes, work, layer in allocations(self._timeline, pipeline_rank, self._detailed):
            start_us = microseconds(start_s)
            rows = []
            counters = []
            place = (work.stage, work.micro_batch) if work else ()
            batch = (
                f'"microbatch":{work.micro_batch},"chunk":{work.chunk}' if work else '"microbatch":null,"chunk":null'
            )
            where = f'{batch},"layer":{quoted(layer or None)}'
            phase = "fwd" if work and work.direction == FORWARD else "bwd"
            levels = [layer, f"stage {work.stage}", f"microbatch {work.micro_batch}"] if work else []
            outer = torch_snapshot.frames(*filter(None, levels), name)
            for at_s, size, holding, number, op in changes:
                at_us = start_us + microseconds(at_s)
                key = (place, layer, holding, number)
                what = f'"op_name":{quoted(op)},{where}'
                if holding == "temporary":
                    temp += size
                else:
                    cached += size
                if size > 0:
                    token = ""
                    if holding != "temporary":
                        token = f'"token_id":{len(self._tokens)},"rank":"{name}",{what},"size_bytes":{size}'
                        token += f',"rebuilt":{quoted(holding == "rebuilt")},"alloc_ts_us":{at_us}'
                        self._tokens.append(f'{{"action":"alloc",{token}}}')
                    stack = torch_snapshot.frames(op) + outer
                    live[key] = device.allocate(size, at_us, _CATEGORIES[holding], stack), token
                    if cached + temp > most:
                        most = cached + temp
                        peak = (start_s + at_s, op, layer, work)
                else:
                    allocation, token = live.pop(key)
                    device.free(allocation, at_us)
                    if token:
                        self._tokens.append(f'{{"action":"free",{token},"free_ts_us":{at_us}}}')
                row, counter = sample(at_us, f'"phase":"{phase}",{what}')
                rows.append(",\n" + row)
                counters.append(counter)
            self._file.write("".join(rows))
            self._trace.write(counters)
        self.devices.append(device)
        self._static[name] = by_kind
        self._peaks[name] = static + most
        time_s, op, layer, work = peak
        return RankPeak(
            rank=rank,
            pipeline_rank=pipeline_rank,
            static_gib=static / GIB,
            peak_allocated_gib=(static + most) / GIB,
            time_s=time_s,
            op=op,
            layer=layer or None,
            micro_batch=work.micro_batch if work else None,
            stage=work.stage if work else None,
        )

    def close(self) -> None:
        self._file.write('\n],"cache_tokens":[\n' + ",\n".join(self._tokens) + "\n]}\n")

    def result(self) -> dict[str, object]:
        """What `simu_memory_result.json` holds."""
        return {
            "static_allocated_bytes_by_rank": {rank: sum(sizes.values()) for rank, sizes in self._static.items()},
            "peak_allocated_bytes_by_rank": self._peaks,
            "static_bytes_by_kind_by_rank": self._static,
        }
