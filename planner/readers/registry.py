"""Finds the reader for a file, a folder or a name."""

from collections.abc import Callable
from pathlib import Path

from planner import catalog
from planner.readers import native
from planner.readers.reading import Reading, Source
from simulator.errors import InputError
from simulator.spec.record import suggest


def _other_readers() -> list[Callable[[Source], Reading | None]]:
    """Asked in order. A reader returns None for a file that is not in its format."""
    from planner.readers import (
        bridge,
        deepspeed,
        flags,
        huggingface,
        mindformers,
        mindformers_pynative,
        mindspeed,
        mindspeed_mm,
        nemo,
        script,
        simumax,
        torchtitan,
    )

    return [
        flags.read_text,
        script.read,  # these two come first, as the others parse the file as YAML, JSON or TOML
        torchtitan.read,
        huggingface.read,
        mindspeed_mm.read,
        flags.read_data,
        simumax.read,
        deepspeed.read,
        mindformers.read,
        mindformers_pynative.read,
        mindspeed.read,
        bridge.read,
        nemo.read,
    ]


def read(name: str | Path) -> Reading:
    path = Path(name)
    if path.is_dir():
        path /= "config.json"
    elif not path.exists():
        return _read_name(str(name))
    source = Source(path)
    try:
        others = [] if native.is_own(source) else _other_readers()  # which take a while to import
        return next(filter(None, (reader(source) for reader in others)), None) or native.read(source)
    except RecursionError:
        raise InputError(f"{path}: nested too deeply") from None
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None


def _read_name(name: str) -> Reading:
    presets = catalog.names("models")
    if name.lower() in presets:
        return Reading({"model": {"name": name.lower(), **catalog.entry("models", name.lower())}})
    if Path(name).suffix.lower() in (".yaml", ".yml", ".json", ".toml", ".sh"):
        raise InputError(f"{name}: no such file")
    from planner.readers import hub

    if hub.is_repo_id(name):
        return hub.read(name)
    raise InputError(f"{name!r} is neither a file nor a preset; {suggest(name, presets)}")
