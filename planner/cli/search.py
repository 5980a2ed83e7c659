"""`planner search`."""

import shlex
from pathlib import Path
from typing import Annotated

from typer import Option

from planner.cli import answers
from planner.cli.options import HookFile, Inputs, Json, Settings, input_files, print_json, warn, with_settings
from planner.files import refuse_overwrite, require_folder_of
from planner.frameworks.export import export_cautions, first_format
from planner.inputs.hooks import load_hook
from planner.inputs.quantities import is_several
from planner.optimize.request import load_job, load_space
from planner.optimize.result import Options
from planner.plan import Plan
from simulator.errors import InputError, NothingFitsError
from simulator.layers.hook import Hook

REPORT_ALTERNATIVES = 10  # so that its chart has candidates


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
    alternatives: Annotated[int | None, Option(help="Runners-up to look for: 3, or 10 with --report.")] = None,
    why: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Say why this choice lost, as in tp=8 or tp=8,pp=2.")
    ] = None,
    report: Annotated[Path | None, Option(metavar="FILE", help="Write an HTML report.")] = None,
    longest_sequence: Annotated[
        bool, Option("--longest-sequence", help="Find the longest sequence that fits, and its plan.")
    ] = False,
    tokens: Annotated[str | None, Option(metavar="COUNT", help="Size a run of this many tokens, such as 15T.")] = None,
    price_per_gpu_hour: Annotated[
        str | None, Option(metavar="PRICE", help="For sizing: one price, or one for each device.")
    ] = None,
    deadline: Annotated[str | None, Option(metavar="DAYS", help="For sizing: days, or 36h, or 4w.")] = None,
    gpu_hours_per_failure: Annotated[
        str | None, Option(metavar="HOURS", help="For sizing: how rarely the job fails, or never. Default: 51k.")
    ] = None,
    checkpoint_pause: Annotated[
        str | None, Option(metavar="TIME", help="For sizing: how long a save holds up training. Default: 10s.")
    ] = None,
    restart_time: Annotated[
        str | None, Option(metavar="TIME", help="For sizing: from a failure to training again. Default: 10min.")
    ] = None,
    hook_file: HookFile = None,
) -> None:
    """Find the fastest strategy that fits. Strategy flags narrow the search, as --pp 4 and --tp 4,8 do.

    Several values of --gpus, --device or --global-batch (64,128 or 64..1024) give days against cost.
    """
    if alternatives is None:
        alternatives = REPORT_ALTERNATIVES if report else Options.alternatives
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
    goal = (tokens, price_per_gpu_hour, deadline, gpu_hours_per_failure, checkpoint_pause, restart_time)
    sizing = any(flag is not None for flag in goal) or any(
        is_several(settings.get(key)) for key in ("gpus", "global_batch")
    )
    sizing |= "," in settings.get("device", "") and not Path(settings["device"]).is_file()
    if longest_sequence and (sizing or "seq_len" in settings):
        raise InputError("--longest-sequence chooses the length for one cluster, so it takes no --seq-len or sizing")
    read = [*input_files(inputs, settings, hook_file), *settings.get("device", "").split(","), *filter(None, [space])]
    _check_outputs(output, report, storage, read)
    choices = _choices(why or [])
    hook = load_hook(hook_file)
    if sizing:
        from planner.questions.sizing_request import GoalFlags, sizing_of

        grid, target = sizing_of(inputs, settings, options.space, GoalFlags(*goal), hook)
        warn(dict.fromkeys(line for plan in grid for line in plan.cautions()))
        warn(dict.fromkeys(line for plan in grid for line in export_cautions(plan, hook)))
        answer = answers.sized(grid, target, options, hook)
    else:
        plan = load_job(inputs, settings, options.space)
        if plan.measured:
            from planner.evidence.calibrating import calibrated_on_itself

            plan = calibrated_on_itself(plan, hook)
        warn([*plan.cautions(), *export_cautions(plan, hook)])
        answer = (answers.longest if longest_sequence else answers.fastest)(plan, options, hook)
    unsaved = None
    if output and not answer.failure:  # first, since a closed pipe ends the command
        try:
            answer.plan.save(output)
        except InputError as error:  # a long search's answer is still worth printing
            unsaved = error
    if choices:
        answers.add_whys(answer, choices, options, hook)
    if as_json:
        print_json(answer.data)
    else:
        print(*answer.sections, sep="\n\n")
    if unsaved:
        raise unsaved
    if report:
        from planner.report.page.html import write_report

        write_report(report, answer.plan, hook=hook, result=answer.result, sizing=answer.sizing)
    if answer.failure:
        raise NothingFitsError(answer.failure)
    if not as_json:
        print(f"\n{_next_step(answer.plan, output, hook_file, hook, inputs, settings)}")


def _check_outputs(output: Path | None, report: Path | None, storage: str | None, read: list[str]) -> None:
    written = [Path(path) for path in (output, report, storage and storage.removeprefix("sqlite:///")) if path]
    if len({path.resolve() for path in written}) < len(written):
        raise InputError("--output, --report and --storage each need a file of their own")
    for path in filter(None, (output, report)):
        require_folder_of(path)
        refuse_overwrite(path, [*read, *filter(None, [storage])])


def _choices(asked: list[str]) -> list[dict[str, str]]:
    if not asked:
        return []
    from planner.questions.why import MAX_QUESTIONS, parse_choice

    if len(asked) > MAX_QUESTIONS:
        raise InputError(f"--why is given {len(asked)} times, above the limit of {MAX_QUESTIONS}")
    return list(map(parse_choice, asked))


def _next_step(
    plan: Plan, output: Path | None, hook_file: Path | None, hook: Hook | None, inputs: list[str], settings: Settings
) -> str:
    from planner.frameworks.editing.hint import apply_arguments

    saved = str(output or "plan.yaml")
    if own_file := apply_arguments(plan, inputs, settings):
        words = ["planner", "apply", saved, *own_file]
    elif target := first_format(plan, hook):
        words = ["planner", "export", saved, *(["--to", target] if target != plan.framework else [])]
    else:
        words = ["planner", "report", saved, "-o", "report.html"]
    words += ["--hook", str(hook_file)] if hook_file else []
    return (
        f"Next: {shlex.join(words)}" if output else f"Next: save the plan with -o plan.yaml, then {shlex.join(words)}"
    )
