"""Makes a launch script start the plan's number of GPUs."""

import re

from planner.frameworks.editing.command_line import DIRECTIVE, CommandLine
from planner.frameworks.editing.dialect import Values
from planner.frameworks.editing.draft import Draft, Uneditable
from planner.frameworks.scripts.edit import editors
from planner.frameworks.scripts.launch_size import NODES, PROCESSES, PROCESSES_A_NODE
from planner.frameworks.scripts.routing import Training
from simulator.spec import Cluster

_COUNT = re.compile(r"((?:[a-z][\w.-]*:)*)(\d{1,9})", re.I)  # as in gpu:a100:8
_OF_NODES = [*(f"--{name}" for name in NODES), "--nodes", "$NNODES"]
_OF_GPUS_A_NODE = [*(f"--{name}" for name in PROCESSES_A_NODE), "--gpus-per-node", "--gres", "$NPROC_PER_NODE", "$NGPU"]
_OF_GPUS = [*(f"--{name}" for name in PROCESSES), "--gpus"]
_SPANNING_NODES = [*_OF_NODES, *_OF_GPUS, "--ntasks"]


def size_changes(training: Training, cluster: Cluster) -> dict[str, tuple[str, str]]:
    """The launcher's options and Slurm's directives that must change, with their old and new values."""
    arguments = training.command().arguments
    gpus_now = arguments.get("world_size")
    if not isinstance(gpus_now, int) or gpus_now == cluster.gpus:
        return {}
    per_node = min(cluster.gpus, cluster.gpus_per_node)
    nodes, left_over = divmod(cluster.gpus, per_node)
    if left_over:
        raise Uneditable(f"{cluster.gpus} GPUs do not fill nodes of {per_node}")
    counts = dict.fromkeys(_OF_NODES, nodes) | dict.fromkeys(_OF_GPUS_A_NODE, per_node)
    counts |= dict.fromkeys(_OF_GPUS, cluster.gpus)
    line = next(editors(training, Draft())).line
    changes = {}
    for prefix in (DIRECTIVE, ""):
        # A task is a node or a GPU, and stays what it is.
        task_is_gpu = _count(line, f"{prefix}--ntasks") == gpus_now
        tasks = {"--ntasks": cluster.gpus if task_is_gpu else nodes}
        if _count(line, f"{prefix}--ntasks-per-node") not in (None, 1):
            tasks["--ntasks-per-node"] = per_node
        for option, count in (counts | tasks).items():
            name = prefix + option.replace("_", "-") if option.startswith("--") else option
            if _count(line, name) not in (None, count):
                old = line.said()[name][0]
                changes[name] = (old, _COUNT.sub(rf"\g<1>{count}", old))
    spans_nodes = any(line.named(prefix + name) for prefix in (DIRECTIVE, "") for name in _SPANNING_NODES)
    if nodes > 1 and not spans_nodes:
        raise Uneditable(f"it starts one node, and the plan has {nodes}; give its launcher --nnodes and an address")
    return changes


def _count(line: CommandLine, name: str) -> int | None:
    settings = [setting for setting in line.named(name) if not setting.of_program]
    count = _COUNT.fullmatch(" ".join(settings[-1].said)) if settings else None
    return int(count[2]) if count else None


def resize(training: Training, draft: Draft, changes: Values) -> None:
    """Directives come first, as the launcher's options may follow from them."""
    for editor in editors(training, draft):
        for name, value in changes.items():
            editor.set(name, value, pending=changes)
