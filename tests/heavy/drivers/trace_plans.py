"""Runs many dry runs for the price of one import: `trace_plans.py FOLDER` traces each NAME.RANK.json in it.

A dry run patches torch for good, so each gets a forked process. The result goes to NAME.RANK.trace.
"""

import importlib
import multiprocessing
import sys
from pathlib import Path

from planner.frameworks.tracing import worker

plans = sorted(Path(sys.argv[1]).glob("*.json"))
if any('"transformers' in plan.read_text() for plan in plans):
    for name in ("transformers.models.llama.modeling_llama", "peft", "deepspeed"):
        importlib.import_module(name)
for plan in plans:
    arguments = (str(plan), plan.suffixes[0].lstrip("."), str(plan.with_suffix(".trace")))
    process = multiprocessing.get_context("fork").Process(target=worker.main, args=arguments)
    process.start()
    process.join()
