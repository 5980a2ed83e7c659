"""A whole job, rebuilt from its logs: devices, communicators, and what each device launched."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from planner.evidence import streams
from planner.evidence.replay import debug_lines, recorder
from planner.evidence.replay.call_log import CallLog, Member
from planner.evidence.replay.calls import Call, Process
from planner.evidence.replay.communicators import Communicator, join, natural
from simulator.errors import InputError

MOST_NAMED = 8


class Issued(NamedTuple):
    communicator: Communicator
    rank: int  # in it
    call: Call


class CallGroup(NamedTuple):
    """Calls that one device issues together; most often just one."""

    calls: tuple[Issued, ...]
    streams: frozenset[Hashable]


@dataclass(eq=False)
class Worker:
    """One device."""

    process: Process
    device: int | None
    program: "array[int]" = field(default_factory=lambda: array("I"))  # indexes of `LoggedJob.groups`
    number: int = 0

    @property
    def name(self) -> str:
        return ":".join(filter(None, self.process)) + ("" if self.device is None else f" device {self.device}")


class LoggedJob:
    def __init__(self, call_log: CallLog) -> None:
        call_log.close()
        self.call_log = call_log
        self.notes = call_log.notes
        self.calls = list(call_log.calls)
        self.communicators = join(call_log.members, self.calls)
        self._seats = {m: (own, rank) for own in self.communicators for rank, m in own.members.items()}
        self.worker_of = self._place_members()
        self.workers = self._numbered(set(self.worker_of.values()))
        self.groups: list[CallGroup] = []
        shares = [self._by_worker(*launch) for launch in call_log.launches]
        for log in call_log.processes.values():
            for launch in log.launches:
                for worker, group in shares[launch]:
                    worker.program.append(group)
        uses = Counter[int]()
        for worker in self.workers:
            uses.update(worker.program)
        self.uses = [uses[group] for group in range(len(self.groups))]  # how often each group is launched
        self._note_doubts()

    def _place_members(self) -> dict[Member, Worker]:
        """A process is one device, unless it shows that it drives several."""
        devices: dict[Process, set[int]] = defaultdict(set)
        found: dict[Member, int | None] = {}
        doubtful = set()  # a thread that calls for several devices may leave any one of them current
        for communicator in self.communicators:
            sharing = Counter(member.process for member in communicator.members.values())
            current = Counter((member.process, member.current_device) for member in communicator.members.values())
            for rank, member in communicator.members.items():
                if current[member.process, member.current_device] > 1:
                    doubtful.add(member)
                found[member] = rank if member.device is None and sharing[member.process] > 1 else member.device
                if (device := found[member]) is not None:
                    devices[member.process].add(device)
        workers: dict[tuple[Process, int | None], Worker] = {}
        placed = {}
        for member, device in found.items():
            own = devices[member.process]
            if member.device is None and member.current_device in own and member not in doubtful:
                device = member.current_device
            key = member.process, min(own, default=None) if device is None else device
            placed[member] = workers.setdefault(key, Worker(*key))
        return placed

    def _numbered(self, workers: set[Worker]) -> list[Worker]:
        """In the order of a communicator that spans them all, or else of their hosts and devices."""
        ordered = sorted(workers, key=lambda w: (natural((w.process[0], "")), w.device or 0, natural(w.process)))
        for communicator in self.communicators:
            if len(spanned := [self.worker_of[m] for m in communicator.members.values()]) == len(workers):
                ordered = spanned if set(spanned) == workers else ordered
                break
        for number, worker in enumerate(ordered):
            worker.number = number
        return ordered

    def _by_worker(self, launch: Sequence[tuple[Member, int]], used: frozenset[Hashable]) -> list[tuple[Worker, int]]:
        calls: dict[Worker, list[Issued]] = defaultdict(list)
        for member, call in launch:
            calls[self.worker_of[member]].append(Issued(*self._seats[member], self.calls[call]))
        start = len(self.groups)
        self.groups += [CallGroup(tuple(own), used) for own in calls.values()]
        return [(worker, start + offset) for offset, worker in enumerate(calls)]

    def issued(self) -> Iterator[tuple[Issued, int]]:
        """Each distinct call of each group, with how often it is made."""
        return ((issued, uses) for group, uses in zip(self.groups, self.uses, strict=True) for issued in group.calls)

    def _note_doubts(self) -> None:
        if partial := [communicator for communicator in self.communicators if not communicator.is_whole]:
            absent = (rank for rank in range(partial[0].size) if rank not in partial[0].members)
            self.notes.append(f"communicator {partial[0].number} has no log of rank {_some(absent)}")
        if len(partial) > 1:
            self.notes.append(f"{len(partial)} of the {len(self.communicators)} communicators lack some ranks' logs")
        if self.groups and (silent := [worker.name for worker in self.workers if not worker.program]):
            self.notes.append(f"no call is logged by {_some(silent)}: it never got that far, or was not asked to log")
        guessed = any(
            member.rank is None and not member.from_start and member.size > 1 for member in self.call_log.members
        )
        if guessed or any(communicator.inferred for communicator in self.communicators):
            self.notes.append(
                "the logs do not tie every handle to a communicator and a rank, so these are inferred from the order "
                "of processes; NCCL_DEBUG_SUBSYS=INIT,COLL or a binary recording removes the doubt"
            )
        if skipped := self.call_log.skipped_lines:
            self.notes.append(f"skipped {skipped:,} cut or garbled lines; a call lost with one shows as a mismatch")


def _some(items: Iterable[object]) -> str:
    first = [str(item) for item in islice(items, MOST_NAMED + 1)]
    return ", ".join(first[:MOST_NAMED]) + " and more" * (len(first) > MOST_NAMED)


def read_job(paths: Sequence[Path], progress: streams.Progress | None = None) -> LoggedJob:
    """From files, or folders of files, in any mix of formats."""
    call_log = CallLog()
    empty = []
    for path in log_files(paths):
        head = streams.head(path)
        skipped = call_log.skipped_lines
        if recorder.is_binary(head):
            with streams.contents(path, call_log.notes, progress) as stream:
                found = recorder.read_binary(stream, recorder.process_of(path, head), call_log, path)
        elif recorder.is_text(head):
            lines = streams.lines(path, call_log.notes, progress)
            found = recorder.read_text(lines, recorder.process_of(path, head), call_log)
        else:
            found = debug_lines.read(streams.lines(path, call_log.notes, progress), call_log)
        if not found:
            cut = call_log.skipped_lines - skipped
            empty.append(f"{path} holds no whole call" + (f" ({cut:,} cut or garbled)" if cut else ""))
    if not call_log.members:
        raise InputError(
            f"{empty[0] if empty else 'the logs hold no communicator'}; expected RCCL recorder files, "
            "or UTF-8 output of a run under NCCL_DEBUG=INFO NCCL_DEBUG_SUBSYS=INIT,COLL"
        )
    call_log.notes += empty
    return LoggedJob(call_log)


def log_files(paths: Sequence[Path]) -> list[Path]:
    """A file that is named twice counts once."""
    files = []
    for path in paths:
        try:
            files += sorted(own for own in path.iterdir() if own.is_file()) if path.is_dir() else [path]
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from None
    return list({path.resolve(): path for path in files}.values())
