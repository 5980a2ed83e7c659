"""Opens an Optuna study in memory, in a journal file or in a database."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import optuna
from optuna.storages.journal import JournalFileBackend, JournalFileOpenLock

from simulator.errors import InputError

STALE_LOCK_S = 5  # a journal's lock that is this old belongs to a killed process
JOURNAL_START = b'{"op_code"'


@contextmanager
def quiet() -> Iterator[None]:
    """Without Optuna's line for each study and trial."""
    level = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(level)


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
    return optuna.storages.JournalStorage(JournalFileBackend(given, lock_obj=lock))


def _mend_journal(path: Path) -> None:
    """Optuna would append to any file that it is given, and to a line that a kill left unfinished."""
    with path.open("r+b") as file:
        if not JOURNAL_START.startswith(file.read(len(JOURNAL_START))):
            raise InputError(f"{path} exists and is no Optuna journal; for SQLite write sqlite:///{path}")
        file.seek(0)
        file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
