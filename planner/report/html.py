"""One self-contained page that shows a plan to someone who has never used the planner."""

import json
from collections.abc import Iterator
from importlib.resources import files
from os import PathLike
from pathlib import Path
from string import Template

from planner.files import write_text
from planner.frameworks.export import FORMATS, export
from planner.optimize.result import SearchResult
from planner.plan import Plan
from planner.questions.sizing import Sizing
from planner.report import charts, terminal, words
from planner.report.choices import search_section, sizing_section
from planner.report.markup import Html, join, section, tag
from planner.scenarios import priced, scenario_of
from simulator.errors import InputError
from simulator.layers.hook import Hook
from simulator.step.estimate import Step
from simulator.step.prediction import Prediction
from simulator.timeline.step import Timeline

MOST_PASSES = 12_000  # bars that a browser still draws at once


def write_report(
    path: str | PathLike[str],
    plan: Plan,
    *,
    hook: Hook | None = None,
    result: SearchResult | None = None,
    sizing: Sizing | None = None,
) -> None:
    """Write the page of a plan, with the search or the sizing that chose it."""
    from plotly.offline import get_plotlyjs

    plan = priced(plan, hook)
    predicted, title = plan.predicted, f"Training plan for {plan.model.name}"
    assert predicted
    job, *assumptions = terminal.job_lines(plan).splitlines()
    timeline = _timeline(plan, hook)
    figures = {
        "schedule": charts.schedule(timeline),
        "memory-by-rank": charts.memory_by_rank(predicted),
        "memory-over-time": charts.memory_over_time(timeline, predicted),
        "time-by-cause": charts.time_by_cause(predicted),
    }
    body = [
        tag("header", tag("h1", title), tag("p", job)),
        _tiles(predicted),
        _cautions(plan, predicted),
        section("How the work is split", "The settings to train with.", _settings(plan, predicted), css="half"),
        _launch(plan, hook),
        *_step_sections(timeline, predicted),
    ]
    if sizing:  # how many devices comes before how to split them
        part, figures["sizing"] = sizing_section(sizing)
        body.insert(3, part)
    if result:
        part, figures["candidates"] = search_section(result, hook)
        body.append(part)
    body.append(tag("footer", " ".join(["Every figure is simulated, not measured.", *assumptions])))
    page = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    data = json.dumps(figures, separators=(",", ":")).replace("<", "\\u003c")  # so that nothing ends the script
    write_text(Path(path), page.substitute(title=join([title]), body=join(body), figures=data, plotly=get_plotlyjs()))


