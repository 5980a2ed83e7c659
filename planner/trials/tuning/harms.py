"""What the lines around a script's training command would do to the user's files, if a trial ran them.

Scripts prune old checkpoints, convert or upload the new ones, and write their log over the last one. A trial has no
checkpoint of its own, so all of that would hit the real run. The script is followed on paper, and each such line comes
with edits that would make it harmless. A path can be spelt in too many ways to tell every harmful line, so the rules
ask what a trial needs:

- After the training it needs nothing.
- It needs no removal, but of a file that the script then writes anew.
- It needs a file written only if something reads it before the training ends.
- It needs the other programs ahead of the training, unless they are handed the real run's folders.
"""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from planner.frameworks.editing import places
from planner.frameworks.editing.draft import Draft, Edit
from planner.frameworks.scripts.program import program_index
from planner.inputs.shell.interpreter import Launch, Shell
from planner.inputs.shell.statements import Executed, Redirection
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import origin, origins, shown
from planner.trials.tuning.mirror import is_linked

# These change no file that is there, whatever they are handed.
_HARMLESS = {
    *("cat", "ls", "find", "grep", "head", "tail", "stat", "du", "df", "wc", "awk", "sed", "cut", "sort", "tr", "jq"),
    *("readlink", "realpath", "dirname", "basename", "date", "hostname", "seq", "uniq", "expr", "bc", "mkdir"),
    *("echo", "printf", "true", "exec", "trap", "sleep", "wait", "kill", "ps", "pgrep", "squeue", "nvidia-smi"),
}
_BUT_NOT_WITH = {
    "find": re.compile(r"-(delete|exec|ok|fprint)"),
    "sed": re.compile(r"-[a-zA-Z]*i|--in-place"),
    "sort": re.compile(r"-[a-zA-Z]*o|--output"),
    "awk": re.compile(r"-i|--include"),
}
_REMOVERS = {"rm", "rmdir", "mv", "unlink", "shred", "truncate", "-delete", "--delete", "--remove-source-files"}
_COPIERS = ("cp", "rsync", "scp", "ln")  # they change only their last operand
_LISTING = re.compile(r"(\$\(|`) ?(ls|find) ")
_SRUN_LOG = re.compile(r"--(?:output|error)(=.*)?|-[oe](.+)?")
# Put ahead of a command, these make it the arguments of another. In a pipe, that one must pass its input on.
_SKIPPED = "true skipped: "
_SKIPPED_IN_A_PIPE = "sh -c cat skipped: "


class Harm(NamedTuple):
    line: str
    cures: list[Edit]  # to try in turn; none if the line stands in another file, or the training needs it


