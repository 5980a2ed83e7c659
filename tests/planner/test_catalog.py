import pytest

from planner import catalog
from planner.evidence.drivers import shipped_device

# The driver's name, the shipped one, and from the vendor: the boost clock in GHz and 16-bit FLOPs an SM a clock.
CARDS = [
    ("Tesla T4", "t4", 1.59, 1024),
    ("NVIDIA L4", "l4", 2.04, 1024),
    ("NVIDIA A10G", "a10g", 1.71, 512),
    ("NVIDIA A40", "a40", 1.74, 1024),
    ("NVIDIA RTX A6000", "rtx-a6000", 1.8, 1024),
    ("NVIDIA RTX 6000 Ada Generation", "rtx-6000-ada", 2.505, 1024),
    ("NVIDIA GeForce RTX 3090", "rtx-3090", 1.695, 512),
    ("NVIDIA GeForce RTX 5090", "rtx-5090", 2.407, 512),
    ("NVIDIA RTX PRO 6000 Blackwell", "rtx-pro-6000", 2.617, 1024),
]


@pytest.mark.parametrize(("driver", "name", "clock_ghz", "flops_per_clock"), CARDS)
def test_a_card_is_known_by_its_drivers_name(driver, name, clock_ghz, flops_per_clock):
    device = catalog.device(driver)
    assert shipped_device(driver) == device.name == name
    assert device.bf16_tflops == pytest.approx(device.compute_units * flops_per_clock * clock_ghz / 1000, rel=0.04)


@pytest.mark.parametrize("driver", ["NVIDIA A10", "NVIDIA L40", "NVIDIA RTX A4000", "NVIDIA T400", "Quadro RTX 6000"])
def test_a_card_with_a_like_name_is_not_taken_for_one(driver):
    assert shipped_device(driver) is None
