"""Tells one version of the user's script from another. Files that it names count; comments and blanks do not."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from planner.files import MAX_FILE_BYTES
from planner.frameworks.scripts.launch_size import slurm_variables
from planner.inputs.caller import Caller
from planner.inputs.reading import DATA_SUFFIXES
from planner.inputs.shell.branches import Script
from planner.inputs.shell.budget import ScriptBudget
from planner.inputs.shell.interpreter import Launch, Shell
from planner.inputs.shell.lexing import Lexer, Unparsed
from planner.inputs.shell.text import Text
from planner.trials.tuning.pools import digest
from simulator.errors import InputError

_PROGRAMS_AND_CONFIGS = (".py", *DATA_SUFFIXES)


def version_of(script: Path, text: str, caller: Caller, other_files: Iterable[Path] = ()) -> str:
    """A digest. Of the files it takes the contents and not the places, so that a project may move."""
    files = {path.resolve() for path in (*_named_files(script, text, caller), *other_files)}
    contents = sorted(digest(_contents(path)) for path in files)
    return digest([_shell_words(text), contents, caller.arguments or (), dict(caller.environment)])


class _NotingShell(Shell):
    """Notes the files that it looks up, which are those that the script sources or calls."""

    found: set[Path]

    def find(self, name: str) -> Path | None:
        if path := super().find(name):
            self.found.add(path)
        return path


def _named_files(script: Path, text: str, caller: Caller) -> set[Path]:
    """On any way through it: the scripts, Python programs and configs, but for those that it writes itself."""
    caller = Caller(caller.arguments or (), {**os.environ, **caller.environment})
    budget = ScriptBudget()
    found: set[Path] = set()
    with suppress(InputError):  # a COMMAND may be beyond the planner's shell, and still run
        for way in Script(script, text, caller, slurm_variables).ways(lambda _: [Launch((), {}, ())]):
            shell = _NotingShell(script, caller, way.shell.answers, budget, slurm_variables)
            shell.found = found
            shell.run_script(Text.of_file(script, text))
            for word in (word for launch in shell.launches for word in launch.chars):
                if word.endswith(_PROGRAMS_AND_CONFIGS):
                    shell.find(word.rpartition("=")[2])
    return found


def _contents(path: Path) -> object:
    status = path.stat()
    if status.st_size > MAX_FILE_BYTES or not os.access(path, os.R_OK):  # such as a data set
        return [status.st_size, status.st_mtime]
    text = path.read_text("utf-8-sig", errors="backslashreplace")
    if "\0" in text:  # a compiled program
        return text
    if path.suffix in _PROGRAMS_AND_CONFIGS:
        return [line.rstrip() for line in text.splitlines() if line.strip() and not line.lstrip().startswith("#")]
    return _shell_words(text)


def _shell_words(text: str) -> list[str]:
    directives = [line.rstrip() for line in text.splitlines() if line.startswith("#SBATCH")]
    try:
        return [*directives, *_tokens(text)]
    except Unparsed:
        return [text]


def _tokens(text: str) -> Iterator[str]:
    """With one line end after each line that holds any."""
    is_line_open = False
    for token in Lexer(text).read_all():
        if token.sign != "\n" or is_line_open:
            yield text[token.start : token.end]
        if token.body:
            yield text[token.body]
        is_line_open = token.sign != "\n"
    if is_line_open:
        yield "\n"
