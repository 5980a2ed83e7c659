"""`planner export`."""

import json
import sys
import textwrap
from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import HookFile, Inputs, Json, Settings, input_files, load_plan, warn, with_settings
from planner.files import refuse_overwrite, write_text
from planner.frameworks.export import FORMATS, SCRIPTS, export
from planner.inputs.hooks import load_hook

To = Annotated[
    str | None,
    typer.Option(
        "--to",
        metavar="TARGET",
        help=f"{', '.join(FORMATS)}, or a whole script: {' or '.join(SCRIPTS)}. Default: the plan's framework.",
    ),
]
Output = Annotated[Path | None, typer.Option("-o", "--output", metavar="FILE", help="Save it here instead.")]


@with_settings
def command(
    inputs: Inputs,
    settings: Settings,
    to: To = None,
    output: Output = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Write a plan as a launcher's flags, config or script."""
    if output:
        refuse_overwrite(output, input_files(inputs, settings, hook_file))
    plan = load_plan(inputs, settings)
    exported = export(plan, plan.framework if to is None else to, load_hook(hook_file))
    warn(exported.warnings)
    text = json.dumps(exported.data) + "\n" if as_json else exported.text
    if output:
        write_text(output, text)
    else:
        print(text, end="")
    for name, other_text in () if as_json else exported.files.items():
        if output:
            write_text(output.with_name(name), other_text)
            print(f"also wrote {output.with_name(name)}; launch from that folder", file=sys.stderr)
        else:
            print(f"# Save this as {name}, or give -o to have both files written:")
            print(textwrap.indent(other_text, "# "), end="")
