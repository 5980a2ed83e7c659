"""Runs many dry runs for the price of one import: `trace_plans.py FOLDER` traces each NAME.RANK.json in it.

A dry run patches torch for good, so each gets a forked process. The result goes to NAME.RANK.trace.
"""

import gc
import importlib
import multiprocessing
import sys
from pathlib import Path

from planner.frameworks.tracing import worker

plans = sorted(Path(sys.argv[1]).glob("*.json"))
if any('"transformers' in plan.read_text() for plan in plans):
    for name in (
        "transformers.models.llama.modeling_llama",
        "peft",
        "deepspeed",
        "liger_kernel.transformers.monkey_patch",
    ):
        importlib.import_module(name)
if any('"torchtitan' in plan.read_text() for plan in plans):
    importlib.import_module("planner.frameworks.torchtitan.dry_run").installed_release()
gc.freeze()  # or each fork would copy the modules as it collects
for plan in plans:
    arguments = (str(plan), plan.suffixes[0].lstrip("."), str(plan.with_suffix(".trace")))
    process = multiprocessing.get_context("fork").Process(target=worker.main, args=arguments)
    process.start()
    process.join()
