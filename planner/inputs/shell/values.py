"""Shell text with unknown parts: those that only running the script would give.

An unknown part travels inside the text, so that it survives word splitting and `eval`. Its origin, such as `$1`, is
spelt in Unicode's private area, where no character means anything to the shell. `shown` turns it back into words.
"""

import re

MAX_ORIGIN_LENGTH = 60
_OPEN = "\ue000"
_CLOSE = "\ue001"
_FIRST_BYTE = 0xE100
UNKNOWN_PART = re.compile(f"{_OPEN}([\ue100-\ue1ff]*){_CLOSE}")
_FRAGMENT = re.compile(f"[{_OPEN}{_CLOSE}\ue100-\ue1ff]")


def unknown(origin: str) -> str:
    """Text that stands for whatever `origin`, such as `$1`, would give."""
    words = " ".join(shown(origin).split())[:MAX_ORIGIN_LENGTH]
    hidden = "".join(chr(_FIRST_BYTE + byte) for byte in words.encode(errors="replace"))
    return _OPEN + hidden + _CLOSE


def _revealed(part: re.Match[str]) -> str:
    return bytes(ord(letter) - _FIRST_BYTE for letter in part[1]).decode(errors="replace")


def origins(text: str) -> list[str]:
    """Where each of the text's unknown parts comes from."""
    return [_revealed(part) for part in UNKNOWN_PART.finditer(text)]


def origin(text: str) -> str | None:
    """Where the text's first unknown part comes from."""
    part = UNKNOWN_PART.search(text)
    return _revealed(part) if part else None


def shown(text: str) -> str:
    """The text for a message, with each unknown part as its origin."""
    return _FRAGMENT.sub("", UNKNOWN_PART.sub(_revealed, text))


def known_part(text: str) -> str:
    return UNKNOWN_PART.sub("", text)
