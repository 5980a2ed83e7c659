"""A launch script as something to edit: its command's flags and environment, and the configs that it names."""

import json
import re
import shlex
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from planner.files import read_text
from planner.frameworks.editing import places
from planner.frameworks.editing.command_line import CommandLine, command_line
from planner.frameworks.editing.dialect import ABSENT, Dialect, Values, Written
from planner.frameworks.editing.documents import Document, config_dialect, flag_dialect, with_key
from planner.frameworks.editing.draft import Draft, Edit, Uneditable
from planner.frameworks.editing.flags import FlagEditor
from planner.frameworks.scripts.agreement import Varies
from planner.frameworks.scripts.launch_size import DIRECTIVE, slurm_variables
from planner.frameworks.scripts.program import program_index
from planner.frameworks.scripts.read_config import overlaid
from planner.frameworks.scripts.routing import Training
from planner.frameworks.writing.environment import KEPT_IF_SET
from planner.inputs.reading import Source, Unknown
from planner.inputs.shell.branches import Script, Way
from planner.inputs.shell.interpreter import Shell
from planner.inputs.shell.text import Text
from simulator.errors import InputError

_HEADER = re.compile(r"(?:[ \t]*(?:#.*)?\n)*?(?=\s*[^#\s])")  # the comments at the top, with Slurm's directives
_EXPORT_LINE = re.compile(r"(?m)^export \w+=[^\n\\]*\n")
_VALUE_LETTER = re.compile(r"[\w.]")


def documents(training: Training, framework: str) -> list[Document]:
    command = training.command()
    found: list[Document] = []
    written = Written(framework, command.arguments, launcher=command.launcher)
    if dialect := flag_dialect(written):
        found.append(ScriptFlags(training.source.path, training, dialect, written))
    names = [] if isinstance(command.config_names, Unknown) else command.config_names
    for name in names or [""]:
        try:
            source = command.config(name) if name else Source.of_text("overrides.yaml", "{}")
            data = source and (source if source.suffix == ".json" else overlaid(source, command)).data
        except InputError:  # such as a tokenizer's or a data set's file
            continue
        if source and isinstance(data, dict) and data:
            written = Written(framework, data, source.suffix, command.launcher)
            if dialect := config_dialect(written):
                found.append(ScriptConfig(training, dialect, written, name))
    return found


def _followed(training: Training, way: Way) -> Shell:
    source = training.source
    return Script(source.path, read_text(source.path), source.caller, slurm_variables).follow(way.shell.answers)


def _line(training: Training, way: Way, index: int) -> CommandLine | None:
    launches = training.find(_followed(training, way))
    if len(launches) != len(way.launches):
        return None
    launch = launches[index]
    script = Text.of_file(training.source.path, read_text(training.source.path))
    directives = [
        script[word.start() : word.end()]
        for line in DIRECTIVE.finditer(script.chars)
        for word in re.compile(r"\S+").finditer(script.chars, *line.span(1))
    ]
    return command_line(launch.words, program_index(launch.chars), launch.environment, directives)


def editors(training: Training, draft: Draft) -> Iterator[FlagEditor]:
    """One for each launch on each way through the script. Each sees what those before it have changed."""
    for way in training.ways:
        for index in range(len(way.launches)):
            yield FlagEditor(draft, partial(_line, training, way, index))


class _OfScript(Document):
    holds_environment = True

    def __init__(self, path: Path, training: Training, dialect: Dialect, written: Written) -> None:
        super().__init__(path, dialect, written)
        self.training = training

    def current(self, name: str) -> Any:
        if name.startswith("$"):
            return self.training.command().environment.get(name[1:], ABSENT)
        return super().current(name)


class ScriptFlags(_OfScript):
    def edit(self, draft: Draft, changes: Values, usual: Values) -> list[str]:
        for name, value in changes.items():
            if isinstance(varies := self.current(name), Varies) and name in usual and value is not ABSENT:
                raise Uneditable(f"{name} {varies}; --arg and --env choose the branch to edit")
        return edit_flags(self.training, draft, changes, usual)


def edit_flags(training: Training, draft: Draft, changes: Values, usual: Values) -> list[str]:
    flags = {name: value for name, value in changes.items() if not name.startswith("$")}
    notes = []
    followers: list[str] = []
    for editor in editors(training, draft):
        editor.apply(flags, list(usual))
        for name, value in changes.items():
            if name not in flags:
                set_variable(editor, training.source.path, name, str(value))
        notes += editor.notes
        followers += [name for name in editor.followers if name not in {*usual, *changes, *followers}]
    if followers:
        notes.append(f"an edited variable also changes {', '.join(followers)}")
    return notes


def set_variable(editor: FlagEditor, script: Path, name: str, value: str) -> None:
    """Change a variable of the environment where it is set, or export it near the top."""
    if settings := editor.line.named(name):
        old = settings[0].said[0]
        editor.set(name, _with_other_options(old, value) if name[1:] in KEPT_IF_SET else value, pending={})
        return
    text = editor.draft.text(script)
    header = _HEADER.match(text)
    positions = [line.end() for line in _EXPORT_LINE.finditer(text)][:1]
    positions.append(header.end() if header else 0)
    edits = [Edit(script, at, at, f"export {name[1:]}={shlex.quote(value)}\n") for at in positions]
    words = editor.line.without([])
    if not editor.attempt(edits, lambda line: line.said().get(name) == [value] and line.without([]) == words):
        raise Uneditable(f"{name[1:]} cannot be passed to the command")


