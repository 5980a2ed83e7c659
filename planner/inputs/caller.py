"""What a launch script is started with: the values of `--arg` and `--env`."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Self

from simulator.errors import InputError

SETTINGS = ("arg", "env")
VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


@dataclass(frozen=True)
class Caller:
    arguments: tuple[str, ...] | None = None  # None: they are not known, which is not the same as having none
    environment: Mapping[str, str] = field(default_factory=dict)  # any other variable is not known

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> Self:
        """`arg` is a value or a list of them. `env` is a mapping, or `NAME=VALUE`, or a list of those."""
        arguments = None
        if settings.get("arg") is not None:
            arguments = tuple(_text(value, "--arg") for value in _listed(settings["arg"]))
        return cls(arguments, _environment(settings.get("env")))


class LeftToCaller(str):
    """Why a value is unknown, where `--arg` or `--env` would settle it."""

    parameters: Mapping[str, str]  # such as "$3" and "$TP", each with the variable that the script copies it to

    def __new__(cls, why: str, parameters: Mapping[str, str] | None = None) -> Self:
        reason = super().__new__(cls, why)
        reason.parameters = parameters or {}
        return reason


def ask_caller(whys: Iterable[LeftToCaller]) -> tuple[str, str]:
    """The few things that all these unknowns come from, and the flags that give them."""
    parameters = {parameter: name for why in whys for parameter, name in why.parameters.items()}
    numbered = sorted((parameter for parameter in parameters if parameter[1:].isdecimal()), key=lambda x: (len(x), x))
    variables = [parameter for parameter in parameters if parameter not in numbered]
    sources = [
        f"{parameter} ({parameters[parameter]})" if parameters[parameter] else parameter for parameter in numbered
    ]
    flags = ["--arg for each of the script's arguments, in order"] if numbered else []
    if variables:
        flags.append(" ".join(f"--env {variable[1:]}=VALUE" for variable in variables))
    return ", ".join([*sources, *variables]), ", and ".join(flags)


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _text(value: Any, flag: str) -> str:
    if isinstance(value, bool):
        return str(value).lower()  # as scripts spell it
    if not isinstance(value, str | int | float | PathLike):
        raise InputError(f"{flag}: expected text or a number, not {value!r:.40}")
    return str(value)


def _environment(given: Any) -> dict[str, str]:
    if given is None:
        return {}
    if isinstance(given, Mapping):
        given = [f"{name}={_text(value, '--env')}" for name, value in given.items()]
    environment = {}
    for entry in _listed(given):
        name, equals, value = _text(entry, "--env").partition("=")
        if not equals or not VARIABLE_NAME.fullmatch(name):
            raise InputError(f"--env: expected NAME=VALUE, not {entry!r:.40}")
        environment[name] = value
    return environment
