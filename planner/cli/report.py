"""`planner report`."""

from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import HookFile, Inputs, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import refuse_overwrite
from planner.inputs.hooks import load_hook
from planner.inputs.loading import complete, derived_keys, gather


@with_settings
def command(
    inputs: Inputs,
    settings: Settings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The page to write.")] = Path(
        "report.html"
    ),
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Write a plan as one HTML page with charts, which works offline."""
    from planner.report.page.html import write_report

    refuse_overwrite(output, input_files(inputs, settings, hook_file))
    reading = gather(inputs, settings)
    plan = complete(reading)
    warn(plan.cautions())
    write_report(output, plan, hook=load_hook(hook_file), derived=derived_keys(reading))
    if as_json:
        print_json({"output": str(output)})
    else:
        print(f"Wrote {output}; open it in a browser.")
