"""A tuning's trials and its answer, as text."""

import json
import shlex
from collections.abc import Sequence

from planner.plan import Plan
from planner.report import terminal, words
from planner.report.trials.measured import signed_error
from planner.trials.tuning.folder import TrialFolder
from planner.trials.tuning.request import CALIBRATION_FILE, PLAN_FILE, Trial, TuneResult

STOPS = {
    "trial limit": "All trials are used; a larger --trials goes on from here.",
    "budget": "The budget covers no further trial.",
    "nothing to gain": "It stopped early, as no untried plan is likely to gain 1%.",
    "no plan left": "No other plan can be tried.",
    "common fault": "It stopped early, as further trials would fail in the same way.",
}


def progress_line(trial: Trial) -> str:
    if trial.outcome is None:
        return f"trial {trial.number}: {_in_words(trial.plan)}"
    result = words.seconds(trial.step_s) if trial.step_s else trial.outcome.ending
    return words.printable(": ".join(filter(None, [f"trial {trial.number}", result, trial.outcome.reason])))


def tuning_text(result: TuneResult) -> str:
    blocks = []
    if result.trials:
        spent = f"{result.gpu_hours:,.2f} GPU-hours. {STOPS.get(result.stopped, '')}".rstrip()
        blocks.append(f"{_trials_table(result.trials)}\n\nThe trials took {spent}")
    if failures := [trial for trial in result.trials if trial.outcome and trial.outcome.reason]:
        logs = (f"{progress_line(t)}\n  see {TrialFolder(result.folder, t.number).log}" for t in failures)
        blocks.append("\n".join(logs))
    if result.plan:
        heading = "The fastest so far" if result.waiting else "The fastest measured plan"
        blocks += [f"{heading}: {terminal.job_lines(result.plan)}", terminal.plan_lines(result.plan)]
    if result.stopped == "dry run":
        blocks += _dry_run(result)
    elif result.waiting:
        scripts = (f"  {shlex.quote(str(TrialFolder(result.folder, t.number).script))}" for t in result.waiting)
        ask = "Next: run these with bash or sbatch, each on the job's devices, and then this command again"
        blocks += [_trials_table(result.waiting), "\n".join([ask, *scripts])]
    else:
        blocks.append(_next_step(result))
    return "\n\n".join(filter(None, blocks))


def _in_words(plan: Plan) -> str:
    text = f"{words.layout(plan.chosen)}; recompute {words.recompute(plan.chosen)}"
    return text if plan.id is None else words.printable(f"{plan.id}: {text}")


def _trials_table(trials: Sequence[Trial]) -> str:
    rows = [("Trial", "predicted", "measured", "error", "plan")]
    jobs = [trial.plan.job.model_dump(mode="json") for trial in trials]
    varied = [key for key in jobs[0] if any(job[key] != jobs[0][key] for job in jobs)]  # such as cuda_graphs
    for trial, job in zip(trials, jobs, strict=True):
        assert trial.plan.predicted
        predicted_s = trial.plan.predicted.step_time_s
        measured: str = trial.outcome.ending if trial.outcome else ""
        error = ""
        if trial.step_s:
            measured = words.seconds(trial.step_s)
            error = signed_error(predicted_s, trial.step_s)
        settings = [f"{key} {json.dumps(job[key])}" for key in varied if job[key] is not None]
        described = "; ".join([_in_words(trial.plan), *settings])
        rows.append((str(trial.number), words.seconds(predicted_s), measured, error, described))
    return terminal.table(rows, left=(0, 4))


def _dry_run(result: TuneResult) -> list[str]:
    if not result.waiting:
        return ["Nothing more would be run."]
    return [
        "Nothing was run. These would be tried if each came out as predicted:",
        _trials_table(result.waiting),
        "The first would be started so:",
        "\n".join(words.printable(line.expandtabs()) for line in result.preview.splitlines()),
    ]


def _next_step(result: TuneResult) -> str:
    lines = []
    if result.calibration and result.calibration.jobs:
        factors = ", ".join(f"{name} x{factor:.2f}" for name, factor in _largest(result.calibration.factors))
        saved = shlex.quote(str(result.folder / CALIBRATION_FILE))
        lines.append(f"Calibration: {factors or 'no constant moved'}. Add --calibration {saved} to any command.")
    if result.plan:
        plan_file = str(result.folder / PLAN_FILE)
        command = ["apply", plan_file, *result.apply_arguments] if result.apply_arguments else ["export", plan_file]
        lines.append(f"Next: {shlex.join(['planner', *command])}")
    return "\n".join(lines)


def _largest(factors: dict[str, float], most: int = 3) -> list[tuple[str, float]]:
    return sorted(factors.items(), key=lambda item: -max(item[1], 1 / item[1]))[:most]
