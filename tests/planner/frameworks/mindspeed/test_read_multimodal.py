import json

import pytest

from planner.inputs.loading import gather, read_model
from simulator.layers.counts import count_parameters

VISION = {"model_id": "vit", "num_layers": 4, "hidden_size": 32, "num_attention_heads": 2, "patch_size": 4}
VISION |= {"image_size": 32, "freeze": True, "pipeline_num_layers": [3, 1, 0]}
TEXT = {"model_id": "lm", "num_layers": 6, "hidden_size": 64, "ffn_hidden_size": 160, "num_attention_heads": 4}
TEXT |= {"vocab_size": 1000, "pipeline_num_layers": [0, 2, 4]}


@pytest.fixture
def write(tmp_path):
    def write(text=None, vision=None, **more):
        image = {"vision_encoder": VISION | (vision or {}), "vision_projector": {"downsample_ratio": 0.5}}
        data = {"model_id": "tiny", "image_encoder": image, "text_decoder": TEXT | (text or {}), "video_encoder": None}
        (tmp_path / "model.json").write_text(json.dumps(data | more))
        return tmp_path / "model.json"

    return write


def test_sub_models_frozen_flags_and_stages(cli, write):
    plan = cli("estimate", write(), "--device", "910b", "--gpus", 3, "--seq-len", 128, "--json").json()
    tower, projector = plan["model"]["encoders"]
    assert (tower["tokens"], tower["input_width"], tower["frozen"]) == (64, 48, True)
    assert (projector["tokens"], projector["input_width"], projector["hidden"], projector["frozen"]) == (
        16,
        128,
        64,
        False,
    )
    strategy = plan["strategy"]
    assert (strategy["pp"], strategy["layers_per_stage"], strategy["encoder_layers_per_stage"]) == (
        3,
        [0, 2, 4],
        [3, 2, 0],
    )
    assert plan["framework"] == "mindspeed"


def test_interleaved_stages(write):
    path = write({"pipeline_num_layers": [[0, 1], [2, 3]]}, {"pipeline_num_layers": [[4, 0], [0, 0]]})
    assert gather(path, {}).values["strategy"] == {
        "pp": 2,
        "vpp": 2,
        "layers_per_stage": [0, 1, 2, 3],
        "encoder_layers_per_stage": [5, 0, 0, 0],
    }


def test_block_recompute_reaches_past_the_sub_models(write):
    path = write({"recompute_granularity": "full", "recompute_method": "block", "recompute_num_layers": 1})
    assert gather(path, {}).values["strategy"]["recompute_layers"] == [0, 3, 1]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"text": {"pipeline_num_layers": [1, 1, 1]}}, "text_decoder.pipeline_num_layers adds up to 3"),
        ({"text": {"pipeline_num_layers": [3, 3]}}, "3 stages for the vision encoder"),
        ({"text": {"vocab_size": None}}, "text_decoder.vocab_size is not set"),
        ({"vision": {"hidden_size": None}}, "image_encoder.vision_encoder.hidden_size is not set"),
        ({"predictor": {"model_id": "dit"}}, "predictor: only"),
    ],
)
def test_bad_files(cli, write, changes, message):
    result = cli("describe", write(**changes))
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize(
    ("name", "published", "frozen", "stages"),
    [("qwen2.5vl_7b", 8.292e9, True, ([12, 16], [33, 0])), ("deepseekvl2", 27.5e9, False, ([13, 17], [28, 0]))],
)
def test_real_files(shared, name, published, frozen, stages):
    reading = gather(shared / "samples" / "launcher" / f"mindspeed_mm_{name}.json", {})
    model, strategy = read_model(reading), reading.values["strategy"]
    counts = count_parameters(model)
    assert counts.parameters + counts.other_parameters == pytest.approx(published, rel=2e-3)
    assert [encoder.frozen for encoder in model.encoders] == [frozen, frozen]
    assert (strategy["layers_per_stage"], strategy["encoder_layers_per_stage"]) == stages
