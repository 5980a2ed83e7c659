"""`planner search`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from planner.cli.options import HookFile, Inputs, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import refuse_overwrite
from planner.hooks import load_hook
from planner.report.search import ProgressLine, search_text
from planner.search.request import load_job, load_space
from planner.search.result import Options


@with_settings
def command(
    inputs: Inputs,
    settings: Settings,
    output: Annotated[Path | None, Option("--output", "-o", metavar="FILE", help="Save the plan.")] = None,
    as_json: Json = False,
    space: Annotated[str | None, Option(metavar="NAME|FILE", help="The values to try for each strategy key.")] = None,
    per_stage_recompute: Annotated[
        bool, Option("--per-stage-recompute", help="Each rank recomputes what it needs.")
    ] = False,
    gap: Annotated[float, Option(help="Stop once no plan can be faster by this share.")] = Options.gap,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="Then give the best plan so far.")] = None,
    exhaustive: Annotated[bool, Option("--exhaustive", help="Balance every layout, and trust no bound.")] = False,
    sampler: Annotated[str, Option(metavar="bound|tpe", help="Best bound first, or Optuna's TPE.")] = Options.sampler,
    trials: Annotated[int | None, Option(help="At most this many trials in each process.")] = None,
    storage: Annotated[
        str | None, Option(metavar="FILE|URL", help="Keep the study: a journal file or a database URL.")
    ] = None,
    study: Annotated[str, Option(metavar="NAME", help="The study's name in the storage.")] = Options.study,
    jobs: Annotated[int, Option(help="Processes that share the study.")] = 1,
    alternatives: Annotated[int, Option(help="Runners-up to look for.")] = Options.alternatives,
    hook_file: HookFile = None,
) -> None:
    """Find the fastest strategy that fits. A strategy flag pins a value or lists several, as in --tp 4,8."""
    options = Options(
        load_space(space, settings),
        per_stage_recompute,
        gap,
        time_limit,
        exhaustive,
        sampler,
        trials,
        storage,
        study,
        jobs,
        alternatives,
    )
    if output:
        refuse_overwrite(output, [*input_files(inputs, settings), *filter(None, (space, hook_file, storage))])
    plan, hook = load_job(inputs, settings, options.space), load_hook(hook_file)
    warn(plan.cautions())
    with ProgressLine() as progress:
        from planner.search.run import search

        result = search(plan, options, hook, progress)
    warn(result.notes)
    if as_json:
        print_json(result.to_dict())
    else:
        print(search_text(result))
    if output:
        result.plan.save(output)
