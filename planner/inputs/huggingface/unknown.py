"""A `model_type` that has no entry of ours is traced from transformers' own code, if that is installed."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from simulator.errors import InputError

TRACER = "planner.frameworks.transformers.trace_model"
LIMIT_S = 600
OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "0", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}


def can_trace() -> bool:
    return bool(find_spec("torch") and find_spec("transformers"))


def traced_model(config: Mapping[str, Any]) -> dict[str, Any]:
    """Our model keys, or an InputError that says why there are none."""
    result = json.loads(_run_tracer(json.dumps(config, sort_keys=True)))
    if "refused" in result:
        raise InputError(result["refused"])
    return dict(result["model"])


@lru_cache(maxsize=8)  # one command may read its input several times
def _run_tracer(config_json: str) -> str:
    """In a process of its own, because tracing patches torch."""
    with TemporaryDirectory(prefix="planner-trace-") as folder:
        result_file = Path(folder, "model.json")
        command = [sys.executable, "-P", "-m", TRACER, str(result_file)]  # -P: nothing from the working folder
        try:
            done = subprocess.run(
                command, input=config_json.encode(), env=os.environ | OFFLINE, capture_output=True, timeout=LIMIT_S
            )
        except subprocess.TimeoutExpired:
            raise InputError(f"tracing it took over {LIMIT_S} s") from None
        if done.returncode:
            last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            raise InputError(f"tracing needs the versions that the extra `verify` pins ({last_line[:200]})")
        return result_file.read_text(encoding="utf-8")
