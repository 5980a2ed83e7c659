"""Collectives against the volumes that nccl-tests' PERFORMANCE.md gives, and placement against rank numbers."""

from collections import Counter
from itertools import product

import pytest

from planner import catalog
from simulator.hardware.network import Network, Placement
from simulator.layers.op import Collective
from simulator.spec import Cluster, Constants

NO_LATENCY = {name: 0 for name in Constants._fields if name.endswith("_s")}
IDEAL = Constants(link_efficiency=1, network_efficiency=1, p2p_efficiency=1, all_to_all_share=1, **NO_LATENCY)
PASSES = {"all_reduce": 2, "all_gather": 1, "reduce_scatter": 1, "all_to_all": 1}
SIZE = 4e9
NIC_RATE = 50e9


def network(name, gpus=576, constants=IDEAL, **more):
    device = catalog.device(name)
    wiring = {"gpus_per_node": device.gpus_per_node, "nvlink_domain": device.nvlink_domain or device.gpus_per_node}
    cluster = Cluster.parse({"device": device.name, "gpus": gpus, "inter_node_gbit_per_gpu": 400, **wiring, **more})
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


def test_latency_grows_with_the_root_of_the_nodes_and_with_the_kind_of_network():
    slow_start = IDEAL._replace(link_latency_s=1, network_latency_s=10, peer_latency_s=100)
    h100 = network("h100", constants=slow_start)
    assert h100.collective_s("all_gather", Placement(8, 8), 1) == pytest.approx(1)
    assert h100.collective_s("all_reduce", Placement(128, 8), 1) == pytest.approx(1 + 2 * 10 * 4)
    assert h100.collective_s("all_to_all", Placement(32, 8), 1) == pytest.approx(1 + 10 * 2 + 100 * 3)
    assert h100.send_s(1, remote=True) == pytest.approx(11)
    assert network("h100", constants=slow_start, network="roce").send_s(1, remote=True) == pytest.approx(15)


def test_ethernet_is_slower_and_more_so_for_an_all_to_all():
    roce = network("h100", constants=IDEAL._replace(ethernet_all_to_all_share=0.5), network="roce")
    assert roce.collective_s("all_gather", Placement(2, 1), SIZE) == pytest.approx(SIZE / 2 / (0.9 * NIC_RATE))
    assert roce.collective_s("all_to_all", Placement(2, 1), SIZE) == pytest.approx(SIZE / 2 / (0.9 * NIC_RATE))
    assert roce.collective_s("all_to_all", Placement(4, 1), SIZE) == pytest.approx(SIZE * 3 / 4 / (0.45 * NIC_RATE))


def test_the_plain_all_to_all_gains_nothing_from_a_nic_above_400_gbit():
    b300 = network("b300", inter_node_gbit_per_gpu=800)
    assert b300.collective_s("all_to_all", Placement(2, 1), SIZE) == pytest.approx(SIZE / 2 / NIC_RATE)
    assert b300.collective_s("all_gather", Placement(2, 1), SIZE) == pytest.approx(SIZE / 4 / NIC_RATE)


def test_pods_slow_only_the_groups_that_leave_them():
    flat = network("h100", 512)
    pods = network("h100", 512, pod_gpus=128, pod_oversubscription=7)

    def slowdown(kind, ranks):
        return pods.collective_s(kind, pods.place(ranks, 1), SIZE) / flat.collective_s(kind, flat.place(ranks, 1), SIZE)

    assert slowdown("all_gather", 128) == slowdown("all_to_all", 128) == 1
    assert slowdown("all_gather", 256) == pytest.approx(7)
    assert slowdown("all_to_all", 256) == pytest.approx(7 * 128 / 248)


def test_pcie_is_slower_still_between_two_sockets():
    l40s = network("l40s", constants=IDEAL._replace(pcie_share=0.5))
    assert l40s.collective_s("all_gather", Placement(4, 4), SIZE) == pytest.approx(SIZE * 3 / 4 / 16e9)
    assert l40s.collective_s("all_gather", Placement(8, 8), SIZE) == pytest.approx(SIZE * 7 / 8 / (0.6 * 16e9))


@pytest.mark.parametrize("name", ["gh200", "h100-94gb"])
def test_a_pair_on_a_board_of_four_has_six_of_the_eighteen_links(name):
    assert network(name).send_s(SIZE, remote=False) == pytest.approx(SIZE / 150e9)


def test_a_long_ring_in_a_rack_takes_half_a_step_for_each_rank_beyond_eight():
    rack = network("gb200", constants=IDEAL._replace(ring_step_s=1))
    assert [rack.ring_s(rack.place(ranks, 1)) for ranks in (8, 72, 144)] == [0, 32, 143]


@pytest.mark.parametrize(
    ("name", "ep", "fused_us", "plain_us"),
    [("gb200", 16, 578, 743), ("gb200", 64, 675, 930), ("h100", 8, 661, 1265), ("h100", 64, 4626, 9164)],
)
def test_a_dispatch_of_deepseek_v3_takes_what_nvidia_measured(name, ep, fused_us, plain_us):
    """HybridEP and NCCL, from arXiv 2603.07685, table 7. It times the kernels; HybridEP's whole call takes 40% more."""
    shipped = network(name, constants=catalog.fitted().constants(catalog.device(name), "megatron"))
    plain = Collective("all_to_all", "ep", 2 * 4096 * 7168 * 8)
    fused = plain._replace(copies=8, groups=8, top_groups=4)
    fused_s, plain_s = (shipped.transfer_s(collective, shipped.place(ep, 1)) for collective in (fused, plain))
    assert 0.9 < fused_s / (1e-6 * fused_us) < 1.4
    assert plain_s == pytest.approx(1e-6 * plain_us, rel=0.2)
    assert fused_s < plain_s
