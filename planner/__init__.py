"""Finds how to split a model's training over GPUs. The names in `__all__` are the whole public API."""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

__all__ = [
    "Collective",
    "Export",
    "Hook",
    "InputError",
    "NothingFitsError",
    "Op",
    "Plan",
    "PlannerError",
    "SearchResult",
    "Shard",
    "Simulation",
    "apply",
    "calibrate",
    "estimate",
    "export",
    "load",
    "search",
    "simulate",
    "size",
    "tune",
    "verify",
    "why",
]

if TYPE_CHECKING:
    from planner.api import apply, calibrate, estimate, export, load, search, simulate, size, tune, verify, why
    from planner.frameworks.writing.target import Export
    from planner.optimize.result import SearchResult
    from planner.plan import Plan
    from planner.report.views.simulation import Simulation
    from simulator.errors import InputError, NothingFitsError, PlannerError
    from simulator.layers.hook import Hook
    from simulator.layers.op import Collective, Op
    from simulator.layers.shard import Shard
else:
    # Every command imports this package, so each name is loaded on its first use.
    _HOMES = {
        **dict.fromkeys(filter(str.islower, __all__), "planner.api"),  # the functions
        **dict.fromkeys(("InputError", "NothingFitsError", "PlannerError"), "simulator.errors"),
        **dict.fromkeys(("Collective", "Op"), "simulator.layers.op"),
        "Export": "planner.frameworks.writing.target",
        "Hook": "simulator.layers.hook",
        "Plan": "planner.plan",
        "SearchResult": "planner.optimize.result",
        "Shard": "simulator.layers.shard",
        "Simulation": "planner.report.views.simulation",
    }

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        _refuse_shadowing()
        return globals().setdefault(name, getattr(import_module(_HOMES[name]), name))

    def _refuse_shadowing() -> None:
        """Two of our packages have names that a user's own script may well have too."""
        for package in ("simulator", "searchspaces"):
            spec = find_spec(package)
            if spec and spec.origin and not os.path.exists(os.path.join(os.path.dirname(spec.origin), "py.typed")):
                raise ImportError(f"{spec.origin} hides the planner's own package {package!r}; rename it")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
