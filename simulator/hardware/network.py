"""How long a collective takes, given which of its ranks share a scale-up fabric, and which a pod."""

import math
from typing import NamedTuple

from simulator.layers.op import Collective
from simulator.routing import places_reached
from simulator.spec import Cluster, Constants, Device

PCIE_GPUS_PER_SOCKET = 4
CROSS_SOCKET_SHARE = 0.6  # of the PCIe rate, for a ring that crosses between two sockets
# NCCL's all-to-all drives no more than a 400 Gbit/s NIC: B300 nodes with twice that run it no faster than B200 nodes
# (Megatron-Bridge's gpt-oss runs, and AWS's DeepSeek-V3 runs).
PLAIN_ALL_TO_ALL_BYTES_PER_S = 50e9
SMALL_RING_RANKS = 8  # `link_latency_s` covers the steps of a ring of this size
FABRIC_STEP_SHARE = 0.5  # of `ring_step_s`, on NVLink; an all-reduce over 72 GB200 takes 4 us a step


class NetworkKind(NamedTuple):
    """A kind of network between nodes, against InfiniBand."""

    rate_share: float = 1
    latency_factor: float = 1
    gpu_initiated: bool = True  # a kernel can post its own messages; else a thread on the host does it


NETWORK_KINDS = {
    "infiniband": NetworkKind(),
    "roce": NetworkKind(rate_share=0.9, latency_factor=1.4),  # latencies from arXiv 2505.09343
    # EFA's rings reach 91% of the NICs (stas00/ml-engineering). Its latency and the rows below are assumed.
    "efa": NetworkKind(latency_factor=2, gpu_initiated=False),
    "slingshot": NetworkKind(rate_share=0.85, latency_factor=1.5, gpu_initiated=False),
    "tcp": NetworkKind(rate_share=0.85, latency_factor=8, gpu_initiated=False),
}


class Placement(NamedTuple):
    ranks: int
    local: int  # of them on one fabric
    pods: float = 1  # that they are spread over

    @property
    def nodes(self) -> float:
        """The fabrics that the group spans."""
        return self.ranks / self.local


