"""Plans with a `measured` section, or with what `planner verify` traced: in YAML, JSON or JSON Lines."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from planner.evidence import streams
from planner.evidence.records import Evidence
from planner.evidence.runs import measured_plan
from planner.files import MAX_FILE_BYTES, parse_json, parse_yaml
from planner.inputs.loading import gather, with_files_beside
from planner.inputs.reading import Reading
from planner.plan import Measured, Plan
from simulator.errors import InputError

MOST_ERRORS_SHOWN = 5


def read_lines(path: Path, context: Reading, progress: streams.Progress | None) -> Evidence:
    evidence = Evidence()
    numbered = enumerate(streams.lines(path, evidence.notes, progress), 1)
    records = ((f"line {number}", line) for number, line in numbered if line.strip()[:1] not in ("", "#"))
    return _read(path, records, context, evidence)


def document(path: Path) -> Any:
    """A whole YAML or JSON file, which may be gzipped."""
    damage: list[str] = []
    with streams.contents(path, damage) as stream:
        data = stream.read(MAX_FILE_BYTES + 1)
    if damage:
        raise InputError(damage[0])
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"larger than {MAX_FILE_BYTES // 2**20} MiB; write many runs as JSON Lines, one a line")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise InputError("not UTF-8 text; save it as UTF-8") from None
    return parse_json(text) if ".json" in path.name.lower() else parse_yaml(text)


def read_document(path: Path, context: Reading) -> Evidence:
    evidence = Evidence()
    data = document(path)
    if isinstance(data, list):
        return _read(path, ((f"record {number}", record) for number, record in enumerate(data, 1)), context, evidence)
    _add(evidence, path, data, context)
    return evidence


def _read(path: Path, records: Iterable[tuple[str, Any]], context: Reading, evidence: Evidence) -> Evidence:
    errors = []
    for where, record in records:
        try:
            _add(evidence, path, parse_json(record) if isinstance(record, str) else record, context)
        except InputError as error:
            evidence.skipped_lines += 1
            if evidence.skipped_lines <= MOST_ERRORS_SHOWN:
                errors.append(f"{where}: {error}")
    if evidence.is_empty:
        raise InputError(errors[0] if errors else "holds no records")
    evidence.notes += [f"{path}: skipped {error}" for error in errors]
    return evidence


def _add(evidence: Evidence, path: Path, record: Any, context: Reading) -> None:
    if isinstance(record, Mapping) and {"plan", "traced"} <= record.keys():
        evidence.traced.append(_traced(path, record["plan"], record["traced"], context))
    else:
        evidence.runs.append(run_of(path, record, context))


def _traced(path: Path, plan: Any, traced: Any, context: Reading) -> Plan:
    """What `planner verify --json` prints."""
    if not (isinstance(plan, Mapping) and isinstance(traced, Mapping)):
        raise InputError("expected `plan` and `traced` as `planner verify --json` prints them")
    measured = {"peak_allocated_gib": traced.get("peak_allocated_gib")}
    if traced.get("fits"):  # otherwise no allocator could have reserved it
        measured["peak_reserved_gib"] = traced.get("peak_reserved_gib")
    return run_of(path, {**plan, "measured": measured}, context)


def run_of(path: Path, record: Any, context: Reading) -> Plan:
    """The complete plan of one record. Files that it names are looked for beside `path`."""
    if not isinstance(record, Mapping):
        raise InputError("expected a plan, as keys and values")
    given = record.get("measured")
    known = {key: given.get(key) for key in Measured.model_fields} if isinstance(given, Mapping) else {}
    if all(value is None for value in known.values()):
        raise InputError(f"has no measurement; add `measured` with any of {', '.join(Measured.model_fields)}")
    if unread := [key for key in given or () if key not in known and str(key).startswith(("step_time", "peak_"))]:
        Measured.parse({unread[0]: 0}, "measured")  # a misspelt measurement must not be dropped in silence
    found = gather(with_files_beside(record, path.parent), {})
    if found.values.get("strategy"):  # its missing keys mean the defaults
        context = Reading({**context.values, "strategy": {}}, unknown=context.unknown)
    return measured_plan(found, context, known)
