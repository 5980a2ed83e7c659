"""`planner report`."""

from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import HookFile, Inputs, Json, Settings, input_files, load_plan, print_json, with_settings
from planner.files import refuse_overwrite
from planner.inputs.hooks import load_hook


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
    from planner.report.html import write_report

    refuse_overwrite(output, input_files(inputs, settings, hook_file))
    write_report(output, load_plan(inputs, settings), hook=load_hook(hook_file))
    if as_json:
        print_json({"output": str(output)})
    else:
        print(f"Wrote {output}; open it in a browser.")