class Harms:
    """Those on one way through a script. `outputs` are where the real run saves, resumes from and logs."""

    def __init__(self, shell: Shell, trainings: Sequence[Launch], outputs: Collection[str], draft: Draft) -> None:
        self._shell = shell
        self._trainings = trainings
        self._draft = draft
        # A launch has the very words of its command, after those of any commands that it runs under.
        self._training_numbers = [
            number
            for number, command in enumerate(shell.executed)
            if any(command.words[-1] is launch.words[-1] for launch in trainings)
        ]
        self._last_needed = max(self._training_numbers, default=len(shell.executed))
        folders = {"", *(shell.executed[number].folder for number in self._training_numbers)}
        self._outputs = {_absolute(folder, path) for folder in folders for path in outputs} - {os.getcwd()}
        self._read_by_training = {  # a launch has the words of its launchers too
            _absolute(folder, word) for launch in trainings for word in _operands(launch.chars) for folder in folders
        }
        self._read = self._read_by_training | self._paths_read_ahead()
        self._outside_scratch = set(self._paths_outside_scratch())

    def __iter__(self) -> Iterator[Harm]:
        for number, command in enumerate(self._shell.executed):
            if number not in self._training_numbers and self._must_be_skipped(command, number):
                yield self._skipping(command)
        for redirection in self._shell.redirections:
            if redirection.writes:
                yield from self._of_redirection(redirection)
        for launch in self._trainings:
            yield from self._of_srun(launch.words[: program_index(launch.chars)])

    def logs(self) -> Iterator[str]:
        """The files that the training, or a pipe behind it, writes. They are outputs of the real run too."""
        for command in self._shell.executed[self._last_needed + 1 :]:
            if _program(command) == "tee":
                yield from _paths(command)
        for redirection in self._shell.redirections:
            is_late = redirection.commands.stop > self._last_needed
            if redirection.writes and is_late and not redirection.target.startswith("/dev/"):
                yield _absolute(redirection.folder, redirection.target)

    def _paths_read_ahead(self) -> set[str]:
        paths = set()
        for command in self._shell.executed[: self._last_needed]:
            if _program(command) in _COPIERS:
                paths.update(_paths(command)[:-1])
            elif _program(command) not in ("echo", "printf", "tee", "touch", "true", *_REMOVERS):
                paths.update(_paths(command))
        for redirection in self._shell.redirections:
            if not redirection.writes and redirection.commands.start <= self._last_needed:
                paths.add(_absolute(redirection.folder, redirection.target))
        return paths

    def _paths_outside_scratch(self) -> Iterator[str]:
        """A trial starts in the scratch folder. These paths do not start there, or climb out of it."""
        named = [(each.folder, each.target) for each in self._shell.redirections]
        for command in self._shell.executed:
            named += [(command.folder, word) for word in _operands(word.chars for word in command.words[1:])]
        for folder, name in named:
            path = Path(_joined(folder, name))
            if path.is_absolute() or ".." in path.parts:
                yield _absolute(folder, name)

    # Commands.

    def _must_be_skipped(self, command: Executed, number: int) -> bool:
        if _is_harmless(command):
            return False
        if number > self._last_needed:
            return not self._also_runs_ahead(command)
        program = _program(command)
        paths = _paths(command)
        if program == "tee":
            return not all(map(self._may_be_written, paths))
        if program == "xargs":  # nothing tells what it is fed
            return not _HARMLESS.intersection(word.chars for word in command.words) or _removes(command)
        if _removes(command):
            return not self._may_remove(program, paths)
        if program == "touch":  # such as a flag that other nodes wait for
            return False
        if program in _COPIERS and not any(word.chars.startswith(("-t", "--target")) for word in command.words):
            paths = paths[-1:]
            if any(os.path.isfile(path) and not self._may_be_written(path) for path in paths):
                return True
        is_handed_a_listing = any(_LISTING.match(cause) for path in paths for cause in origins(path))
        return is_handed_a_listing or any(map(self._is_in_an_output, [_absolute(command.folder, ""), *paths]))

    def _also_runs_ahead(self, command: Executed) -> bool:
        """As a line of a function may. It is then judged there."""
        ahead = self._shell.executed[: self._last_needed]
        words = [word.chars for word in command.words]
        is_same_line = (other for other in ahead if other.words[0].span == command.words[0].span)
        return any([word.chars for word in other.words] == words for other in is_same_line)

    def _may_remove(self, program: str, paths: list[str]) -> bool:
        if not paths or any(map(self._is_in_an_output, paths)):
            return False
        if program == "mv":  # it puts an input in place
            return paths[-1] in self._read
        written = {_absolute(each.folder, each.target) for each in self._shell.redirections if each.writes}
        return program == "rm" and self._read.intersection(written).issuperset(paths)

    def _skipping(self, command: Executed) -> Harm:
        line = " ".join(shown(word.chars) for word in command.words)
        prefix = _SKIPPED_IN_A_PIPE if command.is_fed else _SKIPPED
        spans = places.spans(self._draft, command.words[:1])
        return Harm(line, [Edit(span.file, span.start, span.start, prefix) for span in spans])

    # Output.

    def _of_redirection(self, redirection: Redirection) -> Iterator[Harm]:
        """The output goes to the trial's own log."""
        path = _absolute(redirection.folder, redirection.target)
        line = shown(redirection.written.chars)
        commands = [self._shell.executed[number] for number in redirection.commands]
        is_of_training = any(number in redirection.commands for number in self._training_numbers)
        is_of_all = [_program(command) for command in commands] == ["exec"]
        is_late = redirection.commands.start > self._last_needed
        if not (is_of_training or is_of_all):
            if path.startswith("/dev/") or (self._may_be_written(path) and not is_late):
                return
            if path in self._read_by_training and not is_late:
                yield Harm(f"{line}, in the real run's folder", [])
                return
        instead = "2>&1" if line.startswith("2") else ">&1"
        ends = [redirection.written[:1], redirection.written[-1:]]  # `eval` joins its words with blanks of its own
        yield Harm(line, [Edit(*span, instead) for span in places.spans(self._draft, ends)])

    def _of_srun(self, launcher_words: Sequence[Text]) -> Iterator[Harm]:
        """Only srun's own options count, which end at the next program: docker has an `-e` too."""
        chars = [word.chars for word in launcher_words]
        if "srun" not in chars:
            return
        for at in range(chars.index("srun") + 1, len(chars)):
            if option := _SRUN_LOG.fullmatch(chars[at]):
                has_its_value = any(option.groups())
                words = launcher_words[at : at + (1 if has_its_value else 2)]
                yield Harm(f"srun {shown(chars[at])}", list(places.removals(self._draft, words)))
            elif not chars[at].startswith("-") and (not chars[at - 1].startswith("-") or "=" in chars[at - 1]):
                return

    def _may_be_written(self, path: str) -> bool:
        """If it is read, or lies in the scratch folder itself, as `.deepspeed_env` does, or would replace nothing."""
        if self._is_in_an_output(path):
            return False
        if path in self._read:
            return True
        return not origin(path) and (not os.path.exists(path) or self._is_in_scratch(path))

    def _is_in_scratch(self, path: str) -> bool:
        is_at_the_top = os.path.dirname(path) == os.getcwd() and path not in self._outside_scratch
        return is_at_the_top and not is_linked(Path(path))

    def _is_in_an_output(self, path: str) -> bool:
        return any(path == output or path.startswith(f"{output}/") for output in self._outputs)


def _program(command: Executed) -> str:
    return os.path.basename(command.words[0].chars)


def _is_harmless(command: Executed) -> bool:
    writing_option = _BUT_NOT_WITH.get(_program(command))
    writes = writing_option is not None and any(writing_option.match(word.chars) for word in command.words)
    return _program(command) in _HARMLESS and not writes


def _removes(command: Executed) -> bool:
    """Also under another program, as in `srun rm` or `ssh host "rm ..."`."""
    parts = (part for word in command.words for part in word.chars.split())
    return any(os.path.basename(part) in _REMOVERS for part in parts)


def _paths(command: Executed) -> list[str]:
    return [_absolute(command.folder, word) for word in _operands(word.chars for word in command.words[1:])]


def _operands(words: Iterable[str]) -> list[str]:
    """All that may be a path, also in `--flag=PATH` or in a command line that is one word."""
    parts = (part for word in words for part in re.split(r"[\s=;]+", word))
    return [part for part in parts if part and not part.startswith("-")]


def _joined(folder: str, path: str) -> str:
    return os.path.join(os.path.expanduser(folder), os.path.expanduser(path))


def _absolute(folder: str, path: str) -> str:
    return os.path.abspath(_joined(folder, path))
