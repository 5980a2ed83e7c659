"""PyTorch's own tools read the simulated memory snapshot."""

import base64
import pickle
import re

import pytest

pytestmark = pytest.mark.heavy


@pytest.mark.parametrize("flags", [[], ["--schedule", "zbv", "--vpp", 2, "--recompute-layers", 1]])
def test_pytorch_s_tools_read_the_snapshot(cli, tmp_path, flags):
    from torch.cuda import _memory_viz

    job = ["llama3-8b", "--device", "a100", "--gpus", 8, "--tp", 2, "--pp", 2, "--global-batch", 8]
    ranks = cli("simulate", *job, *flags, "-o", tmp_path, "--json").json()["ranks"]
    snapshot = pickle.loads((tmp_path / "simu_memory_viz_snapshot.pickle").read_bytes())

    # It checks that blocks tile their segment, and totals those still allocated.
    held = re.search(r"total_allocated: ([\d.]+)GiB", _memory_viz.segsum(snapshot))
    assert float(held[1]) == pytest.approx(sum(rank["static_gib"] for rank in ranks), abs=0.06)

    # It replays the history as statements, and places each allocation inside a segment that it has seen.
    history = _memory_viz.trace(snapshot)
    actions = [event["action"] for trace in snapshot["device_traces"] for event in trace]
    assert len(re.findall(r"^\w+ = \w+\[\d+:", history, re.MULTILINE)) == actions.count("alloc") > 100
    assert history.count("\ndel ") == actions.count("free_requested")
    assert "MEM[" not in history

    stacks = _memory_viz.memory(snapshot, format_flamegraph=lambda lines: lines)
    assert "optimizer" in stacks and "rank4" in stacks

    embedded = re.search(r'"base64": "([^"]+)"', _memory_viz.trace_plot(snapshot))
    assert pickle.loads(base64.b64decode(embedded[1]))["device_traces"] == snapshot["device_traces"]
