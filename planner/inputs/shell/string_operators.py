"""What `${name#pattern}`, `${name/old/new}`, `${name:2:3}` and `${name^^}` do to a known value."""

from planner.inputs.shell.conditions import matches
from planner.inputs.shell.text import Text

MAX_WILDCARD_SUBJECT = 200  # replacing a pattern tries every stretch of the value


def trimmed(value: Text, sign: str, pattern: str) -> Text | None:
    """`#` drops the shortest start that matches and `%` the shortest end. Doubled, they drop the longest."""
    lengths = range(len(value) + 1)
    for length in reversed(lengths) if len(sign) == 2 else lengths:
        cut = length if "#" in sign else len(value) - length
        verdict = matches(value.chars[:cut] if "#" in sign else value.chars[cut:], pattern)
        if verdict is None:
            return None
        if verdict:
            return value[cut:] if "#" in sign else value[:cut]
    return value


def replaced(value: Text, sign: str, pattern: str, new: Text) -> Text | None:
    """`/` replaces the first match and `//` all. `/#` replaces one at the start, and `/%` one at the end."""
    if sign in ("/#", "/%"):
        if not matches(value.chars, f"{pattern}*" if sign == "/#" else f"*{pattern}"):
            return value
        if (rest := trimmed(value, sign[1] * 2, pattern)) is None:
            return None
        return new + rest if sign == "/#" else rest + new
    has_wildcards = bool(set(pattern) & set("*?["))
    if matches("", pattern) is None or (has_wildcards and len(value) > MAX_WILDCARD_SUBJECT):
        return None
    kept = []
    start = 0
    at = 0
    while pattern and at < len(value):
        ends = range(len(value), at, -1) if has_wildcards else [at + len(pattern)]
        end = next((end for end in ends if matches(value.chars[at:end], pattern)), None)
        if end is None:
            at += 1
            continue
        kept += [value[start:at], new]
        start = at = end
        if sign == "/":
            break
    return Text.joined([*kept, value[start:]])


def stretch(size: int, offset: int, length: int | None) -> slice:
    """The part that `${name:offset:length}` takes. A negative number counts from the end."""
    start = offset + size if offset < 0 else offset
    if start < 0:
        return slice(0, 0)
    if length is None:
        return slice(start, size)
    return slice(start, max(size + length, 0) if length < 0 else start + length)


def recased(value: Text, sign: str) -> Text:
    """`^` raises the first letter and `,` lowers it. Doubled, they change all."""
    count = len(value) if len(sign) == 2 else 1
    changed = value.chars[:count].upper() if "^" in sign else value.chars[:count].lower()
    return Text(changed + value.chars[count:])
