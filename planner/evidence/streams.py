"""Reads logs and traces of any size piece by piece, gzipped or not."""

import gzip
import io
import re
import time
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from simulator.errors import InputError

Progress = Callable[[Path, int, int], None]  # the file, its bytes read so far, and its size
PROGRESS_EVERY_S = 2.0
MAX_LINE = 2**20  # characters; a longer line is read as several
HEAD_BYTES = 2**16
# Some log collectors drop the escape byte, or spell it out, and keep the rest.
_BARE_COLOUR = re.compile(r"\[\d[\d;]*m")  # much faster to rule out, since it starts with one fixed character
_COLOUR = re.compile(rf"(?:\x1b|\^\[|#033)?{_BARE_COLOUR.pattern}")


class _Counted(io.RawIOBase):
    """A file's contents. Damaged compression ends them early, so that what came before is not lost."""

    def __init__(self, path: Path, file: io.BufferedReader, notes: list[str], progress: Progress | None) -> None:
        self._path = path
        self._file = file
        self._notes = notes
        self._progress = progress
        self._size = path.stat().st_size
        self._shown = time.monotonic()
        self._contents: io.BufferedIOBase = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if self._progress and time.monotonic() - self._shown >= PROGRESS_EVERY_S:
            self._progress(self._path, self._file.tell(), self._size)
            self._shown = time.monotonic()
        try:
            return self._contents.readinto1(buffer)
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._notes.append(f"{self._path}: the gzip data is cut off or damaged")
            self._contents = io.BytesIO()
            return 0
        except OSError as error:
            raise InputError(f"{self._path}: {error.strerror}") from None


@contextmanager
def contents(path: Path, notes: list[str], progress: Progress | None = None) -> Iterator[io.BufferedReader]:
    """The file's bytes, decompressed. Damage to the compression is added to `notes`."""
    try:
        if path.exists() and not path.is_file():  # its format is told first, so it must be read twice
            raise InputError(f"{path}: {'a folder' if path.is_dir() else 'a pipe or a device'}, not a file")
        file = path.open("rb")
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    with file:
        yield io.BufferedReader(_Counted(path, file, notes, progress), HEAD_BYTES)


def head(path: Path) -> bytes:
    """Enough of the file to tell its format."""
    with contents(path, []) as stream:
        return stream.read(HEAD_BYTES)


def lines(path: Path, notes: list[str], progress: Progress | None = None) -> Iterator[str]:
    """Each line, without its colours."""
    with contents(path, notes, progress) as stream:
        text = io.TextIOWrapper(stream, encoding="utf-8-sig", errors="replace")
        while line := text.readline(MAX_LINE):
            yield without_colours(line)


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text) if _BARE_COLOUR.search(text) else text