def _timeline(plan: Plan, hook: Hook | None) -> Timeline:
    """The whole step, or as many rounds of micro-batches as can be drawn."""
    step = Step(scenario_of(plan, hook), plan.chosen)
    shape = step.table.shape
    most = max(1, MOST_PASSES // (3 * shape.stages * shape.pp)) * shape.pp
    return Timeline(step, min(most, shape.micro_batches))


def _tiles(predicted: Prediction) -> Html:
    low, high = map(words.seconds, predicted.step_time_range_s)
    needed = max(rank.needed_gib for rank in predicted.memory_by_rank)
    a_day = words.count(86400 * predicted.tokens_per_s)
    fit = "good" if predicted.safe else "close" if predicted.fits else "bad"
    tiles = [
        ("One training step", words.seconds(predicted.step_time_s), f"likely {low} to {high} (80% range)", ""),
        ("Tokens a second", words.count(predicted.tokens_per_s), f"{a_day} tokens a day", ""),
        ("Use of the devices (MFU)", f"{predicted.mfu:.1%}", "useful work against the peak rate", ""),
        (
            "Memory of the fullest device",
            f"{needed:.1f} of {predicted.capacity_gib:.1f} GiB",
            terminal.verdict(predicted),
            fit,
        ),
    ]
    cards = (tag("div", tag("span", a), tag("strong", b), tag("small", c), css=f"tile {css}") for a, b, c, css in tiles)
    return tag("div", *cards, css="tiles")


def _cautions(plan: Plan, predicted: Prediction) -> Html:
    lines = words.objections(plan) + plan.cautions()
    if predicted.unvalidated:
        lines.append(f"No real run has tested: {', '.join(predicted.unvalidated)}")
    if predicted.host_memory_gib:
        lines.append(f"Offloading takes {predicted.host_memory_gib:,.0f} GiB of each node's memory")
    items = tag("ul", *(tag("li", line) for line in lines))
    return tag("section", tag("h2", "Before you rely on it"), items, css="cautions") if lines else Html()


def _settings(plan: Plan, predicted: Prediction) -> Html:
    s = plan.chosen
    sharded = ("nothing", "optimizer state", "optimizer state and gradients", "optimizer state, gradients and weights")
    group = f" in groups of {s.zero_group}" if s.zero_group else ""
    rows = [
        ("Data parallel (DP)", s.dp, "copies of the model share the batch" if s.dp > 1 else "not used"),
        ("Tensor parallel (TP)", s.tp, "devices share each layer's matrices" if s.tp > 1 else "not used"),
        ("Context parallel (CP)", s.cp > 1 and s.cp, "devices share each sequence"),
        ("Expert parallel (EP)", s.ep > 1 and s.ep, "devices share a layer's experts"),
        ("Expert TP", s.etp > 1 and s.etp, "devices share each expert's matrices"),
        ("Pipeline parallel (PP)", s.pp, "ranks take the layers in turn" if s.pp > 1 else "not used"),
        ("Chunks a rank", s.vpp > 1 and s.vpp, f"making {s.stages} stages"),
        ("Layers a stage", s.stages > 1 and words.runs(s.layers_per_stage or ()), "in model order"),
        ("Sub-model layers", s.stages > 1 and words.runs(s.encoder_layers_per_stage or ()), "a stage, in model order"),
        ("Micro-batch", s.micro_batch, f"sequences at once, {predicted.micro_batches:,} times a step"),
        ("Sharding", f"ZeRO-{s.zero}{group}", f"copies split {sharded[s.zero]}"),
        ("Recompute", words.recompute(s), "work redone to save memory"),
    ]
    cells = (tag("tr", tag("th", name), tag("td", str(value)), tag("td", why)) for name, value, why in rows if value)
    features = tag("p", f"With {words.features(s)}.") if words.features(s) else ""
    return join([tag("table", tag("tbody", *cells), css="settings"), features])


def _launch(plan: Plan, hook: Hook | None) -> Html:
    """A script that starts the run, or the framework's config where torchrun does not start it."""
    config_only = plan.framework in FORMATS and FORMATS[plan.framework].start is None
    target = plan.framework if config_only else "torchrun"
    try:
        written = export(plan, target, hook)
    except InputError as error:
        return section("Launch it", f"There is no launch command: {error}", css="half")
    script = tag("div", tag("button", "Copy", id="copy"), tag("pre", written.text, id="script"), css="script")
    notes = (tag("p", f"Note: {warning}") for warning in written.warnings)
    return section(
        "Launch it", f"Save this {'config' if config_only else 'script'} to a file.", script, *notes, css="half"
    )


def _step_sections(timeline: Timeline, predicted: Prediction) -> Iterator[Html]:
    drawn, cut = timeline.shape.micro_batches, ""
    if drawn < predicted.micro_batches:
        cut = f" The real step has {predicted.micro_batches:,} micro-batches; this shows one with {drawn:,}."
    yield section(
        "The schedule of one step",
        "Each row is a pipeline rank, and each block is a micro-batch passing through its layers. "
        f"In the gaps the rank is idle. Drag to zoom in; double-click to zoom out.{cut}",
        tag("div", id="schedule"),
    )
    yield section(
        "Memory by rank",
        "Each rank at its fullest. Activations are results kept for the backward pass. "
        "Runtime is the driver, communication buffers and fragmentation.",
        tag("div", id="memory-by-rank"),
        css="half",
    )
    yield section(
        "Memory over time",
        "Tensors pile up in forward passes and are freed in backward passes. "
        f"The runtime's share comes on top of these lines.{cut}",
        tag("div", id="memory-over-time"),
        css="half",
    )
    yield section(
        "Where the time goes",
        "An average rank's step. Traffic counts only where it holds up compute. The pipeline bubble is time spent "
        "waiting for other stages, and uneven load is waiting for the slowest device or the busiest experts.",
        tag("div", id="time-by-cause"),
    )
