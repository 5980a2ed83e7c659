"""Tells what kind of measurement a file holds, by its content, and reads it."""

from pathlib import Path

from planner.evidence import plan_records, streams
from planner.evidence.records import CollectiveTiming, Evidence
from planner.readers.reading import Reading
from simulator.errors import InputError

__all__ = ["CollectiveTiming", "Evidence", "read_evidence"]


def read_evidence(
    path: Path, context: Reading, progress: streams.Progress | None = None, *, collective: str | None = None
) -> Evidence:
    """`context` fills in what the file lacks. `collective` names the test of nccl-tests output that does not."""
    try:
        if path.suffix == ".jsonl":
            return plan_records.read_lines(path, context, progress)
        return plan_records.read_document(path, context)
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path}: ')}") from None
