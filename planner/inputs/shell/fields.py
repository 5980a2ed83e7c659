"""From the expanded parts of a word to the arguments, the value or the pattern that the shell makes of them."""

import glob
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Literal, NamedTuple

from planner.inputs.shell.budget import MAX_ROUNDS
from planner.inputs.shell.lexing import bare
from planner.inputs.shell.text import Text

_BRACES = re.compile(r"\{(?:(?P<first>-?\d{1,9})\.\.(?P<last>-?\d{1,9})|(?P<list>[^{}]*,[^{}]*))}")


class Chunk(NamedTuple):
    """`quoted` and `literal` text stays whole, and `expanded` text is split. A `gap` parts an array's elements."""

    kind: Literal["quoted", "literal", "expanded", "gap"]
    text: Text


GAP = Chunk("gap", Text(" "))


def as_text(chunks: list[Chunk]) -> Text:
    """The value where the shell splits no words, as in an assignment."""
    return Text.joined(chunk.text for chunk in chunks)


def as_pattern(chunks: list[Chunk], escape: Callable[[str], str] = glob.escape) -> str:
    return "".join(escape(chunk.text.chars) if chunk.kind == "quoted" else chunk.text.chars for chunk in chunks)


def as_arguments(chunks: list[Chunk], separators: str) -> list[Text]:
    arguments: list[Text] = []
    current: list[Text] = []  # empty quotes count, as they make an argument

    def finish() -> None:
        if current:
            arguments.append(Text.joined(current))
            current.clear()

    for chunk in chunks:
        if chunk.kind == "gap":
            finish()
        elif chunk.kind != "expanded":
            current.append(chunk.text)
        else:
            for field, separator in _split(chunk.text, separators):
                if field or separator.strip():
                    current.append(field)
                if separator:
                    finish()
    finish()
    return arguments


@lru_cache(maxsize=16)
def _separator(separators: str) -> re.Pattern[str]:
    """Blanks count once however many they are, and other signs each time."""
    blanks = re.escape("".join(sign for sign in separators if sign.isspace()))
    signs = re.escape("".join(sign for sign in separators if not sign.isspace()))
    forms = []
    if signs:
        forms.append(f"[{blanks}]*[{signs}][{blanks}]*" if blanks else f"[{signs}]")
    if blanks:
        forms.append(f"[{blanks}]+")
    return re.compile("|".join(forms) or "(?!)")  # with no separators, nothing matches


def _split(text: Text, separators: str) -> Iterator[tuple[Text, str]]:
    """Each field with the separator after it."""
    start = 0
    for separator in _separator(separators).finditer(text.chars):
        yield text[start : separator.start()], separator[0]
        start = separator.end()
    yield text[start:], ""


def brace_expansion(word: Text) -> Iterator[Text]:
    """The words that `a{1..3}` or `a{b,c}` stands for."""
    braces = _BRACES.search(bare(word.chars)) if "{" in word.chars else None
    choices = _choices(word, braces) if braces else []
    if not braces or not choices:
        yield word
        return
    for choice in choices:
        yield from brace_expansion(word[: braces.start()] + choice + word[braces.end() :])


def _choices(word: Text, braces: re.Match[str]) -> list[Text]:
    if braces["list"] is not None:
        choices = []
        start = braces.start("list")
        for entry in braces["list"].split(","):
            choices.append(word[start : start + len(entry)])
            start += len(entry) + 1
        return choices
    first = int(braces["first"])
    last = int(braces["last"])
    if abs(last - first) > MAX_ROUNDS:
        return []
    step = 1 if first <= last else -1
    width = len(braces["first"]) if braces["first"].startswith("0") else 0
    return [Text(str(number).zfill(width)) for number in range(first, last + step, step)]
