"""The fitted margin of memory against made-up runs on devices of chosen sizes."""

import pytest

from planner import catalog, estimate, load
from planner.refit.margins import without_useless_margins

FITTED = catalog.Fitted(["h100-sxm"], ["megatron"], {"framework megatron": {"margin_share": 3}})  # 9%, from 3%
JOB = {"gpus": 8, "tp": 2, "seq_len": 4096, "global_batch": 32}


def run(spare_share, oom):
    """On a device that has this share of the allocated memory to spare, beside the rest of the margin."""
    h100 = catalog.device("h100")
    rank = estimate("llama3-8b", device=h100.replace(memory_gib=100).to_dict(), **JOB).predicted.memory_by_rank[0]
    shipped_share = catalog.fitted().constants(h100, "megatron").margin_share
    memory_gib = rank.needed_gib + rank.margin_gib + (spare_share - shipped_share) * rank.allocated_gib
    plan = load("llama3-8b", device=h100.replace(memory_gib=memory_gib).to_dict(), **JOB)
    return plan.replace(measured={"oom": oom}, meta={"source": "made up", "tier": "main"})


@pytest.mark.parametrize(("failed_with_share", "factor"), [(0.2, 1), (0.08, 3)])
def test_a_margin_stays_only_if_it_reaches_a_failure(failed_with_share, factor):
    runs = [*[run(0.05, oom=False)] * 6, run(failed_with_share, oom=True)]
    assert without_useless_margins(FITTED, runs).factors["framework megatron"]["margin_share"] == factor
