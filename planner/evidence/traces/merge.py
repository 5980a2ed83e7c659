"""Finds the per-rank traces in a folder, and merges them into one Chrome trace."""

from pathlib import Path
from typing import NamedTuple

from planner.evidence.streams import Progress
from planner.evidence.traces import chrome, megatron, profiler
from planner.files import refuse_overwrite
from simulator.errors import InputError

Ranks = megatron.MegatronRanks | profiler.ProfilerRanks


class Merged(NamedTuple):
    format: str  # megatron or profiler
    ranks: int
    events: int
    notes: list[str]  # what was missing, cut off or uneven


def merge(folder: Path, output: Path, progress: Progress | None = None) -> Merged:
    notes: list[str] = []
    ranks, paths = find_ranks(folder, notes, output)
    refuse_overwrite(output, paths)
    count = chrome.write(output, ranks.events(progress), ranks.top)
    return Merged(ranks.format, ranks.ranks, count, notes)


def find_ranks(folder: Path, notes: list[str], output: Path | None = None) -> tuple[Ranks, list[Path]]:
    """The traces in the folder or, failing that, in its one subfolder that has any."""
    if not folder.is_dir():
        cause = "a file" if folder.exists() else "no such folder"
        raise InputError(f"{folder}: {cause}; give the folder that holds one trace for each rank")
    if found := _in_folder(folder, notes, output):
        return found
    below = [path for path in _listing(folder) if path.is_dir() and _in_folder(path, [], output)]
    if len(below) > 1:
        names = ", ".join(path.name for path in below[:8])
        raise InputError(f"{folder} holds the traces of several runs; give one of {names}")
    if not below:
        raise InputError(
            f"{folder} holds neither benchmark-data-D-pipeline-P-tensor-T.json files nor PyTorch profiler traces"
        )
    return find_ranks(below[0], notes, output)


def _listing(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except OSError as error:
        raise InputError(f"{folder}: {error.strerror}") from None


def _in_folder(folder: Path, notes: list[str], output: Path | None) -> tuple[Ranks, list[Path]] | None:
    named = [path for path in _listing(folder) if path.name.lower().endswith((".json", ".json.gz")) and path.is_file()]
    unpacked = set(named)
    paths = [path for path in named if path.with_suffix("") not in unpacked]  # `gunzip -k` leaves both
    if own := [path for path in paths if megatron.is_rank_file(path)]:
        return megatron.MegatronRanks(own, notes), own
    headers = {path: chrome.header(path) for path in paths}
    traces = {path: top for path, top in headers.items() if top is not None and profiler.MERGED_KEY not in top}
    if not traces:
        return None
    notes += [
        f"{path} is left out: it has no traceEvents" for path in paths if headers[path] is None and path != output
    ]
    return profiler.ProfilerRanks(traces, notes), list(traces)
