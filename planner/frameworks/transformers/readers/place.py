"""Where a Trainer's settings stand: the files that they can name, and what the other inputs say."""

import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from planner import catalog
from planner.files import naming, parse_json
from planner.inputs.reading import Reading, Source
from planner.inputs.settings import Settings
from simulator.errors import InputError
from simulator.spec import Device

MOST_FOLDERS_UP = 3


@dataclass(frozen=True)
class Place:
    """Settings are read twice. The second time, `given` holds what all inputs and flags said the first time."""

    path: Path  # of the config or the script
    written: Callable[[str], Source | None] = lambda name: None  # a file that the script writes itself
    launcher: Settings | None = None  # Accelerate's config and options, under the options' names
    cluster: Reading = field(default_factory=lambda: Reading({}))
    given: Settings | None = None

    def find(self, name: str, exists: Callable[[Path], bool] = os.path.isfile) -> Path | None:
        """Paths in these configs start at the root of a checkout, which is often a few folders above the config."""
        folder = self.path.parent
        roots = [folder, Path(), *folder.absolute().parents[:MOST_FOLDERS_UP]]
        places = [root / os.path.expanduser(name) for root in roots]
        return next(filter(exists, places), None)

    def file(self, name: str) -> Source | None:
        if source := self.written(name):
            return source
        path = self.file_path(name)
        return Source(path) if path else None

    def file_path(self, name: str) -> Path | None:
        return self.find(name) or self.find(Path(name).name)

    def table(self, settings: Settings, name: str) -> Mapping[str, Any] | None:
        """A setting that is a table, a JSON text, or a file's name. None if that file is not at hand."""
        value = settings.raw(name) or {}
        if isinstance(value, str) and value.lstrip().startswith("{"):
            with naming(settings.spell(name)):
                value = parse_json(value)
        elif isinstance(value, str):
            if (source := self.file(value)) is None:
                return None
            with naming(value):
                value = source.data
        if not isinstance(value, Mapping):
            raise InputError(f"{settings.spell(name)}: expected keys and values, or the name of a file of them")
        return value

    def section(self, settings: Settings, name: str, reading: Reading) -> Settings:
        """The same as settings of their own. A missing file is reported, and counts as empty."""
        values = self.table(settings, name)
        if values is None:
            reading.notes.append(f"{settings.spell(name)} names {settings.raw(name)}, which was not found")
            reading.doubts.append(settings.spell(name))
        return Settings(values or {}, lambda key: f"{settings.spell(name)}.{key}")

    def gpus(self) -> int | None:
        return self.given.count("cluster.gpus") if self.given else None

    def device(self) -> Device | None:
        if self.given is None or not self.given.has("cluster.device"):
            return None
        return catalog.device_of(catalog.cluster_device(self.given.raw("cluster.device")))

    def gpus_per_node(self) -> int | None:
        if self.given is None or (device := self.device()) is None:
            return None
        return self.given.count("cluster.gpus_per_node", default=device.gpus_per_node)


def read_twice(read: Callable[[Place], Reading], place: Place) -> Reading:
    reading = read(place)
    reading.refine = lambda given: read(replace(place, given=Settings(given)))
    return reading
