"""Makes a Megatron command into a short trial that touches no checkpoint."""

import re

from planner.frameworks.editing.dialect import ABSENT, Values, Written
from planner.frameworks.wrappers.edit import SWIFT

# Where a run is read from, written to or reported to, and what would change its first steps.
_LEFT_OUT = re.compile(
    r"(\w+_)?(save|load)(_dir|_path)?|pretrained_checkpoint|finetune|exit_on_missing_checkpoint|non_persistent_\w+"
    r"|async_save|log_progress|tensorboard_dir|wandb_\w+|use_wandb|rampup_batch_size|exit_duration_in_mins|profile"
)


def settings(written: Written, steps: int) -> Values | None:
    """`--exit-interval` leaves the learning rate's schedule, which other flags depend on, as it is."""
    if written.suffix or not written.has("--micro-batch-size") or SWIFT.recognises(written):
        return None
    left_out = {"--" + name.replace("_", "-"): ABSENT for name in written.values if _LEFT_OUT.fullmatch(name)}
    return left_out | {"--exit-interval": steps, "--log-interval": 1}
