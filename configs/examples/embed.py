"""Plan a run from Python, as a launcher would: python embed.py"""

import shlex

import planner

JOB = {"device": "h100", "gpus": 8, "seq_len": 4096, "global_batch": 64}

# What would the strategy that we have always used cost?
habit = planner.estimate("llama3-8b", tp=8, **JOB)
print(f"tp 8 takes {habit.predicted.step_time_s:.2f} s a step; it fits: {habit.predicted.fits}")

try:
    best = planner.search("llama3-8b", tp=[1, 2, 4], **JOB).plan
except planner.NothingFitsError as error:
    raise SystemExit(f"ask for more GPUs: {error}") from None
print(f"tp {best.strategy.tp}, pp {best.strategy.pp} takes {best.predicted.step_time_s:.2f} s a step")

best.save("embedded-plan.yaml")
config = planner.export("embedded-plan.yaml", "megatron").data
print("Start", config["world_size"], "ranks with the environment", config["env"], "and the flags:")
print(shlex.join(config["args"]))
