"""The fit on observations that are made from known factors."""

import math
import random

import pytest

from planner.evidence.fit import Fit, Observation
from simulator.spec import Constants

NAMES = ("matmul_efficiency", "link_efficiency", "launch_s")
TRUE = {"matmul_efficiency": 0.8, "link_efficiency": 1.25, "launch_s": 2.0}


def timings(draw, factors, scopes, count=40, noise=0.01):
    """Steps of compute, traffic and launches in varying shares."""
    for _ in range(count):
        work, traffic, launches = (10 ** draw.uniform(-1, 1) for _ in NAMES)

        def predict(c, work=work, traffic=traffic, launches=launches):
            return work / c.matmul_efficiency + traffic / c.link_efficiency + 1e4 * launches * c.launch_s

        measured = predict(Constants().scaled(factors)) * math.exp(draw.gauss(0, noise))
        yield Observation(predict, measured, Constants(), scopes, NAMES, 0.02)


def fitted(observations, spreads):
    fit = Fit(observations, spreads)
    return fit.factors(fit.solve(passes=3))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("outlier", [1, 5, 0.1])
def test_known_factors_are_recovered_despite_an_outlier(seed, outlier):
    first, *others = timings(random.Random(seed), TRUE, ("shared",))
    observations = [first._replace(measured=outlier * first.measured), *others]
    assert fitted(observations, {("shared", name): 0.5 for name in NAMES})["shared"] == pytest.approx(TRUE, rel=0.02)


def test_a_scope_takes_only_what_sets_it_apart():
    draw = random.Random(0)
    observations = [
        *timings(draw, TRUE, ("shared",)),
        *timings(draw, TRUE | {"launch_s": 3.0}, ("shared", "slow host")),
    ]
    spreads = {(scope, name): 0.5 for scope in ("shared", "slow host", "unseen") for name in (*NAMES, "step_s")}
    factors = fitted(observations, spreads)
    assert factors["shared"] == pytest.approx(TRUE, rel=0.02)
    assert [factors["slow host"].get(name, 1) for name in NAMES] == pytest.approx([1, 1, 1.5], rel=0.03)
    assert "unseen" not in factors


def scale_seen(measured, **more):
    return Observation(lambda c: c.time_scale, measured, Constants(), ("shared",), ("time_scale",), 0.1, **more)


def test_evidence_and_prior_are_weighed_by_their_precision():
    """With Gaussian noise, the posterior mean is the precision-weighted mean."""
    fit = Fit([scale_seen(1.3, weight=3)], {("shared", "time_scale"): 0.05}, tail=1e6)
    assert fit.solve(passes=3)[0] == pytest.approx(math.log(1.3) * 300 / (300 + 400), rel=0.01)


@pytest.mark.parametrize(("side", "met", "broken"), [("at least", 0.8, 1.2), ("at most", 1.2, 0.8)])
def test_a_bound_pulls_only_while_it_is_broken(side, met, broken):
    spreads = {("shared", "time_scale"): 1}
    assert fitted([scale_seen(met, side=side)], spreads) == {}
    assert fitted([scale_seen(broken, side=side)], spreads)["shared"]["time_scale"] == pytest.approx(broken, rel=0.02)
