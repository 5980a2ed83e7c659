"""Makes a torchtitan TOML or recipe into a short trial that touches no checkpoint."""

import shlex
from pathlib import Path

from planner.frameworks.editing.dialect import Values, Written
from planner.frameworks.torchtitan import write_recipe
from planner.frameworks.writing.environment import allocator
from planner.frameworks.writing.target import Run, Start
from planner.frameworks.writing.text import shell_exports, shell_file

_SWITCHED_OFF = (
    "metrics.enable_wandb",
    "metrics.enable_tensorboard",
    "profiling.enable_profiling",
    "validation.enable",
)
_USAGE = "further options of torchtitan.train"
_TRIAL_OF_RECIPE = """

def trial() -> Trainer.Config:
    config = plan()
    config.training.steps = {steps}
    config.metrics.log_freq = 1
    return config
"""


def settings(written: Written, steps: int) -> Values | None:
    if written.framework != "torchtitan" or not written.suffix:
        return None
    switch = "checkpoint.enable_checkpoint" if written.has("checkpoint.enable_checkpoint") else "checkpoint.enable"
    switched_off = {name: False for name in (switch, *_SWITCHED_OFF) if written.has(name)}
    return switched_off | {"job.dump_folder": "./trial-output", "training.steps": steps, "metrics.log_freq": 1}


def toml_arguments(steps: int) -> list[str]:
    return ["--training.steps", str(steps), "--metrics.log_freq", "1"]


def toml_start(run: Run, config: Path) -> Start:
    program = f'-m torchtitan.train --job.config_file {shlex.quote(str(config))} "$@"'
    return Start(_USAGE, shell_exports(allocator(run)), program, ())


def recipe_start(run: Run, steps: int) -> Start:
    """The releases with recipes take no settings on the command line."""
    written = write_recipe.TARGET.write(run)
    recipe = shell_file("planner_trial.py", written.text + _TRIAL_OF_RECIPE.format(steps=steps))
    program = '-m torchtitan.train --module planner_trial --config trial "$@"'
    return Start(_USAGE, shell_exports(allocator(run)) + recipe, program, written.warnings)
