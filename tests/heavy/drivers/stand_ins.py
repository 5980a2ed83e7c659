"""Stand-ins for packages that a framework imports, but that its config code does not use."""

import abc
import importlib.abc
import importlib.machinery
import sys
import types


class Anything(abc.ABCMeta):
    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(name)

    def __getitem__(cls, _):
        return cls


def stand_in(name):
    return Anything(name, (), {"__init__": lambda *_, **__: None})


class AbsentModule(types.ModuleType):
    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return stand_in(name)


class AbsentPackages(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def __init__(self, names):
        self.names = set(names)

    def find_spec(self, name, path, target=None):
        if any(f"{name}.".startswith(f"{own}.") for own in self.names):
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return AbsentModule(spec.name)

    def exec_module(self, module):
        pass


def replace(*names):
    """Let these packages, and all below them, be imported."""
    sys.meta_path.insert(0, AbsentPackages(names))
