"""`planner launch`."""

import os
import shlex
import signal
import sys
from typing import Annotated

import typer

from planner.cli.options import HookFile, print_json, warn
from planner.inputs.hooks import load_hook
from planner.inputs.loading import complete, gather
from simulator.errors import InputError

PlanFile = Annotated[str, typer.Argument(metavar="PLAN", help="A plan with a strategy.")]
Program = Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="What one rank runs.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Print this rank's command, and run nothing.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print it as JSON, and run nothing.")]


def command(
    plan_file: PlanFile, program: Program, hook_file: HookFile = None, dry_run: DryRun = False, as_json: AsJson = False
) -> None:
    """Run a training command with this rank's flags and environment added. Use it under torchrun or srun."""
    from planner.trials.launch import prepare

    plan = complete(gather(plan_file, {}))
    process = prepare(plan, program, os.environ, load_hook(hook_file))
    if process.rank == 0 or dry_run or as_json:  # once for the job, not once for each GPU
        warn([*plan.cautions(), *process.warnings])
    if as_json:
        print_json({key: value for key, value in process._asdict().items() if key != "warnings"})
    elif dry_run:
        print(*(f"{key}={shlex.quote(value)}" for key, value in process.env.items()), shlex.join(process.command))
    else:
        sys.stdout.flush()
        sys.stderr.flush()
        before = signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
        try:
            os.execvpe(program[0], process.command, os.environ | process.env)
        except (OSError, ValueError) as error:
            signal.signal(signal.SIGPIPE, before)
            raise InputError(f"cannot run {program[0]!r}: {getattr(error, 'strerror', error)}") from None
