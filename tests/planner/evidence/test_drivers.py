"""A card in a PCIe slot is never taken for the SXM module with the same chip."""

import pytest

from planner.evidence.drivers import shipped_device
from simulator.spec import GIB


@pytest.mark.parametrize(
    ("driver", "memory_gib"),
    [
        ("NVIDIA H800 PCIe", 79.1),
        ("NVIDIA H800 NVL", 93),
        ("NVIDIA A800 80GB PCIe", 79.1),
        ("NVIDIA H200 NVL", 139.8),
        ("Tesla V100-PCIE-32GB", 31.7),
        ("Tesla V100S-PCIE-32GB", 31.7),
        ("NVIDIA A100X", 79.1),
        ("NVIDIA H100 CNX", 79.1),
    ],
)
def test_a_card_is_not_its_chips_module(driver, memory_gib):
    assert shipped_device(driver) is None
    assert shipped_device(driver, memory_gib * GIB) is None


@pytest.mark.parametrize(
    ("driver", "name"),
    [
        ("NVIDIA H800", "h800"),
        ("NVIDIA A800-SXM4-80GB", "a800"),
        ("NVIDIA H200", "h200"),
        ("NVIDIA H100 PCIe", "h100-pcie"),
        ("NVIDIA H100 NVL", "h100-nvl"),
        ("NVIDIA GB200 NVL72", "gb200"),
    ],
)
def test_shipped_cards_and_modules_are_known(driver, name):
    assert shipped_device(driver) == name


def test_timings_of_a_card_do_not_calibrate_the_module(cli, tmp_path):
    path = tmp_path / "timings.yaml"
    path.write_text(
        "replay_timings: 1\nbackend: nccl\ndevice: NVIDIA H200 NVL\nworld_size: 8\ncalls: 8\nreplay_s: 1\n"
        "collectives: [{kind: all_reduce, ranks: 8, nodes: 1, size_bytes: 1073741824, time_s: 0.1}]"
    )
    done = cli("calibrate", path, "-o", tmp_path / "c.yaml")
    assert done.status == 2
    assert "give --device" in done.err
