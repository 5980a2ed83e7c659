"""Why a choice lost: the best plan that makes it, against the winner."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from planner.optimize.result import Options
from planner.plan import Plan
from searchspaces.space import Space
from simulator.errors import InputError
from simulator.layers.hook import Hook

MAX_QUESTIONS = 32


@dataclass(frozen=True)
class Why:
    asked: str
    outcome: Literal["chosen", "illegal", "too large", "slower", "faster", "not searched"]
    reason: str | None = None
    plan: Plan | None = None  # the best with this choice or, if it is too large, the one that comes nearest
    slower_by: float | None = None  # a share of the winner's step time
    extra_time_by_cause_s: dict[str, float] = field(default_factory=dict)  # largest first; sums to the difference
    over_gib: float | None = None  # with the safety margin
    fullest_rank: int | None = None

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"plan": self.plan and self.plan.to_dict()}


def parse_choice(text: str) -> dict[str, str]:
    """`tp=8,pp=2`. Only a comma before `key=` starts a new key, so `recompute_modules=mlp,layernorm` has one."""
    choice: dict[str, str] = {}
    for pair in re.split(r",(?=[^,=]*=)", text):
        key, _, value = (part.strip() for part in pair.partition("="))
        key = key.lstrip("-").replace("-", "_").lower()
        if not key or not value or key in choice:
            raise InputError(f"--why takes key=value with each key once, such as tp=8 or tp=8,pp=2, not {text[:60]!r}")
        choice[key] = value
    try:
        Space.parse(choice)
    except InputError as error:
        raise InputError(f"--why {text[:60]}: {error}") from None
    return choice


def why(winner: Plan, choice: dict[str, str], options: Options, hook: Hook | None = None) -> Why:
    """The choice replaces what the space says about its keys. All else is searched again."""
    from planner.optimize.winner import find_winner

    asked = ",".join(f"{key}={value}" for key, value in choice.items())
    space = options.space.narrowed(choice)
    if all(getattr(winner.chosen, key) in space.values.get(key, ()) for key in choice):
        return Why(asked, "chosen")
    if winner.framework == "megatron" and winner.chosen.zero >= 2 and "zero" not in space.values:
        # As the input, the winner would put a handicap on all plans without FSDP. Naming the stages lifts it.
        space = space.narrowed({"zero": "1,2,3"})
    found = find_winner(winner, Options(space, options.per_stage_recompute, options.gap, options.time_limit_s), hook)
    if found.outcome in ("illegal", "not searched"):
        return Why(asked, found.outcome, found.reason)
    assert found.plan and found.plan.predicted and winner.predicted
    theirs = found.plan.predicted
    ours = winner.predicted
    if found.outcome == "too large":
        needs = [rank.needed_gib + rank.margin_gib for rank in theirs.memory_by_rank]
        return Why(asked, "too large", plan=found.plan, over_gib=found.over_gib, fullest_rank=needs.index(max(needs)))
    extra = {
        cause: theirs.time_by_cause_s.get(cause, 0) - ours.time_by_cause_s.get(cause, 0)
        for cause in theirs.time_by_cause_s | ours.time_by_cause_s
    }
    share = theirs.step_time_s / ours.step_time_s - 1
    return Why(
        asked,
        "slower" if share >= 0 else "faster",
        plan=found.plan,
        slower_by=share,
        extra_time_by_cause_s=dict(sorted(extra.items(), key=lambda item: -item[1])),
    )
