"""The shipped devices, frameworks, models and fitted constants."""

from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml

from planner.files import read_data
from simulator.errors import InputError
from simulator.spec import Constants, Device, Framework
from simulator.spec.record import suggest

ROOT = Path(str(files("planner_configs")))


@cache
def names(kind: str) -> tuple[str, ...]:
    """The entries of one folder of `configs/`."""
    return tuple(sorted(path.stem for path in (ROOT / kind).glob("*.yaml")))


def entry(kind: str, name: str) -> dict[str, Any]:
    if name not in names(kind):
        raise InputError(f"unknown {kind.removesuffix('s')} {name!r}; {suggest(name, names(kind))}")
    return dict(yaml.load((ROOT / kind / f"{name}.yaml").read_bytes(), yaml.CSafeLoader))


@cache
def framework(name: str) -> Framework:
    return Framework.parse({"name": name, **entry("frameworks", name)})


@cache
def device(name: str) -> Device:
    """A shipped device, by name or alias."""
    key = "-".join(name.lower().replace("_", " ").split())
    if key not in names("devices"):
        aliases = {alias: own for own in names("devices") for alias in entry("devices", own).get("aliases", ())}
        if key not in aliases:
            raise InputError(f"unknown device {name!r}; {suggest(key, [*names('devices'), *aliases])}")
        key = aliases[key]
    return _inherit({"name": key, **entry("devices", key)})


def cluster_device(given: Any) -> str | Device:
    """What a plan stores for a device: the name of a shipped one, or all of a user's own."""
    if isinstance(given, Device):
        return given
    if isinstance(given, Mapping):
        return _inherit(given)
    path = Path(str(given))
    if path.suffix.lower() not in (".yaml", ".yml", ".json"):
        return device(str(given)).name
    values = read_data(path)
    try:
        return _inherit({"name": path.stem, **values} if isinstance(values, Mapping) else values)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _inherit(values: Any) -> Device:
    if isinstance(values, Mapping) and values.get("like"):
        relative = device(str(values["like"]))
        own = {key: value for key, value in values.items() if value is not None}
        values = {**relative.to_dict(), "aliases": (), **own, "like": relative.name}
    return Device.parse(values, "device")


@cache
def fitted() -> dict[str, Any]:
    """What the refit wrote: factors on the priors by scope, and what real runs covered."""
    return dict(yaml.load((ROOT / "constants.yaml").read_bytes(), yaml.CSafeLoader))


def scopes(own: Device, framework_name: str) -> list[str]:
    """The groups whose factors apply. A device that no run measured takes its nearest relative's."""
    while own.like and own.name not in fitted()["measured_devices"]:
        own = device(own.like)
    return ["shared", f"generation {own.generation}", f"device {own.name}", f"framework {framework_name}"]


def scaled(constants: Constants, factors: Mapping[str, float]) -> Constants:
    return constants._replace(**{name: getattr(constants, name) * factor for name, factor in factors.items()})


def constants(own: Device, framework_name: str) -> Constants:
    values = Constants()
    for scope in scopes(own, framework_name):
        values = scaled(values, fitted()["factors"].get(scope, {}))
    return values
