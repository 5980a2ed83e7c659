"""Why a choice lost, as text."""

from planner.questions.why import Why
from planner.report import terminal, words
from planner.report.search import TIE, step_s

MOST_CAUSES = 3
LEAST_SHARE = 0.002  # of a step; a cause that differs by less is not named


def why_text(why: Why) -> str:
    if why.outcome == "chosen":
        return f"Why not {why.asked}? The recommended plan has it."
    if why.plan is None:
        rule = (why.reason or "").removeprefix("no layout is legal").removeprefix("no layout is possible")
        return f"Why not {why.asked}? {why.outcome.capitalize()}{': ' * (rule == why.reason)}{rule}."
    strategy = why.plan.chosen
    verdict, details = _too_large(why) if why.outcome == "too large" else _timed(why)
    rows = [
        ("Nearest" if why.outcome == "too large" else "At best", words.layout(strategy)),
        ("With", words.features(strategy)),
        ("Recompute", words.recompute(strategy)),
        *details,
    ]
    return f"Why not {why.asked}? {verdict}\n{terminal.table([row for row in rows if row[1]], left=(0, 1))}"


def _too_large(why: Why) -> tuple[str, list[tuple[str, str]]]:
    assert why.plan and why.plan.predicted and why.fullest_rank is not None and why.over_gib is not None
    rank = why.plan.predicted.memory_by_rank[why.fullest_rank]
    parts = {name: getattr(rank, f"{name}_gib") for name in ("weights", "gradients", "optimizer", "activations")}
    parts |= {"other": rank.needed_gib - sum(parts.values()), "safety margin": rank.margin_gib}
    filled = ", ".join(f"{name} {gib:,.1f}" for name, gib in sorted(parts.items(), key=lambda item: -item[1]))
    return (
        f"Too large: {max(why.over_gib, 0.1):,.1f} GiB a GPU over.",
        [(f"Rank {why.fullest_rank}", f"{filled} GiB, of {why.plan.predicted.capacity_gib:.1f}")],
    )


def _timed(why: Why) -> tuple[str, list[tuple[str, str]]]:
    assert why.plan and why.slower_by is not None
    time_s = step_s(why.plan)
    causes = list(why.extra_time_by_cause_s.items())

    def named(ordered: list[tuple[str, float]], sign: int) -> str:
        some = [(name, sign * extra_s) for name, extra_s in ordered if sign * extra_s > LEAST_SHARE * time_s]
        return ", ".join(f"{words.seconds(extra_s)} in {words.CAUSES[name]}" for name, extra_s in some[:MOST_CAUSES])

    verdict = f"{why.outcome.capitalize()} by {abs(why.slower_by):.1%}, at {words.seconds(time_s)} a step"
    if abs(why.slower_by) < TIE:
        verdict += ": a tie"
    elif why.outcome == "faster":
        verdict += ": the search left it out, or stopped before it"
    return f"{verdict}.", [("Loses", named(causes, 1)), ("Gains", named(causes[::-1], -1))]
