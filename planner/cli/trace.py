"""`planner trace merge` and `planner trace compare`."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from planner.cli.options import HookFile, Json, Settings, input_files, load_plan, print_json, warn, with_settings
from planner.files import refuse_overwrite, write_data
from planner.inputs.hooks import load_hook
from planner.report.file_progress import show_progress
from planner.scenarios import scenario_of
from simulator.errors import InputError
from simulator.soundness import checked_strategy
from simulator.step.estimate import Step

command = typer.Typer(
    help="Merge the traces of a real run, or compare them with a plan.", no_args_is_help=True, rich_markup_mode=None
)


@command.command()
def merge(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Megatron or PyTorch profiler traces, one a rank.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="FILE", help="The trace to write; may end in .gz.")],
    as_json: Json = False,
) -> None:
    """Merge per-rank traces into one Chrome trace."""
    from planner.evidence.traces import merge as merging
    from planner.report.trace_comparison import merged_line

    merged = merging.merge(folder, output, show_progress)
    warn(merged.notes)
    if as_json:
        print_json({**merged._asdict(), "output": str(output)})
    else:
        print(merged_line(merged, output))


@command.command()
@with_settings
def compare(
    plan_input: Annotated[str, typer.Argument(metavar="PLAN", help="The plan or launcher file of the traced run.")],
    trace: Annotated[Path, typer.Argument(metavar="TRACE", help="A merged trace, or a folder of per-rank traces.")],
    settings: Settings,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", metavar="FILE", help="Write both timelines into this trace.")
    ] = None,
    layer_costs: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Write the measured layer times, for `planner balance`.")
    ] = None,
    hook_file: HookFile = None,
    as_json: Json = False,
) -> None:
    """Set a measured step against the predicted one, stage by stage."""
    from planner.evidence.traces import chrome
    from planner.evidence.traces.compare import Comparer
    from planner.evidence.traces.merge import find_ranks
    from planner.evidence.traces.reading import measure
    from planner.report.trace_comparison import comparison_lines

    if output and layer_costs and output.resolve() == layer_costs.resolve():
        raise InputError("--output and --layer-costs name the same file")
    for path in filter(None, (output, layer_costs)):
        traces = find_ranks(trace, [], path)[1] if trace.is_dir() else [trace]
        refuse_overwrite(path, [*input_files([plan_input], settings, hook_file), *traces])
    plan = load_plan([plan_input], settings)
    scenario = scenario_of(plan, load_hook(hook_file))
    step = Step(scenario, checked_strategy(scenario, plan.chosen))
    comparer = Comparer(step, measure(trace, show_progress))
    comparison = comparer.comparison()
    warn(comparison.notes)
    if layer_costs:
        from planner.evidence.traces.layer_times import measured_table
        from planner.frameworks.sapp.write_costs import layer_description

        write_data(layer_costs, layer_description(measured_table(step, comparison)))
    if output:
        chrome.write(output, comparer.timelines(), {"displayTimeUnit": "ms"})
    if as_json:
        print_json(asdict(comparison))
    else:
        print(comparison_lines(comparison))
