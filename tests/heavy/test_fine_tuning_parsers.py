"""Each fine-tuning tool's own parser accepts the file that `apply` edited, and finds the plan in it."""

import json
import runpy
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from planner.inputs.accounting import inventory

pytestmark = pytest.mark.heavy
HERE = Path(__file__).parent
EDITS = runpy.run_path(str(HERE.parent / "planner/frameworks/transformers/test_apply.py"))
TOOLS = {
    "factory.yaml": "llama-factory",
    "axolotl.yaml": "axolotl",
    "accelerate.yaml": "accelerate",
    "swift.sh": "ms-swift",
    "trl.sh": "trl",
    "trainer.sh": "trainer",
}
PRINTING_LAUNCHERS = "".join(f'{name}() {{ printf "%s\\0" "$@"; }}; ' for name in ("swift", "torchrun", "accelerate"))


def ask(requests):
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [sys.executable, HERE / "drivers/ask_fine_tuning.py"]
    done = subprocess.run(command, input=lines, capture_output=True, text=True)
    answers = [line.removeprefix("verdict:") for line in done.stdout.splitlines() if line.startswith("verdict:")]
    assert done.returncode == 0, (requests[len(answers)], done.stderr[-2000:])
    return list(map(json.loads, answers))


def program_words(script):
    """What bash passes to the training program."""
    printed = subprocess.check_output(["bash", "-c", f'{PRINTING_LAUNCHERS} source "$0"', script], text=True)
    words = printed.split("\0")[:-1]
    return words[next(index for index, word in enumerate(words) if word.startswith("--model")) :]


def test_every_setting_of_each_tool_is_classified():
    tools = ["llama-factory", "axolotl", "ms-swift", "trl", "accelerate"]
    for tool, names in zip(tools, ask([{"names_of": tool} for tool in tools]), strict=True):
        assert len(names) > 15
        assert [name for name in names if inventory(tool).entry(name) is None] == [], tool


def test_each_parser_finds_the_plan_in_the_edited_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    requests, plans = [], []
    for index, (name, changes) in enumerate(EDITS["CASES"]):
        folder = shutil.copytree(EDITS["CONFIGS"], tmp_path / str(index))
        plans.append(EDITS["edited"](folder / name, changes))
        given = {"words": program_words(folder / name)} if name.endswith(".sh") else {"file": name}
        requests.append({"tool": TOOLS[name], "folder": str(folder), **given})
        if name == "trl.sh":
            plans.append(plans[-1])
            requests.append({"tool": "accelerate", "folder": str(folder), "file": "accelerate.yaml"})

    for request, plan, answer in zip(requests, plans, ask(requests), strict=True):
        strategy = plan.strategy
        expected = {
            "samples": strategy.micro_batch,
            "accumulation": plan.job.global_batch // (strategy.micro_batch * strategy.dp),
            "checkpointing": strategy.recompute_layers == "all",
            "zero": 0 if request["tool"] == "trl" else strategy.zero,  # its sharding is in Accelerate's config
            "liger": plan.job.fused_kernels,
            "others": ["--model_name_or_path", "--data_path", "--model_max_length"],
        }
        if answer.get("accumulation") == 0:
            del answer["accumulation"]
        assert answer == {key: expected[key] for key in answer}, request
