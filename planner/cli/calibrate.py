"""`planner calibrate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli.options import HookFile, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import refuse_overwrite, write_data
from planner.inputs.hooks import load_hook
from planner.inputs.loading import gather
from planner.report.file_progress import show_progress
from simulator.errors import InputError


@with_settings
def command(
    files: Annotated[
        list[Path], Argument(metavar="FILE...", help="Measured plans, logs, nccl-tests output, traces, replay timings.")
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
    """Learn your cluster from its logs, traces and measured runs. The flags fill in what a file lacks."""
    from planner.evidence.learning import learn
    from planner.evidence.sources import read_evidence
    from planner.report.calibration import calibration_text, skipped_text

    if "calibration" in settings:
        raise InputError("calibrations do not stack; leave out --calibration, and give the old evidence with the new")
    refuse_overwrite(output, [*files, *input_files(plan_inputs or [], settings, hook_file)])
    context, hook = gather(plan_inputs or [], settings), load_hook(hook_file)
    warn(context.notes)
    found = []
    for path in {path.resolve(): path for path in files}.values():  # a file named twice is no more evidence
        evidence = read_evidence(path, context, show_progress, collective=collective)
        warn(evidence.notes)
        warn([skipped_text(path, evidence.skipped_lines)] if evidence.skipped_lines else [])
        found.append((path, evidence))
    learnt = learn(found, context, hook)
    warn(learnt.notes)
    write_data(output, learnt.calibration.to_dict())
    if as_json:
        print_json(learnt.to_dict() | {"skipped_lines": sum(evidence.skipped_lines for _, evidence in found)})
    else:
        print(calibration_text(learnt, output))
