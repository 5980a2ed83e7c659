"""Every setting of a framework's own parser has a class in configs/settings. A release that adds one fails here."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from planner.inputs.accounting import inventory

pytestmark = pytest.mark.heavy

DRIVER = Path(__file__).parent / "drivers/list_settings.py"


@pytest.mark.parametrize(
    ("framework", "release", "inventory_name", "fewest"),
    [
        ("megatron", "megatron-core", "megatron-core", 900),
        ("megatron", "megatron-core-0.20", "megatron-core", 900),
        ("megatron", "megatron-core-0.19", "megatron-core", 900),
        ("bridge", "megatron-bridge", "megatron-bridge", 100),
        ("swift", "fine-tuning", "swift-megatron", 300),
        ("torchtitan", "torchtitan-0.2.2", "torchtitan", 100),
        ("deepspeed", "", "deepspeed", 100),
        ("mindformers", "mindformers", "mindformers", 300),
        ("nanotron", "nanotron", "nanotron", 40),
    ],
)
def test_each_setting_is_classified(framework, release, inventory_name, fewest):
    folder = Path(sys.prefix) / release
    assert folder.is_dir(), "tests/heavy/setup installs it"
    command = [sys.executable, DRIVER, framework, folder]
    listed = subprocess.run(command, capture_output=True, text=True)
    assert listed.returncode == 0, listed.stderr
    names = json.loads(listed.stdout.splitlines()[-1])
    assert len(names) >= fewest
    known = inventory(inventory_name)
    unclassified = [name for name in names if known.entry(name) is None]
    assert not unclassified, f"give these a class in configs/settings/{inventory_name}.yaml: {' '.join(unclassified)}"
