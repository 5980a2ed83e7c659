"""Runs Megatron's own `pretrain` on CPU ranks, from an export and the weights of a transformers model.

A CPU has no Transformer Engine, so Megatron's local layers stand in for it, and the fused kernels are turned off.
Each rank answers with the loss and the gradient's norm of every step, and one rank alone with its first logits.
"""

import os
import sys
import typing
import warnings
from functools import partial
from types import SimpleNamespace
from unittest import mock

import typing_extensions

os.environ["TORCHDYNAMO_DISABLE"] = "1"
if sys.version_info < (3, 12):  # two things of Python 3.12 that Megatron uses
    typing.override = typing_extensions.override
    warnings.warn = lambda *_, **__: None

import cpu_ranks
import megatron_weights
import torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, initialize, training

WITHOUT_KERNELS = """--transformer-impl local --no-rope-fusion --no-moe-grouped-gemm --no-masked-softmax-fusion
--no-persist-layer-norm --no-gradient-accumulation-fusion --no-gradient-reduce-div-fusion
--distributed-backend gloo --disable-gloo-process-groups --num-workers 0"""
NEEDS_TRANSFORMER_ENGINE = ("--moe-permute-fusion", "--moe-grouped-gemm")
OWN_FLAGS = "--tokenizer-type NullTokenizer --mock-data --eval-iters 0 --eval-interval 1000 --log-interval 1"


class OnCpu(torch.overrides.TorchFunctionMode):
    """Sends what is meant for a GPU to the CPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if kwargs.get("device") is not None:
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        if function is torch.device:
            return function("cpu")
        if function in (torch.Tensor.cuda, torch.Tensor.pin_memory):
            return args[0]
        if function is torch.Tensor.to and len(args) > 1 and isinstance(args[1], int | str):
            args = (args[0], "cpu", *args[2:])
        if function is torch.Tensor.record_stream:
            return None
        if function is torch.Tensor.type and len(args) == 1:  # the optimizer compares these names
            return function(*args).replace("torch.", "torch.cuda.")
        return function(*args, **kwargs)


class Norm(torch.nn.Module):
    """Megatron's wrapper of torch's norms has no sequence parallelism and no zero-centred weights."""

    def __init__(self, config, hidden_size, eps=1e-5, **_):
        super().__init__()
        assert config.normalization == "RMSNorm"
        self.eps = eps
        self.offset = 1 if config.layernorm_zero_centered_gamma else 0
        self.weight = torch.nn.Parameter(torch.ones(hidden_size, dtype=config.params_dtype))
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, values):
        return torch.nn.functional.rms_norm(values, self.weight.shape, self.weight + self.offset, self.eps)


class WholeLinear(torch.nn.Linear):
    """Latent attention's down-projections, whole on each TP rank as in Transformer Engine.

    The local layers split them, and then fail to sum the gradient of the rotary key over the ranks.
    """

    def __init__(self, inputs, outputs, config):
        super().__init__(inputs, outputs, bias=False, dtype=config.params_dtype)
        self.weight.sequence_parallel = config.sequence_parallel

    def forward(self, values):
        return super().forward(values), None


def all_to_all(output, values, inner=torch.distributed.all_to_all_single, **options):
    """The dispatcher turns its row counts into lists only as it copies them from a GPU."""
    return inner(output, values, **{key: x.tolist() if torch.is_tensor(x) else x for key, x in options.items()})


def pretend_a_gpu():
    from megatron.core.tensor_parallel import random

    torch.cuda.current_device = lambda: 0
    torch.autograd.has_torch_function = lambda _: False  # so that OnCpu stays in force during a backward pass
    torch.cuda.device_count = lambda: 1
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.get_device_properties = lambda *_: SimpleNamespace(major=9, minor=0, total_memory=2**36)
    for name in ("Stream", "Event", "current_stream", "default_stream", "stream", "synchronize", "manual_seed"):
        setattr(torch.cuda, name, mock.MagicMock())
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda state, *_, **__: torch.set_rng_state(state)
    torch.distributed.all_to_all_single = all_to_all
    torch.cuda.get_rng_state = random._get_cuda_rng_state
    training.initialize_megatron = partial(initialize.initialize_megatron, allow_no_cuda=True)
    initialize._compile_dependencies = lambda: None
    training.set_jit_fusion_options = training.warmup_training_kernels = lambda *_, **__: None
    training.report_memory = lambda *_, **__: None


def complete_the_local_layers():
    from megatron.core.tensor_parallel import layers
    from megatron.core.transformer import multi_latent_attention
    from megatron.core.transformer.dot_product_attention import DotProductAttention
    from megatron.core.transformer.torch_norm import WrappedTorchNorm

    def attention(self, *args, k_channels=None, v_channels=None, build=DotProductAttention.__init__, **kwargs):
        """Latent attention passes two widths, which only Transformer Engine's kernel needs to be told."""
        build(self, *args, **kwargs)

    def reduce(*args, inner=layers.reduce_from_tensor_model_parallel_region, **kwargs):
        """An expert adds its bias to the result in place."""
        return inner(*args, **kwargs).clone()

    def latent_module(spec, *args, build=multi_latent_attention.build_module, **kwargs):
        if kwargs.get("tp_comm_buffer_name") in ("q_down_proj", "kv_down_proj"):
            return WholeLinear(*args, kwargs["config"])
        return build(spec, *args, **kwargs)

    multi_latent_attention.build_module = latent_module
    WrappedTorchNorm.__new__ = lambda _, *args, **kwargs: Norm(*args, **kwargs)
    DotProductAttention.__init__ = attention
    multi_latent_attention.QuantizedTensor = type("QuantizedTensor", (), {})
    layers.reduce_from_tensor_model_parallel_region = reduce


