"""Arithmetic that the formulas share."""

from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import numpy as np
    from numpy.typing import NDArray

# The estimate gives a formula one number. The search's bounds give it an array, with an entry for each layout.
Amount = TypeVar("Amount", float, "NDArray[np.float64]")

_SCALARS = (float, int)


def ceil_div(numerator: int, denominator: int) -> int:
    return -(-numerator // denominator)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def larger(left: Amount, right: Amount) -> Amount:
    """The maximum of two numbers, or of two arrays entry by entry."""
    if isinstance(left, _SCALARS) and isinstance(right, _SCALARS):
        return left if left >= right else right
    import numpy  # only a search has arrays, and importing this takes longer than an estimate

    result: Any = numpy.maximum(left, right)
    return result  # type: ignore[no-any-return]
