"""The model that a launcher's file only names, by a path or a Hugging Face id. The network is never asked."""

import os
import re
from pathlib import Path

from planner import catalog
from planner.files import naming
from planner.inputs.reading import Reading, Source

# What publishers add to a name without changing the shape.
_SAME_SHAPE = re.compile(r"(?i)^meta[-_]|[-_](instruct|base|chat|it|hf|thinking|mcore|v0\.1|\d{4})(?=$|[-_])")


def _spellings(preset: str) -> str:
    """Any separators, but digits stay apart and gain no point: qwen2-57b and qwen2-5.7b are not qwen2.5-7b."""

    def gap(found: re.Match[str]) -> str:
        if found[0] == ".":
            return "[-_ .]"
        between_digits = preset[found.start() - 1].isdigit() and preset[found.end()].isdigit()
        return "[-_ ]+" if between_digits else "[-_ ]*"

    return re.sub(r"[-.]|(?<=[a-z])(?=\d)|(?<=\d)(?=[a-z])", gap, preset)


def preset_called(name: str) -> Reading | None:
    for preset in catalog.names("models"):
        if re.fullmatch(_spellings(preset), name.strip(), re.IGNORECASE):
            return Reading({"model": {"name": preset, **catalog.entry("models", preset)}})
    return None


def fill_named_model(reading: Reading, name: object, folder: Path | None = None) -> None:
    """Give the reading the model in that folder, or else the preset of that name; or mark the model as unknown."""
    if not isinstance(name, str):
        reading.unknown["model"] = "the file does not state its shape"
        return
    path = (folder or Path()) / name / "config.json"
    found = None
    if os.path.isfile(path):
        from planner.inputs.huggingface import config

        with naming(path):
            found = config.read(Source(path))
    if found is None and (found := preset_called(_SAME_SHAPE.sub("", name.rstrip("/").rpartition("/")[2]))):
        found.notes.append(f"the file's {name[:100]} is taken to be the preset {found.values['model']['name']}")
    if found is None:
        reading.unknown["model"] = f"the file only names {name[:100]}"
        return
    reading.values["model"] = found.values["model"]
    reading.notes += found.notes
