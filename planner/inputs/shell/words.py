"""The shell's variables, and how its words expand. Nothing is read from the real environment."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from tree_sitter import Node

from planner.inputs.shell.values import MAX_EXPRESSION, calculate, matches, origin, unknown
from simulator.errors import InputError

MAX_STEPS = 500_000
MAX_VALUE_LENGTH = 2**17
_EXPANSIONS = ("simple_expansion", "expansion", "command_substitution", "arithmetic_expansion")
_BREAK = "\ue003"  # between the words that one expansion yields
Value = str | dict[str, str]  # arrays of both kinds are keyed by text


def text_of(node: Node | None) -> str:
    return (node.text or b"").decode(errors="replace") if node else ""


@dataclass
class Budget:
    """The work left for a whole script, over all its branches."""

    steps: int = MAX_STEPS

    def spend(self, steps: int, text: str = "") -> None:
        self.steps -= steps + len(text) // 64
        if len(text) > MAX_VALUE_LENGTH:
            raise InputError(f"a value grows past the limit of {MAX_VALUE_LENGTH:,} characters")
        if self.steps < 0:
            raise InputError(f"following the script takes more than the limit of {MAX_STEPS:,} steps")


class Words(ABC):
    def __init__(self, variables: dict[str, Value], budget: Budget) -> None:
        self.variables = variables
        self.budget = budget
        self.arguments: list[str] | None = None  # None: the script's own, which are unknown
        self.defaults: dict[str, str] = {}  # outside values that were taken at the script's default

    @abstractmethod
    def output(self, substitution: Node) -> str:
        """What `$(...)` gives."""

    def elements(self, name: str) -> list[str] | None:
        if name in ("@", "*"):
            return self.arguments
        if name.isdecimal() and len(name) < 4:
            return None if self.arguments is None or name == "0" else self.arguments[int(name) - 1 : int(name)]
        if name == "#":
            return None if self.arguments is None else [str(len(self.arguments))]
        value = self.variables.get(name)
        return None if value is None else [value] if isinstance(value, str) else list(value.values())

    def lookup(self, name: str) -> str:
        return unknown(f"${name}") if (found := self.elements(name)) is None else "".join(found[:1])

    def key(self, name: str, index: str) -> str:
        """An array's index: text for an associative one, and otherwise arithmetic."""
        return index if f"-A {name}" in self.variables else calculate(index, self.lookup)

    def words(self, nodes: Sequence[Node]) -> list[str]:
        """The arguments that these nodes become."""
        found = []
        for node in nodes:
            if node.type != "comment":
                parts = self._expand(node, split=True).split(_BREAK)
                quoted = text_of(node)[:1] in ("'", '"') and "@" not in text_of(node)
                found += [part for part in parts if part or quoted]
        self.budget.spend(len(found) // 4)
        return found

    def text(self, node: Node | None) -> str:
        """A node's value where the shell does not split words, as in an assignment."""
        return self._expand(node, split=False).replace(_BREAK, " ") if node else ""

    def _expand(self, node: Node, split: bool) -> str:
        match node.type:
            case "raw_string":
                text = text_of(node)[1:-1]
            case "ansi_c_string":
                text = text_of(node)[2:-1].replace("\\n", "\n").replace("\\t", "\t")
            case "string":
                text = self.interpolate(node, 1, 1)
            case "concatenation" | "command_name":
                text = ""
                for child in node.children:
                    self.budget.spend(0, text := text + self._expand(child, split))
            case "brace_expression" if ends := re.fullmatch(r"\{(\d{1,3})\.\.(\d{1,3})}", text_of(node)):
                text = _BREAK.join(map(str, range(int(ends[1]), int(ends[2]) + 1)))
            case kind if kind in _EXPANSIONS:
                text = self._substitute(node)
                text = re.sub(r"[ \t\n]+", _BREAK, text) if split else text
            case _:
                text = re.sub(r"\\(.)", lambda escape: escape[1].strip("\n"), text_of(node), flags=re.S)
        self.budget.spend(1, text)
        return text

    def interpolate(self, node: Node, head: int = 0, tail: int = 0) -> str:
        """A node's text as if in double quotes, less `head` and `tail` bytes."""
        source, at, text = node.text or b"", head, ""

        def literal(end: int) -> str:
            return re.sub(
                r'\\([$`"\\\n])', lambda escape: escape[1].strip("\n"), source[at:end].decode(errors="replace")
            )

        for inner in _expansions(node):
            # The grammar may count the space ahead of an expansion as a part of it.
            start = inner.end_byte - len((inner.text or b"").lstrip()) - node.start_byte
            self.budget.spend(1, text := text + literal(start) + self._substitute(inner))
            at = inner.end_byte - node.start_byte
        return text + literal(len(source) - tail)

    def _substitute(self, node: Node) -> str:
        written = text_of(node).strip()
        if node.type == "arithmetic_expansion":
            inside = re.sub(r"(?s)^\s*\$(?:\(\((.*)\)\)|\[(.*)])$", r"\1\2", self.interpolate(node))
            return self.calculate(inside)
        if node.type == "command_substitution":
            return self.output(node)
        if node.type == "simple_expansion":
            name = written[1:]
            if name[:1].isdecimal():  # `$12` is `${1}2`
                return self.lookup(name[0]) + name[1:]
            return self._parameter(name, None, written)
        return self._braces(node, written)

    def calculate(self, expression: str) -> str:
        """Arithmetic, which may assign."""
        self.budget.spend(10 + min(len(expression), MAX_EXPRESSION) // 4)
        step = re.fullmatch(r"\s*(\w+)\s*(?:([-+])\2|([-+*/]?)=(?!=)(.+))\s*", expression[:MAX_EXPRESSION], re.S)
        if not step:
            return calculate(expression, self._operand)
        name, count, sign, amount = step.groups()
        formula = f"{name}{count}1" if count else f"{name}{sign}({amount})" if sign else amount
        self.variables[name] = result = calculate(formula, self._operand)
        return result

    def _operand(self, name: str) -> str:
        value = self.lookup(name)
        self.budget.spend(3 + min(len(value), MAX_EXPRESSION) // 4)
        return value

    def _parameter(self, name: str, index: str | None, written: str) -> str:
        found, value = self.elements(name), self.variables.get(name)
        if found is None:
            return unknown(written)
        if "@" in (name, index) or "*" in (name, index):
            return (_BREAK if "@" in (name, index) else " ").join(found)
        if index is None or not isinstance(value, dict):
            return "".join(found[:1])
        key = self.key(name, index)
        return key if origin(key) else "".join(found[-1:]) if key == "-1" else value.get(key, "")

    def _braces(self, node: Node, written: str) -> str:
        """`${name}`, with any operator."""
        parts = node.children[1:-1]
        if length := len(parts) == 2 and parts[0].type == "#":
            parts = parts[1:]
        if not parts or not parts[0].is_named:
            return unknown(written)
        name, index = text_of(parts[0]), None
        if parts[0].type == "subscript":
            name, index = name.partition("[")[0], self.text(parts[0].child_by_field_name("index"))
        found, value = self.elements(name), self._parameter(name, index, f"${name}")
        sign, rest = text_of(parts[1]) if len(parts) > 1 else "", parts[2:]
        empty = not found or (not value and sign.startswith(":"))
        if sign.lstrip(":") in ("-", "=") and empty:
            value = "".join(map(self.text, rest))
            if found is None:
                self.defaults.setdefault(name, value)
            if "=" in sign:
                self.variables[name] = value
            return value
        if sign.lstrip(":") == "+":
            return unknown(f"${name}") if found is None else "" if empty else " ".join(map(self.text, rest))
        if length and found is not None and (index in ("@", "*") or not origin(value)):
            return str(len(found) if index in ("@", "*") else len(value))
        if sign.lstrip(":") in ("-", "=", "?") or not (sign or length):
            return value
        if sign == ":" and found is not None and index == "@":
            ends = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", "".join(map(self.text, rest)))
            return _BREAK.join(found[int(ends[1]) :][: int(ends[2]) if ends[2] else None]) if ends else unknown(written)
        if cause := origin(value):
            return unknown(cause)
        self.budget.spend(len(value))
        edited = self._edit(value, sign, rest) if len(value) <= MAX_EXPRESSION else None
        return unknown(written) if edited is None else edited

    def _edit(self, value: str, sign: str, rest: list[Node]) -> str | None:
        operands = [""]
        for part in rest:
            if part.is_named:
                operands[-1] += self.interpolate(part) if part.type == "regex" else self.text(part)
            else:
                operands.append("")
        first, second = [*operands, ""][:2]
        if origin(first + second) or "$" in first:
            return None
        if sign in (",,", "^^"):
            return value.lower() if sign == ",," else value.upper()
        if sign in ("/", "//") and first and not set(first) & set("*?[#%\\") and len(second) <= MAX_EXPRESSION:
            return value.replace(first, second, 1 if sign == "/" else -1)
        if sign in ("#", "##", "%", "%%"):
            cuts = range(len(value) + 1)[:: 1 if sign in ("#", "%%") else -1]
            pairs = ((value[:cut], value[cut:])[:: 1 if "#" in sign else -1] for cut in cuts)
            return next((kept for dropped, kept in pairs if matches(dropped, first)), value)
        if sign == ":" and re.fullmatch(r"\d{1,9} \d{0,9}", f"{first} {second}") and _BREAK not in value:
            return value[int(first) :][: int(second) if second else None]
        return None


def _expansions(node: Node) -> Iterator[Node]:
    for child in node.children:
        if child.type in _EXPANSIONS:
            yield child
        else:
            yield from _expansions(child)
