"""How many processes a launch starts, from the launcher's own options and Slurm's directives."""

import re
from collections.abc import Sequence
from typing import Any

from planner.frameworks.megatron.read_flags import arguments_of
from planner.inputs.reading import Unknown
from planner.inputs.shell.words import Value

_SHORT = {"-N": "--nodes", "-n": "--ntasks", "-np": "--ntasks", "-G": "--gpus"}


def launcher_options(words: Sequence[str]) -> dict[str, Any]:
    spelt: list[str] = []
    for word in words:
        short = re.fullmatch(r"(-np|-[NnG])=?(\d*)", word)
        spelt += [_SHORT[short[1]], short[2]] if short else [word]
    return {name: value[0] if isinstance(value, list) else value for name, value in arguments_of(spelt).items()}


def _count(options: dict[str, Any], *names: str) -> int | Unknown | None:
    name = next((name for name in names if name in options), None)
    if name is None:
        return None
    if isinstance(value := options[name], Unknown):
        return Unknown(str(value))
    # Slurm writes gpu:a100:8, and torchrun a fixed count as 4:4.
    number = re.fullmatch(r"(?:[a-z][\w.-]*:)*([1-9]\d{0,8})(?::\1)?", str(value), re.I)
    return int(number[1]) if number else Unknown(f"comes from --{name} {str(value)[:40]}")


def directives(text: str) -> dict[str, Any]:
    lines = re.findall(r"(?m)^#SBATCH[ \t]+([^#\n]*)", text)
    return launcher_options(" ".join(lines).split())


def _allocation(options: dict[str, Any]) -> dict[str, int]:
    names = {
        "nodes": ["nodes"],
        "tasks": ["ntasks"],
        "tasks_per_node": ["ntasks_per_node", "tasks_per_node"],
        "gpus": ["gpus"],
        "gpus_per_node": ["gpus_per_node", "gres"],
    }
    sizes = {key: count for key, given in names.items() if isinstance(count := _count(options, *given), int)}
    for kind in ("tasks", "gpus"):
        if "nodes" in sizes and f"{kind}_per_node" in sizes:
            sizes.setdefault(kind, sizes["nodes"] * sizes[f"{kind}_per_node"])
    return sizes


def slurm_variables(options: dict[str, Any]) -> dict[str, Value]:
    """What Slurm would put in the environment, given the script's directives."""
    names = {
        "nodes": "NNODES JOB_NUM_NODES",
        "tasks": "NTASKS NPROCS",
        "tasks_per_node": "NTASKS_PER_NODE",
        "gpus": "GPUS",
        "gpus_per_node": "GPUS_PER_NODE GPUS_ON_NODE",
    }
    return {f"SLURM_{name}": str(size) for key, size in _allocation(options).items() for name in names[key].split()}


def launch_size(words: Sequence[str], slurm: dict[str, Any]) -> dict[str, Any]:
    """`world_size` and `nproc_per_node`, as far as they are stated."""
    program = next((at for at, word in enumerate(words) if word.endswith(".py")), len(words))
    options = launcher_options(words[:program])
    allocation = _allocation(slurm | options)
    per_node = _count(options, "nproc_per_node", "num_gpus", "local_worker_num")
    nodes = _count(options, "nnodes", "num_nodes")
    if isinstance(per_node, Unknown):
        per_node = allocation.get("gpus_per_node", per_node)
    if nodes is None and per_node:
        nodes = Unknown("comes from a hostfile") if options.keys() & {"hostfile", "include"} else 1
    elif isinstance(nodes, Unknown):
        nodes = allocation.get("nodes", nodes)
    world = _count(options, "worker_num", "num_processes")
    if world is None and per_node and nodes:
        world = per_node if isinstance(per_node, Unknown) else nodes if isinstance(nodes, Unknown) else nodes * per_node
    if world is None:  # srun or mpirun starts every process itself
        world = max(allocation.get("tasks", 0), 0 if "ntasks" in options else allocation.get("gpus", 0)) or None
        per_node = allocation.get("gpus_per_node", allocation.get("tasks_per_node"))
    return {"world_size": world, "nproc_per_node": per_node}
