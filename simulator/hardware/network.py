"""How long a collective takes, given which of its ranks share a scale-up fabric."""

import math
from typing import NamedTuple

from simulator.spec import Cluster, Constants, Device


class Placement(NamedTuple):
    ranks: int
    local: int  # of them on one fabric


class Network:
    def __init__(self, cluster: Cluster, device: Device, constants: Constants) -> None:
        self._cluster, self._device, self._constants = cluster, device, constants
        self._nic_rate = 1e9 / 8 * cluster.inter_node_gbit_per_gpu

    def place(self, ranks: int, stride: int) -> Placement:
        """The worst-placed of the groups of `ranks` whose numbers are `stride` apart."""
        domain, span = self._cluster.nvlink_domain, ranks * stride
        if self._cluster.gpus <= domain or domain % span == 0:
            return Placement(ranks, ranks)
        room = max(1, min(ranks, domain // stride))
        if domain > self._cluster.gpus_per_node:  # a scheduler leaves devices of a rack idle to keep groups aligned
            return Placement(ranks, next(local for local in range(room, 0, -1) if ranks % local == 0))
        return Placement(ranks, room if span > domain else max(1, ranks // 2))

    def _link_rate(self, local: int) -> float:
        rate = 1e9 * self._device.link_gb_per_s * self._constants.link_efficiency
        if self._device.topology == "mesh":  # only the links to the group's own members carry data
            return rate * min(1, max(1, local - 1) / max(1, self._cluster.gpus_per_node - 1))
        if self._device.topology == "pcie" and local > 4:  # the ring crosses between the sockets
            return 0.6 * rate
        return rate

    def collective_s(self, kind: str, group: Placement, size_bytes: float, copies: int = 1) -> float:
        """`size_bytes` is as nccl-tests prints it. `copies` is explained at `Collective`."""
        ranks, local = group
        if ranks == 1 or not size_bytes:
            return 0
        if kind == "send_recv":
            return self.send_s(size_bytes, remote=local < ranks)
        constants, nodes = self._constants, ranks / local
        passes = 2 if kind == "all_reduce" else 1
        wire_bytes = passes * size_bytes * (ranks - 1) / ranks
        if kind == "all_to_all" and copies > 1:
            wire_bytes = _remote_bytes(size_bytes, ranks, copies) / constants.dispatcher_share
        inside_s = wire_bytes / self._link_rate(local) if local > 1 else 0
        if nodes == 1:
            return constants.link_latency_s * math.sqrt(passes) + inside_s
        nic_rate = self._nic_rate * constants.network_efficiency
        if kind == "all_to_all":
            between_s = _remote_bytes(size_bytes, nodes, copies) / (nic_rate * constants.all_to_all_share)
            between_s += self.ring_s(group)
        else:  # NCCL runs one ring through each member's NIC, so the members of a node pool them
            between_s = wire_bytes / (nic_rate * local)
        return (
            constants.link_latency_s
            + passes * constants.network_latency_s * math.sqrt(nodes)
            + max(inside_s, between_s)
        )

    def ring_s(self, group: Placement) -> float:
        """The time to visit every node. Buckets that grow with the group hide it; a layer's own collective cannot."""
        return self._constants.peer_latency_s * (group.ranks / group.local - 1)

    def send_s(self, size_bytes: float, *, remote: bool) -> float:
        constants = self._constants
        if remote:
            return (
                constants.link_latency_s
                + constants.network_latency_s
                + size_bytes / (self._nic_rate * constants.p2p_efficiency)
            )
        return constants.link_latency_s + size_bytes / self._link_rate(2)


def _remote_bytes(size_bytes: float, places: float, copies: int) -> float:
    """What leaves one of `places`, if a row's copies go to random ones and each place gets the row at most once."""
    return size_bytes * (places - 1) * (1 - math.pow(1 - 1 / places, copies)) / copies
