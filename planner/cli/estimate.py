"""`planner estimate`."""

from planner.cli.options import HookFile, Inputs, Json, Settings, load_plan, print_json, warn, with_settings
from planner.hooks import load_hook
from planner.report import terminal
from planner.scenarios import priced


@with_settings
def command(inputs: Inputs, settings: Settings, hook_file: HookFile = None, as_json: Json = False) -> None:
    """Predict the step time and memory of a strategy."""
    plan = priced(load_plan(inputs, settings), load_hook(hook_file))
    warn(f"{plan.framework} would refuse this: {objection}" for objection in plan.objections)
    if as_json:
        print_json(plan.to_dict())
    else:
        print(terminal.job_lines(plan), terminal.plan_lines(plan), sep="\n\n")
