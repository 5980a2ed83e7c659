"""One self-contained page that shows a plan to someone who has never used the planner."""

import json
from collections.abc import Collection, Iterator
from importlib.resources import files
from itertools import takewhile
from os import PathLike
from pathlib import Path
from string import Template

from planner.files import write_text
from planner.frameworks.export import FORMATS, export
from planner.optimize.result import SearchResult
from planner.plan import Plan
from planner.questions.sizing import DAY_S, Sizing
from planner.questions.verdict import Advice, judge
from planner.report import advice, terminal, words
from planner.report.page import charts
from planner.report.page.choices import search_section, sizing_section
from planner.report.page.markup import Html, join, plain_table, section, tag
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
    derived: Collection[str] = (),
) -> None:
    """Write the page of a plan, with the search or the sizing that chose it. `derived` is as for `judge`."""
    from plotly.offline import get_plotlyjs

    given = plan
    plan = priced(given, hook)
    predicted = plan.predicted
    assert predicted
    judged = judge(given, plan, hook, derived=derived)
    title = f"Training plan for {plan.model.name}"
    timeline = _timeline(plan, hook)
    figures = {
        "schedule": charts.schedule(timeline),
        "memory-by-rank": charts.memory_by_rank(predicted, judged),
        "memory-over-time": charts.memory_over_time(timeline, predicted, judged),
        "time-by-cause": charts.time_by_cause(plan, predicted),
    }
    job_lines = [tag("p", line) for line in terminal.job_lines(plan).splitlines()]
    body = [tag("header", tag("h1", title), *job_lines)]
    if not predicted.safe:
        body.append(_remedies(plan, judged))
    body += [_tiles(plan, predicted, judged), _cautions(plan, predicted)]
    if sizing:  # how many devices comes before how to split them
        part, figures["sizing"] = sizing_section(sizing)
        body.append(part)
    body.append(section("How the work is split", "The settings to train with.", _settings(plan, predicted), css="half"))
    if judged.verdict == "over":
        body.append(section("Launch it", "Not as it stands: it does not fit. Take a change from above.", css="half"))
    else:
        body.append(_launch(plan, hook))
    body += _step_sections(timeline, predicted, judged)
    if result:
        part, figures["candidates"] = search_section(result, hook)
        body.append(part)
    measured = ", unless it is marked as measured" if predicted.measured else ", not measured"
    body.append(tag("footer", f"Every figure is simulated{measured}."))
    page = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    data = json.dumps(figures, separators=(",", ":")).replace("<", "\\u003c")  # so that nothing ends the script
    write_text(Path(path), page.substitute(title=join([title]), body=join(body), figures=data, plotly=get_plotlyjs()))


