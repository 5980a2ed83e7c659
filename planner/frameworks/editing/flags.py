"""Changes the flags of a command in a script, wherever in the script they are written."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

from planner.frameworks.editing import places
from planner.frameworks.editing.command_line import CommandLine, Setting, is_wholly_unknown, normal
from planner.frameworks.editing.dialect import ABSENT, Values
from planner.frameworks.editing.draft import Draft, Edit, Uneditable
from planner.inputs.shell.values import origin, shown
from simulator.errors import InputError

MAX_TRIES = 60  # of one change; each follows the script again
MAX_REPEATS = 16  # of one flag in a command
# What is trained, and from where. A variable that also feeds one of these is left as it is.
_PROTECTED = re.compile(
    r"--(load|pretrained-checkpoint|(\w+-)?data-path|dataset|tokenizer-model|(min-)?lr|learning-rate)"
)


def words_of(value: Any) -> list[str]:
    """The words after a flag."""
    if value is True:
        return []
    return [str(item) for item in value] if isinstance(value, tuple | list) else [str(value)]


class FlagEditor:
    """Edits one command. An edit is kept only if following the script again shows that it did just what was meant."""

    def __init__(self, draft: Draft, follow: Callable[[], CommandLine | None], bare_first: bool = False) -> None:
        self.draft = draft
        self.notes: list[str] = []
        self.followers: dict[str, None] = {}  # settings that changed along with an edited variable
        self._follow = follow  # gives the command as the draft now has it
        self._bare_first = bare_first
        if (line := self._followed()) is None:
            raise Uneditable("a branch of the script no longer starts the job")
        self.line = line

    def _followed(self) -> CommandLine | None:
        with self.draft.in_force():
            try:
                return self._follow()
            except InputError:
                return None

    def attempt(self, edits: Iterable[Edit], is_right: Callable[[CommandLine], bool]) -> bool:
        """Keep the first of these edits that gives the right command."""
        before = dict(self.draft.texts)
        for edit in islice(edits, MAX_TRIES):
            self.draft.edit(edit)
            line = self._followed()
            if line is not None and is_right(line):
                self.line = line
                return True
            self.draft.texts = dict(before)
        return False

    def apply(self, changes: Values, order: Sequence[str] = ()) -> None:
        """Values are changed first, as other flags may follow from them. A new flag goes beside its kin in `order`."""
        wanted = {normal(name): value for name, value in changes.items()}
        present = [name for name, value in wanted.items() if value is not ABSENT and self.line.named(name)]
        for name in sorted(present, key=self._is_computed):
            self.set(name, wanted.pop(name), pending=wanted)
        for name, value in changes.items():
            if value is ABSENT:
                self.remove(name)
        for name, value in changes.items():
            if value is not ABSENT and not self.line.named(name):
                self.add([name, *words_of(value)], _neighbours(name, order))
            elif value is not ABSENT:
                self.set(name, value, pending={})

    def _is_computed(self, name: str) -> bool:
        """Such a value may come right by itself, once those that it follows from have changed."""
        values = [value for setting in self.line.named(name) for value in setting.values]
        return any(piece.written is None for value in values for piece in value.pieces)

    def set(self, name: str, value: Any, pending: Mapping[str, Any]) -> None:
        """`pending` holds the settings that will be seen to later."""
        new = words_of(value)
        for index in range(min(len(self.line.named(name)), MAX_REPEATS)):
            settings = self.line.named(name)
            if index < len(settings) and new and settings[index].said != new:
                self._set_one(settings[index], index, new, pending)

    def _set_one(self, setting: Setting, index: int, new: list[str], pending: Mapping[str, Any]) -> None:
        before = self.line.said()
        spared: list[str] = []

        def is_right(line: CommandLine) -> bool:
            settings = line.named(setting.name)
            if len(settings) != len(self.line.named(setting.name)) or settings[index].said != new:
                return False
            followers = _differing(before, line.said(), ignored={setting.name, *pending})
            after = line.said()
            shares_value = [name for name in followers if (before.get(name), after.get(name)) == (setting.said, new)]
            harmed = [*shares_value, *filter(_PROTECTED.fullmatch, followers)]
            spared.extend(harmed)
            return not harmed

        if any(setting.values):
            edits = places.replacements(self.draft, setting.values, new, self._bare_first)
        else:  # the flag stands bare, or its value is empty
            flag = [word.chars.rstrip("=") for word in setting.words[:1]]
            edits = places.replacements(self.draft, setting.words, [*flag, *new], self._bare_first)
        if not self.attempt(edits, is_right):
            raise Uneditable(f"no single place sets {setting.name.rstrip('=')}, and nothing else")
        self._note_effects(setting, _differing(before, self.line.said(), ignored={setting.name, *pending}), spared)

    def _note_effects(self, old: Setting, followers: list[str], spared: list[str]) -> None:
        if spared:
            self.notes.append(f"{old.name} no longer takes its variable, as that also feeds {spared[0]}")
        if cause := origin("".join(old.said)):
            self.notes.append(f"{old.name} no longer comes from {cause}")
        self.followers.update(dict.fromkeys(followers))

    def remove(self, name: str) -> None:
        def settings(line: CommandLine) -> list[Setting]:
            return [setting.for_sure() for setting in line.named(name)]

        def is_right(line: CommandLine) -> bool:
            is_fewer = len(settings(line)) < len(settings(self.line))
            return is_fewer and line.without(settings(line)) == self.line.without(settings(self.line))

        while found := settings(self.line):
            if not self.attempt(places.removals(self.draft, found[-1].words), is_right):
                raise Uneditable(f"{name.rstrip('=')} cannot be taken out alone")

    def add(self, words: list[str], neighbours: Sequence[str] = ()) -> None:
        """Put new words after one of these settings, or else after any of the program's."""
        before = self.line.without([])

        def is_right(line: CommandLine) -> bool:
            after = line.without([])
            added = line.said().keys() - self.line.said().keys()
            if _differing(self.line.said(), line.said(), ignored=added):
                return False
            places_taken = (at for at in range(len(after)) if after == [*before[:at], *words, *before[at:]])
            return any(not _parts_flag_from_value(before, at) for at in places_taken)

        if not self.attempt(self._insertions(words, neighbours), is_right):
            raise Uneditable(f"the command has no place for {shown(words[0])}")

    def _insertions(self, words: list[str], neighbours: Sequence[str]) -> Iterator[Edit]:
        kin = [setting for name in neighbours for setting in self.line.named(name)[-1:]]
        anchors = [setting.words for setting in (*kin, *reversed(self.line.settings)) if setting.of_program]
        for anchor in (*anchors, self.line.words[-1:]):
            yield from places.insertions(self.draft, anchor, words, self._bare_first)


def _parts_flag_from_value(words: Sequence[str], at: int) -> bool:
    """Whether words put at this place might come between a flag and its unknown value."""
    return 0 < at < len(words) and words[at - 1].startswith("--") and is_wholly_unknown(words[at])


def _neighbours(name: str, order: Sequence[str]) -> list[str]:
    """Those ahead of it, the nearest first, and then those after it."""
    at = order.index(name) if name in order else len(order)
    return [*reversed(order[:at]), *order[at + 1 :]]


def _differing(before: Mapping[str, list[str]], after: Mapping[str, list[str]], ignored: set[str]) -> list[str]:
    """The environment is left out: an exported variable is there beside the flag that it feeds."""
    names = [name for name in {**before, **after} if name not in ignored and not name.startswith("$")]
    return [name for name in names if before.get(name) != after.get(name)]
