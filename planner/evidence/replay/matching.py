"""Finds calls that ranks do not agree on, which is how a job hangs."""

from array import array
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from planner.evidence.replay.calls import PAIRED, TYPE_BYTES, Call
from planner.evidence.replay.communicators import Communicator
from planner.evidence.replay.job import LoggedJob

Pair = tuple[Communicator, int, int]  # the sender's rank, then the receiver's


@dataclass(frozen=True)
class Side:
    communicator: int
    ranks: list[int]  # in it
    device: str  # of the first of them
    call: Call | None  # None: their logs have ended


@dataclass(frozen=True)
class Mismatch:
    """The first on a communicator, or between two of its ranks. What follows it cannot be paired."""

    # "differs"; "missing" on some ranks; or "order": all are made, but the ranks wait for each other in a circle
    problem: str
    communicator: int
    position: int  # counted from 1, among its collectives or among that pair's messages
    sides: list[Side]
    inferred: bool  # the communicator's members are a guess, so the mismatch may be too


class Matching:
    """Which calls have their counterparts."""

    def __init__(self, job: LoggedJob) -> None:
        self._job = job
        self.mismatches: list[Mismatch] = []
        self.skipped: dict[tuple[Communicator, int], int] = {}  # collectives from before every log had begun
        self.collectives: dict[Communicator, int] = {}  # that match, after those
        self.messages: dict[Pair, int] = {}
        # A process that logs no call at all may not have been asked to; the job's notes name it.
        self.active = {
            communicator: {rank for rank, member in communicator.members.items() if job.worker_of[member].program}
            for communicator in job.communicators
        }
        for communicator in job.communicators:
            self._match_collectives(communicator)
        self._match_messages()

    def side(self, communicator: Communicator, ranks: list[int], call: Call | None) -> Side:
        return Side(communicator.number, ranks, self._job.worker_of[communicator.members[ranks[0]]].name, call)

    def _match_collectives(self, communicator: Communicator) -> None:
        members = {rank: communicator.members[rank] for rank in sorted(self.active[communicator])}
        begins = max((m.opening[0] for m in members.values() if m.opening and not m.from_start), default=0)
        sequences = {}
        for rank, member in members.items():
            self.skipped[communicator, rank] = skipped = bisect_left(member.opening, begins)
            sequences[rank] = member.collectives[skipped:]
        lengths = [len(sequence) for sequence in sequences.values()] or [0]
        first = next(iter(sequences.values()), array("I"))
        uneven = any(self._job.calls[index].kind == "all_to_all_v" for index in set(first))
        agreed = min(lengths)
        if uneven or any(sequence[:agreed] != first[:agreed] for sequence in sequences.values()):
            rows = enumerate(zip(*sequences.values(), strict=False))
            agreed = next((position for position, row in rows if not self._agree(list(sequences), row)), agreed)
        self.collectives[communicator] = agreed
        if agreed < max(lengths):
            by_call: dict[Call | None, list[int]] = defaultdict(list)
            for rank, sequence in sequences.items():
                by_call[self._job.calls[sequence[agreed]] if agreed < len(sequence) else None].append(rank)
            sides = [self.side(communicator, ranks, call) for call, ranks in by_call.items()]
            self._report(communicator, agreed, sorted(sides, key=lambda side: -len(side.ranks)))

    def _agree(self, ranks: list[int], row: Sequence[int]) -> bool:
        calls = [self._job.calls[index] for index in row]
        if any(call.kind != "all_to_all_v" for call in calls):
            return len(set(row)) == 1
        seats = list(zip(ranks, calls, strict=True))
        return all(a.datatype == b.datatype and a.sent[to] == b.received[by] for by, a in seats for to, b in seats)

    def _match_messages(self) -> None:
        numbers = {call: index for index, call in enumerate(self._job.calls)}
        queues: dict[Pair, tuple[array[int], array[int]]] = defaultdict(lambda: (array("I"), array("I")))
        plans = [
            [
                (queues[pair_of(communicator, rank, call)][call.kind == "recv"], numbers[call])
                for communicator, rank, call in group.calls
                if call.kind in PAIRED and call.root in self.active[communicator]
            ]
            for group in self._job.groups
        ]
        for worker in self._job.workers:
            for group in worker.program:
                for queue, index in plans[group]:
                    queue.append(index)
        sizes = [call.elements * TYPE_BYTES[call.datatype] for call in self._job.calls]
        for (communicator, *ranks), both in queues.items():
            differences = (
                n for n, (sent, received) in enumerate(zip(*both, strict=False)) if sizes[sent] != sizes[received]
            )
            self.messages[communicator, ranks[0], ranks[1]] = agreed = next(differences, min(map(len, both)))
            if agreed < max(map(len, both)):
                calls = [self._job.calls[queue[agreed]] if agreed < len(queue) else None for queue in both]
                sides = [self.side(communicator, [rank], call) for rank, call in zip(ranks, calls, strict=True)]
                self._report(communicator, agreed, sides)

    def _report(self, communicator: Communicator, agreed: int, sides: list[Side]) -> None:
        problem = "missing" if any(side.call is None for side in sides) else "differs"
        self.mismatches.append(Mismatch(problem, communicator.number, agreed + 1, sides, communicator.inferred))


def pair_of(communicator: Communicator, rank: int, call: Call) -> Pair:
    return (communicator, rank, call.root) if call.kind == "send" else (communicator, call.root, rank)
