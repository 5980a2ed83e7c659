"""The router's closed forms, against tokens that are routed one by one and against published loads."""

import random
from statistics import mean

import pytest
from pytest import approx

from simulator.routing import busiest_rank_load, expected_maximum, load_spread, places_reached
from simulator.spec import Constants, Job
from simulator.spec.model import Moe

JOB = Job(seq_len=1, global_batch=1)


def moe(experts, top_k=8, **more):
    return Moe(experts=experts, top_k=top_k, expert_ffn_hidden=1, **more)


@pytest.mark.parametrize(("places", "groups", "top_groups"), [(8, 1, 1), (2, 8, 4), (4, 8, 3), (8, 8, 4), (64, 8, 4)])
def test_a_token_reaches_as_many_places_as_drawing_finds(places, groups, top_groups):
    draw = random.Random(0)
    counts = []
    for _ in range(3000):
        chosen = draw.sample(range(groups), top_groups)
        counts.append(len({int((draw.choice(chosen) + draw.random()) / groups * places) for _ in range(8)}))
    assert places_reached(places, 8, groups, top_groups) == approx(mean(counts), rel=0.015)


@pytest.mark.parametrize(("draws", "exact"), [(1, 0), (2, 0.564), (8, 1.424), (64, 2.344)])
def test_the_expected_maximum_is_the_tabulated_one(draws, exact):
    assert expected_maximum(draws) == approx(exact, abs=0.03)


@pytest.mark.parametrize(("experts", "top_k", "spread", "measured"), [(256, 8, 0.58, 1.147), (128, 4, 0.96, 1.436)])
def test_the_busiest_of_eight_ranks_is_as_measured(experts, top_k, spread, measured):
    """Qwen3.5-122B and MiniMax-M3 on instruction text, from ziyuhuang123/weave."""
    assert busiest_rank_load(moe(experts, top_k), 8, spread) == approx(measured, abs=0.1)


def test_the_priors_give_the_loads_of_real_pretraining():
    """From UltraEP, at EP 64: 1.30 for DeepSeek-V3, and 2.23 and 2.86 for two models with an auxiliary loss."""
    biased = moe(256, balancing="bias")
    assert busiest_rank_load(biased, 64, load_spread(biased, JOB, Constants())) == approx(1.3, abs=0.03)
    assert 2.23 < busiest_rank_load(moe(128), 64, load_spread(moe(128), JOB, Constants())) < 2.86


def test_a_few_experts_are_nearly_even():
    assert busiest_rank_load(moe(8, 2), 8, load_spread(moe(8, 2), JOB, Constants())) < 1.1


def test_a_measured_spread_replaces_the_assumed_one_and_forced_balance_has_none():
    measured = JOB.replace(expert_load_spread=0.4)
    assert load_spread(moe(128, balancing="bias"), measured, Constants()) == 0.4
    assert load_spread(moe(128), measured.replace(moe_routing="balanced"), Constants()) == 0


def test_no_rank_gets_more_rows_than_there_are():
    assert busiest_rank_load(moe(128), 1, 10) == 1
    assert busiest_rank_load(moe(8, 1), 2, 10) == 2
    assert busiest_rank_load(moe(8, 2), 8, 10) == 4
