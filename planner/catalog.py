"""The shipped devices, frameworks, models and fitted constants."""

import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from planner.files import naming, read_data
from planner.versions import nearest_version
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
def framework(name: str, version: str | None = None, *, stated: bool = True) -> Framework:
    """The habits of the known release that is nearest to `version`, or by default of the newest.

    In a framework's file, each entry of `versions` names another release and holds the habits in which it differs.
    `if_unstated` holds those to assume when the user named no release.
    """
    name = name.strip().lower()
    habits = entry("frameworks", name)
    others = habits.pop("versions", {})
    cautious = habits.pop("if_unstated", {})
    if not stated:
        habits |= cautious
    chosen = nearest_version(version, framework_versions(name)) if version else habits["version"]
    return Framework.parse({"name": name, **habits, **others.get(chosen, {}), "version": chosen})


@cache
def assumes_when_unstated(name: str) -> bool:
    """Whether a framework is priced more cautiously when the user names no release of it."""
    return "if_unstated" in entry("frameworks", name)


@cache
def framework_versions(name: str) -> tuple[str, ...]:
    """The releases of a framework that we know, the default first."""
    habits = entry("frameworks", name)
    return (habits["version"], *habits.get("versions", {}))


@cache
def device(name: str) -> Device:
    """A shipped device, by name or alias."""
    key = re.sub("^(nvidia|amd|instinct|tesla|geforce|-)+", "", "-".join(name.lower().replace("_", " ").split()))
    if key not in names("devices"):
        aliases = {alias: own for own in names("devices") for alias in entry("devices", own).get("aliases", ())}
        if key not in aliases:
            # No nearest name is offered: an A10G is one letter from an A100, and nothing like it.
            raise InputError(
                f"unknown device {name!r}; give a YAML file that describes it, or one of {', '.join(names('devices'))}"
            )
        key = aliases[key]
    return _inherit({"name": key, **entry("devices", key)})


def device_of(named: str | Device) -> Device:
    """For what a plan stores."""
    return device(named) if isinstance(named, str) else named


def usual_name(name: str) -> str:
    """A shipped device's own name, for any spelling of it. Other names stay."""
    try:
        return device(name).name
    except InputError:
        return name


def is_device_file(given: Any) -> bool:
    return isinstance(given, str | Path) and str(given).lower().endswith((".yaml", ".yml", ".json"))


def cluster_device(given: Any) -> str | Device:
    """What a plan stores for a device: the name of a shipped one, or all of a user's own."""
    if isinstance(given, Device):
        return given
    if isinstance(given, Mapping):
        return _inherit(given)
    if not is_device_file(given):
        return device(str(given)).name
    path = Path(str(given))
    values = read_data(path)
    with naming(path):
        return _inherit(values, path.stem)


def _inherit(values: Any, default_name: str | None = None) -> Device:
    """A relative lends every key but its names."""
    if isinstance(values, Mapping):
        values = {key: value for key, value in values.items() if value is not None}
        if values.get("like"):
            relative = device(str(values["like"]))
            values = {**relative.to_dict(), "name": "", "aliases": (), **values, "like": relative.name}
            default_name = default_name or f"custom {relative.name}"
        if not str(values.get("name", "")).strip():
            values["name"] = default_name
    return Device.parse(values, "device")


def scopes(own: Device, software: Framework) -> tuple[str, ...]:
    """Whose factors apply. Frameworks on a vendor's fused library are alike, and so are those on plain PyTorch."""
    hardware = f"generation {own.generation}", f"device {own.name}"
    return "shared", *hardware, f"kernels {software.attention_kernel}", f"framework {software.name}"


class Fitted(NamedTuple):
    """What the refit wrote: what real runs covered, and factors on the priors by scope."""

    measured_devices: list[str]
    measured_frameworks: list[str]
    factors: dict[str, dict[str, float]]

    def constants(self, own: Device, framework_name: str) -> Constants:
        """A device that nothing has measured takes the factors of its nearest relative."""
        while own.like and f"device {own.name}" not in self.factors:
            own = device(own.like)
        values = Constants()
        for scope in scopes(own, framework(framework_name)):
            values = values.scaled(self.factors.get(scope, {}))
        return values


@cache
def fitted() -> Fitted:
    return Fitted(**yaml.load((ROOT / "constants.yaml").read_bytes(), yaml.CSafeLoader))
