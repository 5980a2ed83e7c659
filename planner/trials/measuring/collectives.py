"""Times collectives among the ranks that torchrun started: within each node, and over all of them."""

import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import distributed

from planner.evidence.records import CollectiveTiming
from planner.trials.measuring.machine import Machine
from simulator.arithmetic import round_up
from simulator.layers.op import CollectiveKind
from simulator.spec import GIB

SMALLEST_BYTES = 2**20
LARGEST_BYTES_ON_CPU = 2**22
SIZE_RATIO = 4
MEMORY_SHARE = 1 / 8
CALLS = 5  # the same on every rank, so it cannot follow from a timing


def time_collectives(machine: Machine) -> list[CollectiveTiming]:
    """Every rank must call this. All nodes time their own group at once, as they would in training."""
    distributed.init_process_group("nccl" if machine.is_gpu else "gloo")
    try:
        world = distributed.get_world_size()
        local = int(os.environ.get("LOCAL_WORLD_SIZE", world))
        groups = [(distributed.group.WORLD, world // local)]
        if 1 < local < world:
            own_node, _ = distributed.new_subgroups(local)
            groups.insert(0, (own_node, 1))
        return [timing for group, nodes in groups for timing in _time_group(machine, group, nodes)]
    finally:
        distributed.destroy_process_group()


def _time_group(machine: Machine, group: Any, nodes: int) -> Iterator[CollectiveTiming]:
    ranks = distributed.get_world_size(group)
    largest_bytes = min(GIB, MEMORY_SHARE * machine.memory_gib * GIB) if machine.is_gpu else LARGEST_BYTES_ON_CPU
    size_bytes = SMALLEST_BYTES
    while size_bytes <= largest_bytes:
        values = round_up(size_bytes // machine.dtype.itemsize, ranks)
        for kind, call in _calls(machine, group, values).items():
            machine.batch_s(call, 1)  # which connects the ranks
            _slowest(machine, 0)
            time_s = _slowest(machine, machine.batch_s(call, CALLS))
            yield CollectiveTiming(kind, ranks, nodes, values * machine.dtype.itemsize, time_s)
        size_bytes *= SIZE_RATIO


def _calls(machine: Machine, group: Any, values: int) -> dict[CollectiveKind, Callable[[], object]]:
    """Sizes are those of the whole tensor, as nccl-tests counts them."""
    members = distributed.get_process_group_ranks(group)
    place = members.index(distributed.get_rank())
    whole = torch.zeros(values, dtype=machine.dtype, device=machine.device)
    other = torch.zeros_like(whole)
    part = other[: values // len(members)]
    # Newer releases of torch rename these two, and warn about the old names.
    gather = getattr(distributed, "all_gather_single", None) or distributed.all_gather_into_tensor
    scatter = getattr(distributed, "reduce_scatter_single", None) or distributed.reduce_scatter_tensor

    def send_around() -> None:
        send = distributed.P2POp(distributed.isend, whole, members[(place + 1) % len(members)], group)
        receive = distributed.P2POp(distributed.irecv, other, members[place - 1], group)
        for request in distributed.batch_isend_irecv([send, receive]):
            request.wait()

    return {
        "all_reduce": lambda: distributed.all_reduce(whole, group=group),
        "all_gather": lambda: gather(whole, part, group=group),
        "reduce_scatter": lambda: scatter(part, whole, group=group),
        "all_to_all": lambda: distributed.all_to_all_single(other, whole, group=group),
        "send_recv": send_around,
    }


def _slowest(machine: Machine, time_s: float) -> float:
    """Over all ranks, which also makes them wait for each other."""
    value = torch.tensor(time_s, dtype=torch.float64, device=machine.device)
    distributed.all_reduce(value, distributed.ReduceOp.MAX)
    return float(value.item())
