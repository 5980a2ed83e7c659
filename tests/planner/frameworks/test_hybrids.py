"""What readers, rules and exports say of models with Mamba or linear attention."""

import json

import pytest

from planner.inputs.huggingface.config import model_values
from simulator.layers.hook import Hook
from simulator.layers.stack import Stack
from simulator.spec import Job, Model

SHAPE = {"layers": 4, "hidden": 1024, "ffn_hidden": 2048, "heads": 8, "vocab": 1024}
MOE = {"moe": {"experts": 8, "top_k": 2, "expert_ffn_hidden": 512}}
MAMBA_SIZES = {"heads": 32, "head_dim": 64, "state_dim": 128, "groups": 8}
MAMBA = SHAPE | {"mamba": MAMBA_SIZES, "layer_pattern": ["mamba", "mlp", "attention", "mlp"]}
DELTA_SIZES = {"key_heads": 8, "value_heads": 16, "key_head_dim": 128, "value_head_dim": 128}
DELTA = SHAPE | {"linear_attention": DELTA_SIZES, "layer_pattern": ["linear+mlp", "attention+mlp"]}
RUN = ("--device", "h100", "--gpus", 8, "--seq-len", 4096, "--global-batch", 16)


@pytest.fixture
def export(cli, tmp_path):
    def call(model, *flags, to="megatron"):
        path = tmp_path / "model.json"
        path.write_text(json.dumps(model))
        framework = ("--framework", "megatron", "--tp", 1) if "megatron" in to else ("--framework", "transformers")
        return cli("export", path, *RUN, *framework, "--zero", 1 if "megatron" in to else 3, *flags, "--to", to)

    return call


@pytest.mark.parametrize(
    ("model", "to", "package"),
    [
        (MAMBA, "megatron", "mamba-ssm"),
        (MAMBA, "accelerate", "mamba-ssm"),
        (DELTA, "megatron", "flash-linear-attention"),
        (DELTA, "accelerate", "flash-linear-attention"),
    ],
)
def test_an_export_names_the_kernels_that_the_figures_assume(export, model, to, package):
    assert package in export(model, to=to).out
    assert package not in export(SHAPE, to=to).out


@pytest.mark.parametrize(
    ("model", "width"),
    [
        (MAMBA | {"mamba": MAMBA_SIZES | {"heads": 24}}, 2 * 24 * 64 + 2 * 8 * 128 + 24),
        (DELTA | {"linear_attention": DELTA_SIZES | {"key_heads": 4, "value_heads": 4}}, 4 * 4 * 128 + 2 * 4),
        (SHAPE | {"ffn_hidden": 2056}, 2056),
        (SHAPE | {"moe": MOE["moe"] | {"expert_ffn_hidden": 520}}, 520),
    ],
)
def test_fp8_needs_aligned_widths_without_tp_too(export, model, width):
    assert export(model).status == 0
    assert f"tp 1 leaves {width}" in export(model, "--precision", "fp8").err


def test_the_flags_data_loader_cannot_feed_documents_to_linear_attention_under_cp(export):
    documents = ("--document-tokens", 1000)
    assert export(DELTA, *documents).status == 0
    assert export(DELTA, "--cp", 2).status == 0
    assert export(DELTA, *documents, "--cp", 2, to="megatron-bridge").status == 0
    assert "does not pad them" in export(DELTA, *documents, "--cp", 2).err


def test_the_mtp_layer_of_nemotron_3_is_attention_and_experts(export):
    model = MAMBA | MOE | {"mtp_layers": 2, "layer_pattern": ["mamba", "attention", "moe", "mamba"]}
    assert "M*EM/*E/*E" in export(model).out
    stack = Stack(Model.parse(model), Job(seq_len=128, global_batch=1), Hook())
    names = [op.name for part in stack.last.parts for op in stack.ops(part, stack.unsharded())]
    assert [names.count(name) for name in ("qkv", "experts_up", "mamba_scan")] == [2, 2, 0]


@pytest.mark.parametrize(
    ("stated", "warns"),
    [
        ({"mtp_hybrid_override_pattern": "*E"}, False),
        ({"mtp_hybrid_override_pattern": "ME"}, True),
        ({"mtp_layers_block_type": ["full_attention", "moe"]}, False),
        ({"mtp_layers_block_type": ["mamba", "moe"]}, True),
    ],
)
def test_a_config_with_another_mtp_layer_gets_a_warning(stated, warns):
    notes = []
    config = {"model_type": "nemotron_h", "hybrid_override_pattern": "M*E", "num_nextn_predict_layers": 1}
    model_values(config | stated, notes)
    assert (
        any("mamba+moe, but each of mtp_layers is priced and exported as attention+moe" in note for note in notes)
        == warns
    )


@pytest.mark.parametrize(("letters", "warns"), [("*-", False), ("MM", True)])
def test_a_script_with_another_mtp_layer_gets_a_warning(cli, tmp_path, letters, warns):
    script = tmp_path / "train.sh"
    script.write_text(
        "torchrun --nproc-per-node 8 pretrain_hybrid.py --hidden-size 1024 --num-attention-heads 8 --vocab-size 1024 "
        f"--position-embedding-type none --seq-length 4096 --hybrid-layer-pattern 'M-*-/{letters}' --mtp-num-layers 1"
    )
    result = cli("describe", script)
    assert result.status == 0
    assert ("makes an MTP layer mamba+mamba" in result.out + result.err) == warns
