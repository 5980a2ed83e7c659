"""What a group of calls moves, and how long the network model takes over it."""

from collections import Counter, defaultdict
from typing import NamedTuple

from planner.evidence.replay.calls import PAIRED
from planner.evidence.replay.communicators import Communicator
from planner.evidence.replay.job import CallGroup, Issued, LoggedJob
from simulator.hardware.network import Network, Placement


class ReplayedTransfer(NamedTuple):
    communicator: Communicator
    rank: int
    kind: str
    size_bytes: int  # as nccl-tests counts it
    peer: int | None = None


def transfers(group: CallGroup) -> list[ReplayedTransfer]:
    """Its calls, with sends to and receives from every rank as the all-to-all that they are."""
    found = []
    paired: dict[Communicator, list[Issued]] = defaultdict(list)
    for issued in group.calls:
        communicator, rank, call = issued
        if call.kind in PAIRED:
            paired[communicator].append(issued)
        else:
            found.append(
                ReplayedTransfer(communicator, rank, call.kind.removesuffix("_v"), call.size_bytes(communicator.size))
            )
    for communicator, own in paired.items():
        rank = own[0].rank
        messages = [
            ReplayedTransfer(communicator, rank, call.kind, call.size_bytes(1), call.root) for _, _, call in own
        ]
        peers = [{message.peer for message in messages if message.kind == kind} for kind in PAIRED]
        # Among two or three ranks, only the message to itself tells an all-to-all from a pipeline's exchange.
        if all(len(some) >= communicator.size - (communicator.size > 3) for some in peers):
            sent_bytes = sum(message.size_bytes for message in messages if message.kind == "send")
            whole_bytes = sent_bytes * communicator.size // len(peers[0])
            found.append(ReplayedTransfer(communicator, rank, "all_to_all", whole_bytes))
        else:
            found += messages
    return found


class Pricing:
    def __init__(self, job: LoggedJob, network: Network, domain: int | None) -> None:
        """With a `domain`, that many consecutive devices share a fabric. Without, the logged hosts do."""
        self._network = network
        self._fabrics = {
            member: worker.number // domain if domain else worker.process[0] for member, worker in job.worker_of.items()
        }
        self._placements = {communicator: self._place(communicator) for communicator in job.communicators}

    def _place(self, communicator: Communicator) -> Placement:
        if not communicator.is_whole:
            return self._network.place(communicator.size, 1)
        sharing = Counter(self._fabrics[member] for member in communicator.members.values())
        return Placement(communicator.size, min(sharing.values()))

    def time_s(self, transfer: ReplayedTransfer) -> float:
        communicator, rank, kind, size_bytes, peer = transfer
        place = self._placements[communicator]
        members = communicator.members
        if peer == rank or place.ranks == 1:
            return 0
        if peer is not None:
            apart = self._fabrics[members[rank]] != self._fabrics[members[peer]] if peer in members else None
            return self._network.send_s(size_bytes, remote=place.local < place.ranks if apart is None else apart)
        if kind in ("broadcast", "reduce"):  # a pipelined ring, on which each link carries the whole buffer
            return self._network.collective_s("all_gather", place, size_bytes * place.ranks / (place.ranks - 1))
        return self._network.collective_s("all_gather" if kind in ("gather", "scatter") else kind, place, size_bytes)

    def group_s(self, moved: list[ReplayedTransfer]) -> float:
        """Collectives run in turn. Links are full duplex, so a device's sends run beside its receives."""
        times: dict[str, float] = defaultdict(float)
        for transfer in moved:
            times[transfer.kind if transfer.kind in PAIRED else ""] += self.time_s(transfer)
        return times[""] + max(times["send"], times["recv"])
