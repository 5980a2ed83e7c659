"""Whether `planner apply` is the next step after a search."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planner.frameworks.editing.dialect import Written
from planner.frameworks.editing.documents import config_dialect
from planner.frameworks.scripts.read import is_script
from planner.inputs import native
from planner.inputs.caller import SETTINGS as CALLER_SETTINGS
from planner.inputs.reading import DATA_SUFFIXES, Source
from planner.plan import Plan

_ONE_RECOMPUTE_FOR_ALL = ("megatron", "mindspeed")
_LOG_SUFFIXES = (".log", ".out", ".err")


def apply_arguments(plan: Plan, inputs: Sequence[str], settings: Mapping[str, Any]) -> list[str] | None:
    """The user's own launch script or config among the inputs, followed by what it was started with."""
    if plan.framework in _ONE_RECOMPUTE_FOR_ALL and _recomputes_by_stage(plan):
        return None
    own_files = [name for name in inputs if os.path.isfile(name) and _is_launch_file(Source(Path(name)), plan)]
    if not own_files:
        return None
    caller = [word for key in CALLER_SETTINGS for value in settings.get(key) or () for word in (f"--{key}", value)]
    return [own_files[-1], *caller]


def _recomputes_by_stage(plan: Plan) -> bool:
    sizes = plan.chosen.layers_per_stage or ()
    counts = plan.chosen.recomputed(sizes)
    return any(count != min(size, max(counts)) for count, size in zip(counts, sizes, strict=True))


def _is_launch_file(source: Source, plan: Plan) -> bool:
    if source.suffix not in DATA_SUFFIXES:
        return source.suffix not in _LOG_SUFFIXES and is_script(source)
    if native.is_own(source) or not source.keys_at():
        return False
    return config_dialect(Written(plan.framework, source.data, source.suffix)) is not None
