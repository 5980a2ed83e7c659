"""What a trial runs: the user's command, the user's script with the plan applied, or an exported script."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planner.frameworks.export import export
from planner.inputs.caller import Caller
from planner.inputs.loading import Input
from planner.plan import Plan
from planner.trials.tuning.folder import TrialCommand
from planner.trials.tuning.launchers import in_allocation
from planner.trials.tuning.pools import digest
from planner.trials.tuning.request import TuneOptions
from simulator.arithmetic import ceil_div
from simulator.errors import InputError
from simulator.layers.hook import Hook

# Directives that would repeat a trial, delay it, or send its output or its mail elsewhere.
_UNWANTED_DIRECTIVE = re.compile(
    r"#SBATCH\s+(?:--(?:array|dependency|begin|output|error|open-mode|requeue|signal|mail-\w+)\b|-[adoeb])"
)
_STOCK_PROGRAM = re.compile(r"\$\{TRAIN_SCRIPT:-([^}]+)\}")


class Recipe(ABC):
    """Makes any plan into a trial's command."""

    apply_arguments: tuple[str, ...] = ()  # for `planner apply`, if a script of the user's is behind it

    def __init__(self, *identity: object) -> None:
        self.digest = digest(identity)  # changes when the user mends the command or the script

    @abstractmethod
    def command_for(self, plan: Plan) -> TrialCommand:
        """An InputError says that this plan cannot be tried, though others may."""


class OwnCommand(Recipe):
    """It finds its plan at $PLANNER_PLAN."""

    def __init__(self, words: Sequence[str], launcher: str) -> None:
        if launcher == "local" and not shutil.which(words[0]):
            raise InputError(f"{words[0]}: no such command, or not executable")
        # The scratch folder mirrors the working one, but not what is above it.
        self._words = [os.path.abspath(word) if word.startswith("../") else word for word in words]
        super().__init__(words, [Path(word).stat().st_mtime for word in words if os.path.isfile(word)])

    def command_for(self, plan: Plan) -> TrialCommand:
        return TrialCommand(self._words, directives=_directives("", plan))


class ExportedScript(Recipe):
    """Without arguments, a Megatron script trains on mock data. None of them loads or saves a checkpoint."""

    def __init__(self, caller: Caller, launcher: str, hook: Hook | None) -> None:
        super().__init__(caller.arguments, dict(caller.environment), os.environ.get("TRAIN_SCRIPT"))
        self._caller = caller
        self._launcher = launcher
        self._hook = hook

    def command_for(self, plan: Plan) -> TrialCommand:
        is_one_node = plan.cluster.gpus <= plan.cluster.gpus_per_node
        needs_srun = self._launcher == "slurm" or not is_one_node
        if needs_srun and self._launcher == "local" and not in_allocation():
            raise InputError("its ranks are on several nodes; use an allocation, --launcher slurm, or a COMMAND")
        text = export(plan, "slurm" if needs_srun else "torchrun", self._hook).text
        if "${1:?" in text and not self._caller.arguments:
            raise InputError(f"{plan.framework} has no stock training program; name yours, and its flags, with --arg")
        if (stock := _STOCK_PROGRAM.search(text)) and self._launcher != "none":
            program = {**os.environ, **self._caller.environment}.get("TRAIN_SCRIPT", stock[1])
            if not os.path.isfile(program):
                raise InputError(f"{program} is not here; work in its folder, or give --env TRAIN_SCRIPT=PATH")
        words = [*_environment(self._caller), "bash", "-c", 'exec bash "$PLANNER_SCRIPT" "$@"', "trial"]
        return TrialCommand([*words, *(self._caller.arguments or ())], text, _directives(text, plan))


def recipe_for(
    inputs: Sequence[Input], settings: Mapping[str, Any], options: TuneOptions, launcher: str, hook: Hook | None
) -> Recipe:
    if options.command:
        return OwnCommand(options.command, launcher)
    return ExportedScript(Caller.of(settings), launcher, hook)


def _environment(caller: Caller) -> list[str]:
    assignments = [f"{name}={value}" for name, value in caller.environment.items()]
    return ["env", *assignments] if assignments else []


def _directives(script: str, plan: Plan) -> list[str]:
    """The script's own, or else those that ask for the plan's devices."""
    own = [line for line in script.splitlines() if line.startswith("#SBATCH")]
    if own:
        return [line for line in own if not _UNWANTED_DIRECTIVE.match(line)]
    cluster = plan.cluster
    return [
        f"#SBATCH --nodes={ceil_div(cluster.gpus, cluster.gpus_per_node)}",
        "#SBATCH --ntasks-per-node=1",
        f"#SBATCH --gpus-per-node={min(cluster.gpus, cluster.gpus_per_node)}",
    ]
