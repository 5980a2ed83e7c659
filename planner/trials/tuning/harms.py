"""What the lines around a script's training command would do to the user's files, if a trial ran them.

Scripts prune old checkpoints, convert or upload the new ones, and write their log over the last one. A trial has no
checkpoint of its own, so all of that would hit the real run. The script is followed on paper to find those lines, and
each comes with edits that would make it harmless.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from fnmatch import fnmatch
from typing import NamedTuple

from planner.frameworks.editing import places
from planner.frameworks.editing.draft import Draft, Edit
from planner.frameworks.scripts.program import program_index
from planner.inputs.shell.interpreter import Launch, Shell
from planner.inputs.shell.statements import Redirection
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import known_part, origin, shown
from planner.trials.tuning.mirror import OUTPUT_NAME

_REMOVERS = {"rm", "rmdir", "mv", "unlink", "shred", "truncate", "-delete", "--delete", "--remove-source-files"}
_ONLY_READ = {
    *("cat", "ls", "find", "grep", "head", "tail", "stat", "du", "df", "wc", "awk", "jq"),
    *("readlink", "realpath", "dirname", "basename", "cd", "pushd", "mkdir"),
}
_RUNS_ANOTHER = {"-exec", "-execdir"}  # in `find`
_SRUN_LOG = re.compile(r"--(output|error)(=.*)?|-[oe]")
_SKIPPED = "echo skipped: "
_PASSED_ON = "sh -c cat "  # ahead of `tee FILE`, which then only names the shell


class Harm(NamedTuple):
    line: str
    cures: list[Edit]  # to try in turn; none if the line stands in another file


class Harms:
    """Those on one way through a script. `outputs` are where the real run saves, resumes from and logs."""

    def __init__(self, shell: Shell, trainings: Sequence[Launch], outputs: Collection[str], draft: Draft) -> None:
        self._shell = shell
        self._trainings = trainings
        self._outputs = set(map(_absolute, outputs)) - {os.getcwd()}
        self._draft = draft
        self._read_by_training = {path for launch in trainings for path in _paths(launch.chars)}

    def __iter__(self) -> Iterator[Harm]:
        for words in self._shell.commands:
            if not any(words[-1] is launch.words[-1] for launch in self._trainings):
                yield from self._of_command(words)
        for redirection in self._shell.redirections:
            yield from self._of_redirection(redirection)
        for launch in self._trainings:
            yield from self._of_srun(launch.words[: program_index(launch.chars)])

    def _of_command(self, words: list[Text]) -> Iterator[Harm]:
        chars = [word.chars for word in words]
        program = os.path.basename(chars[0])
        paths = _paths(chars[1:])
        parts = {os.path.basename(part) for word in chars for part in word.split()}
        if program in ("echo", "printf", "trap"):
            return
        if program == "tee":
            if not self._read_by_training.intersection(paths):
                yield self._prefixed(words, words[0], _PASSED_ON)
        elif program == "xargs":  # nothing tells what it is fed. It must go on reading, or the pipe would break
            if parts & _REMOVERS and "echo" not in chars:
                remover = next((word for word in words if os.path.basename(word.chars) in _REMOVERS), Text())
                yield self._prefixed(words, remover, _SKIPPED)
        elif parts & _REMOVERS:
            if not all(map(self._may_be_removed, paths)):
                yield self._prefixed(words, words[0], _SKIPPED)
        elif (program not in _ONLY_READ or parts & _RUNS_ANOTHER) and any(map(self._is_in_an_output, paths)):
            yield self._prefixed(words, words[0], _SKIPPED)

    def _prefixed(self, words: list[Text], word: Text, prefix: str) -> Harm:
        line = " ".join(shown(each.chars) for each in words)
        spans = places.spans(self._draft, [word])
        return Harm(line, [Edit(span.file, span.start, span.start, prefix) for span in spans])

    def _of_redirection(self, redirection: Redirection) -> Iterator[Harm]:
        """The output goes to the trial's own log. A file that the training command reads is left as it is."""
        path = _absolute(redirection.target)
        is_of_training = any(self._shell.launches[number] in self._trainings for number in redirection.launches)
        is_process = redirection.target.startswith(">(")
        is_kept = _looks_like_output(path) or self._is_in_an_output(path)
        if path not in self._read_by_training and (is_of_training or is_process or is_kept):
            instead = "2>&1" if redirection.written.chars.startswith("2") else ">&1"
            ends = [redirection.written[:1], redirection.written[-1:]]  # `eval` joins its words with blanks of its own
            cures = [Edit(*span, instead) for span in places.spans(self._draft, ends)]
            yield Harm(shown(redirection.written.chars), cures)

    def _of_srun(self, launcher_words: Sequence[Text]) -> Iterator[Harm]:
        """Only srun's own options count, which end at the next program: docker has an `-e` too."""
        chars = [word.chars for word in launcher_words]
        if "srun" not in chars:
            return
        start = chars.index("srun") + 1
        for at in range(start, len(chars)):
            if option := _SRUN_LOG.fullmatch(chars[at]):
                words = launcher_words[at : at + (1 if option[2] else 2)]
                yield Harm(f"srun {shown(chars[at])}", list(places.removals(self._draft, words)))
            elif not chars[at].startswith("-") and (not chars[at - 1].startswith("-") or "=" in chars[at - 1]):
                return

    def _may_be_removed(self, path: str) -> bool:
        is_written_anew = path in map(_absolute, self._shell.files) and not _looks_like_output(path)
        holds_an_output = any(fnmatch(f"{output}/", f"{path}/*") for output in self._outputs)
        if holds_an_output or self._is_in_an_output(path):
            return False
        return is_written_anew or not (_starts_unknown(path) or _looks_like_output(path))

    def _is_in_an_output(self, path: str) -> bool:
        return any(_is_within(path, output) for output in self._outputs)


def _paths(words: Sequence[str]) -> list[str]:
    """All that may be a path, also in `--flag=PATH` or in a command line that is one word."""
    parts = (part for word in words for part in re.split(r"[\s=;]+", word))
    return [_absolute(part) for part in parts if part and not part.startswith("-")]


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _starts_unknown(path: str) -> bool:
    first = os.path.relpath(path).partition("/")[0]
    return bool(origin(first)) and not known_part(first)


def _is_within(path: str, folder: str) -> bool:
    return path == folder or path.startswith(f"{folder}/")


def _looks_like_output(path: str) -> bool:
    """By a name below the working folder, whose own name says nothing."""
    return any(OUTPUT_NAME.search(shown(name)) for name in os.path.relpath(path).split("/"))
