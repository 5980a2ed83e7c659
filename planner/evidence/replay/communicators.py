"""Joins the processes' handles into communicators, by their ids where the log has any and else by inference."""

import re
from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import chain

from planner.evidence.replay.call_log import Member
from planner.evidence.replay.calls import Call, Process


@dataclass(eq=False)
class Communicator:
    size: int
    inferred: bool  # the log has no id for it, and other handles could have been its members
    members: dict[int, Member] = field(default_factory=dict)  # by rank
    number: int = 0

    @property
    def is_whole(self) -> bool:
        return len(self.members) == self.size


def natural(process: Process) -> list[tuple[int, str]]:
    """Sorts node2 before node10, and pids as numbers."""
    return [(len(part) * part.isdigit(), part) for name in process for part in re.split(r"(\d+)", name)]


def join(members: list[Member], calls: list[Call]) -> list[Communicator]:
    """Gives each member a rank, if it had none. Parents are joined before what was split from them."""
    depths: dict[Member | None, int] = {None: -1}
    levels: dict[int, list[Member]] = defaultdict(list)
    for member in members:
        depths[member] = depths[member.parent] + 1
        levels[depths[member]].append(member)
    joined: dict[Member | None, Communicator] = {}
    for level in levels.values():
        pools: dict[Hashable, list[Member]] = defaultdict(list)
        for member in sorted(level, key=lambda member: (natural(member.process), member.device or 0)):
            pools[joined.get(member.parent), member.identity, member.size].append(member)
        for pool in pools.values():
            for communicator in _divide(pool, calls):
                joined |= dict.fromkeys(communicator.members.values(), communicator)
    ordered = list(dict.fromkeys(joined[member] for member in members))
    for number, communicator in enumerate(ordered):
        communicator.number = number
        communicator.members = dict(sorted(communicator.members.items()))
    return ordered


def _divide(pool: list[Member], calls: list[Call]) -> list[Communicator]:
    """Members of one size, in the order of their processes, that no id tells apart."""
    one_process = len({member.process for member in pool}) == 1
    # One process may drive several ranks. Without an id, only distinct devices or a full set of ranks show that.
    shares = pool[0].identity is not None or (one_process and len({m.rank for m in pool} - {None}) == pool[0].size)
    if len(whole := _fill(pool, shares)) == 1:
        return whole
    alike: dict[Hashable, list[Member]] = defaultdict(list)
    for member in pool:
        first = calls[member.collectives[0]] if member.collectives else None
        alike[first and first[:5]].append(member)
    parts = [communicator for same in alike.values() for communicator in _fill(same, shares)]
    # Ranks that differ in their very first call must still meet, or that mismatch would go unseen.
    left = {member for part in parts if not part.is_whole for member in part.members.values()}
    parts = [part for part in parts if part.is_whole] + _fill([member for member in pool if member in left], shares)
    for part in parts:
        part.inferred = part.size > 1
    return parts


def _fill(pool: list[Member], shares: bool) -> list[Communicator]:
    """The k-th member with a given rank goes to the k-th communicator, which is right for any regular grid."""
    found: list[Communicator] = []
    unfinished: dict[Communicator, set[tuple[Process, int | None]]] = {}
    for member in pool:
        seat = member.process, member.device
        for communicator, seats in unfinished.items():
            if member.rank not in communicator.members and (shares or seat not in seats):
                break
        else:
            found.append(communicator := Communicator(member.size, False))
            unfinished[communicator] = set()
        rank = member.rank
        if rank is None:
            candidates = chain(range(len(communicator.members), member.size), range(member.size))
            if len(pool) < member.size:  # with logs missing, its place in the order says less than whom it talks to
                candidates = chain((other for other in range(member.size) if other not in member.peers), candidates)
            rank = next(free for free in candidates if free not in communicator.members)
        communicator.members[rank] = member
        unfinished[communicator].add(seat)
        if communicator.is_whole:
            del unfinished[communicator]
    return found
