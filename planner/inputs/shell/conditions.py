"""The shell's tests and patterns. A verdict of None means that only running the script would tell."""

import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase

from planner.inputs.shell.budget import MAX_EXPRESSION
from planner.inputs.shell.values import known_part, origin

Verdict = bool | None
_NUMERIC: dict[str, Callable[[int, int], bool]] = {
    "-eq": operator.eq,
    "-ne": operator.ne,
    "-lt": operator.lt,
    "-le": operator.le,
    "-gt": operator.gt,
    "-ge": operator.ge,
}
_NUMBER = re.compile(r"\s*[-+]?[0-9]{1,18}\s*")
# Regular expressions that mean the same to Python, and that cannot take long: nothing nests or repeats twice.
_SIMPLE_REGEX = re.compile(r"(?:[\w ^$.|()-]|\\\W|\[\^?[\w.-]+])*+[*+?]?(?:[\w ^$.|()-]|\\\W|\[\^?[\w.-]+])*+")
_CLASSES = {"[:digit:]": "0-9", "[:alpha:]": "A-Za-z", "[:alnum:]": "A-Za-z0-9", "[:space:]": " \t\n"}


def negated(verdict: Verdict) -> Verdict:
    return None if verdict is None else not verdict


def matches(text: str, pattern: str) -> Verdict:
    """Whether a text matches a pattern with `*`, `?` and `[...]`."""
    if pattern == "*":
        return True
    if origin(text + pattern) or len(pattern) > MAX_EXPRESSION or re.search(r"[?*+@!]\(", pattern):
        return None
    for name, members in _CLASSES.items():
        pattern = pattern.replace(name, members)
    return fnmatchcase(text, pattern.replace("[^", "[!"))


def holds(words: list[str], calculate: Callable[[str], str] | None = None) -> Verdict:
    """The verdict of `[ words ]`. With `calculate` it is that of `[[ words ]]`, which has patterns and arithmetic."""
    for joints, decisive in ((("-o", "||"), True), (("-a", "&&"), False)):
        if (at := _outer_joint(words, joints)) is not None:
            sides = (holds(words[:at], calculate), holds(words[at + 1 :], calculate))
            if decisive in sides:
                return decisive
            return None if None in sides else not decisive
    match words:
        case [left, "=" | "==" | "!=" as sign, right]:
            same = matches(left, right) if calculate else _equal(left, right)
            return negated(same) if sign == "!=" else same
        case ["!", *rest] if rest:
            return negated(holds(rest, calculate))
        case ["(", *inner, ")"]:
            return holds(inner, calculate)
        case ["-z", text]:
            return negated(_is_filled(text))
        case ["-n", text] | [text]:
            return _is_filled(text)
        case [left, "=~", right]:
            return _has_match(left, right)
        case [left, sign, right] if sign in _NUMERIC:
            if calculate:
                return _compared(calculate(left), sign, calculate(right))
            return _compared(left, sign, right)
        case ["=" | "==" | "!=", _] | []:  # an operand was empty and had no quotes, so the test fails
            return False
        case [sign, _] if sign in _NUMERIC:
            return False
    return None


def _outer_joint(words: list[str], joints: tuple[str, ...]) -> int | None:
    depth = 0
    for at, word in enumerate(words):
        if word == "(":
            depth += 1
        elif word == ")":
            depth -= 1
        elif word in joints and at and not depth:
            return at
    return None


def _is_filled(text: str) -> Verdict:
    if known_part(text):
        return True
    return None if text else False


def _equal(left: str, right: str) -> Verdict:
    return None if origin(left + right) else left == right


def _compared(left: str, sign: str, right: str) -> Verdict:
    if origin(left + right):
        return None
    if not (_NUMBER.fullmatch(left) and _NUMBER.fullmatch(right)):
        return False  # the shell complains, and goes on
    return _NUMERIC[sign](int(left), int(right))


def _has_match(text: str, expression: str) -> Verdict:
    too_long = len(text + expression) > MAX_EXPRESSION
    if origin(text + expression) or too_long or not _SIMPLE_REGEX.fullmatch(expression):
        return None
    if re.search(r"\)[*+]", expression) or expression.count("(") > 1:
        return None
    try:
        return bool(re.search(expression, text))
    except re.error:
        return None
