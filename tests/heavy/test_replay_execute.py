"""Replays a synthetic log on two local gloo ranks."""

import json
import os
import socket
import subprocess
import sys

import pytest

from planner.evidence.sources import read_evidence
from planner.inputs.reading import Reading

pytestmark = pytest.mark.heavy

COLLECTIVES = ("AllReduce", "AllGather", "ReduceScatter", "AllToAll", "Broadcast", "Reduce", "Gather", "Scatter")
# Runs the command, and reports what reached torch.distributed.
SPY = """
import json, os, sys
import torch.distributed as dist
from planner.cli.main import run
seen = []
def spy(name):
    real = getattr(dist, name)
    def call(first, *rest, **more):
        seen.append([name, len(first) if isinstance(first, list) else first.nbytes])
        return real(first, *rest, **more)
    setattr(dist, name, call)
for name in ("all_to_all_single", "broadcast", "reduce", "gather", "scatter", "batch_isend_irecv"):
    spy(name)
status = run(sys.argv[1:])
with open(f"seen{os.environ['RANK']}.json", "w") as file:
    json.dump(seen, file)
sys.exit(status)
"""


def recording(rank):
    def entry(name, count, datatype=9, root=1, after=""):
        return (
            f"{name} : [opCount : 0, count : {count}, datatype : {datatype}, op : 4, root : {root}, comm : 0x1, "
            f"nranks : 2, stream : 0x5, task : 0, globalrank : {rank}, context : [device : {rank}]]{after},\n"
        )

    sent, received = ([1, 2], [1, 3]) if rank == 0 else ([3, 4], [2, 4])
    lines = ["{\nversion : 1,\n", *(entry(name, 1024) for name in COLLECTIVES)]
    lines += [entry("AllReduce", 1024, datatype) for datatype in range(12)]
    lines.append(entry("AllToAllv", 0, 7, after=f", sendcounts : {sent}, recvcounts : {received}"))
    lines += ["{\n", entry("Send", 64, root=1 - rank), entry("Recv", 64, root=1 - rank), "}\n"]
    return "".join(lines + [entry("AllReduce", 1 << 22)] * (2 - rank))  # the last has no counterpart


def test_two_gloo_ranks(tmp_path):
    (tmp_path / "logs").mkdir()
    for rank in range(2):
        (tmp_path / f"logs/job.{rank + 1}.n0.json").write_text(recording(rank))
    (tmp_path / "spy.py").write_text(SPY)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    done = subprocess.run(
        [*torchrun, f"--master-port={port}", "spy.py", "replay", "logs", "--execute", "-o", "timings.json", "--json"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["calls"] == 2 * (8 + 12 + 1 + 2 + 1) and "1 calls are left out" in done.stderr
    rooted = [[name, 2048] for name in ("broadcast", "reduce", "gather", "scatter")]
    expected = [["all_to_all_single", 4096], *rooted, ["all_to_all_single", 24], ["batch_isend_irecv", 2]]
    assert json.loads((tmp_path / "seen1.json").read_text())[:7] == expected
    evidence = read_evidence(tmp_path / "timings.json", Reading({}))
    times = {(own.kind, own.size_bytes): own.time_s for own in evidence.collectives}
    wanted = {("all_reduce", 1 << 23), ("all_gather", 4096), ("reduce_scatter", 4096), ("send_recv", 128)}
    assert wanted <= times.keys() and {(own.ranks, own.nodes) for own in evidence.collectives} == {(2, 1)}
    assert "gloo" in evidence.notes[0]
