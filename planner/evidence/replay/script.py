"""What each process must do to run a logged job again, worked out without torch."""

from array import array
from collections import Counter
from typing import NamedTuple, get_args

from planner.evidence.replay.calls import PAIRED, TYPE_BYTES, Call
from planner.evidence.replay.communicators import Communicator
from planner.evidence.replay.job import Issued, LoggedJob, Worker
from planner.evidence.replay.matching import Matching
from planner.evidence.replay.meetings import Met, Walk
from planner.evidence.replay.traffic import transfers
from simulator.layers.op import CollectiveKind

MOST_BENCHMARKS = 200
_BYTE = TYPE_BYTES.index(1)
_HALF = 6
_TIMED: dict[str, CollectiveKind] = {kind.removesuffix("_recv"): kind for kind in get_args(CollectiveKind)}


class RankScript(NamedTuple):
    batches: list[tuple[Issued, ...]]  # one collective, or messages on one communicator that are posted together
    order: "array[int]"  # indexes of `batches`
    calls: int  # on all devices together


class Benchmark(NamedTuple):
    kind: CollectiveKind
    communicator: Communicator
    ranks: tuple[int, ...]  # that take part
    size_bytes: int

    def batch(self, rank: int) -> tuple[Issued, ...]:
        """As nccl-tests does it: two ranks exchange messages both ways."""
        if self.kind == "send_recv":
            peer = self.ranks[self.ranks[0] == rank]
            return tuple(
                Issued(self.communicator, rank, Call(kind, self.size_bytes, _BYTE, 0, peer)) for kind in PAIRED
            )
        elements = self.size_bytes // TYPE_BYTES[_HALF] // (1 if self.kind == "all_reduce" else len(self.ranks))
        return (Issued(self.communicator, rank, Call(self.kind, elements, _HALF, 0, 0)),)


def runnable(job: LoggedJob, matching: Matching) -> list[Communicator]:
    """Those whose every rank has a device of its own, and logged its calls."""
    return [
        own
        for own in job.communicators
        if own.size > 1 and len({job.worker_of[own.members[rank]] for rank in matching.active[own]}) == own.size
    ]


def script_for(job: LoggedJob, matching: Matching, worker: Worker) -> RankScript:
    """Only calls that all their ranks make, and in one order for all devices, so that no replay can hang."""
    usable = set(runnable(job, matching))
    numbers = dict[tuple[Issued, ...], int]()
    order = array("I")
    calls = 0
    batch: list[Issued] = []
    last: object = None
    for met in Walk(job, matching, [0] * len(job.groups)):
        if not isinstance(met, Met):
            continue
        communicator, rank, call = met.parts[0][1]
        if communicator not in usable or (call.kind in PAIRED and call.root == rank):
            continue
        calls += len(met.parts)
        for launch, issued in met.parts:
            if launch.worker is worker:
                together = (launch, communicator) if call.kind in PAIRED else None
                if batch and (together is None or together != last):
                    order.append(numbers.setdefault(tuple(batch), len(numbers)))
                    batch = []
                batch.append(issued)
                last = together
    if batch:
        order.append(numbers.setdefault(tuple(batch), len(numbers)))
    return RankScript(list(numbers), order, calls)


def benchmarks(job: LoggedJob, matching: Matching) -> list[Benchmark]:
    """Each kind and size that the simulator prices, on each shape of communicator; the most traffic first."""
    hosts = {own: {rank: member.process[0] for rank, member in own.members.items()} for own in runnable(job, matching)}
    spans = {own: len(set(names.values())) for own, names in hosts.items()}
    chosen = dict[object, Benchmark]()
    weights = Counter[object]()
    for group, uses in zip(job.groups, job.uses, strict=True):
        for communicator, rank, kind, size_bytes, peer in transfers(group):
            if kind not in _TIMED or communicator not in hosts or peer == rank:
                continue
            if peer is None:
                ranks = tuple(communicator.members)
                nodes = spans[communicator]
                size_bytes -= size_bytes % (TYPE_BYTES[_HALF] * (1 if kind == "all_reduce" else len(ranks)))
            else:
                ranks = (rank, peer)
                nodes = len({hosts[communicator][rank], hosts[communicator][peer]})
            if size_bytes:
                key = kind, len(ranks), nodes, size_bytes
                chosen.setdefault(key, Benchmark(_TIMED[kind], communicator, ranks, size_bytes))
                weights[key] += uses * size_bytes
    return [chosen[key] for key, _ in weights.most_common(MOST_BENCHMARKS)]
