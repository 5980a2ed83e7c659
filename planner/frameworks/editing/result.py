"""What `apply` gives back."""

import shlex
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from planner.files import replacing
from planner.frameworks.editing.dialect import ABSENT
from planner.frameworks.editing.flags import words_of
from planner.inputs.reading import Unknown


@dataclass(frozen=True)
class Change:
    """One setting: a flag, a variable of the environment, or a config's dotted key."""

    file: Path
    setting: str
    action: Literal["change", "add", "remove"]
    old: Any = None
    new: Any = None

    @classmethod
    def of(cls, file: Path, setting: str, old: Any, new: Any) -> "Change":
        old = f"(it {old})" if isinstance(old, Unknown) else old
        if old is ABSENT:
            return cls(file, setting, "add", new=new)
        if new is ABSENT:
            return cls(file, setting, "remove", old=old)
        return cls(file, setting, "change", old, new)

    def __str__(self) -> str:
        """As an instruction to the user."""
        if self.action == "remove":
            return f"remove {self.setting}"
        is_flag = "--" in self.setting
        new = shlex.join(words_of(self.new)) if is_flag else str(self.new)
        if self.action == "change":
            return f"change {self.setting} to {new}"
        if self.setting.startswith("$"):
            return f"export {self.setting[1:]}={new}"
        return f"add {self.setting}{' ' if is_flag else ': '}{new}".rstrip()

    def to_dict(self) -> dict[str, Any]:
        return {
            "file": str(self.file),
            "setting": self.setting,
            "action": self.action,
            "old": self.old,
            "new": self.new,
        }


@dataclass(frozen=True)
class Applied:
    """A user's file, changed to a plan. Nothing is written until `save`."""

    text: str  # the file's new text
    files: Mapping[Path, str]  # what `save` writes: that text, and that of any other file that had to change
    diff: str
    changes: tuple[Change, ...]
    warnings: tuple[str, ...]
    modes: Mapping[Path, int]  # the originals' permissions, so that a script stays executable

    def save(self) -> None:
        for path, text in self.files.items():
            with replacing(path, binary=True) as file:
                file.write(text.encode())
            if path.is_file():
                path.chmod(self.modes[path])

    def to_dict(self) -> dict[str, Any]:
        changes = [change.to_dict() for change in self.changes]
        return {"changes": changes, "diff": self.diff, "warnings": list(self.warnings)}


def listed(changes: Iterable[Change], main: Path) -> str:
    """A line for each change, for the user to make by hand."""
    return "".join(f"\n  {change}{'' if change.file == main else f' in {change.file}'}" for change in changes)
