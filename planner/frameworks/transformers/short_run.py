"""Makes the Trainer's arguments, as flags or in a file, into a short trial that touches no checkpoint."""

from planner.frameworks.editing.dialect import ABSENT, Values, Written
from planner.frameworks.transformers.readers.file import tool_of

_LEFT_OUT = ("resume_from_checkpoint", "push_to_hub", "load_best_model_at_end", "logging_dir", "disable_tqdm")
# axolotl starts a tracker if any of its keys is set, whatever `report_to` says.
_LEFT_OUT_BY_AXOLOTL = (
    *("resume_from_checkpoint", "auto_resume_from_checkpoints", "save_steps", "saves_per_epoch", "save_first_step"),
    *("hub_model_id", "use_wandb", "wandb_project", "use_mlflow", "mlflow_tracking_uri", "mlflow_experiment_name"),
    *("use_comet", "comet_project_name", "use_trackio", "trackio_project_name", "use_swanlab", "swanlab_project"),
)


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
    if tool_of(written.values) == "axolotl":
        own = {name: value for name, value in trial_arguments(steps).items() if name != "report_to"}
        return own | dict.fromkeys(_LEFT_OUT_BY_AXOLOTL, ABSENT)
    prefix = "" if written.suffix else "--"
    if not written.has(f"{prefix}per_device_train_batch_size"):
        return None
    changes = trial_arguments(steps) | dict.fromkeys(_LEFT_OUT, ABSENT)
    return {prefix + name: value for name, value in changes.items()}
