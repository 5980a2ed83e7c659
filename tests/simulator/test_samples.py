import random
from statistics import mean

import pytest

from simulator.samples import LENGTH_SPREAD, run_steps, timed_tokens
from simulator.spec import Job


def job(**keys):
    return Job(**{"seq_len": 8192, "global_batch": 32} | keys)


@pytest.mark.parametrize("micro_batch", [1, 2, 4, 16])
def test_padding_matches_drawn_micro_batches(micro_batch):
    draw = random.Random(0)
    spread = 500 * LENGTH_SPREAD
    longest = [max(500 - spread + draw.expovariate(1 / spread) for _ in range(micro_batch)) for _ in range(5000)]
    assert timed_tokens(job(sample_tokens=500), micro_batch) == pytest.approx(mean(longest), rel=0.03)


@pytest.mark.parametrize(
    ("keys", "tokens"),
    [
        ({}, 8192),
        ({"sample_tokens": 500, "packing": True}, 8192),
        ({"sample_tokens": 500, "padding": "max_length"}, 8192),
        ({"sample_tokens": 500, "padding": "none"}, 500),
        ({"sample_tokens": 8000}, 8192),
    ],
)
def test_the_timed_length(keys, tokens):
    assert timed_tokens(job(**keys), 8) == tokens


@pytest.mark.parametrize(
    ("keys", "steps"),
    [
        ({}, None),
        ({"samples": 1000, "epochs": 3}, 96),  # as the Trainer, which ends each epoch with a short step
        ({"samples": 1000, "objective": "dpo"}, 63),
        ({"samples": 64_000, "sample_tokens": 512, "packing": True}, 125),
        ({"samples": 1000, "max_steps": 7}, 7),
    ],
)
def test_the_steps_of_a_run(keys, steps):
    assert run_steps(job(**keys)) == steps
