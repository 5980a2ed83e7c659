"""Whole bash scripts, for torchrun on each node or for Slurm."""

import math
import re

from planner.frameworks.writing.target import Export, Run, Start
from planner.frameworks.writing.text import heading, uneven_nodes
from searchspaces.rules.devices import spans_nodes
from simulator.errors import InputError

# torchrun reads --node_rank from PET_NODE_RANK. Slurm's order keeps ranks that are neighbours close on the network.
_SRUN = r"""MASTER_ADDR=$(scontrol show hostnames "$SLURM_JOB_NODELIST" | sed -n 1p)
srun --kill-on-bad-exit=1 bash -c 'PET_NODE_RANK=$SLURM_NODEID exec "$@"' node \
  torchrun"""


def torchrun(run: Run, start: Start) -> Export:
    nodes, per_node = _shape(run)
    if nodes == 1:
        usage = "Run: bash THIS_FILE ARGUMENTS"
        meeting = ["--standalone"]
    else:
        usage = f"Run on each of the {nodes} nodes: MASTER_ADDR=first-node NODE_RANK=n bash THIS_FILE ARGUMENTS"
        meeting = [
            f'--node_rank "${{NODE_RANK:?set it to the number of this node, from 0 to {nodes - 1}}}"',
            '--master_addr "${MASTER_ADDR:?set it to the name of node 0}"',
            '--master_port "${MASTER_PORT:-29500}"',
        ]
    return _script(
        run, start, usage, "", "exec torchrun", [f"--nnodes {nodes}", f"--nproc_per_node {per_node}", *meeting]
    )


def slurm(run: Run, start: Start) -> Export:
    nodes, per_node = _shape(run)
    # sbatch reads its directives by rules of its own, so only plain letters of the name go there.
    name = re.sub(r"[^A-Za-z0-9_.-]+", "_", run.model.name)[:64].strip("-") or "train"
    directives: tuple[str, ...] = (
        f"job-name={name}",
        f"nodes={nodes}",
        "ntasks-per-node=1",
        f"gpus-per-node={per_node}",
        "exclusive",
    )
    if spans_nodes(run.scenario) and nodes > 1:
        directives += (f"segment={_segment(run)}",)
    options = [
        f"--nnodes {nodes}",
        f"--nproc_per_node {per_node}",
        '--master_addr "$MASTER_ADDR"',
        '--master_port "${MASTER_PORT:-29500}"',
    ]
    usage = "Run: sbatch --account A --partition P --time T THIS_FILE ARGUMENTS"
    return _script(run, start, usage, "".join(f"#SBATCH --{line}\n" for line in directives), _SRUN, options)


def _shape(run: Run) -> tuple[int, int]:
    """Nodes, and processes on each."""
    gpus = run.scenario.cluster.gpus
    per_node = min(gpus, run.scenario.cluster.gpus_per_node)
    if gpus % per_node:
        even = max(size for size in range(1, per_node) if gpus % size == 0)
        raise InputError(
            f"{uneven_nodes(run)}, but torchrun supports only the same number on every node. "
            f"Plan for whole nodes, or with --gpus-per-node {even} for {gpus // even} nodes"
        )
    return gpus // per_node, per_node


def _segment(run: Run) -> int:
    """The nodes that Slurm must keep in one rack: as many as fit and divide the job, in whole TP and EP groups."""
    nodes, per_node = _shape(run)
    strategy = run.strategy
    rack_nodes = run.scenario.cluster.nvlink_domain // per_node
    sizes = [size for size in range(1, rack_nodes + 1) if nodes % size == 0]
    group = math.lcm(strategy.tp, strategy.ep * strategy.etp)
    return max([size for size in sizes if size * per_node % group == 0] or sizes)


def _script(run: Run, start: Start, usage: str, directives: str, launcher: str, options: list[str]) -> Export:
    nodes, per_node = _shape(run)
    top = heading(run, run.scenario.framework.version, f"{usage}, which are {start.usage}.", start.notes)
    if spans_nodes(run.scenario):  # such a node has two CPUs, and a rank that runs on the far one is host-bound
        options = [*options, "--numa-binding=node"]
    call = " \\\n  ".join([launcher, *options, start.program])
    text = f"#!/bin/bash\n{directives}{top}set -euo pipefail\n\n{start.setup}\n{call}\n"
    data = {"world_size": nodes * per_node, "nodes": nodes, "gpus_per_node": per_node, "script": text}
    return Export(text, data, tuple(start.notes))


STARTERS = {"torchrun": torchrun, "slurm": slurm}
