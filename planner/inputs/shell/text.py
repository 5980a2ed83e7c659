"""Text that remembers where it was written, so that a command's word can be traced to the place to edit."""

from collections.abc import Iterable
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

# Past these, a text forgets its origins, so that a loop that doubles a value stays cheap.
MAX_PIECES = 2000
MAX_EXPANSIONS = 24


class Span(NamedTuple):
    """A stretch of a file, in characters."""

    file: Path
    start: int
    end: int


class Piece(NamedTuple):
    """In `TP=8; run --tp $TP`, the last word is written at the `8`, and came through `$TP`."""

    chars: str
    written: Span | None = None  # None for what was computed
    through: tuple[Span, ...] = ()  # the innermost expansion first

    def cut(self, start: int, end: int) -> "Piece":
        if start <= 0 and end >= len(self.chars):
            return self
        start = max(start, 0)
        chars = self.chars[start:end]
        if self.written is None:
            return Piece(chars, None, self.through)
        first = self.written.start + start
        return Piece(chars, Span(self.written.file, first, first + len(chars)), self.through)


class Text:
    __slots__ = ("chars", "pieces")

    def __init__(self, chars: str = "", pieces: tuple[Piece, ...] = ()) -> None:
        self.chars = chars
        self.pieces = pieces
        if chars and not 0 < len(pieces) <= MAX_PIECES:
            self.pieces = (Piece(chars),)

    @classmethod
    def of_file(cls, path: Path, chars: str) -> "Text":
        return cls(chars, (Piece(chars, Span(path, 0, len(chars))),))

    @classmethod
    def joined(cls, texts: Iterable["Text"], separator: str = "") -> "Text":
        texts = list(texts)
        if len(texts) == 1:
            return texts[0]
        pieces: list[Piece] = []
        for index, text in enumerate(texts):
            if index and separator:
                pieces.append(Piece(separator))
            pieces += text.pieces
        return cls("".join(piece.chars for piece in pieces), tuple(pieces))

    def __repr__(self) -> str:
        return f"Text({self.chars!r})"

    def __len__(self) -> int:
        return len(self.chars)

    def __add__(self, other: "Text") -> "Text":
        return Text(self.chars + other.chars, self.pieces + other.pieces)

    def __getitem__(self, stretch: slice) -> "Text":
        start, end, _ = stretch.indices(len(self.chars))
        if start >= end:
            return Text()
        if end - start == len(self.chars):
            return self
        pieces = []
        offset = 0
        for piece in self.pieces:
            if offset >= end:
                break
            if offset + len(piece.chars) > start:
                pieces.append(piece.cut(start - offset, end - offset))
            offset += len(piece.chars)
        return Text(self.chars[start:end], tuple(pieces))

    @property
    def span(self) -> Span | None:
        """Where the text stands, if it was written in one go."""
        if len(self.pieces) == 1:
            return self.pieces[0].written
        spans = [piece.written for piece in self.pieces if piece.written]
        if not spans or len(spans) < len(self.pieces):
            return None
        if any(before.file != after.file or before.end != after.start for before, after in pairwise(spans)):
            return None
        return Span(spans[0].file, spans[0].start, spans[-1].end)

    def through(self, expansion: "Text") -> "Text":
        """This text, as the value of an expansion such as `$TP`."""
        if (site := expansion.span) is None:
            return self
        pieces = []
        for piece in self.pieces:
            sites = (*piece.through, site)[:MAX_EXPANSIONS]
            pieces.append(Piece(piece.chars, piece.written, sites))
        return Text(self.chars, tuple(pieces))

    def meaning(self, chars: str) -> "Text":
        """The one character that this escape, such as `\\$`, stands for."""
        if not chars:
            return Text()
        return Text(chars, (Piece(chars, self.span, self.pieces[0].through),))
