"""The folder that a command writes several files into."""

from os import PathLike
from pathlib import Path

from simulator.errors import InputError


def make_folder(folder: str | PathLike[str]) -> Path:
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from None
    return Path(folder)
