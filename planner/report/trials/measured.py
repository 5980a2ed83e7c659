"""Measurements beside predictions, as short text."""

from collections.abc import Mapping

from planner.plan import Measured, Plan
from planner.report import words
from simulator.errors import InputError
from simulator.step.prediction import Prediction

PEAKS = {"peak_allocated_gib": "allocated", "peak_reserved_gib": "reserved"}
LEAST_CORRECTION_SHOWN = 0.005
RESERVED_TOLERANCE = 1.05  # a run that reserved no more than this times the prediction agrees with it


def signed_error(predicted: float, measured: float) -> str:
    """Positive where the prediction is too high."""
    return f"{predicted / measured - 1:+z.1%}"


def step_text(predicted: Prediction) -> str:
    """The step time, and how well it is known."""
    time = words.seconds(predicted.step_time_s)
    if "step_time_s" in predicted.measured:
        return f"{time} (measured)"
    low, high = map(words.seconds, predicted.step_time_range_s)
    return f"{time} (80% range {low} to {high})"


def measured_rows(plan: Plan) -> list[tuple[str, str]]:
    """What the plan's own run says, or else what the calibration's runs changed."""
    predicted = plan.predicted
    assert predicted
    lines = _own_run(plan.measured, predicted) if isinstance(plan.measured, Mapping) else []
    lines = lines or _from_calibration(predicted)
    return [("" if index else "Measured", line) for index, line in enumerate(lines)]


def _own_run(given: Mapping[str, object], predicted: Prediction) -> list[str]:
    known = {key: given[key] for key in Measured.model_fields if key in given}
    try:
        measured = Measured.parse(known)
    except InputError:  # a plan's `measured` may hold anything
        return []
    if measured.oom:
        return ["it ran out of memory, " + ("although it is predicted to fit" if predicted.fits else "as predicted")]
    lines = []
    if measured.step_time_s:
        simulated_s = predicted.simulated_step_time_s or predicted.step_time_s
        error = signed_error(simulated_s, measured.step_time_s)
        lines.append(f"{words.seconds(measured.step_time_s)} a step; predicted {words.seconds(simulated_s)} ({error})")
    for key, kind in PEAKS.items():
        if peak_gib := getattr(measured, key):
            expected_gib = getattr(predicted, key)
            beside = f"; predicted {expected_gib:.1f} ({signed_error(expected_gib, peak_gib)})"
            lines.append(f"{peak_gib:.1f} GiB {kind}" + ("" if key in predicted.measured else beside))
    if measured.peak_reserved_gib:
        lines += _about_cache(measured.peak_reserved_gib, predicted)
    return lines


def _from_calibration(predicted: Prediction) -> list[str]:
    lines = []
    simulated_s = predicted.simulated_step_time_s
    if simulated_s and "step_time_s" in predicted.measured:
        error = signed_error(simulated_s, predicted.step_time_s)
        lines.append(f"this plan was timed; the simulator says {words.seconds(simulated_s)} ({error})")
    elif simulated_s and abs(change := predicted.step_time_s / simulated_s - 1) >= LEAST_CORRECTION_SHOWN:
        lines.append(f"only plans like this one, which move its step time by {change:+.1%}")
    if "fits" in predicted.measured and not predicted.fits:
        lines.append("this plan ran out of memory")
    peaks = [f"{getattr(predicted, key):.1f} GiB {kind}" for key, kind in PEAKS.items() if key in predicted.measured]
    if peaks:
        lines.append(", ".join(peaks))
    if "peak_reserved_gib" in predicted.measured:
        lines += _about_cache(predicted.peak_reserved_gib, predicted)
    return lines


def _about_cache(reserved_gib: float, predicted: Prediction) -> list[str]:
    """If a run reserved more than its plan is said to need, and the predicted cache accounts for that."""
    needed_gib = max(rank.needed_gib for rank in predicted.memory_by_rank)
    if not needed_gib < reserved_gib <= RESERVED_TOLERANCE * predicted.peak_reserved_gib:
        return []
    cache_gib = reserved_gib - predicted.peak_allocated_gib
    return [f"about {cache_gib:.1f} of it is cache; the allocator frees most of that before it fails"]
