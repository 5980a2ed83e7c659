"""Whether a job is as fast on fewer GPUs, as it often is after a node has been lost."""

import math
from itertools import islice

from planner.optimize.balance.balancer import Budget
from planner.optimize.bounds.frontier import Frontier
from planner.optimize.objective import Objective, Solved
from planner.optimize.problem import objective_of
from planner.optimize.result import Options
from planner.plan import Plan
from simulator.errors import InputError

MOST_IDLE_SHARE = 0.15  # of the GPUs; an awkward count seldom costs more
MOST_COUNTS = 2
MOST_TRIES = 6  # layouts for each count
MOST_EXPANSIONS = 400
GAP = 0.02
BUDGET = Budget(rounds=2, solver_s=0.05, replays=3, solves_after_listing=False)


def on_fewer_gpus(objective: Objective, options: Options, step_s: float, deadline: float) -> Plan | None:
    """A plan for the same batch on a rounder count, if a short search finds one that takes at most `step_s`."""
    given = objective.plan
    for gpus in rounder_counts(given):
        try:
            smaller = objective_of(given.replace(cluster=given.cluster.replace(gpus=gpus)), options, objective.hook)
        except InputError:  # the pinned values do not suit it
            continue
        if solved := one_below(smaller, step_s, deadline):
            return smaller.plan_of(solved)
    return None


def rounder_counts(plan: Plan) -> list[int]:
    """Slightly fewer whole nodes, of which a larger part can be put to easy use. The largest count first."""
    gpus = plan.cluster.gpus
    node = plan.cluster.gpus_per_node

    def awkwardness(count: int) -> int:
        """What is left of it for the pipeline alone, after data parallelism and the powers of two."""
        left = count // math.gcd(count, plan.job.global_batch)
        return left // (left & -left)

    counts = []
    to_beat = awkwardness(gpus)
    for count in range((gpus - 1) // node * node, math.ceil((1 - MOST_IDLE_SHARE) * gpus) - 1, -node):
        if awkwardness(count) < to_beat:
            counts.append(count)
            to_beat = awkwardness(count)
    return counts[-MOST_COUNTS:]


def one_below(objective: Objective, cutoff_s: float, deadline: float) -> Solved | None:
    """With the cut-off known from the start, the bounds rule out nearly everything."""
    frontier = Frontier(objective)
    frontier.peek(cutoff_s, deadline, MOST_EXPANSIONS)
    leaves = sorted([*frontier.simple_leaves(MOST_TRIES), *frontier.leaves()], key=lambda leaf: leaf[0])
    promising = dict.fromkeys(layout for bound_s, layout in leaves if bound_s < cutoff_s)
    for layout in islice(filter(objective.split_rules, promising), MOST_TRIES):
        if (solved := objective.solve(layout, GAP, cutoff_s, BUDGET)).step_s <= cutoff_s:
            return solved
    return None
