"""The copy of the user's script that a trial runs. It has the plan's settings, and touches nothing of the real run."""

import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from planner.files import read_text
from planner.frameworks.editing.draft import Draft
from planner.frameworks.scripts.launch_size import slurm_variables
from planner.frameworks.scripts.program import program_index
from planner.frameworks.scripts.routing import find_training
from planner.inputs.caller import Caller
from planner.inputs.reading import Source
from planner.inputs.shell.branches import Script, Way
from planner.inputs.shell.interpreter import Launch, Shell
from planner.inputs.shell.lexing import Unparsed
from planner.inputs.shell.values import known_part, origin, shown
from planner.trials.tuning.harms import Harm, Harms
from simulator.errors import InputError

# Lines that submit the next job, or start the unedited original.
_RESTART = re.compile(
    r"(?m)^[^#\n]*?scontrol requeue[^\n]*"
    r"|^[^#\n\"']*?(?<![\w.-])sbatch\s[^\n]*"
    r"|^[^#\n]*?(?<![\w./-])(?:srun|mpirun|ssh|exec|bash|sh)\s[^\n]*\$\{?(?:0|BASH_SOURCE)[^\n]*"
)
# A last net, for what following the script did not reach.
_REMOVAL = re.compile(r"(?m)^[^#\n]*?(?<![\w-])rm\s[^#\n]*(?i:ckpt|checkpoint|save|output)[^\n]*")
_SKIPPED_COMMAND = re.compile(r"skipped: [^\n;&|]*")
_PATH_PART = re.compile(r"\$\((?:dirname|basename) [^\n)]*\)")
_CHECKPOINT_FLAG = re.compile(r"--(?:save|load|output[-_]dir|resume[-_]from[-_]checkpoint)(?![\w-])")
_RESUMES_OR_SAVES = re.compile(r"--(?:save|load|resume[-_]from[-_]checkpoint)(?:=|$)")
_READS_A_FILE = re.compile(r"(?:\$\(|`)(?:cat |< ?)(\S+)[)`]")


class ScriptCopy(NamedTuple):
    text: str
    trains_in_background: bool


class ScriptCopier:
    """It follows a script as a trial will start it, with the real environment."""

    def __init__(self, path: Path, caller: Caller) -> None:
        self._path = path
        self._caller = Caller(caller.arguments or (), {**os.environ, **caller.environment})
        self._find = find_training(Source(path, replace(caller, arguments=self._caller.arguments))).find
        text = read_text(path)
        if restart := _RESTART.search(_PATH_PART.sub("...", text)):
            raise self._refusal(restart[0].strip())
        self._originals = [launch for way in self._ways(text) for launch in way.launches]
        for name, value in os.environ.items():
            if _CHECKPOINT_FLAG.search(value) and re.search(rf"\$\{{?{re.escape(name)}\b", text):
                raise InputError(f"{path}: ${name} would hand a trial your checkpoints; unset it")
        for launch in self._originals:
            if hidden := next(_hidden_flags(launch), None):
                raise InputError(f"{path}: {hidden} may hand a trial your checkpoints; write its flags into the script")

    def values_of(self, flag: str) -> Iterator[str]:
        """In the original, on any way through it. Unlike a reader's, they may have unknown parts."""
        for launch in self._originals:
            words = [part for word in launch.chars for part in word.split("=", 1)]
            for name, value in pairwise(words):
                if name.replace("_", "-") == flag.replace("_", "-"):
                    yield value

    def harmless(self, text: str, outputs: Collection[str]) -> ScriptCopy:
        """`text` has the training command of a trial. `outputs` are the real run's folders."""
        draft = Draft(self._path)
        draft.texts[self._path] = text.replace("\r\n", "\n")
        logs = [log for way in self._ways(text) for log in Harms(way.shell, way.launches, (), draft).logs()]
        outputs = [*outputs, *logs]
        while harm := next(self._harms(draft, outputs), None):
            if not self._cure(harm, draft, outputs):
                raise self._refusal(harm.line)
        text = draft.text(self._path)
        if removal := _REMOVAL.search(_SKIPPED_COMMAND.sub("", text)):
            raise self._refusal(removal[0].strip())
        ways = self._ways(text)
        words = (word for way in ways for launch in way.launches for word in launch.chars)
        if flag := next(filter(_RESUMES_OR_SAVES.match, words), None):
            raise InputError(
                f"{self._path}: a variable of your environment would hand a trial {shown(flag)}; "
                "unset it, or give it with --env"
            )
        return ScriptCopy(text, any(map(_trains_in_background, ways)))

    def _refusal(self, line: str) -> InputError:
        return InputError(f"{self._path}: a trial would also run `{line:.80}`; tune a copy without that line")

    def _ways(self, text: str) -> list[Way]:
        """Also those on which nothing trains: a branch may clean up and then exit."""
        script = Script(self._path, text, self._caller, slurm_variables)
        return [replace(way, launches=self._find(way.shell)) for way in script.ways(_with_traps_followed)]

    def _harms(self, draft: Draft, outputs: Collection[str]) -> Iterator[Harm]:
        for way in self._ways(draft.text(self._path)):
            yield from Harms(way.shell, way.launches, outputs, draft)

    def _cure(self, harm: Harm, draft: Draft, outputs: Collection[str]) -> bool:
        """Keeps the first edit that leaves fewer harms, and the training command as it was."""
        before = draft.text(self._path)
        harms_before = len(list(self._harms(draft, outputs)))
        training_before = self._training_words(before)
        for edit in harm.cures:
            draft.edit(edit)
            is_same_training = self._training_words(draft.text(self._path)) == training_before
            if is_same_training and len(list(self._harms(draft, outputs))) < harms_before:
                return True
            draft.texts[self._path] = before
        return False

    def _training_words(self, text: str) -> set[tuple[str, ...]]:
        launches = [launch.chars for way in self._ways(text) for launch in way.launches]
        return {tuple(words[program_index(words) :]) for words in launches}


def _with_traps_followed(shell: Shell) -> list[Launch]:
    """Finds something on every way. A trial ends, or is stopped, so its handlers of signals run too."""
    traps = [command.words for command in shell.executed if command.words[0].chars == "trap"]
    handlers = [words[1] for words in traps if len(words) > 2]
    for handler in handlers:
        with suppress(Unparsed):
            shell.follow(handler, "exit", "return")
    return [Launch((), {}, ())]


def _trains_in_background(way: Way) -> bool:
    return any(way.shell.launches[number] in way.launches for number in way.shell.in_background)


def _hidden_flags(launch: Launch) -> Iterator[str]:
    """Words that a program's output fills in, and that may be flags.

    One that follows an option is taken for its value, and an option that names paths may have many.
    """
    option = ""
    for before, word in pairwise(launch.chars[program_index(launch.chars) :]):
        option = before if before.startswith("-") else option
        cause = origin(word) or ""
        if known_part(word) or not cause.startswith(("$(", "`")):
            continue
        file = _READS_A_FILE.fullmatch(cause)
        if file and os.path.isfile(file[1]):
            if _CHECKPOINT_FLAG.search(read_text(Path(file[1]))):
                yield shown(word)
        elif option != before and not option.endswith(("path", "paths")):
            yield shown(word)
