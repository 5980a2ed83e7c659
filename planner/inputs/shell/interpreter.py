"""Follows a shell script on paper, to learn which programs it would start. Nothing is ever run."""

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from planner.files import naming, read_text
from planner.inputs.caller import Caller
from planner.inputs.reading import LAUNCH_FLAG
from planner.inputs.shell.budget import ScriptBudget
from planner.inputs.shell.commands import Commands
from planner.inputs.shell.conditions import Verdict
from planner.inputs.shell.lexing import ASSIGNMENT, Unparsed
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import known_part, origin, shown
from planner.inputs.shell.variables import Variables
from simulator.errors import InputError

SCRIPT_NAME = re.compile(r"[^\s=]*\.(sh|bash|sbatch|slurm|sub|pbs)")
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
# A script that is named after one of these is run. After `cp` or `sed` it is only a file.
_RUNNER = re.compile(r"(.*/)?((ba|z|da|s|pd)?sh|sbatch|srun|qsub|mpirun|mpiexec|nohup|setsid|env|timeout|torchrun)")
_COMMAND_LINE = re.compile(r"\s*[^\s-].*\s--\w", re.S)
_SETS_UP_TOOLS = re.compile(r"activate|conda|set_env|bashrc|profile")
# The machine's and the account's start-up files hold no setting of a run, and much that is not worth following.
_MACHINES_OWN = re.compile(r"/etc/.*|/.*/(bin/activate|conda\.sh|\.bashrc|\.bash_profile|\.profile)")
# Given a script and the words that start it, the variables that a batch system would add.
Scheduler = Callable[[str, Sequence[str]], Mapping[str, str]]


@dataclass(frozen=True)
class Launch:
    """A program that the script would start."""

    words: tuple[Text, ...]  # led by those of the commands that it runs under, such as `srun ... bash -c`
    environment: Mapping[str, Text]
    scripts: tuple[str, ...]  # the texts of the scripts that it stands in, the outermost first

    @property
    def chars(self) -> list[str]:
        return [word.chars for word in self.words]


def beside(script: Path, name: str) -> Path | None:
    """A file that a script names. Where the script will be run from is unknown, so its own folder is tried too."""
    tail = known_part(name).lstrip("/") if origin(name) else name
    places = (script.parent / tail, Path(tail), script.parent / Path(tail).name)
    return next((place for place in places if os.path.isfile(place)), None)


