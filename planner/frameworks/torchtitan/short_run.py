"""Makes a torchtitan TOML into a short trial that touches no checkpoint."""

from planner.frameworks.editing.dialect import Values, Written

_SWITCHED_OFF = (
    "metrics.enable_wandb",
    "metrics.enable_tensorboard",
    "profiling.enable_profiling",
    "validation.enable",
)


def settings(written: Written, steps: int) -> Values | None:
    if written.framework != "torchtitan" or not written.suffix:
        return None
    switch = "checkpoint.enable_checkpoint" if written.has("checkpoint.enable_checkpoint") else "checkpoint.enable"
    switched_off = {name: False for name in (switch, *_SWITCHED_OFF) if written.has(name)}
    return switched_off | {"job.dump_folder": "./trial-output", "training.steps": steps, "metrics.log_freq": 1}
