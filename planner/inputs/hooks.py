"""Loads a user's hook file. Only a flag or an API argument leads here, never a config file."""

import runpy
from dataclasses import replace
from os import PathLike
from pathlib import Path

from simulator.errors import InputError
from simulator.layers.hook import Hook


def load_hook(given: Hook | str | PathLike[str] | None) -> Hook | None:
    """A file defines `hook = Hook(...)`. A hook without a name takes its file's."""
    if given is None or isinstance(given, Hook):
        return given and replace(given, name=given.name or "hook")
    path = Path(given)
    try:
        hook = runpy.run_path(str(path)).get("hook")
    except Exception as error:
        raise InputError(f"the hook {path} failed to load: {type(error).__name__}: {error}") from error
    if not isinstance(hook, Hook):
        raise InputError(f"{path} must define `hook = planner.Hook(...)`")
    return replace(hook, name=hook.name or path.stem)


def require_hook(name: object, hook: Hook | None) -> None:
    """A plan that names a hook means nothing without it."""
    if name and (hook is None or hook.name != name):
        raise InputError(f"the plan was made with the hook {name!r}; give its file with --hook")
