import runpy
from pathlib import Path

import pytest

from planner.inputs.loading import complete, gather

LLAMA = {"layers": 32, "hidden": 4096, "ffn_hidden": 14336, "heads": 32, "kv_heads": 8, "vocab": 128256}


@pytest.fixture
def make_plan():
    """A Llama-3-8B on 16 H100, with keys of the model in `shape` and any others as keywords."""

    def make(shape=None, **settings):
        defaults = {"device": "h100", "gpus": 16, "seq_len": 4096, "global_batch": 64, "tp": 1}
        return complete(gather({"model": LLAMA | (shape or {})}, defaults | settings))

    return make


@pytest.fixture(scope="session")
def legal_plans():
    return runpy.run_path(str(Path(__file__).parent / "frameworks/random_plans.py"))["legal_plans"]
