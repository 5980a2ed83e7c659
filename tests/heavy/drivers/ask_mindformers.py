"""Lays each export over a stock config with MindFormers' own loader, and prints the transformer config it derives."""

import json
import sys
import traceback
from pathlib import Path

import stand_ins

stand_ins.replace("cv2", "jieba", "rouge_chinese", "nltk", "ftfy", "sentencepiece", "tiktoken", "pyarrow", "datasets")
stand_ins.replace("mindpet", "setproctitle", "tensorboardX", "pybind11", "hyper_parallel", "requests", "urllib3")

import mindformers  # noqa: E402
import mindspore  # noqa: E402
from mindformers.core.parallel_config import build_parallel_config  # noqa: E402
from mindformers.models.build_config import get_model_config  # noqa: E402
from mindformers.parallel_core.training_graph.transformer.utils import LayerSetting  # noqa: E402
from mindformers.tools.register import MindFormerConfig  # noqa: E402

STOCK = Path(mindformers.__file__).parents[1] / "configs"
for module in list(sys.modules.values()):  # it reads `use_legacy: False` from a context that only a device can build
    if getattr(module, "__name__", "").startswith("mindformers") and "is_legacy_model" in vars(module):
        module.is_legacy_model = lambda: False


def verdict(request):
    path = Path(request["path"])
    path.write_text(f"base_config: {STOCK / request['base']}\n{path.read_text()}")
    config = MindFormerConfig(str(path))
    build_parallel_config(config)
    shared = {"parallel_config": config.parallel_config, "moe_config": config.moe_config}
    derived = get_model_config(config.model, default_args=shared).convert_to_transformer_config()
    mindspore.set_auto_parallel_context(pipeline_config=dict(config.parallel.pipeline_config))
    stages = LayerSetting(
        derived.num_layers, derived.offset, derived, derived.virtual_pipeline_model_parallel_size or 1
    )
    return vars(derived) | {
        "stages": stages.layer_list.flatten().tolist(),
        "dataset_strategy": config.parallel.dataset_strategy,
    }


for line in sys.stdin:
    try:
        answer = verdict(json.loads(line))
    except Exception:
        answer = {"error": traceback.format_exc()[-900:]}
    print("verdict:", json.dumps(answer, default=str))
