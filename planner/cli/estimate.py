"""`planner estimate`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from planner.cli.options import HookFile, Json, Settings, load_plan, print_json, warn, with_settings
from planner.hooks import load_hook
from planner.report import runs as runs_table
from planner.report import terminal
from planner.runs import estimate_runs
from planner.scenarios import priced
from simulator.errors import InputError
from simulator.layers.hook import Hook


@with_settings
def command(
    settings: Settings,
    inputs: Annotated[
        list[str] | None,
        Argument(
            metavar="INPUT...", help="A plan, a model or launcher file, or a preset. Several are merged in order."
        ),
    ] = None,
    runs: Annotated[Path | None, Option(metavar="FILE", help="Price each plan of a JSON Lines file.")] = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Predict the step time and memory of a strategy."""
    if bool(inputs) == bool(runs):
        raise InputError("give either INPUT or --runs FILE")
    if runs:
        return _price_runs(runs, settings, load_hook(hook_file), as_json)
    plan = priced(load_plan(inputs or [], settings), load_hook(hook_file))
    warn(f"{plan.framework} would refuse this: {objection}" for objection in plan.objections)
    if as_json:
        print_json(plan.to_dict())
    else:
        print(terminal.job_lines(plan), terminal.plan_lines(plan), sep="\n\n")


def _price_runs(path: Path, settings: Settings, hook: Hook | None, as_json: bool) -> None:
    records = failed = 0
    cautions: set[str] = set()
    for records, outcome in enumerate(estimate_runs(path, settings, hook), 1):
        if as_json:
            print_json(outcome.to_dict())
        else:
            print(*[runs_table.HEADER][: records == 1], runs_table.row(outcome), sep="\n", flush=True)
        failed += outcome.plan is None
        if outcome.plan and (new := [line for line in outcome.plan.cautions() if line not in cautions]):
            warn(new)
            cautions.update(new)
    if failed == records:
        raise InputError(f"{path}: {'no record could be priced' if records else 'holds no records'}")
    if failed:
        warn([f"{failed:,} of {records:,} records could not be priced"])
