"""The shell's variables and arguments. Nothing is read from the real environment."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from planner.inputs.shell.text import Text
from planner.inputs.shell.values import origin, unknown


@dataclass(frozen=True)
class Array:
    elements: Mapping[str, Text]  # arrays of both kinds are keyed by text
    associative: bool = False

    def keys(self) -> list[str]:
        return list(self.elements) if self.associative else sorted(self.elements, key=int)

    def end(self) -> int:
        """The index after the highest."""
        return 0 if self.associative else max(map(int, self.elements), default=-1) + 1


Value = Text | Array
UNSET = Array({})


@dataclass
class Variables:
    """A name that is absent here may be set by the script's caller, so its value is unknown."""

    values: dict[str, Value] = field(default_factory=dict)
    exported: set[str] = field(default_factory=set)
    integers: set[str] = field(default_factory=set)  # those of `declare -i`
    exports_all: bool = False  # after `set -a`
    arguments: list[Text] | None = None  # None: the script's own, which are unknown
    shifted: int = 0  # how many of those unknown arguments `shift` has dropped
    folders: tuple[str, ...] = ("",)  # the stack of `pushd`, which ends with the working one; "" is the first one

    def copy(self) -> "Variables":
        return replace(self, values=dict(self.values), exported=set(self.exported), integers=set(self.integers))

    def change_folder(self, command: str, arguments: Sequence[str]) -> None:
        """As `cd`, `pushd` or `popd` does."""
        *below, current = self.folders
        if command == "popd":
            self.folders = tuple(below) or self.folders
            return
        names = [argument for argument in arguments if not argument.startswith("-")]
        folder = os.path.join(current, names[0]) if names else unknown(command)
        self.folders = (*self.folders, folder) if command == "pushd" else (*below, folder)

    def environment(self) -> dict[str, Text]:
        """What a program inherits."""
        return {name: value for name, value in self.values.items() if name in self.exported and isinstance(value, Text)}

    def set(self, name: str, value: Value) -> None:
        self.values[name] = value
        if self.exports_all:
            self.exported.add(name)

    def restore(self, hidden: Mapping[str, Value | None]) -> None:
        for name, value in hidden.items():
            if value is None:
                self.values.pop(name, None)
            else:
                self.values[name] = value

    def array(self, name: str) -> Array:
        """A variable as an array. A plain value is its first element."""
        value = self.values.get(name, UNSET)
        return value if isinstance(value, Array) else Array({"0": value})

    def elements(self, name: str) -> list[Text] | None:
        """All that a name holds: nothing if it is unset, and None if that is unknown."""
        if name in ("@", "*"):
            return self.arguments
        if name == "#" or name.isdecimal():
            return self._about_arguments(name)
        if name not in self.values:
            return None
        array = self.array(name)
        return [array.elements[key] for key in array.keys()]  # noqa: SIM118

    def _about_arguments(self, name: str) -> list[Text] | None:
        if self.arguments is None or not name.strip("0") or len(name) > len("999"):
            return None
        if name == "#":
            return [Text(str(len(self.arguments)))]
        return self.arguments[int(name) - 1 : int(name)]

    def unknown(self, name: str) -> Text:
        """What stands for a name whose value is not known."""
        if name.isdecimal() and name != "0" and len(name) <= len("999"):
            name = str(int(name) + self.shifted)
        return Text(unknown(f"${name}"))

    def text(self, name: str) -> Text:
        """The value of `$name`."""
        if name in self.values:
            return self.array(name).elements.get("0", Text())
        elements = self.elements(name)
        return self.unknown(name) if elements is None else Text.joined(elements, " ")

    def separators(self) -> str:
        """The characters that split words."""
        value = self.values.get("IFS")
        return value.chars if isinstance(value, Text) and not origin(value.chars) else " \t\n"