class Network:
    def __init__(self, cluster: Cluster, device: Device, constants: Constants) -> None:
        self._cluster = cluster
        self._device = device
        self._constants = constants
        self._kind = NETWORK_KINDS[cluster.network]
        self._nic_rate = 1e9 / 8 * cluster.inter_node_gbit_per_gpu * self._kind.rate_share
        self._latency_s = constants.network_latency_s * self._kind.latency_factor
        self._placements: dict[tuple[int, int], Placement] = {}

    def place(self, ranks: int, stride: int) -> Placement:
        """The worst-placed of the groups of `ranks` whose numbers are `stride` apart."""
        placement = self._placements.get((ranks, stride))
        if placement is None:
            placement = Placement(ranks, self._local_ranks(ranks, stride), self._pods(ranks, stride))
            self._placements[ranks, stride] = placement
        return placement

    def _local_ranks(self, ranks: int, stride: int) -> int:
        domain = self._cluster.nvlink_domain
        span = ranks * stride
        if self._cluster.gpus <= domain or domain % span == 0:
            return ranks
        room = max(1, min(ranks, domain // stride))  # for members on one fabric
        if domain > self._cluster.gpus_per_node:  # a scheduler leaves devices of a rack idle to keep groups aligned
            return next(local for local in range(room, 0, -1) if ranks % local == 0)
        if span > domain:
            return room
        return max(1, ranks // 2)  # a small group that straddles two nodes

    def _pods(self, ranks: int, stride: int) -> float:
        """The scheduler is trusted to keep a group inside a pod that can hold it."""
        if self._cluster.pod_gpus is None:
            return 1
        return max(1, min(ranks, math.ceil(ranks * stride / self._cluster.pod_gpus)))

    def _link_rate(self, local: int) -> float:
        rate = 1e9 * self._device.link_gb_per_s * self._constants.link_efficiency
        if self._device.topology == "mesh":  # only the links to the group's own members carry data
            used_links = max(1, local - 1)
            all_links = max(1, self._cluster.gpus_per_node - 1)
            return rate * min(1, used_links / all_links)
        if self._device.topology == "pcie":
            rate *= self._constants.pcie_share
            if local > PCIE_GPUS_PER_SOCKET:
                rate *= CROSS_SOCKET_SHARE
        return rate

    def transfer_s(self, collective: Collective, group: Placement) -> float:
        """One call of an operator's collective."""
        if collective.kind == "all_to_all" and collective.copies > 1:
            return self._dispatch_s(collective, group)
        return self.collective_s(collective.kind, group, collective.size_bytes)

    def collective_s(self, kind: str, group: Placement, size_bytes: float) -> float:
        """One of NCCL's. `size_bytes` is as nccl-tests prints it.

        Traffic inside a fabric and traffic between fabrics flow at once, so the slower of the two decides.
        """
        if group.ranks == 1 or not size_bytes:
            return 0
        if kind == "send_recv":
            return self.send_s(size_bytes, remote=group.local < group.ranks, between_pods=group.pods > 1)
        constants = self._constants
        rounds = 2 if kind == "all_reduce" else 1  # an all-reduce is a reduce-scatter and an all-gather
        wire_bytes = rounds * size_bytes * (group.ranks - 1) / group.ranks
        inside_s = wire_bytes / self._link_rate(group.local) if group.local > 1 else 0
        if group.nodes == 1:
            if kind == "all_to_all":  # in a rack, NCCL visits more peers than it has channels for at once
                inside_s += constants.peer_latency_s * max(0, group.ranks - SMALL_RING_RANKS)
            return constants.link_latency_s * math.sqrt(rounds) + inside_s

        if kind == "all_to_all":
            between_s = self._plain_all_to_all_s(group, size_bytes)
        else:  # NCCL runs one ring through each member's NIC, so the members of a node pool them
            between_s = wire_bytes / (self._nic_rate * constants.network_efficiency * group.local)
            if group.pods > 1:  # a ring is as slow as its slowest link
                between_s *= self._cluster.pod_oversubscription
        return self._start_s(group, rounds) + max(inside_s, between_s)

    def _start_s(self, group: Placement, rounds: int = 1) -> float:
        """The latency of a collective between fabrics."""
        return self._constants.link_latency_s + rounds * self._latency_s * math.sqrt(group.nodes)

    def _plain_all_to_all_s(self, group: Placement, size_bytes: float) -> float:
        constants = self._constants
        rate = min(self._nic_rate, PLAIN_ALL_TO_ALL_BYTES_PER_S) * constants.network_efficiency
        rate *= constants.all_to_all_share
        if self._cluster.network != "infiniband" and group.nodes > 2:  # between two nodes, a NIC has one sender
            rate *= constants.ethernet_all_to_all_share
        remote_bytes = size_bytes * (1 - 1 / group.nodes)
        peers_s = constants.peer_latency_s * self._kind.latency_factor * (group.nodes - 1)
        return peers_s + self._uplink_factor(group) * remote_bytes / rate

    def _uplink_factor(self, group: Placement) -> float:
        """How much longer an exchange takes for the part of its remote traffic that leaves the pod."""
        leaving_share = (1 - 1 / group.pods) / (1 - 1 / group.nodes)
        return max(1, min(1, leaving_share) * self._cluster.pod_oversubscription)

    def _dispatch_s(self, collective: Collective, group: Placement) -> float:
        """DeepEP and HybridEP send a token once to each node that wants it, and there once to each rank."""
        if group.ranks == 1:
            return 0
        constants = self._constants
        copy_bytes = collective.size_bytes / collective.copies  # one copy of every token
        inside_s = 0.0
        if group.local > 1:
            rate = self._link_rate(group.local) * constants.dispatcher_share
            inside_s = copy_bytes * _remote_copies(collective, group.ranks) / rate
        if group.nodes == 1:
            return constants.link_latency_s + inside_s

        copies = _remote_copies(collective, math.ceil(group.nodes))
        between_s = self._uplink_factor(group) * copy_bytes * copies / (self._nic_rate * constants.network_efficiency)
        if not self._kind.gpu_initiated:  # each token is a message, which the host's thread must post
            posting_s = collective.tokens * copies * constants.proxy_message_s
            between_s = constants.proxy_latency_s + max(between_s, posting_s)
        return self._start_s(group) + max(inside_s, between_s)

    def ring_s(self, group: Placement) -> float:
        """The latency of going round a ring, in which each step waits for the one before it.

        Buckets that grow with the group hide it. A single layer's collective over hundreds of ranks cannot: its pieces
        are so small that the steps take longer than the bytes.
        """
        if group.nodes == 1:
            return FABRIC_STEP_SHARE * self._constants.ring_step_s * max(0, group.ranks - SMALL_RING_RANKS)
        return self._constants.ring_step_s * self._kind.latency_factor * (group.ranks - 1)

    def send_s(self, size_bytes: float, *, remote: bool, between_pods: bool = False) -> float:
        constants = self._constants
        if not remote:
            return constants.link_latency_s + size_bytes / self._link_rate(local=2)
        rate = self._nic_rate * constants.p2p_efficiency
        if between_pods:
            rate /= self._cluster.pod_oversubscription
        return constants.link_latency_s + self._latency_s + size_bytes / rate


def _remote_copies(collective: Collective, places: int) -> float:
    """The copies of a token that leave their own place, which is as likely a destination as any other."""
    reached = places_reached(places, collective.copies, collective.groups, collective.top_groups)
    return reached * (1 - 1 / places)
