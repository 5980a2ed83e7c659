"""`planner balance`."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Option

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
from planner.files import naming, refuse_overwrite, write_data
from planner.inputs.hooks import load_hook
from planner.inputs.quantities import BYTES, quantity
from planner.optimize.result import Options
from planner.report import words
from planner.scenarios import priced
from searchspaces.space import Space
from simulator.errors import InputError

DESCRIPTION_FLAGS = ("pp", "vpp", "schedule", "micro_batches")


@with_settings
def command(
    inputs: Inputs,
    settings: Settings,
    output: Annotated[
        Path | None, Option("--output", "-o", metavar="FILE", help="Save the plan, or a layer description's answer.")
    ] = None,
    as_json: Json = False,
    micro_batches: Annotated[str | None, Option(metavar="N", help="In a step. For a layer description.")] = None,
    memory: Annotated[
        str | None, Option(metavar="MB", help="Of a device: 56000 or 80GiB. For a layer description.")
    ] = None,
    per_stage_recompute: Annotated[
        bool, Option("--per-stage-recompute", help="Each rank recomputes what it needs.")
    ] = False,
    gap: Annotated[float, Option(help="Stop once no split can be faster by this share.")] = Options.gap,
    time_limit: Annotated[float | None, Option(metavar="SECONDS", help="Then give the best split so far.")] = None,
    hook_file: HookFile = None,
) -> None:
    """Choose layers and recompute per stage, for a plan's degrees or for a SAPP layer description."""
    from planner.frameworks.sapp.read_costs import find_description

    options = Options(per_stage_recompute=per_stage_recompute, gap=gap, time_limit_s=time_limit)
    if output:
        refuse_overwrite(output, input_files(inputs, settings, hook_file))
    if description := next(filter(None, map(find_description, inputs)), None):
        if len(inputs) > 1 or hook_file:
            raise InputError("a layer description holds all the costs, so it takes no other input and no hook")
        given = settings | {"micro_batches": micro_batches}
        answer, text = _description(inputs[0], description, given, memory, options)
        saved = answer
    elif micro_batches or memory:
        raise InputError(
            "--micro-batches and --memory are for a layer description; a plan has --global-batch and --margin"
        )
    else:
        answer, text = _plan(inputs, settings, options, hook_file)
        saved = answer["plan"]
    if as_json:
        print_json(answer)
    else:
        print(text)
    if output:
        write_data(output, saved)


def _pinned(options: Options, **values: Any) -> Options:
    return replace(options, space=Space.parse(values))


def _description(
    name: str, data: Mapping[str, Any], settings: Settings, memory: str | None, options: Options
) -> tuple[dict[str, Any], str]:
    from planner.frameworks.sapp.read_costs import read_problem
    from planner.questions.profiled import balance
    from planner.report.balance import description_text

    options = _pinned(options, layers_per_stage=settings.pop("layers_per_stage", None))
    if idle := [key for key in settings if key not in DESCRIPTION_FLAGS]:
        raise InputError(
            f"{idle[0]} has no effect on a layer description, "
            "which takes --pp, --vpp, --schedule, --micro-batches, --memory and --layers-per-stage"
        )
    memory_bytes = None if memory is None else quantity("--memory", memory, BYTES, "56000 (MB) or 80GiB")
    with naming(name):
        problem, notes = read_problem(data, settings, memory_bytes)
    warn(notes)
    found = balance(problem, options)
    return {"plan": None, "balance": found.to_dict()}, description_text(found)


def _plan(
    inputs: list[str], settings: Settings, options: Options, hook_file: Path | None
) -> tuple[dict[str, Any], str]:
    """A split or a count in the file is only the baseline. As a flag, it is kept."""
    from planner.balancing import problem_of
    from planner.questions.profiled import balance, balanced_plan
    from planner.report.balance import plan_text
    from simulator.cost.table import split_of

    hook = load_hook(hook_file)
    before = priced(load_plan(inputs, settings), hook)
    keeps_sizes = "layers_per_stage" in settings or "encoder_layers_per_stage" in settings
    options = _pinned(
        options,
        layers_per_stage=list(map(sum, split_of(before.chosen))) if keeps_sizes else None,
        recompute_layers=[before.chosen.recompute_layers] if "recompute_layers" in settings else None,
    )
    found = balance(problem_of(before, hook), options)
    plan = balanced_plan(before, found.split, hook)
    warn(words.objections(plan))
    with_lists = not (plan.chosen.recompute_modules or plan.model.encoders)  # MindFormers' lists cannot hold these
    answer = found.to_dict() | ({} if with_lists else {"mindformers": None})
    return {"plan": plan.to_dict(), "balance": answer}, plan_text(found, plan, before, with_lists=with_lists)
