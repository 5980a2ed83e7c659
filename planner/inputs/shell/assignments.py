"""The words and builtins that set variables."""

import re
from itertools import zip_longest

from planner.inputs.shell.budget import ScriptBudget
from planner.inputs.shell.fields import Chunk, as_arguments
from planner.inputs.shell.lexing import ASSIGNMENT, Lexer, bare
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import known_part, origin, unknown
from planner.inputs.shell.variables import UNSET, Array, Value, Variables
from planner.inputs.shell.words import Words

DECLARERS = ("declare", "typeset", "local", "export", "readonly")
_KEYED = re.compile(r"\[(.+?)]=")
_READ_OPTIONS_WITH_VALUES = "adinNptu"


class Assignments(Words):
    def __init__(self, variables: Variables, budget: ScriptBudget) -> None:
        super().__init__(variables, budget)
        self.notes: list[str] = []
        self.names_of_unknowns: dict[str, str] = {}  # after `TP=$3`, "$3" is called TP
        self._hidden: list[dict[str, Value | None]] = []  # for each running function, what its locals hide
        self._input: Text | None = None  # what the command can read, if that is known

    def assign(self, word: Text, target: re.Match[str]) -> None:
        """`target` is the word's match of ASSIGNMENT."""
        name = target["name"]
        written = word[target.end() :]
        if written.chars.startswith("(") and written.chars.endswith(")"):
            self._assign_array(name, written[1:-1], adds=bool(target["adds"]))
            return
        index = self.text(word[slice(*target.span("index"))]).chars if target["index"] else None
        value = self.text(written)
        if target["adds"] and name in self.variables.values:
            old = Text.joined(self._elements(name, index) or [])
            value = old + Text("+") + value if name in self.variables.integers else old + value
        if name in self.variables.integers:
            value = Text(self.calculate(value.chars))
        if (cause := origin(value.chars)) and not known_part(value.chars):
            self.names_of_unknowns.setdefault(cause, name)
        self.set_element(name, index, self.budget.spend_on(value))

    def _assign_array(self, name: str, inside: Text, adds: bool) -> None:
        old = self.variables.array(name)
        elements = dict(old.elements) if adds else {}
        following = old.end() if adds else 0
        for word in listed_words(inside):
            if keyed := _KEYED.match(bare(word.chars)):
                key = self.key(old, self.text(word[slice(*keyed.span(1))]).chars)
                if key is not None:
                    elements[key] = self.text(word[keyed.end() :])
                    following = 0 if old.associative else int(key) + 1
                continue
            for element in self.arguments([word]):
                elements[str(following)] = element
                following += 1
        self.budget.spend_on(Text.joined(elements.values()))
        self.variables.set(name, Array(elements, old.associative))

    def declare(self, builtin: str, words: list[Text]) -> None:
        """`export`, `local` and the like. Their `name=value` words are not split."""
        options = "x" if builtin == "export" else ""
        for word in words:
            if word.chars.startswith("-"):
                options += word.chars
            elif "f" in options:  # functions are passed on anyway
                continue
            elif target := ASSIGNMENT.match(word.chars):
                self._prepare(builtin, options, target["name"])
                self.assign(word, target)
            else:
                for argument in self.arguments([word]):
                    self._declare_expanded(builtin, options, argument)

    def _declare_expanded(self, builtin: str, options: str, argument: Text) -> None:
        name, equals, _ = argument.chars.partition("=")
        if not name.isidentifier():
            if equals and (cause := origin(name)):
                self.notes.append(f"the script sets a variable whose name comes from {cause}, which is left out")
            return
        self._prepare(builtin, options, name)
        if equals:
            self.variables.set(name, argument[len(name) + 1 :])
        elif builtin == "local" and "A" not in options:
            self.variables.set(name, UNSET)
        elif builtin != "export":
            self.variables.values.setdefault(name, UNSET)

    def _prepare(self, builtin: str, options: str, name: str) -> None:
        if self._hidden and builtin in ("local", "declare", "typeset") and "g" not in options:
            self._hidden[-1].setdefault(name, self.variables.values.get(name))
        if "A" in options and not self.variables.array(name).associative:
            self.variables.set(name, Array({}, associative=True))
        if "i" in options:
            self.variables.integers.add(name)
        if "x" in options:
            self.variables.exported.add(name)

    def unset(self, names: list[str]) -> None:
        for word in [] if "-f" in names else names:
            name, _, index = word.removesuffix("]").partition("[")
            array = self.variables.array(name)
            if index:
                gone = self.key(array, index)
                kept = {key: value for key, value in array.elements.items() if key != gone}
                self.variables.set(name, Array(kept, array.associative))
            elif name.isidentifier():
                self.variables.set(name, UNSET)
                self.variables.exported.discard(name)
                self.variables.integers.discard(name)

    def read(self, builtin: str, words: list[str]) -> bool | None:
        """`read`, `mapfile` and `readarray`."""
        options, names = _read_options(words, _READ_OPTIONS_WITH_VALUES if builtin == "read" else "dnOsuCc")
        if "a" in options:
            names = [options["a"]]
        if self._input is None or options.keys() - set("radt"):
            for name in names:
                self.variables.set(name, Text(unknown(f"{builtin} {name}")))
            return None
        if builtin != "read":
            lines = as_arguments([Chunk("expanded", self._input)], "\n")
            self.variables.set("".join(names[:1]), _array_of(lines))
            return True
        delimiter = options.get("d", "\n")[:1] or "\0"
        line, found, _ = self._input.chars.partition(delimiter)
        self._assign_fields(self._input[: len(line)], names or ["REPLY"], to_array="a" in options)
        self._input = self._input[len(line) + 1 :]
        return bool(found)

    def _assign_fields(self, line: Text, names: list[str], to_array: bool) -> None:
        separators = self.variables.separators()
        fields = as_arguments([Chunk("expanded", line)], separators)
        if to_array:
            self.variables.set(names[0], _array_of(fields))
            return
        at = 0
        for name, field in zip_longest(names[:-1], fields[: len(names) - 1], fillvalue=None):
            value = field or Text()
            self.variables.set(str(name), value)
            at = min(line.chars.find(value.chars, at) + len(value) + 1, len(line))
        blanks = "".join(sign for sign in separators if sign.isspace())
        rest = line.chars[at:].strip(blanks)  # the last name takes all that is left
        start = line.chars.find(rest, at)
        self.variables.set(names[-1], line[start : start + len(rest)])


def listed_words(text: Text) -> list[Text]:
    """The words of a list that may have comments and several lines, as an array's has."""
    tokens = Lexer(text.chars, commands=False).read_all()
    return [text[token.start : token.end] for token in tokens if token.kind == "word"]


def _array_of(elements: list[Text]) -> Array:
    return Array({str(index): element for index, element in enumerate(elements)})


def _read_options(words: list[str], with_values: str) -> tuple[dict[str, str], list[str]]:
    options = {}
    words = list(words)
    while words and words[0].startswith("-"):
        letters = words.pop(0)[1:]
        for at, letter in enumerate(letters):
            options[letter] = ""
            if letter in with_values:
                options[letter] = letters[at + 1 :] or (words.pop(0) if words else "")
                break
    return options, words
