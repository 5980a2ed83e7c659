"""Families that the ledger knows, traced as if they were unknown, against the ledger."""

import json
import subprocess
import sys

import pytest

import planner
from planner.inputs.huggingface.config import model_values
from planner.inputs.huggingface.unknown import traced_model
from simulator.layers.counts import count_parameters
from simulator.spec import Model

pytestmark = pytest.mark.heavy

SHAPE = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 4, "vocab_size": 4096}
SHAPE |= {"num_attention_heads": 16, "num_key_value_heads": 4, "head_dim": 128}
EXPERTS = {"num_experts": 16, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
KNOWN = {
    "llama": SHAPE,
    "qwen3_moe": SHAPE | EXPERTS | {"mlp_only_layers": [0]},
    "gemma3_text": SHAPE | {"sliding_window": 512, "sliding_window_pattern": 2},
}
JOB = {"framework": "transformers", "device": "h100", "gpus": 8, "zero": 3, "seq_len": 8192, "global_batch": 8}


@pytest.mark.parametrize("settings", [{}, {"lora_rank": 16, "lora_targets": "q,v,down"}, {"recompute_layers": "all"}])
@pytest.mark.parametrize("model_type", KNOWN)
def test_a_trace_agrees_with_the_ledger(model_type, settings):
    config = KNOWN[model_type] | {"model_type": model_type}
    models = [Model.parse(read(config)) for read in (traced_model, model_values)]
    assert count_parameters(models[0]).parameters == count_parameters(models[1]).parameters
    traced, known = (planner.estimate({"model": model.to_dict()}, **JOB, **settings).predicted for model in models)
    assert traced.mfu * traced.step_time_s == pytest.approx(known.mfu * known.step_time_s, rel=0.01)  # the FLOPs
    final_norm_gib = 8192 * 2048 * 4 / 2**30  # the head is not traced, and Gemma's last norm keeps one more fp32 copy
    saved_gib = [predicted.memory_by_rank[0].activations_gib for predicted in (traced, known)]
    assert saved_gib[0] == pytest.approx(saved_gib[1], rel=0.02, abs=final_norm_gib)
    assert traced.peak_allocated_gib == pytest.approx(known.peak_allocated_gib, rel=0.05)
    assert traced.step_time_s == pytest.approx(known.step_time_s, rel=0.1)


def test_an_unknown_type_is_planned_and_its_plan_needs_no_torch(cli, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | {"model_type": "helium"}))
    done = cli("search", tmp_path / "config.json", "--device", "a100", "--gpus", 2, "-o", tmp_path / "plan.yaml")
    assert done.status == 0 and "was traced" in done.err
    program = "import sys; sys.modules['torch'] = None; import planner; print(planner.estimate(sys.argv[1]).framework)"
    again = subprocess.run([sys.executable, "-c", program, tmp_path / "plan.yaml"], capture_output=True, text=True)
    assert again.stdout == "transformers\n", again.stderr
    refused = cli("estimate", tmp_path / "plan.yaml", "--framework", "megatron")
    assert refused.status == 2 and "--framework transformers" in refused.err


def test_remote_code_is_never_run(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "own.py").write_text("open('ran', 'w')")
    remote = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(SHAPE | remote | {"model_type": "homemade"}))
    done = cli("describe", tmp_path)
    assert done.status == 2 and "remote code is never run" in done.err
    assert not (tmp_path / "ran").exists()
