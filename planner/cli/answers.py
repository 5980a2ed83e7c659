"""The questions that `planner search` answers. Each imports what it needs only when it is asked."""

import time
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from planner.cli.options import warn
from planner.optimize.result import Options, SearchResult
from planner.plan import Plan
from planner.report.search import ProgressLine, search_text
from simulator.layers.hook import Hook

if TYPE_CHECKING:
    from planner.questions.sizing import Goal, Sizing


@dataclass
class Answer:
    plan: Plan
    data: dict[str, Any]
    sections: list[str]
    interrupted: bool
    result: SearchResult | None = None
    sizing: "Sizing | None" = None
    failure: str | None = None  # why the plan is not to be used


def fastest(plan: Plan, options: Options, hook: Hook | None) -> Answer:
    with ProgressLine() as progress:
        from planner.optimize.run import search

        result = search(plan, options, hook, progress)
    warn(result.notes)
    answer = Answer(result.plan, result.to_dict(), [search_text(result)], result.stopped == "interrupt", result)
    if result.plan.job.optimizer_offload and not plan.job.optimizer_offload and not answer.interrupted:
        from planner.questions.verdict import instead_of_offloading
        from planner.report.advice import without_offload_text

        if suggestions := instead_of_offloading(result.plan, hook):
            answer.data["instead_of_offloading"] = [suggestion.to_dict() for suggestion in suggestions]
            answer.sections.append(without_offload_text(suggestions))
    return answer


def longest(plan: Plan, options: Options, hook: Hook | None) -> Answer:
    from planner.questions.longest import longest_sequence
    from planner.report.longest import longest_text, trying_text

    start = time.monotonic()
    with ProgressLine() as line:
        found = longest_sequence(plan, options, hook, lambda length: line.say(trying_text(length)))
    interrupted = found.limited_by == "interrupt"
    if interrupted or options.time_limit_s:  # a search with no time left still gives its first plan
        left_s = 0 if interrupted else (options.time_limit_s or 0) - (time.monotonic() - start)
        options = replace(options, time_limit_s=max(left_s, 1e-3))
    answer = fastest(found.job, options, hook)
    answer.data["longest_sequence"] = {"seq_len": found.job.job.seq_len, "limited_by": found.limited_by}
    return replace(
        answer, sections=[longest_text(found), *answer.sections], interrupted=interrupted or answer.interrupted
    )


def sized(grid: list[Plan], goal: "Goal", options: Options, hook: Hook | None) -> Answer:
    from planner.questions.sizing import size
    from planner.report.sizing import missed_deadline, searched_text, sizing_text

    with ProgressLine() as line:
        sizing = size(grid, goal, options, hook, lambda done, total: line.say(searched_text(done, total)))
    failure = None if sizing.cheapest else missed_deadline(sizing)
    return Answer(
        sizing.plan, sizing.to_dict(), [sizing_text(sizing)], sizing.stopped == "interrupt", None, sizing, failure
    )


def add_whys(answer: Answer, choices: list[dict[str, str]], options: Options, hook: Hook | None) -> None:
    from planner.questions.why import why
    from planner.report.why import why_text

    answer.data["why"] = []
    try:
        for choice in () if answer.interrupted else choices:
            found = why(answer.plan, choice, options, hook)
            answer.data["why"].append(found.to_dict())
            answer.sections.append(why_text(found))
    except KeyboardInterrupt:
        answer.interrupted = True
    if answer.interrupted:
        warn(["interrupted, so not every --why is answered"])
