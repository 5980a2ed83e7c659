"""`calibrate` as a plain function, for the command line and the Python API."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from planner.evidence import streams
from planner.evidence.learning import Learnt, learn
from planner.evidence.plan_records import run_of
from planner.evidence.records import Evidence, SpoiltRunError
from planner.evidence.sources import read_evidence
from planner.inputs.loading import Input, gather
from planner.inputs.reading import Reading
from planner.plan import Calibration, Measured, Plan
from simulator.errors import InputError
from simulator.layers.hook import Hook


def calibrate(
    evidence: Sequence[Path | Plan],
    settings: Mapping[str, Any],
    *,
    plan: Sequence[Input] = (),
    collective: str | None = None,
    hook: Hook | None = None,
    progress: streams.Progress | None = None,
) -> Learnt:
    """Learns from files, and from plans with `measured`. `plan` and `settings` fill in what a file does not say.

    A `calibration` among the settings is added to. The result's `notes` are warnings for the user.
    """
    context = gather(list(plan), settings)
    start = None
    if settings.get("calibration"):
        start = Calibration.parse(context.values["calibration"], "calibration")
    notes = list(context.notes)
    files = []
    spoilt = []
    paths = {given.resolve(): given for given in evidence if isinstance(given, Path)}  # twice is no more evidence
    for path in paths.values():
        try:
            found = read_evidence(path, context, progress, collective=collective)
        except SpoiltRunError as error:
            spoilt.append(f"left out: {error}")
            continue
        notes += found.notes
        if found.skipped_lines:
            notes.append(f"{path}: lines skipped: {found.skipped_lines:,}")
        files.append((path, found))
    if runs := [run_of(Path(), given.to_dict(), context) for given in evidence if isinstance(given, Plan)]:
        files.append((Path("measured plans"), Evidence(runs)))
    if spoilt and not files:
        raise InputError("\n".join(["nothing is left to learn from", *spoilt]))
    learnt = learn(files, context, hook, start)
    learnt.notes[:0] = [*notes, *spoilt]
    return learnt


def calibrated_on_itself(plan: Plan, hook: Hook | None = None) -> Plan:
    """For a search from a measured plan, such as a log: its run counts, as if `calibrate` had been given it."""
    measured = plan.measured if isinstance(plan.measured, Mapping) else {}
    if plan.strategy is None or not any(measured.get(key) for key in Measured.model_fields):
        return plan
    if plan.calibration and not plan.calibration.is_for(plan.cluster.device_name):
        return plan
    try:
        learnt = learn([(Path("the input"), Evidence([plan]))], Reading({}), hook, plan.calibration)
    except InputError as error:
        return plan.replace(notes=(*plan.notes, f"the input's measurement is not used: {error}"))
    notes = ["the search is calibrated on the input's own measurement; `planner calibrate` can add more runs"]
    if not learnt.comparisons:  # it was left out of the fit, and the notes say why
        notes = learnt.notes
    return plan.replace(calibration=learnt.calibration, notes=(*plan.notes, *notes))
