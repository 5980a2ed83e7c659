"""`planner verify`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from planner.cli.options import Inputs, Json, Settings, input_files, load_plan, print_json, with_settings
from planner.files import refuse_overwrite, write_data
from planner.report import terminal
from planner.report.trials.verification import verification_text
from planner.trials.verify import verify


@with_settings
def command(
    settings: Settings,
    inputs: Inputs,
    fit: Annotated[bool, Option("--fit", help="Exit with status 1 if the traced step does not fit.")] = False,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save the result, for `planner calibrate`.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a plan's memory by running the framework's real step on fake tensors. Needs no GPU."""
    if output:
        refuse_overwrite(output, input_files(inputs, settings, None))
    result = verify(load_plan(inputs, settings))
    data = {"plan": result.plan.to_dict(), "traced": result.traced.model_dump(mode="json")}
    if output:
        write_data(output, data)
    if as_json:
        print_json(data)
    else:
        print(terminal.job_lines(result.plan), verification_text(result), sep="\n\n")
    raise Exit(fit and not result.traced.fits)
