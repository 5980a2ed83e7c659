"""How fast a device copies to and from its host's memory, while the node's other devices do the same."""

from simulator.spec import Cluster, Device

HOST_MEMORY_BYTES_PER_S = 150e9  # what a two-socket node streams, for all its devices together
PINNED_COPY_EFFICIENCY = 0.8  # about 25 of PCIe 4's 32 GB/s
UPLINKS_PER_NODE = 4  # on a board of eight, two devices share a PCIe switch and its one link to the host
FASTEST_PCIE_GB_PER_S = 128  # a faster link leads to a CPU of the device's own, such as Grace


def host_copy_rate(device: Device, cluster: Cluster) -> float:
    """Bytes a second, in one direction."""
    link_rate = PINNED_COPY_EFFICIENCY * 1e9 * device.host_gb_per_s
    if device.host_gb_per_s > FASTEST_PCIE_GB_PER_S:
        return link_rate
    sharing = min(cluster.gpus, cluster.gpus_per_node)
    return min(link_rate, link_rate * UPLINKS_PER_NODE / sharing, HOST_MEMORY_BYTES_PER_S / sharing)