class Shell(Commands):
    """Collects the programs that one way through a script would start."""

    def __init__(
        self,
        path: Path,
        caller: Caller,
        answers: Mapping[str, bool],
        budget: ScriptBudget,
        scheduler: Scheduler = lambda *_: {},
    ) -> None:
        variables = Variables(
            {name: Text(value) for name, value in caller.environment.items()}, set(caller.environment)
        )
        if caller.arguments is not None:
            variables.arguments = [Text(argument) for argument in caller.arguments]
        super().__init__(variables, answers, budget)
        self.described = caller != Caller()
        self.launches: list[Launch] = []
        self._scheduler = scheduler
        self._paths = [path]  # of the scripts that are running
        self._scripts: tuple[str, ...] = ()
        self._outer: tuple[Text, ...] = ()  # the command that was given this text to run

    def launched(self) -> int:
        return len(self.launches)

    def run_script(self, script: Text) -> None:
        before = self._scripts
        self._scripts += (script.chars,)
        for name, value in self._scheduler(script.chars, [word.chars for word in self._outer]).items():
            self.variables.values.setdefault(name, Text(value))
            self.variables.exported.add(name)
        try:
            self.follow(script, "exit", "return", "break", "continue")
        finally:
            self._scripts = before

    def _written_as(self, name: str) -> list[Text | None]:
        """What the script has written to files of this name, in whichever folder."""
        wanted = shown(name).rpartition("/")[2]
        return [text for path, text in self.files.items() if shown(path).rpartition("/")[2] == wanted]

    def written(self, name: str) -> Text | None:
        return next(iter(self._written_as(name)), None)

    def find(self, name: str) -> Path | None:
        """A file that is there already. One that the script writes anew would be left over from an earlier run."""
        if self._written_as(name):
            return None
        return next((path for script in reversed(self._paths) if (path := beside(script, name))), None)

    def _find_script(self, name: str) -> Path | None:
        """A script that is running already is not entered again. Its namesake in another folder is likely meant."""
        path = self.find(name)
        if path is None or any(path.resolve() == running.resolve() for running in self._paths):
            return None
        return path

    @contextmanager
    def _entering(self, path: Path) -> Iterator[Text]:
        self._paths.append(path)
        try:
            with naming(path):
                yield Text.of_file(path, read_text(path))
        finally:
            self._paths.pop()

    def _source(self, name: str) -> None:
        if text := self.written(name):
            self.follow(text, "return")
        elif _MACHINES_OWN.fullmatch(name):
            return
        elif path := self._find_script(name):
            with self._entering(path) as script:
                self.follow(script, "return")
        elif not _SETS_UP_TOOLS.search(shown(name)):
            self.notes.append(f"the script sources {shown(name)}, which was not found beside it")

    def _follow_line(self, line: Text) -> Verdict:
        try:
            return self.follow(line)
        except Unparsed:
            if LAUNCH_FLAG.search(line.chars):
                start = " ".join(shown(line.chars).split())[:60]
                raise InputError(f"a command line that the script builds is not valid shell: {start}") from None
            return None  # it may be a message, or another language

    def _start_program(self, words: list[Text], settings: list[Text]) -> Verdict:
        """Record a program, unless it is handed commands or a script. Then those are followed."""
        self._printed.append(None)
        line = [*settings, *words]
        if not self._hands_over(line):
            self._note_executed(words)
            self.launches.append(Launch((*self._outer, *line), self._environment(line), self._scripts))
        return None

    def _environment(self, words: Sequence[Text]) -> dict[str, Text]:
        """What is exported, and what `env NAME=value` or `docker run -e NAME=value` adds."""
        environment = self.variables.environment()
        self.budget.spend(len(self.variables.values) // 16)
        for index, word in enumerate(words):
            if target := ASSIGNMENT.match(word.chars):
                if words[index - 1].chars in ("env", "-e", "--env", "-x") or ASSIGNMENT.match(words[index - 1].chars):
                    environment[target["name"]] = word[target.end() :]
            elif word.chars.endswith(".py"):
                break
        return environment

    def _hands_over(self, words: list[Text]) -> bool:
        chars = [word.chars for word in words]
        for at, word in enumerate(chars):
            if ASSIGNMENT.match(word):
                continue
            if word.endswith(".py") and " " not in word:
                break
            if at and re.fullmatch(r"-[a-z]*c", chars[at - 1]) and any(map(_SHELL.fullmatch, chars[:at])):
                self._follow_under(words[: at - 1], words[at + 2 :], partial(self._follow_line, words[at]))
                return True
            if SCRIPT_NAME.fullmatch(word) and _is_run(chars[:at]) and self._follow_call(words, at):
                return True
            line = words[at][len(word) - len(word.removeprefix("--wrap=")) :]
            if _COMMAND_LINE.match(line.chars):
                self._follow_under(words[:at], [], partial(self._follow_line, line))
                return True
        if self._input and {"bash", "sh", "sbatch", "ssh"} & set(chars):
            return self._follow_script(words, [], self._input)
        return False

    def _follow_call(self, words: list[Text], at: int) -> bool:
        """Follow the script that the word at this place names, if it is at hand."""
        name = words[at].chars
        if text := self.written(name):
            return self._follow_script(words[:at], words[at + 1 :], text)
        if (path := self._find_script(name)) is None:
            return False
        with self._entering(path) as script:
            return self._follow_script(words[:at], words[at + 1 :], script)

    def _follow_script(self, outer: list[Text], arguments: list[Text], script: Text) -> bool:
        """Whether the script starts anything."""
        launched_before = self.launched()
        try:
            self._follow_under(outer, arguments, partial(self.run_script, script))
        except Unparsed:
            if LAUNCH_FLAG.search(script.chars):
                raise
        return self.launched() > launched_before

    def _follow_under(self, outer: list[Text], arguments: list[Text], follow: Callable[[], object]) -> None:
        """Follow commands in a shell of their own, which knows only what is exported."""
        environment = self._environment(outer)
        variables = Variables(dict(environment), set(environment), arguments=arguments, folders=self.variables.folders)
        if arguments and origin(arguments[0].chars) == "$@":
            variables.arguments = None
        outer_before = self._outer
        input_before = self._input
        self._outer += tuple(outer)
        self._input = None
        try:
            with self._in_subshell(variables):
                follow()
        finally:
            self._outer = outer_before
            self._input = input_before


def _is_run(words_before: Sequence[str]) -> bool:
    programs = [word for word in words_before if not ASSIGNMENT.match(word)]
    return not programs or any(map(_RUNNER.fullmatch, programs))
