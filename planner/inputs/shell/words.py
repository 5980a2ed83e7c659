"""How the shell's words expand."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence

from planner.inputs.shell import string_operators
from planner.inputs.shell.arithmetic import calculate
from planner.inputs.shell.budget import MAX_EXPRESSION, MAX_WORDS, ScriptBudget
from planner.inputs.shell.fields import GAP, Chunk, as_arguments, as_pattern, as_text, brace_expansion
from planner.inputs.shell.lexing import CONTINUATION, bare, end_of_arithmetic, parts
from planner.inputs.shell.programs import unescaped
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import known_part, origin, origins, unknown
from planner.inputs.shell.variables import Array, Variables
from simulator.errors import InputError

# In `${...}`, with all that is quoted or expanded hidden.
_BRACED = re.compile(
    r"(?P<prefix>[#!](?=[\w@*]))?(?P<name>[A-Za-z_]\w*|\d+|[@*#?$!-])(?:\[(?P<index>[^]]*)])?"
    r"(?P<sign>:?[-=+?]|##?|%%?|/[/#%]?|\^\^?|,,?|:|$)"
)
_PLAIN_WORD = re.compile(r"[\w./=:,+-]+")
_ALL = ("@", "*")
_WHOLE_NUMBER = re.compile(r"-?\d+")


class Words(ABC):
    def __init__(self, variables: Variables, budget: ScriptBudget) -> None:
        self.variables = variables
        self.budget = budget
        self.defaults: dict[str, str] = {}  # what the caller may set, and was taken at the script's default
        self.unknowns_used: list[str] = []  # the origin of each unknown value, as it is used
        self.described = False  # whether the user has said what the script is started with

    @abstractmethod
    def output(self, commands: Text, written: str) -> Text:
        """What `$(commands)` gives."""

    def arguments(self, words: Sequence[Text]) -> list[Text]:
        """The arguments that these words become."""
        found = []
        for written in words:
            if _PLAIN_WORD.fullmatch(written.chars):
                found.append(written)
                continue
            for word in brace_expansion(written):
                found += as_arguments(self.expand(word), self.variables.separators())
                if len(found) > MAX_WORDS:
                    raise InputError(f"a command or a list grows past the limit of {MAX_WORDS:,} words")
        self.budget.spend(len(found))
        return found

    def text(self, word: Text, in_quotes: bool = False) -> Text:
        """A word's value where the shell does not split it, as in an assignment."""
        return self.budget.spend_on(as_text(self.expand(word, in_quotes)))

    def pattern(self, word: Text) -> str:
        return as_pattern(self.expand(word))

    def expand(self, word: Text, in_quotes: bool = False, escapable: str = '$`"\\') -> list[Chunk]:
        """In quotes, a backslash escapes only `escapable`."""
        chunks: list[Chunk] = []
        self.budget.spend_on(word)
        for stretch, special in parts(word.chars, in_quotes):
            part = word[stretch]
            if not special:
                chunks.append(Chunk("quoted" if in_quotes else "literal", part))
            elif part.chars == CONTINUATION:
                continue
            elif part.chars[0] == "\\":
                escapes = not in_quotes or part.chars[1:] in escapable
                chunks.append(Chunk("quoted", part.meaning(part.chars[-1]) if escapes else part))
            elif part.chars[0] == "'":
                chunks.append(Chunk("quoted", part[1:-1]))
            elif part.chars.startswith("$'"):
                chunks.append(Chunk("quoted", unescaped(part[2:-1], quotes=True).through(part)))
            elif part.chars.startswith(('"', '$"')):
                inside = part[part.chars.index('"') + 1 : -1]
                chunks += self.expand(inside, in_quotes=True) if inside else [Chunk("quoted", inside)]
            else:
                chunks += self._substituted(part, in_quotes)
        return chunks

    def _substituted(self, expansion: Text, in_quotes: bool) -> list[Chunk]:
        written = expansion.chars
        if written.startswith("${"):
            chunks = self._braced(expansion, in_quotes)
        elif written.startswith("$["):
            chunks = _value(self._arithmetic(expansion[2:-1]), in_quotes)
        elif end_of_arithmetic(written, 1):
            chunks = _value(self._arithmetic(expansion[3:-2]), in_quotes)
        elif written.startswith("$("):
            chunks = _value(self.output(expansion[2:-1], written), in_quotes)
        elif written.startswith("`"):
            chunks = _value(self.output(_without_backquote_escapes(expansion[1:-1]), written), in_quotes)
        elif written[1:] in _ALL and self.variables.arguments is not None:
            chunks = self._each(self.variables.arguments, written[1:], in_quotes)
        else:
            chunks = _value(self.variables.text(written[1:]), in_quotes)
        for chunk in chunks:
            self.unknowns_used += origins(chunk.text.chars)
        return [Chunk(chunk.kind, self.budget.spend_on(chunk.text.through(expansion))) for chunk in chunks]

    def _each(self, elements: list[Text], index: str, in_quotes: bool) -> list[Chunk]:
        """All of an array. `"${a[*]}"` is one word, and every other form has a word for each element."""
        if in_quotes and index == "*":
            return _value(Text.joined(elements, self.variables.separators()[:1]), in_quotes)
        return [chunk for element in elements for chunk in (GAP, *_value(element, in_quotes))][1:]

    # Arithmetic.

    def _arithmetic(self, expression: Text) -> Text:
        return Text(self.calculate(self.text(expression, in_quotes=True).chars))

    def calculate(self, expression: str) -> str:
        self.budget.spend(2 + min(len(expression), MAX_EXPRESSION) // 4)
        result = calculate(expression, self)
        self.unknowns_used += origins(result)
        return result

    def operand(self, name: str) -> str:
        name, _, index = name.removesuffix("]").partition("[")
        elements = self._elements(name, index or None)
        value = self.variables.unknown(name) if elements is None else Text.joined(elements)
        self.budget.spend(2 + min(len(value), MAX_EXPRESSION) // 4)
        return value.chars

    def set_operand(self, name: str, value: str) -> None:
        name, _, index = name.removesuffix("]").partition("[")
        self.set_element(name, index or None, Text(value))

    # Variables.

    def key(self, array: Array, index: str) -> str | None:
        """An array's key: a text for an associative one, and otherwise arithmetic. None if it is unknown."""
        key = index if array.associative else self.calculate(index)
        if origin(key):
            return None
        return str(array.end() + int(key)) if key.startswith("-") and not array.associative else key

    def set_element(self, name: str, index: str | None, value: Text) -> None:
        array = self.variables.array(name)
        if index is None and not (array.associative or array.elements.keys() - {"0"}):
            self.variables.set(name, value)
        elif (key := self.key(array, index or "0")) is not None:
            self.budget.spend(len(array.elements) // 16)
            self.variables.set(name, Array({**array.elements, key: value}, array.associative))

    def _elements(self, name: str, index: str | None) -> list[Text] | None:
        """What `${name[index]}` selects: nothing if it is unset, and None if that is unknown."""
        if name not in self.variables.values or index in _ALL:
            return self.variables.elements(name)
        array = self.variables.array(name)
        key = "0" if index is None else self.key(array, index)
        if key is None:
            return [Text(unknown(origin(str(index)) or f"${{{name}[{index}]}}"))]
        return [array.elements[key]] if key in array.elements else []

    def _braced(self, expansion: Text, in_quotes: bool) -> list[Chunk]:
        """`${name}`, with any operator."""
        inside = expansion[2:-1]
        opaque = _value(Text(unknown(expansion.chars)), in_quotes)
        if not (form := _BRACED.match(bare(inside.chars))):
            return opaque
        name = form["name"]
        index = self.text(inside[slice(*form.span("index"))]).chars if form["index"] else None
        if form["prefix"] == "!" and index not in _ALL:  # the variable holds another's name
            name, _, pointed = self.variables.text(name).chars.removesuffix("]").partition("[")
            index = pointed or None
            if not (name.isidentifier() or name.isdecimal()):
                return opaque
        elements = self._elements(name, index)
        spread = name if name in _ALL else index
        operand = inside[form.end() :]
        if form["sign"].lstrip(":") in ("-", "=", "+"):
            chunks = self._alternative(name, elements, form["sign"], operand, in_quotes)
            if chunks is not None:
                return chunks
        if elements is None:
            return _value(self.variables.unknown(name), in_quotes)
        if form["prefix"] == "!" and index in _ALL:
            elements = [Text(key) for key in self.variables.array(name).keys()]  # noqa: SIM118
        elif form["prefix"] == "#":
            return _value(Text(str(len(elements))) if spread in _ALL else _length(Text.joined(elements)), in_quotes)
        elif form["sign"] == ":" and spread in _ALL:
            if name in _ALL:  # the arguments count from 1
                elements = [self.variables.unknown("0"), *elements]
            if (stretch := self._stretch(len(elements), operand)) is None:
                return opaque
            elements = elements[stretch]
        elif form["sign"].lstrip(":") not in ("-", "=", "?") and form["sign"]:
            elements = [self._edited(element, form["sign"], operand, expansion.chars) for element in elements]
        if spread in _ALL:
            return self._each(elements, spread, in_quotes)
        return _value(Text.joined(elements), in_quotes)

    def _alternative(
        self, name: str, elements: list[Text] | None, sign: str, operand: Text, in_quotes: bool
    ) -> list[Chunk] | None:
        """`${name:-default}`, `${name:=default}` and `${name:+other}`. None where the variable's own value is used."""
        is_empty = not elements or (sign.startswith(":") and not any(elements))
        if "+" in sign:
            if elements is None and not self.described:
                return None
            if is_empty:
                return _value(Text(), in_quotes)
            if elements and sign.startswith(":") and not known_part(Text.joined(elements).chars):
                return None
        elif not is_empty:
            return None
        chunks = self._operand_chunks(operand, in_quotes)
        if elements is None:
            self.defaults.setdefault(origin(self.variables.unknown(name).chars) or name, as_text(chunks).chars)
        if "=" in sign:
            self.variables.set(name, as_text(chunks))
            return _value(as_text(chunks), in_quotes)
        return chunks

    def _operand_chunks(self, operand: Text, in_quotes: bool) -> list[Chunk]:
        if not in_quotes:
            return [
                Chunk("expanded", text) if kind == "literal" else Chunk(kind, text)
                for kind, text in self.expand(operand)
            ]
        chunks = [] if operand else [Chunk("quoted", operand)]
        for stretch, _ in parts(operand.chars):  # inside "${a:-...}", only double quotes are quotes
            part = operand[stretch]
            chunks += self.expand(part, in_quotes=not part.chars.startswith('"'))
        return chunks

    def _stretch(self, size: int, operand: Text) -> slice | None:
        offset, colon, length = self.text(operand, in_quotes=True).chars.partition(":")
        numbers = [self.calculate(offset), self.calculate(length)]
        if not all(map(_WHOLE_NUMBER.fullmatch, numbers)):
            return None
        return string_operators.stretch(size, int(numbers[0]), int(numbers[1]) if colon else None)

    def _edited(self, value: Text, sign: str, operand: Text, written: str) -> Text:
        if cause := origin(value.chars):
            return Text(unknown(cause))
        self.budget.spend(len(value))
        edited: Text | None = None
        if sign == ":":
            stretch = self._stretch(len(value), operand)
            edited = None if stretch is None else value[stretch]
        elif sign[0] == "/":
            slash = (bare(operand.chars) + "/").index("/")
            pattern = self.pattern(operand[:slash])
            edited = string_operators.replaced(value, sign, pattern, self.text(operand[slash + 1 :]))
        elif sign[0] in "#%" and len(value) <= MAX_EXPRESSION:
            edited = string_operators.trimmed(value, sign, self.pattern(operand))
        elif sign[0] in "^," and not operand:
            edited = string_operators.recased(value, sign)
        return Text(unknown(written)) if edited is None else edited


def _value(text: Text, in_quotes: bool) -> list[Chunk]:
    return [Chunk("quoted" if in_quotes else "expanded", text)]


def _length(value: Text) -> Text:
    cause = origin(value.chars)
    return Text(unknown(cause) if cause else str(len(value)))


def _without_backquote_escapes(commands: Text) -> Text:
    kept = []
    start = 0
    for escape in re.finditer(r"\\[$`\\]", commands.chars):
        kept.append(commands[start : escape.start()])
        start = escape.start() + 1
    return Text.joined([*kept, commands[start:]])
