"""RCCL's recorder: one file for each process, in binary or as text."""

import io
import re
import struct
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from planner.evidence.replay.call_log import CallLog, Member
from planner.evidence.replay.calls import KINDS, MAX_COUNT, Buffer, Process, checked_call
from simulator.errors import InputError
from simulator.spec.record import MAX_GPUS

RECORD = struct.Struct("<4idQ2i9Q4i2Q2iQ")
TYPES = (  # by number
    *("Broadcast", "Reduce", "AllGather", "ReduceScatter", "AllReduce", "AllReduceWithBias", "Send", "Recv"),
    *("AllToAll", "AllToAllv", "Gather", "Scatter", "Bcast", "GroupStart", "GroupEnd", "GroupSimulatedEnd"),
    *("GetUniqueId", "CommInitDev", "CommInitRank", "CommInitAll", "CommInitRankConfig", "CommSplit", "CommFinalize"),
    *("CommDestroy", "CommAbort", "CommRegister", "CommDeregister", "MemAlloc", "MemFree", "RedOpCreatePreMulSum"),
    *("RedOpDestroy", "OtherCall"),
)
MAX_PID = 2**22  # Linux's
SANE_TIMES_MS = (1e12, 5e12)  # the years 2001 to 2128
MAX_DEVICES = 1024
_TEXT_START = re.compile(r"\s*\{\s*(?:hostname : \S+,\s*)?version : \d")
_ENTRY = re.compile(r"\s*(\w+) : \[")
_VALUE = re.compile(r"(\w+) : ([^\s,\[\]]+)")
_BUFFER = re.compile(r"(?:send|recv)buff : \[([^\[\]]*)\]")
_COUNTS = re.compile(r"(sendcounts|recvcounts) : \[([\d, ]*)\]")


class _Entry(NamedTuple):
    """One call, from either form."""

    name: str
    device: int = 0
    captured: int = -1
    graph: int = 0
    comm: int | str = 0
    size: int = 0
    rank: int = 0
    identity: int | str = 0
    op_count: int = 0
    numbers: tuple[int, int, int, int] = (0, 0, 0, 0)  # count, datatype, op and root
    stream: int | str = 0
    buffers: tuple[Buffer, ...] = ()
    counts: tuple[tuple[int, ...], ...] = ()


def is_text(head: bytes) -> bool:
    return bool(_TEXT_START.match(head.decode("utf-8-sig", "replace")))


def is_binary(head: bytes) -> bool:
    """A record starts with two small numbers. UTF-16 text has zeros there too, but in every other byte."""
    return len(head) >= 40 and {head[3], head[7]} <= {0, 255} and any(head[3:40:2])


def process_of(path: Path, head: bytes) -> Process:
    """From `name.PID.HOST[.ext]`. A renamed file is still a process of its own."""
    name = re.sub(r"\.(json|bin|txt|log)$", "", path.name.removesuffix(".gz"))
    named = re.fullmatch(r"[^.]*\.(\d+)\.(.+)", name)
    host = re.search(rb"hostname : ([\w.-]+),", head[:400])
    return host[1].decode() if host else named[2] if named else "", named[1] if named else str(path)


def read_binary(stream: io.BufferedReader, process: Process, call_log: CallLog, path: Path) -> int:
    return _apply(_binary_entries(stream, call_log, path), process, call_log)


def read_text(lines: Iterable[str], process: Process, call_log: CallLog) -> int:
    return _apply(_text_entries(lines, call_log), process, call_log)


def _binary_entries(stream: io.BufferedReader, call_log: CallLog, path: Path) -> Iterator[_Entry]:
    number = first_pid = 0
    while len(record := stream.read(RECORD.size)) == RECORD.size:
        values = RECORD.unpack(record)
        pid, _, device, _, time_ms, graph, captured, kind, op_count, source, target = values[:11]
        source_base, target_base, source_bytes, target_bytes, count, datatype, op, root, size = values[12:21]
        comm, queue, _, rank, identity = values[21:]
        name = TYPES[kind] if 0 <= kind < len(TYPES) else ""
        # The text form shows no context for a group's marks, so their pid and time may be unset.
        unset = name.startswith("Group") and pid in (0, -1)
        number = number + 1
        first_pid = first_pid or (0 if unset else pid)
        joins = name.lower() in KINDS or name == "CommInitDev"
        senseless = {
            "call type": not name or captured not in (-1, 0, 1),
            "pid": not unset and not (0 < pid <= MAX_PID and pid == first_pid),
            "time": not name.startswith("Group") and not SANE_TIMES_MS[0] < time_ms < SANE_TIMES_MS[1],
            "rank count": joins and not 0 <= rank < size <= MAX_GPUS,
            "device count": name == "CommInitAll" and not 0 <= root <= MAX_DEVICES,
        }
        if any(senseless.values()):
            cause = next(field for field, wrong in senseless.items() if wrong)
            raise InputError(
                f"{path}: the {cause} of record {number:,} makes no sense, so this is not the 160-byte layout of "
                "RCCL's recorder in ROCm 7; record as text instead, with a name that ends in .json"
            )
        extra = 32 * size if name == "AllToAllv" else 4 * root if name == "CommInitAll" and source else 0
        if len(trailer := stream.read(extra)) < extra:
            break
        counts: tuple[tuple[int, ...], ...] = ()
        if name == "AllToAllv":
            counts = struct.unpack_from(f"<{size}Q", trailer), struct.unpack_from(f"<{size}Q", trailer, 16 * size)
        buffers: tuple[Buffer, ...] = ((source_base, source_bytes), (target_base, target_bytes))
        if name in ("MemAlloc", "MemFree"):
            buffers = ((target, count),)
        own = root if name == "CommInitDev" else device
        numbers = count, datatype, op, root
        context = name, own, captured, graph
        yield _Entry(*context, comm, size, rank, identity, op_count, numbers, queue, buffers, counts)
    if record:
        call_log.skipped_lines += 1
        call_log.notes.append(f"{path} ends inside a record")


