"""The files that are being edited, held in memory until the whole result has been checked."""

import difflib
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

from planner.files import read_text, reading_drafts

_BYTE_ORDER_MARK = "\ufeff"


class Uneditable(Exception):
    """A change that cannot be made safely, and why."""


class Edit(NamedTuple):
    file: Path
    start: int
    end: int
    new: str


class Draft:
    """Texts are as `read_text` gives them: with plain line ends, and no byte-order mark."""

    def __init__(self, only: Path | None = None) -> None:
        self.only = only  # the one script that may change; None if those that it calls may too
        self.texts: dict[Path, str] = {}

    def text(self, path: Path) -> str:
        return self.texts[path] if path in self.texts else read_text(path)

    def may_edit(self, script: Path) -> bool:
        return self.only in (None, script)

    def edit(self, edit: Edit) -> None:
        text = self.text(edit.file)
        self.texts[edit.file] = text[: edit.start] + edit.new + text[edit.end :]

    def in_force(self) -> AbstractContextManager[None]:
        return reading_drafts(self.texts)

    def changed(self) -> dict[Path, str]:
        return {path: text for path, text in self.texts.items() if text != read_text(path)}


def as_saved(original: Path, text: str) -> str:
    """The text with the original's byte-order mark and line ends, so that untouched lines keep their bytes."""
    saved = original.read_bytes().decode()
    mark = _BYTE_ORDER_MARK if saved.startswith(_BYTE_ORDER_MARK) else ""
    if "\r" not in saved:
        return mark + text
    saved_lines = [line.decode() for line in saved.removeprefix(mark).encode().splitlines(keepends=True)]
    old_lines = _lines(read_text(original))
    new_lines = _lines(text)
    usual_end = "\r\n" if "\r\n" in saved else "\r"
    lines = []
    for action, old_start, old_end, new_start, new_end in difflib.SequenceMatcher(
        None, old_lines, new_lines
    ).get_opcodes():
        if action == "equal":
            lines += saved_lines[old_start:old_end]
        else:
            lines += [line.replace("\n", usual_end) for line in new_lines[new_start:new_end]]
    return mark + "".join(lines)


def _lines(text: str) -> list[str]:
    return [line.decode() for line in text.encode().splitlines(keepends=True)]  # bytes break only at line ends


def unified_diff(original: Path, name: Path, saved: str) -> str:
    """The change from a file to its new text, in the form that `patch` takes."""
    old_lines = _lines(original.read_bytes().decode())
    lines = difflib.unified_diff(old_lines, _lines(saved), str(original), str(name))
    return "".join(line if line.endswith("\n") else f"{line}\n\\ No newline at end of file\n" for line in lines)
