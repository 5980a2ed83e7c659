"""`planner replay`."""

from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import HookFile, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import refuse_overwrite, write_data
from planner.inputs.hooks import load_hook
from planner.inputs.loading import gather
from planner.report.file_progress import show_progress
from simulator.errors import InputError


@with_settings
def command(
    logs: Annotated[
        list[Path], typer.Argument(metavar="LOG...", help="RCCL recorder files or NCCL debug logs, or their folder.")
    ],
    settings: Settings,
    plans: Annotated[
        list[str] | None,
        typer.Option(
            "--plan", metavar="INPUT", help="Replay on this plan's cluster, and check the traffic against it."
        ),
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="Training steps in the logs; default: estimated.")
    ] = None,
    execute: Annotated[bool, typer.Option("--execute", help="Under torchrun: really make the calls.")] = False,
    output: Annotated[
        Path | None,
        typer.Option("--output", "-o", metavar="FILE", help="Write a trace or, with --execute, the timings."),
    ] = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Rebuild a job's collectives from its logs, check that the ranks agree, and replay them."""
    from planner.evidence.replay import job as jobs
    from planner.evidence.replay import summary as summaries
    from planner.report import replay as text

    if output:
        refuse_overwrite(output, [*jobs.log_files(logs), *input_files(plans or [], settings, hook_file)])
    if execute and (plans or settings or steps):
        raise InputError("--execute measures the cluster that it runs on; leave out --plan and the plan's flags")
    if execute:
        return _execute(logs, output, as_json)
    given = gather(plans or [], settings)
    checks = bool(plans) or "model" in settings
    if steps and not checks:
        raise InputError("--steps belongs to the check against a plan; give --plan")
    if (output or "cluster" in given.values) and "device" not in given.values.get("cluster", {}):
        raise InputError("a replay's times need a cluster; give --device, such as --device a100, or --plan")
    job = jobs.read_job(logs, show_progress)
    check = summaries.check_plan(job, given, load_hook(hook_file), steps) if checks else None
    summary = summaries.summarise(job, summaries.pricing_for(job, given), check, output)
    warn(summary.notes)
    if as_json:
        print_json(summary.to_dict())
    else:
        print(text.summary_lines(summary))


def _execute(logs: list[Path], output: Path | None, as_json: bool) -> None:
    from planner.evidence.replay.execute import execute, launched_rank
    from planner.evidence.replay.job import read_job
    from planner.report.replay import timing_lines

    speaks = launched_rank() == 0
    if output and speaks and not output.resolve().parent.is_dir():  # before the cluster's time is spent
        raise InputError(f"cannot write {output}: its folder does not exist")
    job = read_job(logs, show_progress if speaks else None)
    timings = execute(job)
    if not speaks:
        return
    warn(job.notes)
    if as_json:
        print_json(timings.to_dict())
    else:
        print(timing_lines(timings))
    if output:
        write_data(output, timings.to_dict())
