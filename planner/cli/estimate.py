"""`planner estimate`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from planner.cli.options import INPUT_HELP, HookFile, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import refuse_overwrite, write_json
from planner.inputs.hooks import load_hook
from planner.inputs.loading import complete, derived_keys, gather
from planner.report import runs as runs_table
from planner.report import terminal, words
from planner.runs import estimate_runs
from planner.scenarios import priced
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.spec.record import Gib, parse_value


@with_settings
def command(
    settings: Settings,
    inputs: Annotated[list[str] | None, Argument(metavar="INPUT...", help=INPUT_HELP)] = None,
    runs: Annotated[Path | None, Option(metavar="FILE", help="Price each plan of a JSON Lines file instead.")] = None,
    fit: Annotated[bool, Option("--fit", help="Exit with status 1 if it does not fit, with --margin free.")] = False,
    tolerance: Annotated[
        str, Option(metavar="GIB", help="A peak this near the limit fits, and is called close.")
    ] = "0",
    explain: Annotated[bool, Option("--explain", help="Show the arithmetic.")] = False,
    stage: Annotated[int | None, Option(metavar="N", help="Explain only this stage, counted from 0.")] = None,
    op: Annotated[str | None, Option(metavar="NAME", help="Explain only this operator.")] = None,
    layer_costs: Annotated[
        Path | None, Option(metavar="FILE", help="Write the layers' costs, as `planner balance` reads them.")
    ] = None,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="PATH", help="Save the plan; with --explain, a folder for that.")
    ] = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Predict a strategy's step time and memory, and say how to make it fit."""
    tolerance_gib = parse_value(Gib, tolerance, "tolerance")
    explain = explain or stage is not None or op is not None
    if runs and (inputs or explain or layer_costs or output):
        raise InputError("--runs goes without INPUT, --explain, --layer-costs and --output")
    if runs:
        raise Exit(not _price_runs(runs, settings, load_hook(hook_file), tolerance_gib, as_json) and fit)
    if not inputs:
        raise InputError("give INPUT, such as a plan or a preset, or --runs FILE")

    from planner.frameworks.sapp.write_costs import describe_plan
    from planner.questions.verdict import judge
    from planner.report import advice, explanation

    written = [output / name for name in explanation.FILES] if output and explain else [output]
    for path in filter(None, [*written, layer_costs]):
        refuse_overwrite(path, input_files(inputs, settings, hook_file))
    if output and layer_costs and output.resolve() == layer_costs.resolve():
        raise InputError(f"{output} is named for two outputs")
    reading = gather(inputs, settings)
    given = complete(reading)
    hook = load_hook(hook_file)
    warn(given.cautions())
    plan = priced(given, hook)
    warn(words.objections(plan))
    judged = judge(given, plan, hook, tolerance_gib, derived_keys(reading))
    explained = explanation.explain(plan, hook, stage, op) if explain else None

    if layer_costs:
        write_json(layer_costs, describe_plan(plan, hook))
    if output and explained:
        explanation.save_explanation(explained, output)
    elif output:
        plan.save(output)
    if as_json:
        print_json(plan.to_dict() | {"advice": judged.to_dict()} | ({"explain": explained} if explained else {}))
    else:
        blocks = [terminal.job_lines(plan), terminal.plan_lines(plan)]
        blocks += [explanation.explanation_text(explained)] if explained else []
        if fit or judged.verdict == "close" or not (plan.predicted and plan.predicted.safe):
            blocks.append(advice.advice_text(plan, judged))
        print(*blocks, sep="\n\n")
    raise Exit(fit and judged.verdict == "over")


def _price_runs(path: Path, settings: Settings, hook: Hook | None, tolerance_gib: float, as_json: bool) -> bool:
    """Whether every record is known to fit."""
    records = 0
    failed = 0
    all_fit = True
    cautions: set[str] = set()
    for records, outcome in enumerate(estimate_runs(path, settings, hook), 1):
        if as_json:
            print_json(outcome.to_dict())
        else:
            print(*[runs_table.HEADER][: records == 1], runs_table.row(outcome), sep="\n")
        sys.stdout.flush()
        failed += outcome.plan is None
        all_fit &= outcome.fits(tolerance_gib)
        if outcome.plan and (new := [line for line in outcome.plan.cautions() if line not in cautions]):
            warn(new)
            cautions.update(new)
    if failed == records:
        raise InputError(f"{path}: {'no record could be priced' if records else 'holds no records'}")
    if failed:
        warn([runs_table.failures(failed, records)])
    return all_fit
