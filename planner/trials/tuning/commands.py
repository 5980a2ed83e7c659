"""What a trial runs: the user's command, the user's script with the plan applied, or an exported script."""

import os
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planner.evidence import as_input
from planner.files import read_text
from planner.frameworks.apply import apply
from planner.frameworks.editing.dialect import Values, Written
from planner.frameworks.editing.flag_files import flag_file
from planner.frameworks.export import export
from planner.frameworks.registry import FRAMEWORKS
from planner.frameworks.scripts.read import is_script
from planner.frameworks.transformers.short_run import trial_arguments
from planner.inputs.caller import Caller
from planner.inputs.loading import Input
from planner.inputs.reading import Source
from planner.plan import Plan
from planner.trials.tuning.folder import TrialCommand
from planner.trials.tuning.launchers import in_allocation
from planner.trials.tuning.pools import digest, plan_key
from planner.trials.tuning.request import TuneOptions
from searchspaces.rules.trainer import ON_ACCELERATE, TITLES
from simulator.arithmetic import ceil_div
from simulator.errors import InputError
from simulator.layers.hook import Hook

# Directives that would repeat a trial, delay it, or send its output or its mail elsewhere.
_UNWANTED_DIRECTIVE = re.compile(
    r"#SBATCH\s+(?:--(?:array|dependency|begin|output|error|open-mode|requeue|signal|mail-\w+)\b|-[adoeb])"
)
# Only the training command is edited. The script's other lines run as they are, so some must not be there.
# Those are lines that remove or move checkpoints, submit the next job, or start the unedited original.
_RISKY_LINE = re.compile(
    r"(?m)^[^#\n]*?(?<![\w-])(?:(?:rm|mv|rsync)\s[^\n]*(?i:ckpt|checkpoint|save|output)|scontrol requeue)[^\n]*"
    r"|^[^#\n\"']*?(?<![\w.-])sbatch\s[^\n]*"
    r"|^[^#\n]*?(?<![\w./-])(?:srun|mpirun|ssh|exec|bash|sh)\s[^\n]*\$\{?(?:0|BASH_SOURCE)[^\n]*"
)
_PATH_PART = re.compile(r"\$\((?:dirname|basename) [^\n)]*\)")
_CHECKPOINT_FLAG = re.compile(r"--(?:save|load|output[-_]dir|resume[-_]from[-_]checkpoint)(?![\w-])")
_MULTI_NODE_LAUNCHER = re.compile(r"(?m)^[^#\n]*?(?<![\w-])(?:srun|mpirun|mpiexec|pdsh|ssh|deepspeed)\s")
_OWN_PATH = re.compile(r"\$\{BASH_SOURCE(?:\[0\])?")
_STOCK_PROGRAM = re.compile(r"\$\{TRAIN_SCRIPT:-([^}]+)\}")


class CommandMaker(ABC):
    """Makes any plan into a trial's command."""

    apply_arguments: tuple[str, ...] = ()  # for `planner apply`, if a script of the user's is behind it

    def __init__(self, *identity: object) -> None:
        self.digest = digest(identity)  # changes when the user mends the command or the script

    @abstractmethod
    def command_for(self, plan: Plan) -> TrialCommand:
        """An InputError says that this plan cannot be tried, though others may."""


class OwnCommand(CommandMaker):
    """It finds its plan at $PLANNER_PLAN."""

    def __init__(self, words: Sequence[str], launcher: str) -> None:
        if launcher == "local" and not shutil.which(words[0]):
            raise InputError(f"{words[0]}: no such command, or not executable")
        # The scratch folder mirrors the working one, but not what is above it.
        self._words = [os.path.abspath(word) if word.startswith("../") else word for word in words]
        super().__init__(words, [Path(word).stat().st_mtime for word in words if os.path.isfile(word)])

    def command_for(self, plan: Plan) -> TrialCommand:
        return TrialCommand(self._words, directives=_directives("", plan))


class ExportedScript(CommandMaker):
    """Without arguments, a Megatron script trains on mock data. None of them loads or saves a checkpoint."""

    def __init__(self, caller: Caller, steps: int, launcher: str, hook: Hook | None) -> None:
        super().__init__(caller.arguments, dict(caller.environment), os.environ.get("TRAIN_SCRIPT"))
        self._caller = caller
        self._steps = steps
        self._launcher = launcher
        self._hook = hook

    def command_for(self, plan: Plan) -> TrialCommand:
        if plan.job.trainer not in ON_ACCELERATE:  # an export has the Trainer's flags, which these tools do not take
            title = TITLES[plan.job.trainer]
            raise InputError(f"put the line that starts {title} in a shell script and tune that, or give a COMMAND")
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
        words = _sourcing_script("trial", self._caller)
        if plan.framework.startswith("transformers"):
            words += [
                word for name, value in trial_arguments(self._steps).items() for word in (f"--{name}", str(value))
            ]
        return TrialCommand(words, text, _directives(text, plan))


