"""Tiny transformers models with every numeric away from its default, and what transformers computes with them."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

SEQ_LEN = 32
GLOBAL_BATCH = 8
STEPS = 3
SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 256,
    "pad_token_id": None,
    "max_position_embeddings": 512,
    "rope_theta": 50.0,  # small, so that a short sequence shows it
    "rms_norm_eps": 1e-3,
}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16}
LATENT |= {"rms_norm_eps": 1e-6}  # transformers gives the latents' norms this one, whatever the config says
YARN = {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}
GROUPED = {"n_routed_experts": 8, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 4, "first_k_dense_replace": 1}
GROUPED |= {"routed_scaling_factor": 2.5, "n_shared_experts": 1, "num_nextn_predict_layers": 0}
CONFIGS = {
    "llama": {
        "rope_theta": 500000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 32.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 4.0,
            "original_max_position_embeddings": 8192,
        },
        "max_position_embeddings": 131072,
    },
    "qwen2": {"tie_word_embeddings": True, "rope_scaling": YARN},
    "mistral": {"sliding_window": 8, "rope_scaling": {"rope_type": "linear", "factor": 4.0}},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "head_dim": 32, "norm_topk_prob": True},
    "qwen2_moe": EXPERTS | {"num_experts": 4, "shared_expert_intermediate_size": 48, "norm_topk_prob": False},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": EXPERTS
    | LATENT
    | GROUPED
    | {"q_lora_rank": 24, "rope_scaling": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0}},
    "deepseek_v2": EXPERTS
    | LATENT
    | {"q_lora_rank": 24, "n_routed_experts": 4, "n_shared_experts": 2, "first_k_dense_replace": 1}
    | {"rope_scaling": YARN | {"mscale": 0.707, "mscale_all_dim": 0.707}},
    "glm4_moe": EXPERTS | GROUPED | {"head_dim": 16, "attention_bias": True, "use_qk_norm": True},
    "ernie4_5": {"head_dim": 16},
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16, "sliding_window": 8}
    | {"rope_scaling": YARN | {"truncate": False}, "router_aux_loss_coef": 0.01},
}


def config_of(model_type, settings=None):
    return json.loads(json.dumps({"model_type": model_type} | SIZES | (settings or CONFIGS[model_type])))


def build(config):
    """With weights far from their usual start, so that every part shows in the logits."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**json.loads(json.dumps(config))), attn_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if "norm" in name:
            tensor.uniform_(0.5, 1.5)
        else:
            tensor.normal_(0, 0.6 if "experts.gate_up_proj" in name else 0.15)  # past gpt-oss's clamp
    return model.eval()


def save(model_type, folder, settings=None):
    """Writes config.json and weights.pt. Returns the logits of the first sequence, and the loss of the first step."""
    import torch

    config = config_of(model_type, settings)
    model = build(config)
    tokens = torch.randint(config["vocab_size"], (GLOBAL_BATCH, SEQ_LEN + 1))
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    torch.save({"state": model.state_dict(), "tokens": tokens.repeat(STEPS, 1)}, folder / "weights.pt")
    with torch.no_grad():
        logits = model(tokens[:, :-1]).logits
    return logits[0], float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten()))


def ask(driver, requests, *packages):
    """A driver's answer to each request. `packages` are folders of the heavy environment, to import from first."""
    path = os.pathsep.join(str(Path(sys.prefix, name).resolve()) for name in packages)
    lines = "".join(json.dumps(request) + "\n" for request in requests)
    command = [sys.executable, Path(__file__).resolve().parent / "drivers" / f"{driver}.py"]
    env = os.environ | {"OMP_NUM_THREADS": "1"} | ({"PYTHONPATH": path} if packages else {})
    with tempfile.TemporaryDirectory() as folder:  # some frameworks leave logs where they run
        done = subprocess.run(command, input=lines, capture_output=True, text=True, env=env, cwd=folder)
    assert done.returncode == 0, done.stderr[-3000:]
    answers = [line.removeprefix("verdict:") for line in done.stdout.splitlines() if line.startswith("verdict:")]
    assert len(answers) == len(requests)
    return list(map(json.loads, answers))