def token_loss(losses):
    total = losses.float().sum()
    count = torch.tensor(losses.numel(), dtype=torch.int)
    return total, count, {"lm loss": torch.stack([total.detach(), count.float()])}


def forward_step(samples, model, answer):
    tokens = next(samples)
    inputs = tokens[:, :-1].contiguous()
    positions = torch.arange(inputs.shape[1]).expand_as(inputs)
    future = torch.ones(1, 1, inputs.shape[1], inputs.shape[1], dtype=torch.bool).triu(1)
    if torch.distributed.get_world_size() == 1 and "logits" not in answer:
        with torch.no_grad():
            answer["logits"] = model(inputs, positions, future)[0].tolist()
    return model(inputs, positions, future, labels=tokens[:, 1:].contiguous()), token_loss


def train(request):
    saved = torch.load(request["weights"])
    answer = {"losses": [], "gradient_norms": []}
    by_rank = request.get("args_by_pipeline_rank", [[]])
    own = by_rank[torch.distributed.get_rank() * len(by_rank) // request["world_size"]]
    exported = [word for word in request["args"] if word not in NEEDS_TRANSFORMER_ENGINE]
    sys.argv = ["pretrain_gpt.py", *exported, *own, *WITHOUT_KERNELS.split(), *OWN_FLAGS.split()]

    def load_weights(chunks):
        answer["layers"] = [[layer.layer_number - 1 for layer in chunk.decoder.layers] for chunk in chunks]
        for chunk in chunks:
            megatron_weights.load(chunk, saved["state"])
        return chunks

    def recorded_step(*args, step=training.train_step, **kwargs):
        result = step(*args, **kwargs)
        answer["losses"] += [float(result[0]["lm loss"])] if result[0] else []
        answer["gradient_norms"].append(float(result[5]))
        return result

    def datasets(*_, vp_stage=None):
        return torch.utils.data.Subset(saved["tokens"], range(len(saved["tokens"]))), None, None

    datasets.is_distributed = True
    training.train_step = recorded_step
    with OnCpu():
        args = arguments.parse_and_validate_args()
        config = argument_utils.pretrain_cfg_container_from_args(args)
        config.model.pre_wrap_hooks.append(load_weights)
        global_vars.set_run_config(config)
        training.pretrain(config, datasets, ModelType.encoder_or_decoder, partial(forward_step, answer=answer))
    return answer


pretend_a_gpu()
complete_the_local_layers()
cpu_ranks.serve(train)
