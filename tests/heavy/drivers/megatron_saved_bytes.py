"""The bytes that Megatron's own modules save for a token, with stand-ins for the kernels that need a GPU."""

import json
import sys
import typing
from types import SimpleNamespace

import torch
import typing_extensions

typing.override = typing_extensions.override  # Megatron asks for Python 3.12

from megatron.core.ssm.gated_delta_net import common, gdn  # noqa: E402
from megatron.core.transformer import mlp  # noqa: E402

TOKENS = 128


class Kernel(torch.autograd.Function):
    """Saves either its input or its output."""

    @staticmethod
    def forward(context, values, saves_input):
        output = torch.zeros(values.shape, dtype=values.dtype)
        context.save_for_backward(values if saves_input else output)
        return output


def kernel(*, saves_input):
    return torch.compiler.disable(lambda values: Kernel.apply(values, saves_input))


def bare(module_type, **attributes):
    """A module without its constructor, which needs process groups and Transformer Engine."""
    module = module_type.__new__(module_type)
    torch.nn.Module.__init__(module)
    module.__dict__.update(attributes)
    return module


def saved_bytes(forward, width):
    """Of the tensors that `forward` saves or returns."""
    storages = {}

    def keep(tensor):
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    projection = torch.zeros(TOKENS, 1, width, dtype=torch.bfloat16, requires_grad=True) * 1
    with torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
        for tensor in forward(projection):
            keep(tensor)
    return sum(storage.nbytes() for storage in storages.values()) / TOKENS


def gated_delta_net(key_heads, value_heads, head_dim):
    keys, inner = key_heads * head_dim, value_heads * head_dim
    convolution = kernel(saves_input=True)
    gdn.causal_conv1d = lambda x, **_: (convolution(x), None)
    gdn.get_parameter_local_cp = lambda parameter, **_: parameter
    common.l2norm = kernel(saves_input=False)
    per_head = torch.ones(value_heads, dtype=torch.bfloat16, requires_grad=True)
    module = bare(
        gdn.GatedDeltaNet,
        config=SimpleNamespace(deterministic_mode=False, gdn_gated_output_norm_fusion=False),
        qk_dim_local_tp=keys,
        num_key_heads=key_heads,
        num_k_heads_local_tp=key_heads,
        v_dim_local_tp=inner,
        num_value_heads=value_heads,
        num_v_heads_local_tp=value_heads,
        key_head_dim=head_dim,
        value_head_dim=head_dim,
        tp_size=1,
        cp_size=1,
        conv1d=torch.nn.Conv1d(8, 8, 4, groups=8),
        conv_bias=False,
        A_log=per_head,
        dt_bias=per_head,
        activation="silu",
        act_fn=torch.nn.functional.silu,
        use_qk_l2norm=True,
        out_norm=kernel(saves_input=True),
    )

    def forward(projection):
        query, key, value, gate, strength, decay = module.pre_gated_delta_rule(projection, 1, TOKENS, 1, None)
        solve = value.new_zeros(TOKENS, value_heads, 64)
        output = module._apply_gated_norm(Kernel.apply(value, True), gate)
        return query, key, strength, decay, solve, output  # the scan and the last projection save these

    return saved_bytes(forward, 2 * keys + 2 * inner + 2 * value_heads)


def unfused_glu(width, is_routed):
    config = SimpleNamespace(
        use_te_activation_func=False,
        bias_activation_fusion=False,
        gated_linear_unit=True,
        activation_func_tanh_clamp_scale=None,
        activation_func_clamp_value=None,
        glu_linear_offset=0.0,
        activation_func=torch.nn.functional.silu,
    )
    mlp.apply_module = lambda module: module
    module = bare(mlp.MLP, config=config, linear_fc1=lambda x: (x, None), linear_fc2=lambda x: (x, None))
    probabilities = torch.ones(TOKENS, 1, requires_grad=True) if is_routed else None

    def forward(projection):
        output, _ = module.forward(projection, probabilities)
        return [output]  # the second matmul saves it

    return saved_bytes(forward, 2 * width)


if __name__ == "__main__":
    measures = {"gated_delta_net": gated_delta_net, "unfused_glu": unfused_glu}
    for name, *arguments in map(json.loads, sys.stdin):
        print("verdict:", measures[name](*arguments))
