"""Makes the Trainer's arguments, as flags or in a file, into a short trial that touches no checkpoint."""

from planner.frameworks.editing.dialect import ABSENT, Values, Written

_LEFT_OUT = ("resume_from_checkpoint", "push_to_hub", "load_best_model_at_end", "logging_dir", "disable_tqdm")


def trial_arguments(steps: int) -> Values:
    """A script may save its model at the end whatever the strategy, so the output goes to the scratch folder."""
    return {
        "max_steps": steps,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "output_dir": "trial-output",
    }


def settings(written: Written, steps: int) -> Values | None:
    prefix = "" if written.suffix else "--"
    if not written.has(f"{prefix}per_device_train_batch_size"):
        return None
    changes = trial_arguments(steps) | dict.fromkeys(_LEFT_OUT, ABSENT)
    return {prefix + name: value for name, value in changes.items()}
