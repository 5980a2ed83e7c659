"""A house script is changed to random plans and run by bash. Megatron's own validators then judge its flags."""

import runpy
import subprocess
from pathlib import Path

import pytest

import planner
from planner.frameworks.apply import apply
from simulator.errors import InputError

pytestmark = pytest.mark.heavy
HERE = Path(__file__).parent
legal_plans = runpy.run_path(str(HERE.parent / "planner/frameworks/random_plans.py"))["legal_plans"]
tiny = runpy.run_path(str(HERE / "tiny_models.py"))

SCRIPT = """\
#!/bin/bash
export CUDA_DEVICE_MAX_CONNECTIONS=1
TP=2
PP=2
MODEL=(
    --num-layers 12 --hidden-size 2048 --ffn-hidden-size 6144 --num-attention-heads 16
    --group-query-attention --num-query-groups 4 --swiglu --disable-bias-linear --normalization RMSNorm
    --position-embedding-type rope --max-position-embeddings 2048 --untie-embeddings-and-output-weights
    --attention-dropout 0 --hidden-dropout 0 --tokenizer-type NullTokenizer --vocab-size 50257
)
SPLIT=" \\
    --tensor-model-parallel-size $TP \\
    --pipeline-model-parallel-size $PP \\
    --sequence-parallel \\
    {own}"
torchrun --nnodes 12 --nproc_per_node 8 pretrain_gpt.py "${{MODEL[@]}}" $SPLIT \\
    --seq-length 2048 --micro-batch-size 1 --global-batch-size 1152 --bf16 \\
    --mock-data --lr 1e-4 --train-iters 10 --eval-iters 0 --eval-interval 10
"""
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
EXPERTS = "--num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 1024 --moe-grouped-gemm"
HABITS = [
    f"{SHARDED} --tp-comm-overlap --num-layers-per-virtual-pipeline-stage 2 --defer-embedding-wgrad-compute "
    "--overlap-p2p-communication-warmup-flush --overlap-param-gather-with-optimizer-step --ckpt-format torch "
    "--no-ckpt-fully-parallel-save",
    "--decoder-first-pipeline-num-layers 7 --recompute-granularity full --recompute-method uniform "
    "--recompute-num-layers 1 --use-flash-attn --cross-entropy-loss-fusion",
    f"{SHARDED} {EXPERTS} --expert-model-parallel-size 4 --moe-token-dispatcher-type alltoall --recompute-activations "
    "--moe-shared-expert-intermediate-size 1024 --moe-shared-expert-overlap --ddp-bucket-size 40000000",
]
PRINT = 'torchrun() { shift 5; echo "$CUDA_DEVICE_MAX_CONNECTIONS"; printf "%s\\n" "$@"; }; source "$1"'


def request(path):
    queues, *words = subprocess.check_output(["bash", "-c", PRINT, "bash", path], text=True).splitlines()
    return {"args": words, "env": {"CUDA_DEVICE_MAX_CONNECTIONS": queues}, "world_size": 96, "blackwell": False}


@pytest.mark.parametrize("own", HABITS, ids=["interleaved", "uneven", "experts"])
def test_megatron_accepts_the_edited_script_and_builds_the_plan(tmp_path, own):
    (path := tmp_path / "train.sh").write_text(SCRIPT.format(own=own))
    base = planner.estimate(path, device="h100")
    plans = [base]
    requests = [request(path)]
    for drawn in legal_plans("megatron", 40, models={"own": base.model.to_dict()}):
        plan = base.replace(strategy=drawn.strategy)
        try:
            apply(plan, path, tmp_path / "new.sh").save()
        except InputError as refusal:
            assert "cannot be edited safely" not in str(refusal)
            continue
        plans.append(plan)
        requests.append(request(tmp_path / "new.sh"))
    assert len(plans) > 15
    answers = tiny["ask"]("ask_megatron", requests)
    assert {found["error"] for found in answers if "error" in found} == set()
    for plan, found in zip(plans, answers, strict=True):
        strategy = plan.strategy
        assert found["stages"] == list(strategy.layers_per_stage)
        assert (found["tensor_model_parallel_size"], found["data_parallel_size"]) == (strategy.tp, strategy.dp)
        assert (found["use_megatron_fsdp"], found["lr"]) == (strategy.zero > 1, 1e-4)
