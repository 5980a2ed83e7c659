"""Matches the version that a user names to a release that we know."""

from collections.abc import Sequence

from simulator.spec.framework import release_of

_PLACE_VALUES = (10**8, 10**4, 1)  # of the major, minor and patch numbers


def nearest_version(wanted: str, known: Sequence[str]) -> str:
    """`known` starts with the default, which is also the answer to a text with no number, such as "main"."""
    numbers = release_of(wanted)
    if not numbers:
        return known[0]
    same_series = [version for version in known if release_of(version)[:2] == numbers[:2]]
    return min(same_series or known, key=lambda version: abs(_position(release_of(version)) - _position(numbers)))


def names_version(wanted: str, version: str) -> bool:
    """Whether a text means that release. "0.19" means any of its patches."""
    numbers = release_of(wanted)
    if not numbers:
        return wanted == version
    return release_of(version)[: len(numbers)] == numbers


def _position(numbers: tuple[int, ...]) -> int:
    return sum(number * value for number, value in zip(numbers, _PLACE_VALUES, strict=False))
