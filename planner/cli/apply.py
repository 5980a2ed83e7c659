"""`planner apply`."""

import sys
from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import HookFile, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import guarding_inputs, refuse_overwrite
from planner.inputs.caller import SETTINGS as CALLER_SETTINGS
from planner.inputs.hooks import load_hook
from planner.inputs.loading import complete, gather
from simulator.errors import InputError

PlanFile = Annotated[str, typer.Argument(metavar="PLAN", help="A plan with a strategy.")]
OwnFile = Annotated[Path, typer.Argument(metavar="FILE", help="Your launch script or config.")]
Output = Annotated[Path | None, typer.Option("-o", "--output", metavar="NEW", help="Save the changed file here.")]
InPlace = Annotated[bool, typer.Option("--in-place", help="Replace FILE, and any file of its that must change.")]


@with_settings
def command(
    plan_file: PlanFile,
    file: OwnFile,
    settings: Settings,
    output: Output = None,
    in_place: InPlace = False,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Change your own launch script or config to a plan. Prints a diff, unless it is told where to save."""
    from planner.frameworks.apply import apply

    if output and in_place:
        raise InputError("give -o or --in-place, not both")
    if output and output.exists() and file.exists() and output.samefile(file):
        raise InputError(f"{output} is the file itself; give --in-place to replace it")
    if output:
        refuse_overwrite(output, input_files([plan_file], settings, hook_file))
    plan = complete(gather(plan_file, settings))
    caller = {key: settings.get(key) for key in CALLER_SETTINGS}
    applied = apply(plan, file, output, settings=caller, hook=load_hook(hook_file))
    warn(applied.warnings)
    saves = bool(output or in_place)
    if output:
        applied.save()
    elif in_place:
        with guarding_inputs():  # afresh: these files were read, and replacing them is what was asked for
            applied.save()
    written = [str(path) for path in applied.files] if saves else []
    if as_json:
        print_json(applied.to_dict() | {"written": written})
    elif written:
        print(*(f"  {change}" for change in applied.changes), f"Wrote {', '.join(written)}", sep="\n")
    elif applied.diff:
        print(applied.diff, end="")
    else:
        print(f"{file} is the plan already", file=sys.stderr)
