"""Tells what kind of measurement a file holds, by its content, and reads it."""

import re
from pathlib import Path
from statistics import median

from planner.evidence import plan_records, streams
from planner.evidence.nccl_tests import NcclTestsLog
from planner.evidence.out_of_memory import MemoryErrors
from planner.evidence.plan_records import MOST_ERRORS_SHOWN
from planner.evidence.records import Evidence, SpoiltRunError
from planner.evidence.replay import timings
from planner.evidence.runs import measured_plan
from planner.evidence.traces.reading import by_pipeline_rank, measure
from planner.files import naming
from planner.frameworks.registry import FRAMEWORKS
from planner.inputs.reading import Reading
from simulator.cost.table import shape_of
from simulator.errors import InputError

_JSON = re.compile(r'\s*(?:\[\s*)?\{\s*"')
_TRACE = re.compile(r'"(?:traceEvents|schemaVersion|distributedInfo|deviceProperties|mergedRanks|ph)"\s*:')
_PLAN = re.compile(r'(?m)^(?:- |  )?(?:measured|traced)\s*:|"(?:measured|traced)"\s*:')
_RECORD_LINES = re.compile(r'(?m)^\{.*"(?:measured|traced)".*\}\s*^\{')


def read_evidence(
    path: Path, context: Reading, progress: streams.Progress | None = None, *, collective: str | None = None
) -> Evidence:
    """`context` fills in what the file lacks. `collective` names the test of nccl-tests output that does not."""
    with naming(path):
        evidence = _read(path, context, progress, collective)
    if evidence.is_empty and evidence.spoilt:
        raise SpoiltRunError(f"{path}: {evidence.spoilt[-1]}")
    evidence.notes = list(dict.fromkeys(evidence.notes))
    return evidence


def _read(path: Path, context: Reading, progress: streams.Progress | None, collective: str | None) -> Evidence:
    if path.is_dir():
        return _read_trace(path, context, progress)
    head = streams.head(path).decode("utf-8-sig", "replace")
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if _JSON.match(head) and _TRACE.search(head) and not _PLAN.search(head):
        return _read_trace(path, context, progress)
    if re.search(rf'(?m)^{timings.KEY}:|"{timings.KEY}"\s*:', head):
        return timings.as_evidence(path, plan_records.document(path))
    if (suffix in (".jsonl", ".ndjson") and not head.lstrip().startswith("[")) or _RECORD_LINES.search(head):
        return plan_records.read_lines(path, context, progress)
    if suffix in (".yaml", ".yml", ".json") or _PLAN.search(head):
        return plan_records.read_document(path, context)
    return _read_log(path, context, progress, collective)


def _read_trace(path: Path, context: Reading, progress: streams.Progress | None) -> Evidence:
    measurement = measure(path, progress)
    measured = {"oom": False, "step_time_s": median(measurement.steps_s.values())}
    plan = measured_plan(Reading({}), context, measured, measurement.device)
    by_pipeline_rank(measurement, plan.chosen, shape_of(plan.chosen, plan.job.global_batch).micro_batches)
    notes = [note if str(path) in note else f"{path}: {note}" for note in measurement.notes]
    return Evidence([plan], device=measurement.device, notes=notes)


def _read_log(path: Path, context: Reading, progress: streams.Progress | None, collective: str | None) -> Evidence:
    """One pass serves every format, since a log may begin with any amount of other output."""
    evidence = Evidence()
    memory_errors = MemoryErrors()
    logs = [support.load(name)(path, context) for support in FRAMEWORKS for name in support.logs]
    logs.append(NcclTestsLog(path, collective))
    for line in streams.lines(path, evidence.notes, progress):
        memory_errors.feed(line)
        for log in logs:
            log.feed(line)
    errors = list(dict.fromkeys(error for log in logs if log.found for error in log.add_to(evidence)))
    if memory_errors and not any(log.found for log in logs):  # the standard error of a run, kept apart from its output
        if memory_errors.ran_out:
            evidence.runs.append(measured_plan(Reading({}), context, {"oom": True}))
        else:
            evidence.spoilt.append(str(memory_errors.other_cause))
    if evidence.is_empty and (errors or not (evidence.spoilt or any(log.found for log in logs))):
        unknown = (
            "holds nothing to learn from; expected, as UTF-8, plans with `measured`, a training log, "
            "nccl-tests output with its header, a merged trace or replay timings"
        )
        raise InputError("; ".join([*(errors[:MOST_ERRORS_SHOWN] or [unknown]), *evidence.notes[:1]]))
    evidence.notes += [f"{path}: left out: {error}" for error in (*errors, *evidence.spoilt)][:MOST_ERRORS_SHOWN]
    return evidence