def _timeline(plan: Plan, hook: Hook | None) -> Timeline:
    """The whole step, or as many rounds of micro-batches as can be drawn."""
    step = Step(scenario_of(plan, hook), plan.chosen)
    shape = step.table.shape
    most = max(1, MOST_PASSES // (3 * shape.stages * shape.pp)) * shape.pp
    return Timeline(step, min(most, shape.micro_batches))


def _remedies(plan: Plan, judged: Advice) -> Html:
    """What `planner estimate` says of a plan that is not safe."""
    parts = [tag("h2", advice.verdict_line(plan, judged))]
    parts += [tag("p", line) for line in advice.cause_lines(plan, judged)]
    for alters, heading in advice.HEADINGS.items():
        rows = [advice.suggestion_cells(each) for each in judged.suggestions if each.alters == alters]
        if rows:
            parts += [tag("p", heading), plain_table(("Step", "Against this plan", "GiB", "Change", "Flags"), rows)]
    parts.append(tag("p", "Run planner search on the same input for the fastest plan that fits."))
    return tag("section", *parts, css="overflows" if judged.verdict == "over" else "cautions", id="remedies")


def _tiles(plan: Plan, predicted: Prediction, judged: Advice) -> Html:
    low, high = map(words.seconds, predicted.step_time_range_s)
    step_note = "measured" if "step_time_s" in predicted.measured else f"likely {low} to {high} (80% range)"
    tokens_a_day = words.count(DAY_S * predicted.tokens_per_s)
    fullest = predicted.memory_by_rank[judged.fullest_rank]
    who = f"fullest device (rank {judged.fullest_rank})" if plan.chosen.pp > 1 else "fullest device"
    fit = "good" if predicted.safe else "close"
    if judged.verdict == "over":
        fit = "bad"
    return tag(
        "div",
        _tile("One training step", words.seconds(predicted.step_time_s), step_note),
        _tile("Tokens a second", words.count(predicted.tokens_per_s), f"{tokens_a_day} tokens a day"),
        _tile("Use of the devices (MFU)", f"{predicted.mfu:.1%}", f"each GPU: {words.rates(plan)}"),
        _tile(
            f"Memory of the {who}",
            f"{fullest.needed_gib:.1f} of {judged.limit_gib:.1f} GiB",
            terminal.verdict(plan) + plan.doubt(),
            css=fit,
        ),
        css="tiles",
    )


def _tile(title: str, value: str, note: str, css: str = "") -> Html:
    return tag("div", tag("span", title), tag("strong", value), tag("small", note), css=f"tile {css}")


def _cautions(plan: Plan, predicted: Prediction) -> Html:
    lines = words.objections(plan) + plan.cautions()
    if predicted.unvalidated:
        lines.append(f"No real run has tested: {', '.join(predicted.unvalidated)}")
    if resuming := words.resuming(predicted):
        lines.append(f"Resuming: {resuming}")
    if predicted.host_memory_gib:
        lines.append(f"Offloading takes {terminal.host_memory(plan, predicted)}")
    items = tag("ul", *(tag("li", line) for line in lines))
    return tag("section", tag("h2", "Before you rely on it"), items, css="cautions") if lines else Html()


def _settings(plan: Plan, predicted: Prediction) -> Html:
    s = plan.chosen
    sharded = ("nothing", "optimizer state", "optimizer state and gradients", "optimizer state, gradients and weights")
    times = "once" if predicted.micro_batches == 1 else f"{predicted.micro_batches:,} times"
    rows = [
        ("Data parallel (DP)", s.dp, "copies of the model share the batch" if s.dp > 1 else "not used"),
        ("Tensor parallel (TP)", s.tp, "devices share each layer's matrices" if s.tp > 1 else "not used"),
        ("Context parallel (CP)", s.cp > 1 and s.cp, "devices share each sequence"),
        ("Expert parallel (EP)", s.ep > 1 and s.ep, "devices share a layer's experts"),
        ("Expert TP", s.etp > 1 and s.etp, "devices share each expert's matrices"),
        ("Pipeline parallel (PP)", s.pp, "ranks take the layers in turn" if s.pp > 1 else "not used"),
        ("Virtual pipeline (VPP)", s.vpp > 1 and s.vpp, f"stages on each rank, making {s.stages}"),
        ("Layers a stage", s.stages > 1 and words.runs(s.layers_per_stage or ()), "in model order"),
        ("Sub-model layers", s.stages > 1 and words.runs(s.encoder_layers_per_stage or ()), "a stage, in model order"),
        ("Micro-batch", s.micro_batch, f"sequences at once, {times} a step"),
        ("Sharding", words.sharding(plan), f"copies split {sharded[s.zero]}"),
        ("Recompute", words.recompute(s), "work redone to save memory"),
    ]
    cells = (tag("tr", tag("th", name), tag("td", str(value)), tag("td", why)) for name, value, why in rows if value)
    switches = ", ".join(filter(None, [words.features(s), words.offloads(plan)]))
    features = tag("p", f"With {switches}.") if switches else ""
    return join([tag("table", tag("tbody", *cells), css="settings"), features])


def _launch(plan: Plan, hook: Hook | None) -> Html:
    """A script that starts the run, or the framework's config where torchrun does not start it."""
    config_only = plan.framework in FORMATS and FORMATS[plan.framework].start is None
    target = plan.framework if config_only else "torchrun"
    try:
        written = export(plan, target, hook)
    except InputError as error:
        return section("Launch it", f"There is no launch command: {error}", css="half")
    # The opening comments repeat this page and would fill the box, so they are copied but not shown.
    lines = written.text.splitlines(keepends=True)
    opening = "".join(takewhile(lambda line: line.startswith("#"), lines))
    text = tag("pre", tag("span", opening, css="unseen"), written.text.removeprefix(opening), id="script")
    script = tag("div", tag("button", "Copy", id="copy"), text, css="script")
    notes = (tag("p", f"Note: {warning}") for warning in written.warnings)
    return section(
        "Launch it", f"Save this {'config' if config_only else 'script'} to a file.", script, *notes, css="half"
    )


def _step_sections(timeline: Timeline, predicted: Prediction, judged: Advice) -> Iterator[Html]:
    drawn = timeline.shape.micro_batches
    cut = ""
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
        f"Each rank at its peak; rank {judged.fullest_rank} is the fullest. Activations "
        "are results kept for the backward pass. "
        "Runtime is the driver, communication buffers and fragmentation.",
        tag("div", id="memory-by-rank"),
        css="half",
    )
    yield section(
        "Memory over time",
        "Tensors pile up in forward passes and are freed in backward passes. "
        f"The lines include the runtime's share.{cut}",
        tag("div", id="memory-over-time"),
        css="half",
    )
    yield section(
        "Where the time goes",
        "An average rank's step. Traffic counts only where it holds up compute. The pipeline bubble is time spent "
        "waiting for other stages, and uneven load is waiting for the slowest device or the busiest experts.",
        tag("div", id="time-by-cause"),
    )
