"""`planner tune`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli.options import HookFile, Json, Settings, print_json, warn, with_settings
from planner.inputs.hooks import load_hook
from planner.trials.tuning.request import Trial, TuneOptions
from simulator.errors import NothingFitsError

LAUNCHER_HELP = "local: here; slurm: as jobs; none: only write the scripts. auto is local if the devices are here."


@with_settings
def command(
    settings: Settings,
    folder: Annotated[Path, Option("--dir", metavar="DIR", help="Keeps the trials. The same command resumes.")],
    inputs: Annotated[
        list[str] | None, Argument(metavar="INPUT... [-- COMMAND]", help="Your launch script, or any other input.")
    ] = None,
    trials: Annotated[int, Option(metavar="N", help="At most this many in all.")] = TuneOptions.trials,
    candidates: Annotated[
        Path | None, Option(metavar="FILE", help="Choose only among these plans, one on each line.")
    ] = None,
    space: Annotated[str | None, Option(metavar="NAME|FILE", help="The search space, as for search.")] = None,
    launcher: Annotated[str, Option(metavar="NAME", help=LAUNCHER_HELP)] = TuneOptions.launcher,
    at_once: Annotated[int | None, Option(metavar="N", help="Trials at a time. Default: 1 here, and else 2.")] = None,
    sbatch: Annotated[
        list[str] | None, Option(metavar="OPTION", help="For sbatch, as in --sbatch=--partition=debug. Repeatable.")
    ] = None,
    trial_steps: Annotated[int, Option(metavar="N", help="Training steps of a trial.")] = TuneOptions.steps,
    timeout: Annotated[float, Option(metavar="SECONDS", help="The longest trial.")] = TuneOptions.timeout_s,
    hang_after: Annotated[
        float, Option(metavar="SECONDS", help="A trial that prints nothing for so long has hung.")
    ] = TuneOptions.hang_after_s,
    budget: Annotated[float | None, Option(metavar="GPU-HOURS", help="For all trials together.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Show what would run.")] = False,
    command_words: Annotated[list[str] | None, Option("--command-word", hidden=True)] = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Try a few plans for real, learn from each, and settle on the fastest that was measured.

    A trial is your script with the plan applied, or an exported script, or the COMMAND after `--`. That finds its plan
    at $PLANNER_PLAN, and writes a `measured` object to $PLANNER_RESULT or prints a training log.
    """
    from planner.report.trials.tuning import progress_line, tuning_text
    from planner.trials.tuning.run import tune

    def show(trial: Trial) -> None:
        print(progress_line(trial), file=sys.stderr)

    options = TuneOptions(
        folder=folder,
        trials=trials,
        command=tuple(command_words or ()),
        launcher=launcher,
        at_once=at_once,
        sbatch=tuple(sbatch or ()),
        steps=trial_steps,
        timeout_s=timeout,
        hang_after_s=hang_after,
        budget_gpu_hours=budget,
        dry_run=dry_run,
    )
    hook = load_hook(hook_file)
    result = tune(inputs or [], settings, options, candidates=candidates, space=space, hook=hook, progress=show)
    warn(result.notes)
    if as_json:
        print_json(result.to_dict())
    else:
        print(tuning_text(result))
    if result.plan is None and not result.waiting:
        raise NothingFitsError(f"no trial finished; their logs are in {folder}")


def name_command_words(arguments: list[str]) -> list[str]:
    """The parser would add what follows `--` to the inputs, so each such word becomes a hidden option."""
    if "--" not in arguments:
        return arguments
    end = arguments.index("--")
    return [*arguments[:end], *(part for word in arguments[end + 1 :] for part in ("--command-word", word))]
