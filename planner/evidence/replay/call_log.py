"""Collects what the logs say, in about four bytes a call: a job makes the same few calls over and over."""

from array import array
from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from planner.evidence.replay.calls import PAIRED, Buffer, Call, Process

OPENING_CALLS = 1000  # whose opCounts are kept, to line up logs that begin in the middle of a run


@dataclass(eq=False)
class Member:
    """One rank's handle on a communicator. A pointer that is used again after its destruction is a new member."""

    process: Process
    size: int
    rank: int | None = None
    device: int | None = None
    identity: Hashable = None  # equal on all members, if the log has such a thing
    parent: "Member | None" = None  # which it was split from; `identity` then holds only within that communicator
    from_start: bool = False  # its creation is in the log
    current_device: int | None = None  # of the thread that made its first call
    splits: int = 0
    collectives: "array[int]" = field(default_factory=lambda: array("I"))  # indexes of `CallLog.calls`
    opening: list[int] = field(default_factory=list)
    peers: set[int] = field(default_factory=set)  # the ranks that it sends to or receives from


Launch = tuple[tuple[Member, int], ...]  # calls that are issued together, as indexes of `CallLog.calls`


@dataclass
class Lifetime:
    first: int  # in calls of the process
    last: int | None  # None: never freed
    owner: Member | int  # or the device's number


@dataclass
class ProcessLog:
    launches: "array[int]" = field(default_factory=lambda: array("I"))  # indexes of `CallLog.launches`
    handles: dict[str | int, Member] = field(default_factory=dict)
    clock: int = 0
    used: dict[Buffer, Lifetime] = field(default_factory=dict)
    exact: bool = False  # `used` holds whole allocations, not the ranges that calls touched
    allocated: dict[str | int, tuple[int, Lifetime]] = field(default_factory=dict)  # by the library, and not yet freed
    freed: list[tuple[int, Lifetime]] = field(default_factory=list)
    pending: list[tuple[Member, int, Hashable]] = field(default_factory=list)  # the open group, with its streams
    last_mark: Hashable = None
    captured: Counter[int] = field(default_factory=Counter)  # calls, by graph
    launched: Counter[int] = field(default_factory=Counter)


class CallLog:
    def __init__(self) -> None:
        self.processes: dict[Process, ProcessLog] = {}
        self.members: list[Member] = []
        self.calls: dict[Call, int] = {}
        self.launches: dict[tuple[Launch, frozenset[Hashable]], int] = {}  # with the streams that they use
        self.setup_calls = self.skipped_lines = 0
        self.notes: list[str] = []

    def log(self, process: Process) -> ProcessLog:
        return self.processes.get(process) or self.processes.setdefault(process, ProcessLog())

    def create(self, pointer: str | int, member: Member) -> Member:
        self.members.append(member)
        self.log(member.process).handles[pointer] = member
        return member

    def destroy(self, process: Process, pointer: str | int) -> None:
        self.log(process).handles.pop(pointer, None)

    def member(self, process: Process, pointer: str | int, size: int, rank: int | None) -> Member:
        """The one behind a call's pointer. It is new if nothing made it, or if it cannot be the same one."""
        known = self.log(process).handles.get(pointer)
        if known is None or known.size != size or (rank is not None and known.rank not in (None, rank)):
            return self.create(pointer, Member(process, size, rank))
        if known.rank is None:
            known.rank = rank
        return known

    def add(self, member: Member, call: Call, op_count: int, stream: Hashable, buffers: Iterable[Buffer]) -> None:
        """The call joins its process's open group, until `launch`."""
        log = self.processes[member.process]
        index = self.calls.setdefault(call, len(self.calls))
        log.pending.append((member, index, stream))
        if call.kind in PAIRED:
            member.peers.add(call.root)
        else:
            member.collectives.append(index)
            if len(member.opening) < OPENING_CALLS:
                member.opening.append(op_count)
        log.clock += 1
        for buffer in buffers:
            if buffer[0] and buffer[1] and buffer[0] not in log.allocated:
                if lifetime := log.used.get(buffer):
                    lifetime.last = log.clock
                else:
                    log.used[buffer] = Lifetime(log.clock, log.clock, member)

    def launch(self, log: ProcessLog) -> None:
        if group := log.pending:
            log.pending = []
            key = tuple([entry[:2] for entry in group]), frozenset([entry[2] for entry in group])
            log.launches.append(self.launches.setdefault(key, len(self.launches)))

    def allocate(self, process: Process, pointer: str | int, size_bytes: int, device: int) -> None:
        self.free(process, pointer)
        log = self.log(process)
        log.clock += 1
        log.allocated[pointer] = size_bytes, Lifetime(log.clock, None, device)

    def free(self, process: Process, pointer: str | int) -> None:
        log = self.log(process)
        if held := log.allocated.pop(pointer, None):
            held[1].last = log.clock
            log.freed.append(held)

    def close(self) -> None:
        for log in self.processes.values():
            self.launch(log)
