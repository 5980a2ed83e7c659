"""Each kind of Accelerate export really trains a tiny model on CPU ranks, to the losses of plain DDP."""

import json
import os
import random
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import planner

pytestmark = pytest.mark.heavy
DRIVER = Path(__file__).parent / "drivers/train_from_accelerate.py"
SHAPE = {"layers": 2, "hidden": 64, "ffn_hidden": 128, "heads": 4, "kv_heads": 2, "vocab": 64}
JOB = {"device": "a100", "gpus": 2, "seq_len": 16, "global_batch": 8, "trainer": "trl", "micro_batch": 2}
WORDS = [f"w{index}" for index in range(SHAPE["vocab"] - 2)]
ZERO = {"framework": "transformers-deepspeed"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A model with its tokenizer, and a data set for each objective."""
    import tokenizers
    import transformers

    folder = tmp_path_factory.mktemp("accelerate")
    transformers.set_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(num_hidden_layers=2, vocab_size=64, pad_token_id=0, eos_token_id=1, **sizes)
    transformers.LlamaForCausalLM(config).save_pretrained(folder / "model")
    vocabulary = {word: index for index, word in enumerate(["<pad>", "</s>", *WORDS])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, unk_token="<pad>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="</s>")
    tokenizer.save_pretrained(folder / "model")

    draw = random.Random(0)

    def text(length):
        return " ".join(draw.choices(WORDS[:8], k=length)) + " "

    rows = {
        "sft": [{"text": text(20)} for _ in range(32)],
        "dpo": [{"prompt": text(4), "chosen": text(6), "rejected": text(6)} for _ in range(32)],
    }
    for method, samples in rows.items():
        (folder / method).mkdir()
        (folder / method / "train.jsonl").write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    return folder


def train(folder, work, to="accelerate", script=None, **settings):
    settings = JOB | {"framework": "transformers"} | settings
    written = planner.export({"model": SHAPE}, to, **settings)
    for name, text in {"exported": written.text, **written.files}.items():
        (work / name).write_text(text)
    method = settings.get("objective", "sft")
    own = f"--model_name_or_path {folder}/model --dataset_name {folder / method} --max_steps 3 --logging_steps 1"
    own += " --learning_rate 1e-2 --save_strategy no --train_sampling_strategy sequential"
    if to == "accelerate":
        with socket.create_server(("127.0.0.1", 0)) as unused:
            port = unused.getsockname()[1]
        command = [sys.executable, "-m", "accelerate.commands.launch", "--config_file", "exported"]
        command += ["--main_process_port", str(port), DRIVER, script or method, *written.data["args"]]
        command += written.data["script_args"]
    else:
        (work / "script.py").write_text(
            f"import runpy, sys\nsys.argv.insert(1, 'sft')\nrunpy.run_path({str(DRIVER)!r})"
        )
        command = ["bash", "exported", "script.py"]
    environment = {
        **(written.data["env"] if to == "accelerate" else {}),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "ACCELERATE_BYPASS_DEVICE_MAP": "true",  # else DDP is given a GPU's index
        "DS_ACCELERATOR": "cpu",
        "HF_HOME": str(folder / "cache"),
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    done = subprocess.run(
        [*command, *own.split()], cwd=work, env=os.environ | environment, capture_output=True, text=True, timeout=600
    )
    (work / "log").write_text(done.stdout + done.stderr)
    assert done.returncode == 0, done.stderr[-4000:]
    return json.loads((work / "report.json").read_text())


@pytest.fixture(scope="module")
def ddp(folder, tmp_path_factory):
    return train(folder, tmp_path_factory.mktemp("ddp"), zero=0)


def test_ddp_learns(ddp):
    assert (ddp["kind"], ddp["samples_a_step"], ddp["checkpointing"]) == ("MULTI_GPU", 8, False)
    assert ddp["trained_dtype"] == "torch.float32"
    assert ddp["losses"][-1] < ddp["losses"][0] - 0.3


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"zero": 2, "micro_batch": 4}, {"kind": "FSDP", "zero": 2, "trained_dtype": "torch.float32"}),
        ({"zero": 3, "recompute_layers": "all"}, {"zero": 3, "checkpointing": True, "sync_each_batch": True}),
        ({"zero": 3, "master_weights": "none"}, {"kind": "FSDP", "trained_dtype": "torch.bfloat16"}),
        ({"zero": 3, "zero_group": 2, "gpus": 4, "micro_batch": 1}, {"kind": "FSDP", "mesh": [2, 2]}),
        ({"zero": 3, "to": "torchrun"}, {"kind": "FSDP", "zero": 3, "mesh": [2]}),
        (ZERO | {"zero": 1, "micro_batch": 1}, {"kind": "DEEPSPEED", "zero": 1}),
        (ZERO | {"zero": 2, "to": "torchrun"}, {"kind": "DEEPSPEED", "zero": 2}),
        (ZERO | {"zero": 3, "recompute_layers": "all"}, {"kind": "DEEPSPEED", "zero": 3, "checkpointing": True}),
        (ZERO | {"zero": 3, "cp": 2, "cp_mode": "a2a"}, {"kind": "DEEPSPEED", "zero": 3}),
    ],
    ids=lambda values: ",".join(f"{key}={value}" for key, value in values.items()),
)
def test_sharding_keeps_the_losses(folder, tmp_path, ddp, settings, expected):
    report = train(folder, tmp_path, **settings)
    assert {key: report[key] for key in expected} == expected
    assert (report["samples_a_step"], report["trained"]) == (8, ddp["trained"])
    assert report["losses"] == pytest.approx(ddp["losses"], rel=0.01)


def test_lora_on_preference_pairs(folder, tmp_path):
    report = train(folder, tmp_path, zero=3, objective="dpo", lora_rank=4, lora_targets="q,v")
    adapters = SHAPE["layers"] * 4 * ((64 + 64) + (64 + 32))
    assert (report["samples_a_step"], report["trained"]) == (4, adapters)
    assert report["losses"][0] == pytest.approx(0.6931, abs=0.01)  # ln 2, while the policy is still the reference


def test_ligers_loss_can_read_the_head_under_adapters_and_fsdp(folder, tmp_path_factory):
    liger = {"trainer": "transformers", "lora_rank": 4, "fused_kernels": True}
    liger |= {"fused_cross_entropy": True, "loss_kernel": "linear"}
    script = DRIVER.with_name("lora_with_liger.py")
    whole, sharded = (
        train(folder, tmp_path_factory.mktemp("liger"), script=script, zero=zero, **liger) for zero in (0, 3)
    )
    assert sharded["kind"] == "FSDP"
    assert sharded["losses"] == pytest.approx(whole["losses"], rel=0.01)
