"""What a trial runs: the user's command, the user's script with the plan applied, or an exported script."""

import os
import re
import shlex
import shutil
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planner import catalog
from planner.evidence import as_input
from planner.files import read_text
from planner.frameworks.apply import apply
from planner.frameworks.editing.flag_files import flag_file
from planner.frameworks.editing.stated import run_of
from planner.frameworks.export import checked, export, own_format
from planner.frameworks.scripts.read import is_script
from planner.frameworks.torchtitan import short_run as torchtitan_trial
from planner.frameworks.torchtitan.read_toml import is_torchtitan
from planner.frameworks.transformers.short_run import trial_arguments
from planner.frameworks.writing.flag_list import TRIAL as MOCK_TRIAL
from planner.frameworks.writing.scripts import STARTERS
from planner.inputs.caller import Caller
from planner.inputs.loading import Input
from planner.inputs.reading import Source
from planner.plan import Plan
from planner.trials.tuning.folder import TrialCommand
from planner.trials.tuning.launchers import in_allocation
from planner.trials.tuning.pools import digest, plan_key
from planner.trials.tuning.request import TuneOptions
from planner.trials.tuning.script_copy import ScriptCopier
from planner.trials.tuning.shortening import Shortening
from planner.trials.tuning.versions import version_of
from searchspaces.rules.trainer import ON_ACCELERATE, TITLES
from simulator.arithmetic import ceil_div
from simulator.errors import InputError
from simulator.layers.hook import Hook

# Directives that would repeat a trial, delay it, or send its output or its mail elsewhere.
_UNWANTED_DIRECTIVE = re.compile(
    r"#SBATCH\s+(?:--(?:array|dependency|begin|output|error|open-mode|requeue|signal|mail-\w+)\b|-[adoeb])"
)
_MULTI_NODE_LAUNCHER = re.compile(r"(?m)^[^#\n]*?(?<![\w-])(?:srun|mpirun|mpiexec|pdsh|ssh|deepspeed)\s")
_OWN_PATH = re.compile(r"\$\{BASH_SOURCE(?:\[0\])?")
# The Trainer's --output_dir is not among them, since a trial's own replaces it.
_CHECKPOINT_ARGUMENT = re.compile(
    r"--(?:save|load|resume[-_]from[-_]checkpoint|checkpoint\.[\w-]+|job\.dump[-_]folder)(?==|$)"
)
_STOCK_PROGRAM = re.compile(r"\$\{TRAIN_SCRIPT:-([^}]+)\}")


class CommandMaker(ABC):
    """Makes any plan into a trial's command."""

    apply_arguments: tuple[str, ...] = ()  # for `planner apply`, if a script of the user's is behind it

    def __init__(self, version: str, *exact_inputs: object) -> None:
        # They change when the user mends the command or the script. Earlier releases stored the second.
        self.versions = (version, digest(exact_inputs))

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
        files = [Path(word) for word in words if os.path.isfile(word)]
        programs = [path for path in files if path.suffix in ("", ".sh", ".bash", ".py")]  # the rest may be its output
        version = _version_of_line(words, Caller(), programs)
        super().__init__(version, words, [path.stat().st_mtime for path in files])

    def command_for(self, plan: Plan) -> TrialCommand:
        return TrialCommand(self._words, directives=_directives("", plan))


class ExportedScript(CommandMaker):
    """Without arguments, a Megatron script trains on mock data. None of them loads or saves a checkpoint."""

    def __init__(self, caller: Caller, steps: int, launcher: str, hook: Hook | None) -> None:
        program = {**os.environ, **caller.environment}.get("TRAIN_SCRIPT", "")
        version = _version_of_line(["python", program, *(caller.arguments or ())], caller)
        super().__init__(version, caller.arguments, dict(caller.environment), os.environ.get("TRAIN_SCRIPT"))
        _refuse_checkpoint_arguments(caller)
        self._caller = caller
        self._steps = steps
        self._launcher = launcher
        self._hook = hook

    def command_for(self, plan: Plan) -> TrialCommand:
        if plan.job.trainer not in ON_ACCELERATE:  # an export has the Trainer's flags, which these tools do not take
            title = TITLES[plan.job.trainer]
            raise InputError(f"put the line that starts {title} in a shell script and tune that, or give a COMMAND")
        text = self._script_text(plan)
        if "${1:?" in text and not self._caller.arguments:
            raise InputError(f"{plan.framework} has no stock training program; name yours, and its flags, with --arg")
        if (stock := _STOCK_PROGRAM.search(text)) and self._launcher != "none":
            program = {**os.environ, **self._caller.environment}.get("TRAIN_SCRIPT", stock[1])
            if not os.path.isfile(program):
                raise InputError(f"{program} is not here; work in its folder, or give --env TRAIN_SCRIPT=PATH")
        words = [*_sourcing_script("trial", self._caller), *self._shortening_arguments(plan)]
        return TrialCommand(words, text, _directives(text, plan))

    def _script_text(self, plan: Plan) -> str:
        starter = _starter(plan, self._launcher)
        if _format_of(plan) != "torchtitan":
            return export(plan, starter, self._hook).text
        run, _ = checked(plan, "torchtitan", self._hook)
        return STARTERS[starter](run, torchtitan_trial.recipe_start(run, self._steps)).text

    def _shortening_arguments(self, plan: Plan) -> list[str]:
        """They come last, and so replace any of the user's own."""
        steps = str(self._steps)
        name = _format_of(plan)
        if name.startswith("transformers"):
            return [word for key, value in trial_arguments(self._steps).items() for word in (f"--{key}", str(value))]
        if name == "torchtitan-toml":
            return torchtitan_trial.toml_arguments(self._steps)
        if name not in ("megatron", "mindspeed"):
            return []
        if self._caller.arguments:
            return ["--exit-interval", steps, "--log-interval", "1"]
        return [*MOCK_TRIAL.split(), "--train-iters", steps]


