"""Finds the reader for a file, a folder or a name."""

import re
from collections.abc import Iterable
from pathlib import Path
from pkgutil import resolve_name

from planner import catalog
from planner.files import naming
from planner.readers import native
from planner.readers.reading import Reading, Source
from simulator.errors import InputError
from simulator.spec.record import suggest

# Each is `module:function` in this package, and returns None for a file that is not in its format. They are asked in
# order, and imported only then. Those for plain text come first, as the others refuse what is not YAML, JSON or TOML.
TEXT_READERS = ("flags:read_text", "script:read")
DATA_READERS = ("huggingface:read", "mindspeed_mm:read", "flags:read_data", "simumax:read")
# Like the data readers, but also asked about a config file that a launch script names.
CONFIG_READERS = (
    "torchtitan:read",
    "deepspeed:read",
    "mindformers:read",
    "mindformers_pynative:read",
    "mindspeed:read",
    "bridge:read",
    "nemo:read",
)


def first_reading(source: Source, readers: Iterable[str]) -> Reading | None:
    """What the first reader that knows the file's format makes of it."""
    return next(filter(None, (resolve_name(f"{__package__}.{name}")(source) for name in readers)), None)


def read(name: str | Path) -> Reading:
    path = Path(name)
    try:
        is_folder, exists = path.is_dir(), path.exists()
    except OSError as error:
        raise InputError(f"{name!s:.200}: {error.strerror}") from None
    if not exists:
        return _read_name(str(name))
    path = path / "config.json" if is_folder else path
    source = Source(path)
    with naming(path):
        try:
            others = () if native.is_own(source) else (*TEXT_READERS, *DATA_READERS, *CONFIG_READERS)
            return first_reading(source, others) or native.read(source)
        except RecursionError:
            raise InputError("nested too deeply") from None


def _spellings(preset: str) -> str:
    """Any separators, but digits stay apart and gain no point: qwen2-57b and qwen2-5.7b are not qwen2.5-7b."""

    def gap(found: re.Match[str]) -> str:
        between_digits = found.string[found.start() - 1].isdigit() and found.string[found.end()].isdigit()
        return "[-_ .]" if found[0] == "." else "[-_ ]+" if between_digits else "[-_ ]*"

    return re.sub(r"[-.]|(?<=[a-z])(?=\d)|(?<=\d)(?=[a-z])", gap, preset)


def _read_name(name: str) -> Reading:
    presets = catalog.names("models")
    if preset := next((preset for preset in presets if re.fullmatch(_spellings(preset), name.strip(), re.I)), None):
        return Reading({"model": {"name": preset, **catalog.entry("models", preset)}})
    if Path(name).suffix.lower() in (".yaml", ".yml", ".json", ".toml", ".sh"):
        raise InputError(f"{name}: no such file")
    from planner.readers import hub

    if hub.is_repo_id(name):
        return hub.read(name)
    raise InputError(f"{name!r} is neither a file nor a preset; {suggest(name, presets)}")
