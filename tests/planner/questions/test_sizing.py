"""Failures and checkpoints in a sizing, and the lengths of fine-tuning runs."""

import math
import random

import pytest

from planner.questions.goodput import Reliability, goodput
from planner.questions.sizing import Goal, Point, Sizing

SMALL = ("llama3.2-1b", "--device", "h100", "--gpus", "1,2", "--global-batch", 16, "--tp", 1, "--pp", 1)


@pytest.mark.parametrize(("gpus", "share"), [(1024, 0.986), (16384, 0.91)])
def test_goodput_agrees_with_young_s_formula_where_failures_are_rare(gpus, share):
    found = goodput(Reliability(), gpus)
    assert found.share == pytest.approx(share, abs=0.004)
    assert found.checkpoint_interval_s == pytest.approx(math.sqrt(2 * 10 * 51_000 * 3600 / gpus), rel=0.02)


def replayed_share(between_failures_s, interval_s, pause_s=60, restart_s=600):
    """A long run, failure by failure."""
    draw = random.Random(0)
    elapsed_s = trained_s = 0
    for _ in range(40_000):
        alive_s = draw.expovariate(1 / between_failures_s)
        elapsed_s += alive_s
        trained_s += interval_s * (max(0, alive_s - restart_s) // (interval_s + pause_s))
    return trained_s / elapsed_s


def test_goodput_agrees_with_a_replayed_run_where_failures_are_frequent():
    found = goodput(Reliability(gpu_hours_per_failure=25_000, checkpoint_pause_s=60), 100_000)
    assert found.share == pytest.approx(replayed_share(900, found.checkpoint_interval_s), rel=0.02)
    assert all(replayed_share(900, factor * found.checkpoint_interval_s) < found.share for factor in (0.5, 2))


def test_the_failure_rate_can_be_replaced(cli):
    def days(*flags):
        return cli("search", *SMALL, "--tokens", "1B", "--json", *flags).json()["sizing"]["points"][0]["days"]

    flaky = days("--gpu-hours-per-failure", 10, "--restart-time", "30min", "--checkpoint-pause", "1min")
    assert days("--gpu-hours-per-failure", "never") / flaky == pytest.approx(
        replayed_share(36_000, 2040, 60, 1800), rel=0.01
    )
    hopeless = cli("search", *SMALL, "--gpu-hours-per-failure", 0.001)
    assert hopeless.status == 2 and "never gets from one checkpoint to the next" in hopeless.err


def test_fine_tuning_is_sized_in_samples_and_hours(cli):
    flags = (*SMALL, "--lora-rank", 8, "--samples", 1600, "--epochs", 3)
    point = cli("search", *flags, "--json").json()["sizing"]["points"][0]
    steps = 3 * 1600 / 16
    assert point["days"] * 86400 * point["goodput"] == pytest.approx(steps * point["plan"]["predicted"]["step_time_s"])
    text = cli("search", *flags).out
    assert "3 epochs of 1,600 samples" in text and " hours, " in text and "days" not in text and "zero" in text
    assert "--samples was not given" in cli("search", *SMALL, "--lora-rank", 8).out


def test_a_point_that_fewer_gpus_match_is_found():
    points = tuple(Point("h100", gpus, 512, "fits", days=days) for gpus, days in ((232, 10.2), (240, 9.5), (248, 10)))
    sizing = Sizing(points, Goal())
    assert [sizing.as_fast_on_fewer(point) for point in points] == [None, None, points[1]]
