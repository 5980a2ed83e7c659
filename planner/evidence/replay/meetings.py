"""Walks all devices' calls together. A call starts once every rank that takes part has reached it."""

from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from planner.evidence.replay.calls import PAIRED
from planner.evidence.replay.job import Issued, LoggedJob, Worker
from planner.evidence.replay.matching import Matching, Mismatch, pair_of

MOST_CIRCLES = 8  # that are reported; one fault of order tends to repeat in every step


@dataclass(eq=False, slots=True)
class KernelLaunch:
    worker: Worker
    position: int  # in its program
    start_s: float  # when its device reached it, and in the end when it ran
    met_s: float = 0  # when the last of its peers did
    awaited: dict[Hashable, tuple[Issued, int]] = field(default_factory=dict)  # each with its place in its sequence

    @property
    def group(self) -> int:
        return self.worker.program[self.position]


class Met(NamedTuple):
    """One collective or one message, which all its ranks have now reached."""

    parts: list[tuple[KernelLaunch, Issued]]


class _Track(NamedTuple):
    """One rank's sequence of collectives on a communicator, or of its messages to or from one peer."""

    counter: int
    shared: int  # the same on every rank that takes part
    skipped: int
    matched: int
    parties: int


class Walk:
    def __init__(self, job: LoggedJob, matching: Matching, costs_s: Sequence[float]) -> None:
        """`costs_s` has the time of each of the job's groups."""
        self._job = job
        self._matching = matching
        self._costs_s = costs_s
        self._numbers: dict[Hashable, int] = {}
        self._tracks = [[(issued, self._track(issued)) for issued in group.calls] for group in job.groups]
        self._counts = Counter[int]()
        self._open: dict[Hashable, list[tuple[KernelLaunch, Issued]]] = {}
        self._positions = dict.fromkeys(job.workers, 0)
        self._blocked: dict[Worker, KernelLaunch] = {}
        self._ready = deque(job.workers)
        self.clocks_s = dict.fromkeys(job.workers, 0.0)
        self.circles: list[Mismatch] = []

    def _track(self, issued: Issued) -> _Track:
        (communicator, rank, call) = issued
        matching = self._matching
        if call.kind in PAIRED:
            pair = pair_of(*issued)
            keys: tuple[Hashable, Hashable] = (pair, call.kind), pair
            limits = 0, matching.messages.get(pair, 0), 2
        else:
            keys = (communicator, rank), communicator
            limits = (
                matching.skipped[communicator, rank],
                matching.collectives[communicator],
                len(matching.active[communicator]),
            )
        counter, shared = (self._numbers.setdefault(key, len(self._numbers)) for key in keys)
        return _Track(counter, shared, *limits)

    def __iter__(self) -> Iterator[Met | KernelLaunch]:
        """Each meeting, and each launch once its start is known. A call without a counterpart runs on its own."""
        while self._ready or self._blocked:
            if not self._ready:
                self._release()
            worker = self._ready.popleft()
            if (position := self._positions[worker]) < len(worker.program):
                self._positions[worker] += 1
                self._blocked[worker] = launch = KernelLaunch(worker, position, self.clocks_s[worker])
                yield from self._arrive(launch)

    def _arrive(self, launch: KernelLaunch) -> Iterator[Met | KernelLaunch]:
        complete = []
        for issued, (counter, shared, skipped, matched, parties) in self._tracks[launch.group]:
            place = self._counts[counter] - skipped
            self._counts[counter] += 1
            if 0 <= place < matched:
                key = shared, place
                launch.awaited[key] = issued, place
                parts = self._open.setdefault(key, [])
                parts.append((launch, issued))
                if len(parts) == parties:
                    complete.append(key)
        if not launch.awaited:
            yield self._finish(launch)
        for key in complete:
            parts = self._open.pop(key)
            yield Met(parts)
            start_s = max(own.start_s for own, _ in parts)
            for own, _ in parts:
                if own.awaited.pop(key, None):
                    own.met_s = max(own.met_s, start_s)
                    if not own.awaited:
                        yield self._finish(own)

    def _finish(self, launch: KernelLaunch) -> KernelLaunch:
        worker = launch.worker
        launch.start_s = max(launch.met_s, self.clocks_s[worker])
        self.clocks_s[worker] = launch.start_s + self._costs_s[launch.group]
        if self._blocked.get(worker) is launch:
            del self._blocked[worker]
            self._ready.append(worker)
        return launch

    def _release(self) -> None:
        """Everyone waits. A device whose next launch is on other streams and communicators may really go on."""
        worker = next((worker for worker, launch in self._blocked.items() if self._is_independent(launch)), None)
        if worker is None:
            circle = self._circle()
            worker = circle[0].worker
            self._report(circle)
        del self._blocked[worker]
        self._ready.append(worker)

    def _is_independent(self, launch: KernelLaunch) -> bool:
        if (position := self._positions[launch.worker]) == len(launch.worker.program):
            return True
        own = self._job.groups[launch.group]
        following = self._job.groups[launch.worker.program[position]]
        shared = {issued.communicator for issued in own.calls} & {issued.communicator for issued in following.calls}
        return not shared and not own.streams & following.streams

    def _circle(self) -> list[KernelLaunch]:
        """Follows who waits for whom until it comes round."""
        chain = dict[KernelLaunch, None]()
        launch = next(iter(self._blocked.values()))
        while launch not in chain:
            chain[launch] = None
            key, ((communicator, _, call), _) = next(iter(launch.awaited.items()))
            there = {issued.rank for _, issued in self._open[key]}
            absent = call.root if call.kind in PAIRED else min(self._matching.active[communicator] - there)
            launch = self._blocked.get(self._job.worker_of[communicator.members[absent]], launch)
        return list(chain)[list(chain).index(launch) :]

    def _report(self, circle: list[KernelLaunch]) -> None:
        waits = [next(iter(launch.awaited.values())) for launch in circle]
        sides = [self._matching.side(issued.communicator, [issued.rank], issued.call) for issued, _ in waits]
        (first, _, _), place = waits[0]
        if len(self.circles) < MOST_CIRCLES and all(known.communicator != first.number for known in self.circles):
            inferred = any(issued.communicator.inferred for issued, _ in waits)
            self.circles.append(Mismatch("order", first.number, place + 1, sides, inferred))
