"""Shell text that may hold unknown parts, and the arithmetic and tests that work on it."""

import ast
import operator
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

# An unknown part travels inside the text, between characters of Unicode's private area, and survives word splitting.
_UNKNOWN = re.compile("\ue000([^\ue000\ue001]*)\ue001")
_SPACE = "\ue002"
MAX_EXPRESSION = 1000
_OPERATORS: dict[type, Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    ast.Pow: lambda a, b: a**b if 0 <= b <= 64 else 2**64,
    ast.LShift: lambda a, b: a << min(b, 64),
    ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_,
    ast.BitOr: operator.or_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def unknown(origin: str) -> str:
    """Text that stands for whatever `origin`, such as `$1`, would give."""
    return "\ue000" + _SPACE.join(shown(origin)[:60].split()) + "\ue001"


def origin(text: str) -> str | None:
    """Where the text's first unknown part comes from."""
    return shown(found[0]) if (found := _UNKNOWN.search(text)) else None


def shown(text: str) -> str:
    return _UNKNOWN.sub(r"\1", text).replace(_SPACE, " ")


def known_part(text: str) -> str:
    return _UNKNOWN.sub("", text)


class _Undecided(Exception):
    pass


def calculate(text: str, lookup: Callable[[str], str]) -> str:
    """The result of `$((text))`. It is unknown where the shell would fail, or overflow 64 bits."""
    names = [64]  # a variable may name another

    def evaluate(text: str) -> int:
        if cause := origin(text):
            raise _Undecided(cause)
        if len(text) > MAX_EXPRESSION:
            raise ValueError
        text = re.sub(r"\b0+(\d+)\b", r"0o\1", " ".join(text.replace('"', "").split()))
        text = re.sub(r"\b10#(?:0o)?0*(\d)", r"\1", text).replace("&&", " and ").replace("||", " or ")
        text = re.sub(r"!(?!=)", "~", text)  # Python's `not` binds too loosely
        text = re.sub(r"^([^?]+)\?([^:]+):(.+)$", r"(\2) if (\1) else (\3)", text)
        return value(ast.parse(text or "0", mode="eval").body)

    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(result)):
                pass
            case ast.Name(name) if names[0]:
                names[0] -= 1
                result = evaluate(lookup(name))
            case ast.BinOp(left, sign, right) | ast.Compare(left, [sign], [right]) if type(sign) in _OPERATORS:
                result = _OPERATORS[type(sign)](value(left), value(right))
            case ast.UnaryOp(prefix, operand):
                result = value(operand)
                result = (
                    -result
                    if isinstance(prefix, ast.USub)
                    else not result
                    if isinstance(prefix, ast.Invert)
                    else result
                )
            case ast.BoolOp(joint, parts):
                result = (all if isinstance(joint, ast.And) else any)(map(value, parts))
            case ast.IfExp(condition, then, otherwise):
                result = value(then if value(condition) else otherwise)
            case _:
                raise ValueError
        if abs(result) >= 2**63:
            raise ValueError
        return int(result)

    try:
        return str(evaluate(text))
    except _Undecided as cause:
        return unknown(str(cause))
    except (SyntaxError, ValueError, ZeroDivisionError, RecursionError, MemoryError):
        return unknown(f"$(({text.strip()[:60]}))")


def matches(text: str, pattern: str) -> bool | None:
    if pattern == "*":
        return True
    return None if origin(text + pattern) or len(pattern) > MAX_EXPRESSION else fnmatchcase(text, pattern)


def holds(words: list[str], lookup: Callable[[str], str]) -> bool | None:
    """The verdict of `[ words ]`. None: only running it would tell."""
    for joints, decisive in ((("-o", "||"), True), (("-a", "&&"), False)):
        depth = 0
        for at, word in enumerate(words):
            depth += (word == "(") - (word == ")")
            if word in joints and at and not depth:
                sides = holds(words[:at], lookup), holds(words[at + 1 :], lookup)
                return decisive if decisive in sides else None if None in sides else not decisive
    match words:
        case ["!", *rest] if rest:
            return None if (verdict := holds(rest, lookup)) is None else not verdict
        case ["(", *inner, ")"]:
            return holds(inner, lookup)
        case ["-z", text]:
            return holds(["!", "-n", text], lookup)
        case ["-n", text] | [text]:
            return True if known_part(text) else None if text else False
        case [left, "=" | "==" | "!=" as sign, right]:
            return None if (same := matches(left, right)) is None else same == (sign != "!=")
        case [left, "=~", right] if not origin(left + right) and re.fullmatch(r"[\w -]*", right):
            return right in left
        case [left, sign, right] if sign in _COMPARISONS:
            return {"1": True, "0": False}.get(calculate(f"({left or 0}){_COMPARISONS[sign]}({right or 0})", lookup))
    return None if words else False
