"""Linear expressions over a solver's variables, as plain dictionaries: building them must cost next to nothing."""

from collections import defaultdict
from collections.abc import Iterable

# A variable's index -> its coefficient. No variable is ever negative.
Linear = dict[int, float]
CONSTANT = -1  # the key of the constant term


def constant(value: float) -> Linear:
    return {CONSTANT: value}


def weighted_sum(terms: Iterable[tuple[float, Linear]]) -> Linear:
    result: Linear = defaultdict(float)
    for weight, expression in terms:
        if weight:
            for variable, coefficient in expression.items():
                result[variable] += weight * coefficient
    return result


def total(expressions: Iterable[Linear]) -> Linear:
    return weighted_sum((1, expression) for expression in expressions)


def plus(left: Linear, right: Linear) -> Linear:
    return weighted_sum([(1, left), (1, right)])


def minus(left: Linear, right: Linear) -> Linear:
    return weighted_sum([(1, left), (-1, right)])


def times(weight: float, expression: Linear) -> Linear:
    return weighted_sum([(weight, expression)])


def is_fixed(integer: Linear) -> bool:
    """Whether `Program.integer` had only one value to offer, and so made no variable."""
    return CONSTANT in integer
