"""What a few harmless programs print. Each returns None where that is not known."""

import posixpath
import re
from collections.abc import Callable

from planner.inputs.shell.budget import MAX_ROUNDS
from planner.inputs.shell.text import Text
from planner.inputs.shell.values import origin, unknown

_ESCAPES = {"n": "\n", "t": "\t", "r": "\r", "e": "\033", "033": "\033", "\\": "\\"}
_DIRECTIVE = re.compile(r"%(?P<layout>[-+ 0]?\d{0,3}(?:\.\d{1,2})?)(?P<kind>.?)", re.S | re.ASCII)
_WHOLE_NUMBER = re.compile(r"-?(0|[1-9]\d{0,17})")


def unescaped(text: Text, quotes: bool = False) -> Text:
    """With `\\n` and the like replaced, as in `$'...'`, `echo -e` and `printf`."""
    meanings = _ESCAPES | {"'": "'", '"': '"'} if quotes else _ESCAPES
    kept = []
    start = 0
    for escape in re.finditer(r"\\(033|.)", text.chars):
        if escape[1] in meanings:
            kept += [text[start : escape.start()], text[escape.start() : escape.end()].meaning(meanings[escape[1]])]
            start = escape.end()
    return Text.joined([*kept, text[start:]])


def echo(arguments: list[Text]) -> Text | None:
    options = ""
    while arguments and re.fullmatch(r"-[neE]+", arguments[0].chars):
        options += arguments[0].chars
        arguments = arguments[1:]
    line = Text.joined(arguments, " ")
    if "e" in options:
        line = unescaped(line)
    return line if "n" in options else line + Text("\n")


def printf(arguments: list[Text]) -> Text | None:
    if arguments and arguments[0].chars == "--":
        arguments = arguments[1:]
    if not arguments or len(arguments) > MAX_ROUNDS:
        return None
    template, *values = arguments
    printed = []
    while True:  # the template is used again while values are left
        count_before = len(values)
        start = 0
        for directive in _DIRECTIVE.finditer(template.chars):
            printed.append(unescaped(template[start : directive.start()], quotes=True))
            start = directive.end()
            if directive[0] == "%%":
                printed.append(Text("%"))
            elif (field := _formatted(values.pop(0) if values else Text(), directive)) is not None:
                printed.append(field)
            else:
                return None
        printed.append(unescaped(template[start:], quotes=True))
        if len(values) in (0, count_before):
            return Text.joined(printed)


def _formatted(value: Text, directive: re.Match[str]) -> Text | None:
    layout = directive["layout"]
    is_text = directive["kind"] == "s"
    if not is_text and directive["kind"] not in ("d", "i"):
        return None
    if is_text and layout == ".0":  # the idiom for repeating a template
        return Text()
    if cause := origin(value.chars):
        return Text(unknown(cause)) if layout else value
    if is_text:
        return Text(directive[0] % value.chars) if layout else value
    if not _WHOLE_NUMBER.fullmatch(value.chars or "0"):
        return None
    return value if value and not layout else Text(directive[0] % int(value.chars or "0"))


def seq(arguments: list[Text]) -> Text | None:
    words = [argument.chars for argument in arguments]
    separator = "\n"
    if words[:1] == ["-s"] and len(words) > 1:
        _, separator, *words = words
    elif words and words[0].startswith("-s"):
        separator = words.pop(0).removeprefix("-s")
    if not all(map(_WHOLE_NUMBER.fullmatch, words)):
        return None
    match [int(word) for word in words]:
        case [last]:
            numbers = range(1, last + 1)
        case [first, last]:
            numbers = range(first, last + 1)
        case [first, step, last] if step:
            numbers = range(first, last + (1 if step > 0 else -1), step)
        case _:
            return None
    if len(numbers) > MAX_ROUNDS:
        return None
    return Text(separator.join(map(str, numbers)) + "\n") if numbers else Text()


def _of_path(part: Callable[[str], str]) -> Callable[[list[Text]], Text | None]:
    def program(arguments: list[Text]) -> Text | None:
        if len(arguments) != 1 or origin(arguments[0].chars) or not arguments[0].chars.strip("/"):
            return None
        return Text((part(arguments[0].chars.rstrip("/")) or ".") + "\n")

    return program


def _lines(text: Text) -> list[Text]:
    return [text[line.start() : line.end() - 1] for line in re.finditer(r".*\n", text.chars.removesuffix("\n") + "\n")]


def cut(words: list[str], given: Text) -> Text | None:
    """One field of each line, or all from one on: `cut -d= -f1`, `cut -d, -f2-`."""
    options = "".join(words)
    delimiter = re.search(r"-d(.)", options)
    field = re.search(r"-f([1-9][0-9]?)(-(?![d0-9]))?", options)
    if not delimiter or not field or len(options) != len(delimiter[0] + field[0]):
        return None
    printed = []
    for line in _lines(given):
        starts = [0, *(found.end() for found in re.finditer(re.escape(delimiter[1]), line.chars)), len(line) + 1]
        index = min(int(field[1]), len(starts)) - 1
        if delimiter[1] not in line.chars:
            printed.append(line)
        elif field[2] or index == len(starts) - 1:
            printed.append(line[starts[index] :])
        else:
            printed.append(line[starts[index] : starts[index + 1] - 1])
    return Text.joined(printed, "\n") + Text("\n")


def tr(words: list[str], given: Text) -> Text | None:
    """Only for one character, and for the case of letters."""
    match [word.replace("\\n", "\n") for word in words]:
        case ["[:upper:]", "[:lower:]"] | ["A-Z", "a-z"] if given.chars.isascii():
            return Text(given.chars.lower())
        case ["[:lower:]", "[:upper:]"] | ["a-z", "A-Z"] if given.chars.isascii():
            return Text(given.chars.upper())
        case ["-d", old] if len(old) == 1:
            return Text(given.chars.replace(old, ""))
        case [old, new] if len(old) == len(new) == 1:
            return Text(given.chars.replace(old, new))
    return None


def wc(words: list[str], given: Text) -> Text | None:
    counts = {"-l": given.chars.count("\n"), "-w": len(given.chars.split())}
    return Text(f"{counts[words[0]]}\n") if len(words) == 1 and words[0] in counts else None


FILTERS = {"cut": cut, "tr": tr, "wc": wc}  # given their arguments and all of their input, which must be known
PRINTERS = {
    "echo": echo,
    "printf": printf,
    "seq": seq,
    "dirname": _of_path(posixpath.dirname),
    "basename": _of_path(posixpath.basename),
}
