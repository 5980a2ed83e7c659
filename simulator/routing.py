"""Where a router sends tokens: how many places each token reaches, and how unevenly the ranks are loaded."""

import math
from functools import lru_cache
from statistics import NormalDist

from simulator.spec import Constants, Job
from simulator.spec.model import Moe

# A few large experts are loaded far more evenly than many small ones: real routing costs Mixtral 4% of a step, and
# Qwen3 on the same cluster 24% (Megatron MoE ModelZoo). With this many experts, the spread is half its full size.
UNEVEN_EXPERTS = 32
BLOM_OFFSET = 0.375  # Blom 1958; within 0.03 of the exact expected maximum


@lru_cache(maxsize=1024)
def expected_maximum(draws: float) -> float:
    """How many standard deviations the largest of so many normal draws lies above their mean."""
    if draws <= 1:
        return 0.0
    return NormalDist().inv_cdf((draws - BLOM_OFFSET) / (draws + 1 - 2 * BLOM_OFFSET))


def load_spread(moe: Moe, job: Job, constants: Constants) -> float:
    """The standard deviation of the tokens that an expert gets, over their mean."""
    if job.moe_routing == "balanced":
        return 0.0
    if job.expert_load_spread is not None:
        return job.expert_load_spread
    spread = constants.routing_imbalance * moe.experts**2 / (moe.experts**2 + UNEVEN_EXPERTS**2)
    if moe.balancing == "bias":
        spread *= constants.bias_imbalance_share
    return spread


def busiest_rank_load(moe: Moe, ep: int, spread: float) -> float:
    """The rows of the busiest of `ep` ranks, over the mean rank's.

    A rank's load is the sum of its experts' loads, which are taken to be independent. So more ranks make it worse
    twice over: each averages over fewer experts, and the worst of more is waited for.
    """
    local_experts = moe.experts / ep
    load = 1 + expected_maximum(ep) * spread / math.sqrt(local_experts)
    most = min(ep, moe.experts / moe.top_k)  # the rank gets every row, or each of its experts gets every token
    return min(load, most)


@lru_cache(maxsize=1024)
def places_reached(places: int, copies: int, groups: int = 1, top_groups: int = 1) -> float:
    """To how many of `places` a token goes, on average. A place is a rank or a node, and holds consecutive experts.

    The router picks `top_groups` of the `groups` at random, and each of the token's `copies` falls in one of those.
    """
    if places >= groups:  # a group spans whole places
        open_places = places * top_groups / groups
        return open_places * (1 - math.pow(1 - 1 / open_places, copies))
    own_groups = round(groups / places)
    chance_of_a_place = 0.0
    for picked in range(1, min(own_groups, top_groups) + 1):  # of the place's own groups
        ways = math.comb(own_groups, picked) * math.comb(groups - own_groups, top_groups - picked)
        chance_of_a_copy = 1 - math.pow(1 - picked / top_groups, copies)
        chance_of_a_place += ways / math.comb(groups, top_groups) * chance_of_a_copy
    return places * chance_of_a_place
