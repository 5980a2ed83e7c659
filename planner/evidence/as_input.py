"""Lets whatever `calibrate` reads be an input of any command.

A log, a trace or a record gives the plan of its run, with `measured`. Timed collectives give a calibration. Every
input file passes through `read`, so the readers themselves are imported only once a file is known to be evidence.
"""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, Literal

from planner.evidence import streams
from planner.evidence.out_of_memory import OUT_OF_MEMORY
from planner.inputs.reading import Reading
from simulator.errors import InputError

_CODE_SUFFIXES = (".sh", ".bash", ".sbatch", ".slurm", ".py", ".toml")
_DATA_SUFFIXES = (".yaml", ".yml", ".json")
_RUN_DATA = re.compile(r'"(?:traceEvents|mergedRanks|ph)"\s*:|"traced"\s*:\s*\{|(?m:^traced:)')
_RUN_LIST = re.compile(r'(?s)\s*(?:\[.*"measured"\s*:|- .*\n  measured:)')
_LINK_DATA = re.compile(r'(?m)^replay_timings:|"replay_timings"\s*:')
_RUN_LINE = re.compile(
    r"- arguments -{5}|elapsed time per iteration \(m?s\):\s*\d|device mesh with [\[(p]|step:\s*[\d,]+\s+loss:"
    r'|^\{.*"(?:measured|traced)"\s*:|^measured:'
    r"|\{'(?:loss|train_runtime)': "
    rf"|{OUT_OF_MEMORY}"
)
_LINK_LINE = re.compile(r"#\s*(?:nThread \d|Rank\s+\d+\s.{0,40}Pid|size\s+count\s+type)")
# All inputs are first read alone, and then again with the values of all. Under keys that begin with this, the first
# round passes on the files of collectives, so that the second can fit them together.
_LINK_FILE = "collectives in "


def read(path: Path) -> Reading | None:
    """None for a file that is not evidence."""
    kind = _kind(path)
    if kind == "run":
        return Reading({}, refine=partial(_run, path))
    if kind == "links":
        return Reading({f"{_LINK_FILE}{path}": path}, refine=_links)
    return None


def _kind(path: Path) -> Literal["run", "links"] | None:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if path.is_dir():
        is_model = (path / "config.json").exists()
        return "run" if not is_model and any(map(_is_trace, path.glob("*.json*"))) else None
    if suffix in _CODE_SUFFIXES or not path.is_file():
        return None
    head = streams.head(path).decode("utf-8-sig", "replace")
    if _LINK_DATA.search(head):
        return "links"
    if _RUN_DATA.search(head) or _RUN_LIST.match(head):
        return "run"
    if suffix in _DATA_SUFFIXES or head.startswith("#!"):
        return None
    kind: Literal["links"] | None = None
    for line in streams.lines(path, []):
        if _RUN_LINE.search(line) and not line.lstrip().startswith("#"):
            return "run"
        if "#" in line and _LINK_LINE.search(line):
            kind = "links"
    return kind


def _is_trace(path: Path) -> bool:
    return path.is_file() and _kind(path) == "run"


def _context(given: Mapping[str, Any]) -> Reading:
    return Reading({key: value for key, value in given.items() if not key.startswith(_LINK_FILE)})


def _run(path: Path, given: Mapping[str, Any]) -> Reading:
    from planner.evidence.sources import read_evidence

    evidence = read_evidence(path, _context(given))
    runs = [*evidence.traced, *evidence.runs]
    if not runs:
        raise InputError(f"{path}: holds no run that could be read")
    notes = [*evidence.notes, *runs[-1].notes]
    if len(runs) > 1:
        notes.append(f"{path}: the last of its {len(runs):,} runs is taken; `planner calibrate` learns from them all")
    values = runs[-1].to_dict()
    if not evidence.runs:  # a traced step is no run
        del values["measured"]
    for key in ("notes", "doubts", "objections", "calibration", "margin_gib"):
        values.pop(key, None)
    return Reading(values, notes, doubts=list(runs[-1].doubts or ()))


def _links(given: Mapping[str, Any]) -> Reading:
    from planner.evidence.learning import learn
    from planner.evidence.sources import read_evidence

    paths = [path for key, path in given.items() if key.startswith(_LINK_FILE)]
    names = ", ".join(map(str, paths))
    if "calibration" in given:
        raise InputError(f"{names}: add these timings to the calibration first, with `planner calibrate --calibration`")
    context = _context(given)
    files = [(path, read_evidence(path, context)) for path in paths]
    learnt = learn(files, context)
    error = learnt.errors.get("collectives")
    notes = [*(note for _, evidence in files for note in evidence.notes), *learnt.notes]
    if error:
        notes.append(f"the links are calibrated on {names}: an error of {error.before:.0%} became {error.after:.0%}")
    values: dict[str, Any] = {"calibration": learnt.calibration}
    if "device" not in given.get("cluster", {}):
        values["cluster"] = {"device": learnt.calibration.device}
    return Reading(values, notes)
