"""How long a collective takes, given which of its ranks share a scale-up fabric."""

import math
from typing import NamedTuple

from simulator.spec import Cluster, Constants, Device

PCIE_GPUS_PER_SOCKET = 4
CROSS_SOCKET_SHARE = 0.6  # of the PCIe rate, for a ring that crosses between two sockets


class Placement(NamedTuple):
    ranks: int
    local: int  # of them on one fabric

    @property
    def nodes(self) -> float:
        """The fabrics that the group spans."""
        return self.ranks / self.local


class Network:
    def __init__(self, cluster: Cluster, device: Device, constants: Constants) -> None:
        self._cluster = cluster
        self._device = device
        self._constants = constants
        self._nic_rate = 1e9 / 8 * cluster.inter_node_gbit_per_gpu

    def place(self, ranks: int, stride: int) -> Placement:
        """The worst-placed of the groups of `ranks` whose numbers are `stride` apart."""
        domain = self._cluster.nvlink_domain
        span = ranks * stride
        if self._cluster.gpus <= domain or domain % span == 0:
            return Placement(ranks, local=ranks)
        room = max(1, min(ranks, domain // stride))  # for members on one fabric
        if domain > self._cluster.gpus_per_node:  # a scheduler leaves devices of a rack idle to keep groups aligned
            aligned = next(local for local in range(room, 0, -1) if ranks % local == 0)
            return Placement(ranks, local=aligned)
        if span > domain:
            return Placement(ranks, local=room)
        return Placement(ranks, local=max(1, ranks // 2))  # a small group that straddles two nodes

    def _link_rate(self, local: int) -> float:
        rate = 1e9 * self._device.link_gb_per_s * self._constants.link_efficiency
        if self._device.topology == "mesh":  # only the links to the group's own members carry data
            used_links = max(1, local - 1)
            all_links = max(1, self._cluster.gpus_per_node - 1)
            return rate * min(1, used_links / all_links)
        if self._device.topology == "pcie" and local > PCIE_GPUS_PER_SOCKET:
            return CROSS_SOCKET_SHARE * rate
        return rate

    def collective_s(self, kind: str, group: Placement, size_bytes: float, copies: int = 1) -> float:
        """`size_bytes` is as nccl-tests prints it. `copies` is explained at `Collective`.

        Traffic inside a fabric and traffic between fabrics flow at once, so the slower of the two decides.
        """
        if group.ranks == 1 or not size_bytes:
            return 0
        if kind == "send_recv":
            return self.send_s(size_bytes, remote=group.local < group.ranks)
        constants = self._constants
        rounds = 2 if kind == "all_reduce" else 1  # an all-reduce is a reduce-scatter and an all-gather
        wire_bytes = rounds * size_bytes * (group.ranks - 1) / group.ranks
        if kind == "all_to_all" and copies > 1:
            wire_bytes = _remote_bytes(size_bytes, group.ranks, copies) / constants.dispatcher_share
        inside_s = wire_bytes / self._link_rate(group.local) if group.local > 1 else 0
        if group.nodes == 1:
            return constants.link_latency_s * math.sqrt(rounds) + inside_s

        nic_rate = self._nic_rate * constants.network_efficiency
        if kind == "all_to_all":
            between_s = _remote_bytes(size_bytes, group.nodes, copies) / (nic_rate * constants.all_to_all_share)
            between_s += self.ring_s(group)
        else:  # NCCL runs one ring through each member's NIC, so the members of a node pool them
            between_s = wire_bytes / (nic_rate * group.local)
        latency_s = constants.link_latency_s + rounds * constants.network_latency_s * math.sqrt(group.nodes)
        return latency_s + max(inside_s, between_s)

    def ring_s(self, group: Placement) -> float:
        """The time to visit every node. Buckets that grow with the group hide it; a layer's own collective cannot."""
        return self._constants.peer_latency_s * (group.nodes - 1)

    def send_s(self, size_bytes: float, *, remote: bool) -> float:
        constants = self._constants
        if not remote:
            return constants.link_latency_s + size_bytes / self._link_rate(local=2)
        latency_s = constants.link_latency_s + constants.network_latency_s
        return latency_s + size_bytes / (self._nic_rate * constants.p2p_efficiency)


def _remote_bytes(size_bytes: float, places: float, copies: int) -> float:
    """What leaves one of `places`, if a row's copies go to random ones and each place gets the row at most once."""
    chance_of_a_place = 1 - math.pow(1 - 1 / places, copies)
    return size_bytes * (places - 1) * chance_of_a_place / copies
