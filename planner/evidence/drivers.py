"""From the name that a driver gives a device to the shipped one."""

import re

from planner import catalog
from simulator.spec import GIB

# Drivers' names for the shipped devices, the more particular first.
_DRIVER_NAMES = {
    r"A100.*PCIE": "a100-pcie-80gb",
    r"A100.*40 ?GB|A100-PG509-200": "a100-sxm-40gb",
    r"A100": "a100-sxm-80gb",
    r"H100.*PCIE": "h100-pcie",
    r"H100.*NVL": "h100-nvl",
    r"H100.*9[46] ?GB": "h100-94gb",
    r"H100": "h100-sxm",
    r"RTX 3090(?! TI)": "rtx-3090",
    r"RTX 4090": "rtx-4090",
    r"RTX 5090": "rtx-5090",
    r"RTX A6000": "rtx-a6000",
    r"RTX 6000 ADA": "rtx-6000-ada",
    r"RTX PRO 6000(?!D|.*MAX-Q)": "rtx-pro-6000",
    r"MI250": "mi250x",
    r"(?:ASCEND ?)?910B\d?": "ascend-910b",
}
# What marks a card in a PCIe slot. The CNX and the A100X have a network adapter on the card. NVL72 is a rack.
_PCIE_CARD = re.compile(r"PCIE|NVL\b|\bCNX\b|\bA100X\b")


def shipped_device(driver_name: str, memory_bytes: float | None = None) -> str | None:
    """The shipped device that a driver calls `driver_name`, unless that one has other links or memory."""
    patterns = _DRIVER_NAMES | {name.upper(): name for name in catalog.names("devices")}
    name = next(
        (name for word, name in patterns.items() if re.search(rf"\b(?:{word})(?!\d)", driver_name.upper())), None
    )
    if name is None:
        return None
    if _PCIE_CARD.search(driver_name.upper()) and catalog.device(name).topology != "pcie":
        return None
    if not memory_bytes and (size := re.search(r"\b(\d{2,3}) ?GB\b", driver_name)) and "GH200" not in driver_name:
        memory_bytes = int(size[1]) * GIB
    if memory_bytes and abs(memory_bytes / GIB / catalog.device(name).memory_gib - 1) > 0.12:
        return None
    return name
