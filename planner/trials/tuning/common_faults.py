"""Failures that are not the plans', so that further trials would only repeat them."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from planner.evidence.out_of_memory import DEVICE_IN_USE
from planner.evidence.step_health import ALL_SKIPPED
from planner.trials.tuning.folder import TrialFolder
from planner.trials.tuning.outcomes import errors_before_any_step
from planner.trials.tuning.request import Trial

_AGAIN = "and run this command again, which gives both trials back"


class CommonFault(NamedTuple):
    trials: tuple[Trial, Trial]
    words: str


def common_fault(trials: Sequence[Trial], folder: Path) -> CommonFault | None:
    """Of the last two trials that have ended. `folder` is the tuning's."""
    ended = [(trial, trial.outcome) for trial in trials if trial.outcome]
    if len(ended) < 2:
        return None
    (first, earlier), (second, later) = ended[-2:]
    pair = (first, second)
    stopped = f"the tuning stopped, as trials {first.number} and {second.number}"
    if earlier.reason.startswith(DEVICE_IN_USE) and later.reason.startswith(DEVICE_IN_USE):
        advice = "Free it (nvidia-smi lists its processes)"
        return CommonFault(
            pair, f"{stopped} found a device in use, which is not their plan's fault. {advice}, {_AGAIN}"
        )
    if any(outcome.measured for _, outcome in ended) or not earlier.ending == later.ending == "crashed":
        return None  # once the command has worked for some plan, a crash is likely the plan's
    if earlier.reason == later.reason == ALL_SKIPPED:
        return CommonFault(pair, f"{stopped} skipped all their steps. Raise --trial-steps, {_AGAIN}")
    errors, later_errors = (errors_before_any_step(TrialFolder(folder, trial.number)) for trial in pair)
    if not errors or errors != later_errors:
        return None
    return CommonFault(
        pair,
        f"{stopped} crashed with the same error before any step: the fault is the command's, not the plans'. "
        f"Mend it, {_AGAIN}. If the error is about an option that both plans use, pin that option in a new --dir",
    )