def _with_other_options(old: str, new: str) -> str:
    """The user's value stays. The allocator's lists options such as `max_split_size_mb:512`, and gains the plan's."""
    if ":" not in new:
        return old
    options = {entry.partition(":")[0]: entry for entry in f"{old},{new}".split(",") if ":" in entry}
    return ",".join(options.values())


class ScriptConfig(_OfScript):
    """A config with the command's overrides laid over it. It is a file, a here-document, or only the overrides."""

    def __init__(self, training: Training, dialect: Dialect, written: Written, name: str) -> None:
        shell = training.ways[0].shell
        self.file = shell.find(name) if name and shell.written(name) is None else None
        super().__init__(self.file or training.source.path, training, dialect, written)
        self.name = name

    def current(self, name: str) -> Any:
        value = super().current(name)
        if not isinstance(value, str) or name.startswith("$"):
            return value
        try:
            return json.loads(value.lower())  # an override is text
        except ValueError:
            return value

    def edit(self, draft: Draft, changes: Values, usual: Values) -> list[str]:
        notes = []
        left = {}
        for editor in editors(self.training, draft):
            for name, value in changes.items():
                if name.startswith("$"):
                    set_variable(editor, self.training.source.path, name, str(value))
                elif not self._override(editor, name, value):
                    left[name] = value
            notes += editor.notes
        for name, value in left.items():
            if self.file:
                draft.texts[self.file] = with_key(draft.text(self.file), self.written.suffix, name, value)
            else:
                self._edit_here_document(draft, name, value)
        return notes

    def _override(self, editor: FlagEditor, key: str, value: Any) -> bool:
        """Whether the command line now sets the key. An override that cannot hold the value is taken out."""
        if self.written.suffix == ".json":  # DeepSpeed takes no overrides: a flag of the same name must agree with it
            return False
        section, _, leaf = key.rpartition(".")
        editor.remove(f"--{section}.no-{leaf}")
        word = value if isinstance(value, str) else json.dumps(value, separators=(",", ":"), default=str)
        is_plain = isinstance(value, str | int | float) and not isinstance(value, bool)
        for name, fits in ((f"--{key}", is_plain), (f"{key}=", value is not ABSENT and not isinstance(value, dict))):
            if editor.line.named(name) and fits:
                editor.set(name, word, pending={})
                return True
            editor.remove(name)
        if not self.name and value is not ABSENT:
            editor.add([f"{key}={word}"])
        return not self.name

    def _edit_here_document(self, draft: Draft, key: str, value: Any) -> None:
        """The change to the text that the script writes is traced back into the script."""
        editor = next(editors(self.training, draft))

        def text() -> Text:
            with draft.in_force():
                return _followed(self.training, self.training.ways[0]).written(self.name) or Text()

        old = text()
        new = with_key(old.chars, self.written.suffix, key, value)
        words = editor.line.without([])
        edits = _traced_edits(draft, old, new)
        if new != old.chars and not editor.attempt(
            edits, lambda line: line.without([]) == words and text().chars == new
        ):
            raise Uneditable(f"no single place sets {key} in the {self.name} that the script writes")


def _shared_start(first: str, second: str) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (ours, theirs) in pairs if ours != theirs), min(len(first), len(second)))


def _traced_edits(draft: Draft, old: Text, new: str) -> Iterator[Edit]:
    start = _shared_start(old.chars, new)
    tail = _shared_start(old.chars[start:][::-1], new[start:][::-1])
    old_end = len(old) - tail
    new_end = len(new) - tail
    if _VALUE_LETTER.match(old.chars[start:old_end]) or _VALUE_LETTER.match(new[start:new_end]):
        while start and _VALUE_LETTER.match(old.chars, start - 1):  # a value is replaced whole
            start -= 1
        while _VALUE_LETTER.match(old.chars, old_end):
            old_end += 1
            new_end += 1
    if start == old_end:  # new text is put with the character that follows it, which is never a variable's
        old_end += 1
        new_end += 1
    for span in places.spans(draft, [old[start:old_end]]):
        yield Edit(*span, new[start:new_end])
        yield Edit(*span, new[start:new_end].replace('"', '\\"'))


def point_to_copy(training: Training, draft: Draft, old: str, new: str) -> None:
    """Make the command name another config file. `old` is the end of the path that it names now."""
    for editor in editors(training, draft):
        before = editor.line.without([])
        for index, word in enumerate(before):
            if re.search(rf"(^|[/=]){re.escape(old)}$", word):
                _rename(editor, index, old, new)
        if editor.line.without([]) == before and not any(word.endswith(new) for word in before):
            raise Uneditable(f"the command cannot be pointed to a copy of {old}")


def _rename(editor: FlagEditor, index: int, old: str, new: str) -> None:
    word = editor.line.words[index]
    if not word.chars.endswith(old):
        return
    start = word.chars.rfind("=") + 1 if Path(new).is_absolute() else len(word) - len(old)
    wanted = word.chars[:start] + new
    edits = places.replacements(editor.draft, [word[start:]], [new])
    count = len(editor.line.words)
    if not editor.attempt(edits, lambda line: len(line.words) == count and line.words[index].chars == wanted):
        raise Uneditable(f"the command cannot be pointed to a copy of {old}")
