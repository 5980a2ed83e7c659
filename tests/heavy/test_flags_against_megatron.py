"""Flags mean to the reader what they mean to Megatron's own parser."""

import json
import subprocess
import sys

import pytest

from planner.inputs.loading import complete, gather
from planner.scenarios import priced

pytestmark = pytest.mark.heavy

BASE = (
    "--num-layers 24 --hidden-size 512 --num-attention-heads 8 --seq-length 256 --max-position-embeddings 256 "
    "--vocab-size 1024 --micro-batch-size 2 --bf16 "
)
PIPE = "--global-batch-size 64 --pipeline-model-parallel-size 4 "
CASES = [
    "",
    "--tensor-model-parallel-size 2 --num-experts 4 --sequence-parallel --disable-bias-linear",
    "--use-distributed-optimizer --recompute-activations --context-parallel-size 2",
    PIPE + "--num-layers-per-virtual-pipeline-stage 2",
    PIPE + "--decoder-first-pipeline-num-layers 2 --decoder-last-pipeline-num-layers 6 "
    "--num-virtual-stages-per-pipeline-rank 2",
    PIPE + "--num-layers 22 --account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split "
    "--num-layers-per-virtual-pipeline-stage 3",
    PIPE + "--pipeline-model-parallel-layout Et|(t*4|)*2,(ttt|)*4tttL",
    PIPE + "--recompute-granularity full --recompute-method block --recompute-num-layers 2",
]


def test_settings_and_stages(shared, tmp_path):
    requests = [json.dumps({"world_size": 8, "args": (BASE + case).split()}) for case in CASES]
    command = [sys.executable, shared / "checks/megatron_validator.py"]
    answers = subprocess.run(command, input="\n".join(requests), capture_output=True, text=True, check=True).stdout
    for request, answer in zip(requests, map(json.loads, answers.splitlines()), strict=True):
        assert answer["ok"], answer
        (tmp_path / "flags.json").write_text(request)
        plan = priced(complete(gather(tmp_path / "flags.json", {"device": "h100"})))
        ours = plan.model.to_dict() | plan.cluster.to_dict() | plan.job.to_dict() | plan.strategy.to_dict()
        theirs = {key: value for key, value in answer["settings"].items() if key not in ("experts", "mla")}
        assert {key: ours[key] for key in theirs} == theirs
        pp = plan.strategy.pp
        assert [ours["layers_per_stage"][rank::pp] for rank in range(pp)] == answer["layers_per_chunk"]
