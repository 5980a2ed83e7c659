"""Opens an Optuna study in memory, in a journal file or in a database."""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from simulator.errors import InputError

STALE_LOCK_S = 5  # a journal's lock that is this old belongs to a killed process
SLOWEST_SET_UP_S = 30
SQLITE = "sqlite:///"
JOURNAL_START = b'{"op_code"'


class _Quiet:
    """Optuna's verbosity is the whole process's. The first thread to enter lowers it, and the last restores it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._inside = 0
        self._level = optuna.logging.INFO

    def __enter__(self) -> None:
        with self._lock:
            if not self._inside:
                self._level = optuna.logging.get_verbosity()
                optuna.logging.set_verbosity(optuna.logging.ERROR)
            self._inside += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._inside -= 1
            if not self._inside:
                optuna.logging.set_verbosity(self._level)


_QUIET = _Quiet()


def quiet() -> AbstractContextManager[None]:
    """Without Optuna's line for each study and trial."""
    return _QUIET


class _NamedJournal(JournalFileBackend):
    """A write that fails, as on a full disk, does not say to which file."""

    def __init__(self, path: str, lock: JournalFileOpenLock) -> None:
        super().__init__(path, lock_obj=lock)
        self._path = path

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        try:
            super().append_logs(logs)
        except OSError as error:
            raise InputError(f"cannot write the study to {self._path}: {error.strerror or error}") from error


@contextmanager
def opening(storage: str | None) -> Iterator[None]:
    """Lets one process at a time set up an SQLite file. Optuna's own set-up fails if two do it at once."""
    path = (storage or "").removeprefix(SQLITE).partition("?")[0]
    if not (storage and storage.startswith(SQLITE) and os.access(Path(path).parent, os.W_OK)):
        yield
        return
    lock = JournalFileOpenLock(path, grace_period=SLOWEST_SET_UP_S)
    lock.acquire()
    try:
        yield
    finally:
        lock.release()


def open_study(storage: str | None, name: str, sampler: optuna.samplers.BaseSampler) -> optuna.Study:
    """The study of this name, which is created if it is not there. Without a storage it is in memory."""
    try:
        opened = open_storage(storage) if storage else None
        return optuna.create_study(storage=opened, sampler=sampler, study_name=name, load_if_exists=True)
    except InputError:
        raise
    except Exception as error:  # each storage has errors of its own
        raise InputError(f"cannot open the storage {storage}: {str(error).splitlines()[0]}") from error


def open_storage(given: str) -> str | optuna.storages.BaseStorage:
    """A database's URL as it is, or a journal file."""
    if "://" in given:
        return given
    lock = JournalFileOpenLock(given, grace_period=STALE_LOCK_S)
    if (path := Path(given)).is_file():
        lock.acquire()
        try:
            _mend_journal(path)
        finally:
            lock.release()
    return optuna.storages.JournalStorage(_NamedJournal(given, lock))


def _mend_journal(path: Path) -> None:
    """Optuna would append to any file that it is given, and to a line that a kill left unfinished."""
    with path.open("r+b") as file:
        if not JOURNAL_START.startswith(file.read(len(JOURNAL_START))):
            raise InputError(f"{path} exists and is no Optuna journal; for SQLite write sqlite:///{path}")
        file.seek(0)
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
