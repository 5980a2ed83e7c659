"""Sorts a search's settings into the job, which is fixed, and the space, which is searched."""

from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

from planner import catalog
from planner.files import naming, read_data
from planner.inputs.loading import Input, complete, gather
from planner.plan import SECTION_OF, Plan
from searchspaces.space import Space

SpaceInput = str | PathLike[str] | Mapping[str, Any] | None


def load_space(given: SpaceInput, settings: Mapping[str, Any]) -> Space:
    """A named space, a file or a mapping, narrowed by the strategy keys among `settings`."""
    if given is None or isinstance(given, Mapping):
        space = Space.parse(given or {})
    elif Path(given).suffix or Path(given).exists():
        data = read_data(Path(given))
        with naming(given):
            space = Space.parse(data)
    else:
        space = Space.parse(catalog.entry("spaces", str(given).lower()))
    return space.narrowed({key: value for key, value in settings.items() if SECTION_OF.get(key) == "strategy"})


def load_job(inputs: Input | Sequence[Input], settings: Mapping[str, Any], space: Space) -> Plan:
    """A device count that the planner chooses must have room for the pinned degrees."""
    reading = gather(inputs, {key: value for key, value in settings.items() if SECTION_OF.get(key) != "strategy"})
    plan = complete(reading, needs_strategy=False)
    pinned = {
        name: values[-1] for name, values in space.values.items() if name in ("tp", "pp", "cp", "dp", "ep", "etp")
    }
    if pinned and "cluster.gpus" in plan.assumed and plan.strategy is None:
        reading.values["strategy"] = pinned
        gpus = complete(reading).cluster.gpus
        del reading.values["strategy"]
        reading.values["cluster"] = {**reading.values["cluster"], "gpus": gpus}
        plan = complete(reading, needs_strategy=False).replace(assumed=plan.assumed)
    return plan
