"""`planner simulate`."""

from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import (
    HookFile,
    Inputs,
    Json,
    Settings,
    input_files,
    load_plan,
    print_json,
    warn,
    with_settings,
)
from planner.files import refuse_overwrite
from planner.inputs.hooks import load_hook
from simulator.errors import InputError


@with_settings
def command(
    inputs: Inputs,
    settings: Settings,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="The folder for the files.")],
    ranks: Annotated[
        str | None, typer.Option(metavar="LIST", help="Global ranks, such as 0,8-11. Default: one a pipeline rank.")
    ] = None,
    all_ranks: Annotated[bool, typer.Option("--all-ranks", help="Write every rank.")] = False,
    detailed_micro_batches: Annotated[
        int | None,
        typer.Option(metavar="N", help="Draw the first N operator by operator. Default: all that a viewer can take."),
    ] = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Write one step's operator trace and memory timeline."""
    from planner.report.views.simulation import FILES, simulation_text, write_simulation

    if all_ranks and ranks is not None:
        raise InputError("give --ranks or --all-ranks, not both")
    for name in FILES:
        refuse_overwrite(output / name, input_files(inputs, settings, hook_file))
    plan = load_plan(inputs, settings)
    hook = load_hook(hook_file)
    summary = write_simulation(
        plan, output, ranks="all" if all_ranks else ranks, micro_batches=detailed_micro_batches, hook=hook
    )
    warn(summary.notes)
    if as_json:
        print_json(summary.to_dict())
    else:
        print(simulation_text(summary))
