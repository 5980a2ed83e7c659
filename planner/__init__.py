"""Finds how to split a model's training over GPUs. The names in `__all__` are the whole public API."""

from planner.api import estimate, export, load, search
from planner.launchers.registry import Export
from planner.plan import Plan
from planner.search.result import SearchResult
from simulator.errors import InputError, NothingFitsError, PlannerError
from simulator.layers.hook import Hook
from simulator.layers.op import Collective, Op
from simulator.layers.shard import Shard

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
    "estimate",
    "export",
    "load",
    "search",
]
