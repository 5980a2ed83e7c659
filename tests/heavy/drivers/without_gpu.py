"""Lets Megatron's config code run with no GPU and no Transformer Engine. Import this before Megatron."""

import sys
import typing
import warnings
from types import SimpleNamespace
from unittest import mock

import typing_extensions

if sys.version_info < (3, 12):  # two things of Python 3.12 that Megatron uses
    typing.override = typing_extensions.override
    warnings.warn = lambda *_, **__: None


def pretend_transformer_engine():
    from megatron.core import utils
    from megatron.core.models.common.embeddings import rope_utils
    from megatron.core.transformer.moe import moe_utils

    utils._te_version = utils.PkgVersion("2.19.0")
    rope_utils.fused_apply_rotary_pos_emb = mock.Mock()
    for name in dir(moe_utils):
        if name.startswith("fused_") and getattr(moe_utils, name) is None:
            setattr(moe_utils, name, mock.Mock())

    def adam(master_weight_dtype, exp_avg_dtype, exp_avg_sq_dtype, use_decoupled_grad):
        """Megatron looks only at the names of its arguments."""

    sys.modules["transformer_engine.pytorch.optimizers"] = SimpleNamespace(FusedAdam=adam)
