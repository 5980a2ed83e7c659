"""Collectives against the volumes that nccl-tests' PERFORMANCE.md gives, and placement against rank numbers."""

from collections import Counter
from itertools import product

import pytest

from planner import catalog
from simulator.hardware.network import Network, Placement
from simulator.spec import Cluster, Constants

NO_LATENCY = {name: 0 for name in Constants._fields if name.endswith("_s")}
IDEAL = Constants(link_efficiency=1, network_efficiency=1, p2p_efficiency=1, all_to_all_share=1, **NO_LATENCY)
PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
SIZE = 4e9
NIC_RATE = 50e9


def network(name, gpus=576, constants=IDEAL):
    device = catalog.device(name)
    wiring = {"gpus_per_node": device.gpus_per_node, "nvlink_domain": device.nvlink_domain or device.gpus_per_node}
    cluster = Cluster.parse({"device": device.name, "gpus": gpus, "inter_node_gbit_per_gpu": 400, **wiring})
    return Network(cluster, device, constants)


@pytest.mark.parametrize(("kind", "ranks"), list(product(PASSES, [1, 2, 3, 8])))
def test_a_collective_on_one_switch_or_with_one_rank_a_node(kind, ranks):
    wire_bytes = PASSES[kind] * SIZE * (ranks - 1) / ranks
    assert network("h100").collective_s(kind, Placement(ranks, ranks), SIZE) == pytest.approx(wire_bytes / 450e9)
    assert network("h100").collective_s(kind, Placement(ranks, 1), SIZE) == pytest.approx(wire_bytes / NIC_RATE)


def test_a_ring_pools_a_nodes_nics_and_an_all_to_all_cannot():
    h100, group = network("h100"), Placement(32, 8)
    assert h100.collective_s("all_gather", group, SIZE) == pytest.approx(SIZE * 31 / 32 / (8 * NIC_RATE))
    assert h100.collective_s("all_to_all", group, SIZE) == pytest.approx(SIZE * 24 / 32 / NIC_RATE)
    assert h100.send_s(SIZE, remote=True) == pytest.approx(SIZE / NIC_RATE)
    assert h100.send_s(SIZE, remote=False) == pytest.approx(SIZE / 450e9)


@pytest.mark.parametrize("ranks", [2, 4, 8])
def test_a_mesh_uses_only_the_links_to_the_groups_members(ranks):
    one_link = 1e9 * catalog.device("mi300x").link_gb_per_s / 7
    time_s = network("mi300x").collective_s("all_gather", Placement(ranks, ranks), SIZE)
    assert time_s == pytest.approx(SIZE / ranks / one_link)


@pytest.mark.parametrize("gpus", [6, 24, 64])
def test_placement_follows_the_rank_numbers(gpus):
    for ranks, stride in product(range(1, gpus + 1), repeat=2):
        if gpus % (span := ranks * stride):
            continue
        firsts = [block + offset for block in range(0, gpus, span) for offset in range(stride)]
        groups = [Counter((first + n * stride) // 8 for n in range(ranks)) for first in firsts]
        placed = network("h100", gpus).place(ranks, stride)
        assert (placed.local == ranks) == all(len(nodes) == 1 for nodes in groups), (ranks, stride)
        if gpus == 64:  # then all groups are alike
            assert {count for nodes in groups for count in nodes.values()} == {placed.local}


def test_an_nvl72_rack_is_one_fabric():
    rack = network("gb200")
    assert [rack.place(*group).local for group in ((64, 1), (36, 2), (144, 1), (8, 72))] == [64, 36, 72, 1]
    assert rack.collective_s("all_to_all", rack.place(64, 1), SIZE) == pytest.approx(SIZE * 63 / 64 / 900e9)


@pytest.mark.parametrize("name", catalog.names("devices"))
def test_with_the_shipped_constants_nothing_beats_the_line_rate(name):
    device = catalog.device(name)
    link_rate = 1e9 * device.link_gb_per_s
    for framework in catalog.names("frameworks"):
        fitted = network(name, constants=catalog.fitted().constants(device, framework))
        assert fitted.send_s(SIZE, remote=False) >= SIZE / link_rate
        assert fitted.send_s(SIZE, remote=True) >= SIZE / NIC_RATE
        for kind, passes in PASSES.items():
            assert fitted.collective_s(kind, Placement(4, 4), SIZE) >= passes * SIZE * 3 / 4 / link_rate
            assert fitted.collective_s(kind, Placement(4, 1), SIZE) >= passes * SIZE * 3 / 4 / NIC_RATE
