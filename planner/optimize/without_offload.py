"""What a job would gain without an offload that its input fixes. That often takes another layout, so it is a search."""

from planner.optimize.fewer_gpus import one_below
from planner.optimize.outlook import WORTH_SAYING
from planner.optimize.problem import objective_of
from planner.optimize.result import Options, Suggestion
from planner.optimize.savers import flag_words
from planner.plan import Plan
from simulator.errors import InputError
from simulator.layers.hook import Hook

# The keys that are turned off together. Of each group, the first that gains is suggested.
STATE = (("optimizer_offload", "weight_offload"), ("weight_offload",))
ACTIVATIONS = (("activation_offload",),)
MOST_ROUNDS = 4  # each looks for a plan that beats the last


def offload_suggestions(
    given: Plan, options: Options, hook: Hook | None, winner_s: float, deadline: float
) -> list[Suggestion]:
    found = []
    for group in (STATE, ACTIVATIONS):
        offloaded = (tuple(key for key in keys if getattr(given.job, key)) for keys in group)
        for keys in dict.fromkeys(filter(None, offloaded)):
            if given.framework == "transformers" and keys == ("weight_offload",):  # FSDP has one switch for both
                continue
            resident = given.replace(job=given.job.replace(**dict.fromkeys(keys, False)))
            gain = winner_s / _shortest_step_s(resident, options, hook, winner_s, deadline) - 1
            if gain >= WORTH_SAYING:
                flags = " ".join(word for key in keys for word in flag_words(key, False))
                found.append(Suggestion(flags, round(gain, 4), changes_numerics=False, keeps_layout=False))
                break
    return found


def _shortest_step_s(plan: Plan, options: Options, hook: Hook | None, winner_s: float, deadline: float) -> float:
    """Of the safe plans that a short search finds, or the winner's if none is faster."""
    try:
        objective = objective_of(plan, options, hook)
    except InputError:  # the pinned values do not suit it
        return winner_s
    step_s = winner_s
    for _ in range(MOST_ROUNDS):
        solved = one_below(objective, step_s / (1 + WORTH_SAYING), deadline)
        if solved is None:
            break
        step_s = objective.without_handicap_s(solved.layout, solved.step_s)
    return step_s
