"""Asks Megatron-Bridge what it derives from a Hugging Face config, or what a recipe becomes under our overrides."""

import contextlib
import dataclasses
import io
import json
import os
import sys
import traceback
from types import SimpleNamespace
from unittest import mock

import stand_ins
import transformers
from without_gpu import pretend_transformer_engine

transformers.PreTrainedModel  # noqa: B018  # loaded now, while it can still see which packages are absent
pretend_transformer_engine()
stand_ins.replace("datasets", "webdataset", "diffusers", "timm", "open_clip", "qwen_vl_utils", "PIL", "torchvision")
stand_ins.replace("modelopt", "fla", "transformer_engine", "transformer_engine_torch", "mistral_common")
stand_ins.replace("wandb", "mlflow", "comet_ml", "torch.utils.tensorboard")
stand_ins.replace("megatron.energon", "megatron.bridge.diffusion")

from megatron.core.extensions import transformer_engine  # noqa: E402

for name, value in list(vars(transformer_engine).items()):  # Bridge derives classes from these
    if name.startswith("TE") and not isinstance(value, type):
        setattr(transformer_engine, name, stand_ins.stand_in(name))

from megatron.bridge import AutoBridge  # noqa: E402


def plain(config):
    values = {}
    for part in (config, getattr(config, "transformer", config)):
        values |= {key: getattr(value, "__name__", value) for key, value in vars(part).items()}
    return {key: value for key, value in values.items() if not dataclasses.is_dataclass(value)}


def bridge_of(values):
    return AutoBridge.from_hf_config(transformers.AutoConfig.for_model(**values))


def derived(request):
    provider = bridge_of(request["huggingface"]).to_megatron_provider(load_weights=False)
    return plain(provider)


def overridden(request):
    from megatron.bridge import recipes
    from megatron.bridge.training.config import runtime_config_update
    from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides

    with (
        mock.patch.object(AutoBridge, "from_hf_pretrained", lambda *_, **__: bridge_of(request["huggingface"])),
        mock.patch.dict(os.environ, WORLD_SIZE=str(request["world_size"]), RANK="0"),
        mock.patch("torch.cuda.get_device_capability", return_value=(request["major"], 0)),
        mock.patch(
            "torch.cuda.get_device_properties", return_value=SimpleNamespace(major=request["major"], name="GPU")
        ),
    ):
        recipe = getattr(recipes, request["recipe"])()
        for name, value in request.get("changes", {}).items():
            section, key = name.split(".")
            setattr(getattr(recipe, section), key, value)
        config = process_config_with_overrides(recipe, config_filepath=request["path"])
        if config.peft:
            config.checkpoint.pretrained_checkpoint = os.path.dirname(request["path"])
        runtime_config_update(config)
    sections = ("model", "train", "ddp", "optimizer", "dataset", "checkpoint")
    return {name: plain(getattr(config, name)) for name in sections} | {"env_vars": config.env_vars}


for line in sys.stdin:
    request = json.loads(line)
    try:
        with contextlib.redirect_stdout(io.StringIO()):
            answer = overridden(request) if "recipe" in request else derived(request)
    except Exception:
        answer = {"error": traceback.format_exc()[-700:]}
    print("verdict:", json.dumps(answer, default=str))
