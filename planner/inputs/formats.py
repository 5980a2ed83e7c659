"""Finds the reader for a file, a folder or a name."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from pkgutil import resolve_name

from planner import catalog
from planner.files import naming
from planner.frameworks.registry import FRAMEWORKS
from planner.inputs import native
from planner.inputs.caller import Caller
from planner.inputs.named_models import preset_called
from planner.inputs.reading import DATA_SUFFIXES, Reading, Source, Unknown
from planner.inputs.refusals import refuse_known_file
from simulator.errors import InputError
from simulator.spec.record import suggest

Reader = Callable[[Source], Reading | None]  # None for a file that is not in its format


def config_readers() -> Iterator[Reader]:
    """Those that are also asked about a config file that a launch script names."""
    for support in FRAMEWORKS:
        yield from map(support.load, support.config_readers)


def _all_readers() -> Iterator[Reader]:
    """Those for plain text come first, as the others refuse what is not YAML, JSON or TOML."""
    for support in FRAMEWORKS:
        yield from map(support.load, support.text_readers)
    yield resolve_name("planner.inputs.huggingface.config:read")
    for support in FRAMEWORKS:
        yield from map(support.load, support.data_readers)
    yield from config_readers()


def first_reading(source: Source, readers: Iterable[Reader]) -> Reading | None:
    """What the first reader that knows the file's format makes of it."""
    if source.suffix in DATA_SUFFIXES:
        refuse_known_file(source.data)
    for reader in readers:
        if reading := reader(source):
            return reading
    return None


def read(name: str | Path, caller: Caller | None = None) -> Reading:
    path = Path(name)
    try:
        is_folder = path.is_dir()
        exists = path.exists()
    except OSError as error:
        raise InputError(f"{name!s:.200}: {error.strerror}") from None
    if not exists:
        return _read_name(str(name))
    if evidence := resolve_name("planner.evidence.as_input:read")(path):  # by name, as it is of a higher layer
        reading: Reading = evidence
        return reading
    path = path / "config.json" if is_folder else path
    source = Source(path, caller)
    with naming(path):
        try:
            if native.is_own(source):
                return native.read(source)
            return first_reading(source, _all_readers()) or native.read(source)
        except Unknown as why:  # a value that the reader cannot go on without
            raise InputError(str(why)) from None
        except RecursionError:
            raise InputError("nested too deeply") from None


def _read_name(name: str) -> Reading:
    if preset := preset_called(name):
        return preset
    if Path(name).suffix.lower() in (".yaml", ".yml", ".json", ".toml", ".sh"):
        raise InputError(f"{name}: no such file")
    from planner.inputs.huggingface import hub

    if hub.is_repo_id(name):
        return hub.read(name)
    raise InputError(f"{name!r} is neither a file nor a preset; {suggest(name, catalog.names('models'))}")
