"""`planner calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli.options import HookFile, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import refuse_overwrite, write_data
from planner.inputs.hooks import load_hook
from planner.report.file_progress import show_progress


@with_settings
def command(
    files: Annotated[
        list[Path],
        Argument(metavar="FILE...", help="Measured plans, logs, nccl-tests output, traces, verify results."),
    ],
    settings: Settings,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE", help="The calibration to write.")],
    plan_inputs: Annotated[
        list[str] | None, Option("--plan", metavar="INPUT", help="The run's config, for what a file does not say.")
    ] = None,
    collective: Annotated[
        str | None, Option(metavar="NAME", help="The test, such as all_reduce, of nccl-tests output that omits it.")
    ] = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Learn your cluster from its logs, traces and measured runs. The flags fill in what a file lacks.

    With --calibration, the evidence is added to that one.
    """
    from planner.evidence.calibrating import calibrate
    from planner.report.trials.calibration import calibration_text

    refuse_overwrite(output, [*files, *input_files(plan_inputs or [], settings, hook_file)])
    hook = load_hook(hook_file)
    learnt = calibrate(
        files, settings, plan=plan_inputs or [], collective=collective, hook=hook, progress=show_progress
    )
    warn(learnt.notes)
    write_data(output, learnt.calibration.to_dict())
    if as_json:
        print_json(learnt.to_dict())
    else:
        print(calibration_text(learnt, output))