class OwnToml(CommandMaker):
    """The user's torchtitan TOML with the plan applied and cut short, under an exported launch line."""

    def __init__(self, config: Path, caller: Caller, options: TuneOptions, launcher: str, hook: Hook | None) -> None:
        version = _version_of_line(["python", *(caller.arguments or ())], caller, [config])
        super().__init__(version, read_text(config), caller.arguments, dict(caller.environment))
        _refuse_checkpoint_arguments(caller)
        self.apply_arguments = (str(config),)
        self._config = config
        self._caller = caller
        self._options = options
        self._launcher = launcher
        self._hook = hook

    def command_for(self, plan: Plan) -> TrialCommand:
        copy = self._options.folder.resolve() / f"{plan_key(plan)}.toml"
        shortening = Shortening(self._options.steps)
        applied = apply(plan, self._config, copy, further=shortening.changes, hook=self._hook)
        run = run_of(plan, self._hook)
        text = STARTERS[_starter(plan, self._launcher)](run, torchtitan_trial.toml_start(run, copy)).text
        words = _sourcing_script("trial", self._caller)
        return TrialCommand(words, text, _directives(text, plan), applied.files, shortening.inputs)


class OwnScript(CommandMaker):
    """The user's script with the plan applied, cut short, and without its checkpoints. The original stays as it is."""

    def __init__(
        self, script: Path, settings: Mapping[str, Any], options: TuneOptions, launcher: str, hook: Hook | None
    ) -> None:
        self._caller = Caller.of(settings)
        text = read_text(script)
        self._copier = ScriptCopier(script, self._caller)
        version = version_of(script, text, self._caller)
        super().__init__(version, text, self._caller.arguments, dict(self._caller.environment))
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
        shortening = Shortening(self._options.steps)
        output = self._options.folder.resolve() / f"{plan_key(plan)}.sh"  # which names the copies of its configs
        applied = apply(
            plan, self._script, output, settings=self._settings, further=shortening.changes, hook=self._hook
        )
        if not shortening.has_found_the_run:
            raise InputError(
                f"{self._script}: its checkpoints cannot be turned off for sure in this format; give a COMMAND"
            )
        outputs = [path for flag in shortening.output_flags for path in self._copier.values_of(flag)]
        copy = self._copier.harmless(applied.text.removeprefix("\ufeff"), [*outputs, *shortening.outputs])
        # The copy is sourced under the original's name, so that it finds what lies beside the original.
        text = _OWN_PATH.sub("${0", copy.text.replace("$BASH_SOURCE", "${BASH_SOURCE}"))
        configs = {path: config for path, config in applied.files.items() if path != output}
        words = _sourcing_script(_name_in_scratch(self._script), self._caller, waits=copy.trains_in_background)
        return TrialCommand(words, text, _directives(text, plan), configs, shortening.inputs)


def command_maker(
    inputs: Sequence[Input], settings: Mapping[str, Any], options: TuneOptions, launcher: str, hook: Hook | None
) -> CommandMaker:
    if options.command:
        return OwnCommand(options.command, launcher)
    for given in inputs:
        if isinstance(given, str | Path) and _is_launch_script(Path(given)):
            return OwnScript(Path(given), settings, options, launcher, hook)
    for given in inputs:
        if isinstance(given, str | Path) and is_torchtitan(Source(Path(given))):
            return OwnToml(Path(given), Caller.of(settings), options, launcher, hook)
    return ExportedScript(Caller.of(settings), options.steps, launcher, hook)


def _version_of_line(words: Sequence[str], caller: Caller, files: Sequence[Path] = ()) -> str:
    """As of a script in the working folder that holds only this line."""
    return version_of(Path("COMMAND"), shlex.join(words), caller, files)


def _refuse_checkpoint_arguments(caller: Caller) -> None:
    if flag := next(filter(None, map(_CHECKPOINT_ARGUMENT.match, caller.arguments or ())), None):
        raise InputError(f"--arg {flag[0]} would hand a trial your checkpoints; leave it out")


def _format_of(plan: Plan) -> str:
    """That of the exported script's training command."""
    return own_format(catalog.framework(plan.framework, plan.framework_version)) or "megatron"


def _starter(plan: Plan, launcher: str) -> str:
    is_one_node = plan.cluster.gpus <= plan.cluster.gpus_per_node
    needs_srun = launcher == "slurm" or not is_one_node
    if needs_srun and launcher == "local" and not in_allocation():
        raise InputError("its ranks are on several nodes; use an allocation, --launcher slurm, or a COMMAND")
    return "slurm" if needs_srun else "torchrun"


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


def _sourcing_script(name: str, caller: Caller, *, waits: bool = False) -> list[str]:
    """With `waits`, it ends only when all that the script has put in the background has."""
    assignments = [f"{variable}={value}" for variable, value in caller.environment.items()]
    line = 'source "$PLANNER_SCRIPT"'
    if waits:
        line = f"trap wait EXIT; {line}; wait"  # the script may exit, or set a trap of its own
    return ["env", *assignments, "bash", "-c", line, name, *(caller.arguments or ())]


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
