"""`make test-gpu`: measures one GPU, trains small real models on it, and sets `estimate` and `verify` against them.

It needs only torch and transformers. With --cpu it runs the same code on tiny models, and judges only that it ran:
a CPU has no allocator's peak to read, and the simulator does not describe its speed.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

STEPS = 6
MICRO_BATCHES = 8
WARM_UP_STEPS = 3
# How far a prediction may be from the measurement, after `measure`.
TOLERANCES = {"estimate: step time": 0.25, "estimate: allocated": 0.05, "verify: allocated": 0.03}
SMALL = {"layers": 12, "hidden": 1024, "ffn_hidden": 4096, "heads": 16, "kv_heads": 4, "vocab": 32000}
WIDE = {"layers": 4, "hidden": 2048, "ffn_hidden": 8192, "heads": 16, "kv_heads": 8, "vocab": 32000}
TINY = {"layers": 2, "hidden": 128, "ffn_hidden": 256, "heads": 2, "kv_heads": 2, "vocab": 512}
# The model, the sequence length, the micro-batch and the recompute. Each fits in 16 GiB.
GPU_CASES = {
    "small": (SMALL, 2048, 2, 0),
    "small, recomputed": (SMALL, 2048, 4, "all"),
    "small, bound by the host": (SMALL, 128, 1, 0),
    "wide, long": (WIDE, 4096, 1, 0),
}
CPU_CASES = {"tiny": (TINY, 64, 2, 0), "tiny, recomputed": (TINY, 64, 1, "all")}


def planner(*arguments):
    done = subprocess.run([sys.executable, "-m", "planner", *map(str, arguments), "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(f"planner {arguments[0]} failed")
    return json.loads(done.stdout)


def train(plan):
    """As the Trainer does it: fp32 weights under autocast, clipping, and fused AdamW."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    shape = plan["model"]
    config = LlamaConfig(
        num_hidden_layers=shape["layers"],
        hidden_size=shape["hidden"],
        intermediate_size=shape["ffn_hidden"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        vocab_size=shape["vocab"],
        use_cache=False,
    )
    on_gpu = torch.cuda.is_available()
    device = "cuda" if on_gpu else "cpu"
    torch.backends.cuda.enable_cudnn_sdp(False)  # the plan says flash2, and on Hopper PyTorch would choose cuDNN
    model = LlamaForCausalLM(config).to(device).train()
    if plan["strategy"]["recompute_layers"]:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    micro_batch = plan["strategy"]["micro_batch"]
    tokens = torch.randint(shape["vocab"], (micro_batch, plan["job"]["seq_len"]), device=device)
    times_s = []
    for _ in range(STEPS):
        start_s = time.perf_counter()
        for _ in range(plan["job"]["global_batch"] // micro_batch):
            with torch.autocast(device, torch.float16 if plan["job"]["precision"] == "fp16" else torch.bfloat16):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if on_gpu:
            torch.cuda.synchronize()
        times_s.append(time.perf_counter() - start_s)
    allocated_gib = torch.cuda.max_memory_allocated() / 2**30 if on_gpu else None
    return {"step_time_s": median(times_s[WARM_UP_STEPS:]), "peak_allocated_gib": allocated_gib}


def compare(folder, machine, shape, seq_len, micro_batch, recompute):
    """Each figure's name, its prediction and its measurement."""
    path = folder / "plan.json"
    job = {"seq_len": seq_len, "global_batch": MICRO_BATCHES * micro_batch, "attention_kernel": "flash2"}
    strategy = {"micro_batch": micro_batch, "zero": 0, "recompute_layers": recompute}
    path.write_text(json.dumps({"framework": "transformers", "model": shape, "job": job, "strategy": strategy}))
    plan = planner("estimate", path, "--gpus", 1, *machine)
    traced = planner("verify", path, "--gpus", 1, *machine)["traced"]
    # A process of its own, so that no case inherits another's cached memory.
    trained = subprocess.run(
        [sys.executable, __file__, "--train", json.dumps(plan)], stdout=subprocess.PIPE, check=True
    )
    real = json.loads(trained.stdout.splitlines()[-1])
    yield "estimate: step time", plan["predicted"]["step_time_s"], real["step_time_s"]
    yield "estimate: allocated", plan["predicted"]["peak_allocated_gib"], real["peak_allocated_gib"]
    yield "verify: allocated", traced["peak_allocated_gib"], real["peak_allocated_gib"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="go on without a GPU")
    parser.add_argument("--train", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.train:
        print(json.dumps(train(arguments.train)))
        return 0
    import torch

    on_gpu = torch.cuda.is_available()
    if not on_gpu and not arguments.cpu:
        sys.exit("PyTorch sees no GPU; --cpu runs the same code without judging it")
    missed = 0
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "model.json").write_text(json.dumps({"model": WIDE if on_gpu else TINY}))
        measure = ["measure", folder / "model.json", "--framework", "transformers", "--seconds", 45 if on_gpu else 1]
        measured = planner(*measure, "-o", folder / "machine.yaml")
        device = measured["device_file"] or measured["calibration"]["device"]
        machine = ["--device", device, "--calibration", folder / "machine.yaml"]
        print(f"{measured['calibration']['device']}, factors {measured['calibration']['factors']}")
        for case, sizes in (GPU_CASES if on_gpu else CPU_CASES).items():
            for figure, predicted, real in compare(folder, machine, *sizes):
                line = f"{case:26}{figure:22}{predicted:9.3f} predicted"
                if real:
                    line += f"{real:9.3f} measured {predicted / real - 1:+7.1%}"
                if on_gpu and abs(predicted / real - 1) > TOLERANCES[figure]:
                    line += "  MISSED"
                    missed += 1
                print(line, flush=True)
    return bool(missed)


if __name__ == "__main__":
    sys.exit(main())