class OwnScript(CommandMaker):
    """The user's script with the plan applied, cut short, and without its checkpoints. The original stays as it is."""

    def __init__(
        self, script: Path, settings: Mapping[str, Any], options: TuneOptions, launcher: str, hook: Hook | None
    ) -> None:
        self._caller = Caller.of(settings)
        text = read_text(script)
        super().__init__(text, self._caller.arguments, dict(self._caller.environment))
        if risk := _RISKY_LINE.search(_PATH_PART.sub("...", text)):
            raise InputError(f"{script}: a trial would also run `{risk[0].strip():.80}`; tune a copy without that line")
        for name, value in os.environ.items():
            if _CHECKPOINT_FLAG.search(value) and re.search(rf"\$\{{?{re.escape(name)}\b", text):
                raise InputError(f"{script}: ${name} would hand a trial your checkpoints; unset it")
        self.apply_arguments = (
            str(script),
            *(f"--arg={argument}" for argument in self._caller.arguments or ()),
            *(f"--env={name}={value}" for name, value in self._caller.environment.items()),
        )
        self._script = script
        # A trial's arguments are known, even where there are none.
        self._settings = {"arg": self._caller.arguments or (), "env": self._caller.environment}
        self._options = options
        self._starts_one_node = launcher != "none" and not _MULTI_NODE_LAUNCHER.search(text)
        self._hook = hook

    def command_for(self, plan: Plan) -> TrialCommand:
        if self._starts_one_node and plan.cluster.gpus > plan.cluster.gpus_per_node:
            raise InputError(f"{self._script} starts only one node; call it with srun, or use --launcher none")
        shortened = []

        def shorten(written: Written) -> Values:
            for support in FRAMEWORKS:
                for name in support.short_runs:
                    if changes := support.load(name)(written, self._options.steps):
                        shortened.append(written)
                        return dict(changes)
            return {}

        output = self._options.folder.resolve() / f"{plan_key(plan)}.sh"  # which names the copies of its configs
        applied = apply(plan, self._script, output, settings=self._settings, further=shorten, hook=self._hook)
        if not shortened:
            raise InputError(
                f"{self._script}: its checkpoints cannot be turned off for sure in this format; give a COMMAND"
            )
        # The copy is sourced under the original's name, so that it finds what lies beside the original.
        text = _OWN_PATH.sub("${0", applied.text.removeprefix("\ufeff").replace("$BASH_SOURCE", "${BASH_SOURCE}"))
        configs = {path: config for path, config in applied.files.items() if path != output}
        words = _sourcing_script(_name_in_scratch(self._script), self._caller)
        return TrialCommand(words, text, _directives(text, plan), configs)


def command_maker(
    inputs: Sequence[Input], settings: Mapping[str, Any], options: TuneOptions, launcher: str, hook: Hook | None
) -> CommandMaker:
    if options.command:
        return OwnCommand(options.command, launcher)
    for given in inputs:
        if isinstance(given, str | Path) and _is_launch_script(Path(given)):
            return OwnScript(Path(given), settings, options, launcher, hook)
    return ExportedScript(Caller.of(settings), options.steps, launcher, hook)


def _is_launch_script(path: Path) -> bool:
    """And not a log, or a list of flags, which starts nothing."""
    if not path.is_file() or as_input.read(path):
        return False
    source = Source(path)
    return is_script(source) and not flag_file(source, "megatron")


def _name_in_scratch(script: Path) -> str:
    """A script that changes to its own folder then stays in the scratch one, if that mirrors it."""
    path = script.resolve()
    return f"./{path.relative_to(Path.cwd())}" if path.is_relative_to(Path.cwd()) else str(path)


def _sourcing_script(name: str, caller: Caller) -> list[str]:
    assignments = [f"{variable}={value}" for variable, value in caller.environment.items()]
    return ["env", *assignments, "bash", "-c", 'source "$PLANNER_SCRIPT"', name, *(caller.arguments or ())]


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