def _text_entries(lines: Iterable[str], call_log: CallLog) -> Iterator[_Entry]:
    depth = -1  # the file's own braces are no group
    for line in lines:
        bare = line.strip().rstrip(",")
        if bare in ("{", "}"):
            depth += 1 if bare == "{" else -1
            if depth >= (bare == "{"):
                yield _Entry("GroupStart" if bare == "{" else "GroupEnd")
        elif named := _ENTRY.match(line):
            try:
                yield _text_entry(named[1], bare)
            except (KeyError, ValueError):
                call_log.skipped_lines += 1
        elif bare and "version : " not in bare:
            call_log.skipped_lines += 1


def _text_entry(name: str, line: str) -> _Entry:
    if line.count("[") != line.count("]"):
        raise ValueError("cut off")
    values = dict(_VALUE.findall(line))
    context = int(values.get("device", 0)), int(values.get("captured", -1)), int(values.get("graphID", 0))
    entry = _Entry(name, *context, values.get("comm", ""))
    if name == "CommInitDev":
        size, rank, device = (int(values[key]) for key in ("size", "rank", "dev"))
        return entry._replace(size=size, rank=rank, device=device, identity=values["uniqueID"])
    if name in ("MemAlloc", "MemFree"):
        return entry._replace(buffers=((values["ptr"], int(values.get("size", 0))),))
    if name.lower() not in KINDS:
        return entry
    extents = [dict(_VALUE.findall(inner)) for inner in _BUFFER.findall(line)]
    lists = {key: tuple(map(int, re.findall(r"\d+", items))) for key, items in _COUNTS.findall(line)}
    return entry._replace(
        size=int(values["nranks"]),
        rank=int(values["globalrank"]),
        op_count=int(values["opCount"], 16),
        numbers=(int(values["count"]), int(values["datatype"]), int(values["op"]), int(values["root"])),
        stream=values["stream"],
        buffers=tuple((own["base"], int(own["size"])) for own in extents if own["base"] != "(nil)"),
        counts=tuple(lists[key] for key in ("sendcounts", "recvcounts") if key in lists),
    )


def _apply(entries: Iterable[_Entry], process: Process, call_log: CallLog) -> int:
    """Returns how many entries there were."""
    log = call_log.log(process)
    depth = 0
    count = 0
    log.exact = True
    for entry in entries:
        name = entry.name
        count = count + 1
        kind = KINDS.get(name.lower())
        if not _makes_sense(entry, is_call=bool(kind)):
            call_log.skipped_lines += 1
        elif kind:
            _add_call(kind, entry, process, call_log)
        elif name.startswith("Group"):
            depth = max(0, depth + (1 if name == "GroupStart" else -1))
        else:
            _set_up(entry, process, call_log)
        if not depth:
            call_log.launch(log)
    return count


def _makes_sense(entry: _Entry, *, is_call: bool) -> bool:
    sized = all(0 <= size_bytes < MAX_COUNT for _, size_bytes in entry.buffers)
    if is_call:
        return sized and 0 <= entry.rank < entry.size <= MAX_GPUS
    return 0 < entry.size <= MAX_GPUS if entry.name == "CommInitDev" else sized or entry.name != "MemAlloc"


def _set_up(entry: _Entry, process: Process, call_log: CallLog) -> None:
    """A split's record does not identify the child reliably, so the child is learnt from its first call."""
    call_log.setup_calls += 1
    if entry.name == "CommInitDev":
        identity = str(entry.identity) if entry.identity not in (0, "0") else None
        rank = entry.rank if 0 <= entry.rank < entry.size else None
        if rank is None:
            call_log.notes.append(f"a communicator of {entry.size} has a rank {entry.rank}, which takes a free place")
        call_log.create(entry.comm, Member(process, entry.size, rank, entry.device, identity, from_start=True))
    elif entry.name in ("CommDestroy", "CommAbort"):
        call_log.destroy(process, entry.comm)
    elif entry.name == "MemAlloc":
        call_log.allocate(process, *entry.buffers[0], entry.device)
    elif entry.name == "MemFree":
        call_log.free(process, entry.buffers[0][0])


def _add_call(kind: str, entry: _Entry, process: Process, call_log: CallLog) -> None:
    call = checked_call(kind, entry.size, *entry.numbers, *entry.counts)
    log = call_log.log(process)
    if call is None:
        call_log.skipped_lines += 1
    elif entry.captured == 1:  # it runs only when its graph is launched, which is logged again
        log.captured[entry.graph] += 1
    else:
        if entry.captured == 0 and entry.graph:
            log.launched[entry.graph] += 1
        member = call_log.member(process, entry.comm, entry.size, entry.rank)
        if not member.from_start:  # the recorder runs from the start of the process
            member.from_start = True
            member.identity = str(entry.identity) if entry.identity else None
            member.current_device = entry.device
        call_log.add(member, call, entry.op_count, entry.stream, entry.buffers)
