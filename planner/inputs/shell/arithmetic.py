"""The shell's arithmetic: C's integer expressions, whose operands may be variables."""

import operator
import re
from collections.abc import Callable
from functools import partial
from typing import Protocol

from planner.inputs.shell.budget import MAX_EXPRESSION
from planner.inputs.shell.values import UNKNOWN_PART, origin, unknown

MAX_NAMES = 64  # a variable's value may name another variable
BITS = 64
_TOKEN = re.compile(
    rf"\s*({UNKNOWN_PART.pattern}|[A-Za-z_]\w*(?:\[[^]]*])?|\d[\w#]*|\+\+|--|\*\*|&&|\|\||[<>]{{2}}=?|[-+*/%&|^<>!=]=?|\S)"
)
_ASSIGNS = re.compile(r"([-+*/%&|^]|<<|>>)?=")


class Store(Protocol):
    """The variables. A name may have an index, as in `sizes[i+1]`."""

    def operand(self, name: str) -> str: ...

    def set_operand(self, name: str, value: str) -> None: ...


def _divide(left: int, right: int) -> int:
    """C rounds towards zero."""
    quotient = abs(left) // abs(right)
    return quotient if (left < 0) == (right < 0) else -quotient


def _power(base: int, exponent: int) -> int:
    if not 0 <= exponent <= BITS:
        raise ValueError
    return int(base**exponent)


# From the loosest binding to the tightest.
_LEVELS: list[dict[str, Callable[[int, int], int]]] = [
    {"||": lambda left, right: bool(left or right)},
    {"&&": lambda left, right: bool(left and right)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda left, right: left << (right % BITS), ">>": lambda left, right: left >> (right % BITS)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda left, right: left - right * _divide(left, right)},
    {"**": _power},
]
_LEVEL_OF = {sign: level for level, signs in enumerate(_LEVELS) for sign in signs}
_UNARY: dict[str, Callable[[int], int]] = {
    "-": operator.neg,
    "+": operator.pos,
    "~": operator.invert,
    "!": operator.not_,
}
Number = int | str  # a text is an unknown part


def calculate(expression: str, store: Store) -> str:
    """The result of `$((expression))`. It is unknown where the shell would fail, or overflow."""
    try:
        return str(_Evaluation(expression, store, [MAX_NAMES]).whole())
    except (ValueError, ZeroDivisionError, RecursionError):
        return unknown(origin(expression) or f"$(({expression.strip()}))")


def _apply(sign: str, left: Number, right: Number) -> Number:
    if isinstance(left, str):
        return left
    if isinstance(right, str):
        return right
    result = int(_LEVELS[_LEVEL_OF[sign]][sign](left, right))
    if abs(result) >= 2 ** (BITS - 1):
        raise ValueError
    return result


def _literal(token: str) -> int:
    base, hash_sign, digits = token.partition("#")
    if hash_sign:
        return int(digits, int(base))
    if token.lower().startswith("0x"):
        return int(token, 16)
    return int(token, 8 if token.startswith("0") else 10)


class _Evaluation:
    """Parses and evaluates in one pass, by precedence climbing."""

    def __init__(self, expression: str, store: Store, names_left: list[int]) -> None:
        if len(expression) > MAX_EXPRESSION:
            raise ValueError
        self.pending = [match[1] for match in _TOKEN.finditer(expression.replace('"', ""))][::-1]
        self.store = store
        self.names_left = names_left
        self.skipping = False  # in the side of `?:`, `&&` or `||` that is not taken

    def whole(self) -> Number:
        value = self._sequence() if self.pending else 0
        if self.pending:
            raise ValueError
        return value

    def _next(self) -> str:
        return self.pending[-1] if self.pending else ""

    def _accept(self, *signs: str) -> str:
        return self.pending.pop() if self._next() in signs else ""

    def _expect(self, sign: str) -> None:
        if not self._accept(sign):
            raise ValueError

    def _sequence(self) -> Number:
        value = self._assignment()
        while self._accept(","):
            value = self._assignment()
        return value

    def _assignment(self) -> Number:
        assigns = _ASSIGNS.fullmatch(self.pending[-2]) if len(self.pending) > 1 else None
        if not assigns or not _is_name(self._next()):
            return self._conditional()
        name = self.pending.pop()
        self.pending.pop()
        value = self._assignment()
        if assigns[1] and not self.skipping:
            value = _apply(assigns[1], self._variable(name), value)
        return self._store(name, value)

    def _conditional(self) -> Number:
        condition = self._binary(0)
        if not self._accept("?"):
            return condition
        first = self._only_if(condition != 0, self._sequence)
        self._expect(":")
        second = self._only_if(condition == 0 or isinstance(condition, str), self._conditional)
        if isinstance(condition, str):
            return condition
        return first if condition else second

    def _only_if(self, taken: bool, evaluate: Callable[[], Number]) -> Number:
        before = self.skipping
        self.skipping = before or not taken
        value = evaluate()
        self.skipping = before
        return value if taken else 0

    def _binary(self, loosest: int) -> Number:
        left = self._unary()
        while (level := _LEVEL_OF.get(self._next(), -1)) >= loosest:
            sign = self.pending.pop()
            settled = (sign == "&&" and left == 0) or (sign == "||" and isinstance(left, int) and left != 0)
            tighter = level if sign == "**" else level + 1
            right = self._only_if(not settled, partial(self._binary, tighter))
            left = 0 if self.skipping else _apply(sign, left, right)
        return left

    def _unary(self) -> Number:
        if step := self._accept("++", "--"):
            if not _is_name(self._next()):
                return self._unary()  # two signs that cancel
            name = self.pending.pop()
            return self._store(name, _apply(step[0], self._variable(name), 1))
        if sign := self._accept(*_UNARY):
            value = self._unary()
            return value if isinstance(value, str) else int(_UNARY[sign](value))
        if self._accept("("):
            value = self._sequence()
            self._expect(")")
            return value
        return self._operand(self.pending.pop() if self.pending else "")

    def _operand(self, token: str) -> Number:
        if origin(token):
            return token
        if _is_name(token):
            value = self._variable(token)
            if step := self._accept("++", "--"):
                self._store(token, _apply(step[0], value, 1))
            return value
        if step := self._accept("++", "--"):  # after a number, as in 3--1, these are two signs
            self.pending += step
        return _literal(token)

    def _variable(self, name: str) -> Number:
        if self.skipping:
            return 0
        self.names_left[0] -= 1
        if self.names_left[0] < 0:
            raise ValueError
        value = self.store.operand(name)
        if cause := origin(value):
            return unknown(cause)
        return _Evaluation(value, self.store, self.names_left).whole()

    def _store(self, name: str, value: Number) -> Number:
        if not self.skipping:
            self.store.set_operand(name, str(value))
        return value


def _is_name(token: str) -> bool:
    return token.partition("[")[0].isidentifier()
