"""How many processes a launch starts, from the launcher's own options, its environment and Slurm's directives."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from planner.frameworks.megatron.read_flags import arguments_of
from planner.frameworks.scripts.program import LONG_NAMES, SHORT_OPTION, program_index
from planner.inputs.reading import Unknown
from planner.inputs.shell.interpreter import Launch

Count = int | Unknown | None
DIRECTIVE = re.compile(r"(?m)^#SBATCH[ \t]+([^#\n]*)")
PROCESSES_A_NODE = ("nproc_per_node", "num_gpus", "local_worker_num")
NODES = ("nnodes", "num_nodes", "num_machines")
PROCESSES = ("worker_num", "num_processes")
_ALLOCATION_OPTIONS = {
    "nodes": ["nodes"],
    "tasks": ["ntasks"],
    "tasks_per_node": ["ntasks_per_node", "tasks_per_node"],
    "gpus": ["gpus"],
    "gpus_per_node": ["gpus_per_node", "gres"],
}
_SLURM_VARIABLES = {
    "nodes": ["SLURM_NNODES", "SLURM_JOB_NUM_NODES"],
    "tasks": ["SLURM_NTASKS", "SLURM_NPROCS"],
    "tasks_per_node": ["SLURM_NTASKS_PER_NODE"],
    "gpus": ["SLURM_GPUS"],
    "gpus_per_node": ["SLURM_GPUS_PER_NODE", "SLURM_GPUS_ON_NODE"],
}
# These start torchrun themselves, and take its sizes from the environment.
_STARTS_ITS_OWN = re.compile(r"(.*/)?(swift|megatron|llamafactory-cli|lmf|xtuner|run_train\.sh)")
# Unless they are given a count, these start a process for each visible device.
_USES_ALL_DEVICES = re.compile(r"(.*/)?(deepspeed|megatron|llamafactory-cli|lmf|axolotl)")
_VISIBLE_DEVICES = ("CUDA_VISIBLE_DEVICES", "ASCEND_RT_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES")
_DEVICE_LIST = re.compile(r"(?:localhost:)?(\d+(?:,\d+)*)")


def launcher_options(words: Sequence[str]) -> dict[str, Any]:
    """Each option with its first value, and Slurm's short ones under their long names."""
    spelt: list[str] = []
    for word in words:
        short = SHORT_OPTION.fullmatch(word)
        spelt += [LONG_NAMES[short["name"]], short["value"] or ""] if short else [word]
    return {name: value[0] if isinstance(value, list) else value for name, value in arguments_of(spelt).items()}


def _count(options: Mapping[str, Any], *names: str) -> Count:
    name = next((name for name in names if name in options), None)
    if name is None:
        return None
    if isinstance(value := options[name], Unknown):
        return Unknown(str(value))
    # Slurm writes gpu:a100:8, and torchrun a fixed count as 4:4.
    number = re.fullmatch(r"(?:[a-z][\w.-]*:)*([1-9]\d{0,8})(?::\1)?", str(value), re.I)
    spelt = name if name.isupper() else f"--{name}"
    return int(number[1]) if number else Unknown(f"comes from {spelt} {str(value)[:40]}")


def _directives(script: str) -> dict[str, Any]:
    return launcher_options(" ".join(DIRECTIVE.findall(script)).split())


def _allocation(options: Mapping[str, Any]) -> dict[str, int]:
    sizes = {}
    for key, names in _ALLOCATION_OPTIONS.items():
        if isinstance(count := _count(options, *names), int):
            sizes[key] = count
    for kind in ("tasks", "gpus"):
        if "nodes" in sizes and f"{kind}_per_node" in sizes:
            sizes.setdefault(kind, sizes["nodes"] * sizes[f"{kind}_per_node"])
    return sizes


def slurm_variables(script: str, starting_words: Sequence[str]) -> dict[str, str]:
    """What Slurm would put in a script's environment, given its directives and the options of `sbatch`."""
    allocation = _allocation(_directives(script) | launcher_options(starting_words))
    return {name: str(size) for key, size in allocation.items() for name in _SLURM_VARIABLES[key]}


def launch_size(launch: Launch, environment: Mapping[str, Any]) -> dict[str, Count]:
    """`world_size` and `nproc_per_node`, as far as they are stated."""
    words = launch.chars
    head = words[: program_index(words) + 1]
    options = launcher_options(head[:-1])
    allocation = _allocation(_directives("\n".join(launch.scripts)) | options)
    per_node = _count(options, *PROCESSES_A_NODE)
    nodes = _count(options, *NODES)
    if per_node is None and any(map(_STARTS_ITS_OWN.fullmatch, head)):
        per_node = _count(environment, "NPROC_PER_NODE", "NGPU")
        nodes = _count(environment, "NNODES")
    takes_all = any(map(_USES_ALL_DEVICES.fullmatch, head)) and per_node is None
    if takes_all or options.get("nproc_per_node") in ("gpu", "auto"):
        per_node = _listed_devices(options, environment) or per_node
    if isinstance(per_node, Unknown):
        per_node = allocation.get("gpus_per_node", per_node)
    if nodes is None and per_node:
        nodes = _nodes_of_hostfile(options)
    elif isinstance(nodes, Unknown):
        nodes = allocation.get("nodes", nodes)
    world = _count(options, *PROCESSES) or _product(per_node, nodes)
    if world is None:  # srun or mpirun starts every process itself
        gpus = 0 if "ntasks" in options else allocation.get("gpus", 0)
        world = max(allocation.get("tasks", 0), gpus) or None
        per_node = allocation.get("gpus_per_node", allocation.get("tasks_per_node"))
    return {"world_size": world, "nproc_per_node": per_node}


def _listed_devices(options: Mapping[str, Any], environment: Mapping[str, Any]) -> int | None:
    for value in (options.get("include"), *(environment.get(name) for name in _VISIBLE_DEVICES)):
        if isinstance(value, str) and (devices := _DEVICE_LIST.fullmatch(value)):
            return len(devices[1].split(","))
    return None


def _nodes_of_hostfile(options: Mapping[str, Any]) -> Count:
    names_other_hosts = "include" in options and not _DEVICE_LIST.fullmatch(str(options["include"]))
    return Unknown("comes from a hostfile") if "hostfile" in options or names_other_hosts else 1


def _product(per_node: Count, nodes: Count) -> Count:
    if per_node is None or nodes is None:
        return None
    if isinstance(per_node, Unknown):
        return per_node
    return nodes if isinstance(nodes, Unknown) else nodes * per_node
