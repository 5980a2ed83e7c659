"""The operator list against real modules on the CPU: parameters, FLOPs, and the bytes that autograd saves.

One layer's figures are those of a model less those of one a layer shorter, so that what layers share cancels.
Every comparison is exact. Where eager transformers differs from the kernels that the list describes, the test
names the tensors that make the difference.
"""

from typing import NamedTuple

import pytest

from planner import catalog
from planner.inputs.huggingface.config import model_values
from simulator.layers.counts import sequence_flops
from simulator.layers.hook import Hook
from simulator.layers.stack import Stack
from simulator.spec import Framework, Job, Model

pytestmark = pytest.mark.heavy

TOKENS, HIDDEN, FFN, HEADS, KV_HEADS, HEAD_DIM, VOCAB = 144, 256, 704, 8, 2, 32, 512
SHAPE = {
    "hidden_size": HIDDEN,
    "intermediate_size": FFN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "vocab_size": VOCAB,
    "pad_token_id": 0,
}
LLAMA = SHAPE | {"model_type": "llama"}
ROW = 2 * HIDDEN  # a token's bytes in the residual stream
SCORES = HEADS * TOKENS  # for each token
RMS = 4  # an RMSNorm's statistic for a row
MOMENTS = 4  # a LayerNorm's two
LOG_SUM_EXP = 4 * HEADS  # the list keeps it for unfused attention too


class Cost(NamedTuple):
    parameters: float
    trainable: float
    forward_flops: float  # these three for each token
    all_flops: float
    saved_bytes: float

    def __sub__(self, other):
        return Cost(*(round(a - b, 6) for a, b in zip(self, other, strict=True)))


def run(config, attention, prepare, tokens):
    import torch
    import transformers
    from torch.utils.flop_counter import FlopCounterMode

    torch.manual_seed(0)
    values = dict(config)
    built = transformers.AutoConfig.for_model(values.pop("model_type"), use_cache=False, **values)
    ids = torch.randint(VOCAB, (1, tokens))
    factory, inputs = transformers.AutoModelForCausalLM, {"input_ids": ids}
    if built.model_type == "t5":
        factory, inputs = transformers.AutoModelForSeq2SeqLM, {"input_ids": ids, "decoder_input_ids": ids}
    elif built.model_type == "siglip_vision_model":
        pixels = torch.randn(1, 3, built.image_size, built.image_size, dtype=torch.bfloat16)
        factory, inputs = transformers.AutoModel, {"pixel_values": pixels}
    module = factory.from_config(built, attn_implementation=attention, experts_implementation="eager")
    module = prepare(module.to(torch.bfloat16).train())
    weights = {tensor.untyped_storage().data_ptr() for tensor in (*module.parameters(), *module.buffers())}
    saved = {}

    def keep(tensor):
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            saved[storage.data_ptr()] = storage
        return tensor

    with FlopCounterMode(display=False) as counter, torch.autograd.graph.saved_tensors_hooks(keep, lambda kept: kept):
        output = module(**inputs)[0]
        forward_flops = counter.get_total_flops()
        output.sum().backward()
    return Cost(
        sum(parameter.numel() for parameter in module.parameters()),
        sum(parameter.numel() for parameter in module.parameters() if parameter.requires_grad),
        forward_flops / tokens,
        counter.get_total_flops() / tokens,
        sum(storage.nbytes() for storage in saved.values()) / tokens,
    )


def real(config, attention, key="num_hidden_layers", depths=(2, 3), prepare=lambda module: module, tokens=TOKENS):
    short, long = (run(config | {key: depth}, attention, prepare, tokens) for depth in depths)
    return long - short


def listed(config, attention, layer=-1, changes=None, tokens=TOKENS, **job):
    """One layer of the operator list, with the settings that describe eager PyTorch."""
    model = Model.parse(model_values(config) | (changes or {}))
    stack = Stack(model, Job(seq_len=tokens, global_batch=1, attention=attention, **job), Hook())
    kind = stack.kinds[stack.layers[layer]]
    rms = stack.view(kind.parts[0], stack.unsharded()).model.norm == "rmsnorm"  # PyTorch's LayerNorm is fused
    eager = Framework(name="eager", version="any", fused_activation=False, fp32_norm_input=rms)
    ops = [op for part in kind.parts for op in stack.ops(part, stack.unsharded()._replace(framework=eager))]
    parameters, trainable, flops, saved = (
        sum(getattr(op, key) for op in ops) for key in ("parameters", "trainable", "flops", "saved_bytes")
    )
    return Cost(parameters, trainable, flops / tokens, 3 * flops / tokens, saved / tokens)


def excess(config):
    """What the real layer has beyond the listed one: its FLOPs when unfused, and its bytes with a flash kernel."""
    unfused = real(config, "eager") - listed(config | {"num_hidden_layers": 3}, "unfused")
    assert unfused[:4] == (0, 0, 0, 0)
    return (real(config, "sdpa") - listed(config | {"num_hidden_layers": 3}, "flash")).saved_bytes


def test_llama_block():
    assert excess(LLAMA) == 2 * RMS


@pytest.mark.parametrize(
    "config", [LLAMA, SHAPE | {"model_type": "gemma2", "head_dim": HEAD_DIM}], ids=["llama", "gemma"]
)
def test_a_checkpoint_stops_after_the_last_tensor_that_is_saved(config):
    """So a Llama's last matmul does not run again. Gemma has a norm after it."""

    def checkpointed(module):
        module.gradient_checkpointing_enable({"use_reentrant": False})
        return module

    rerun_flops = real(config, "eager", prepare=checkpointed).all_flops - real(config, "eager").all_flops
    model = Model.parse(model_values(config | {"num_hidden_layers": 3}))
    stack = Stack(model, Job(seq_len=TOKENS, global_batch=1, attention="unfused"), Hook())
    shard = stack.unsharded()._replace(framework=catalog.framework("transformers"))
    ops = [op for part in stack.kinds[stack.layers[-1]].parts for op in stack.ops(part, shard)]
    assert rerun_flops == sum(op.flops for op in ops if not op.skipped_in_recompute) / TOKENS


def test_block_with_a_norm_on_each_head():
    assert excess(SHAPE | {"model_type": "qwen3", "head_dim": HEAD_DIM}) == (2 + HEADS + KV_HEADS) * RMS


def test_eager_llama_attention_keeps_more_than_the_list():
    fp32_softmax, repeated_kv = 4 * SCORES, 2 * 2 * (HEADS - KV_HEADS) * HEAD_DIM
    difference = real(LLAMA, "eager") - listed(LLAMA, "unfused")
    assert difference.saved_bytes == fp32_softmax + repeated_kv + 2 * RMS - LOG_SUM_EXP


def test_gpt2_block_with_unfused_attention_and_dropout():
    config = {
        "model_type": "gpt2",
        "n_embd": HIDDEN,
        "n_head": HEADS,
        "vocab_size": VOCAB,
        "activation_function": "gelu",
    }
    wider_masks = SCORES + 2 * HIDDEN  # on a CPU a dropout mask takes two bytes a value, on a GPU one
    difference = real(config, "eager", "n_layer") - listed(config, "unfused")
    assert difference == (0, 0, 0, 0, wider_masks + 2 * MOMENTS - LOG_SUM_EXP)


def test_moe_block():
    experts, top_k = 4, 2
    config = SHAPE | {"model_type": "mixtral", "num_local_experts": experts, "num_experts_per_tok": top_k}
    # Megatron weighs the experts' activations. transformers weighs their outputs, and keeps them before and after.
    outputs = 2 * top_k * ROW
    routing = 4 * experts + 4 + top_k * (8 + 4 + 4 + 16) - 8 * experts  # probabilities and indices, less the listed
    assert excess(config) == outputs + routing + 2 * RMS


def test_latent_attention():
    nope, value = 32, 48
    config = SHAPE | {"model_type": "deepseek_v3", "num_key_value_heads": HEADS, "q_lora_rank": 96, "kv_lora_rank": 80}
    config |= {"qk_nope_head_dim": nope, "qk_rope_head_dim": 16, "v_head_dim": value}
    # The values are a view that holds the unrotated keys alive, and the output is copied to another layout.
    assert excess(config) == 2 * HEADS * nope + 2 * HEADS * value + 4 * RMS


def test_vision_block():
    tower = {key: SHAPE[key] for key in ("hidden_size", "intermediate_size", "num_attention_heads")}
    tower |= {"model_type": "siglip_vision_model", "image_size": 48, "patch_size": 4, "hidden_act": "gelu"}
    whole = {"model_type": "gemma3", "text_config": SHAPE, "vision_config": tower}
    assert (real(tower, "eager") - listed(whole, "unfused", layer=0))[:4] == (0, 0, 0, 0)
    assert (real(tower, "sdpa") - listed(whole, "flash", layer=0)).saved_bytes == 2 * MOMENTS


def test_t5_blocks():
    config = {"model_type": "t5", "d_model": HIDDEN, "d_ff": FFN, "num_heads": HEADS, "d_kv": HEAD_DIM}
    config |= {"vocab_size": VOCAB, "dropout_rate": 0.0, "feed_forward_proj": "gated-silu"}
    config |= {"num_layers": 1, "num_decoder_layers": 1}
    encoder = real(config, "eager", "num_layers") - listed(config, "unfused", layer=0)
    norm = RMS + ROW  # T5's own norm keeps its 16-bit input too
    assert encoder == (0, 0, 0, 0, 2 * norm - LOG_SUM_EXP)
    # The list charges each decoder layer for the encoder's output, which they share.
    decoder = real(config, "eager", "num_decoder_layers") - listed(config, "unfused")
    assert decoder == (0, 0, 0, 0, 3 * norm - 2 * LOG_SUM_EXP - ROW)


def layer_flops(config, changes, **job):
    """Forward and backward FLOPs for a token as MFU counts them, less attention's, which the CPU's kernel hides."""
    job = Job(seq_len=TOKENS, global_batch=1, **job)
    short, long = (
        sequence_flops(Model.parse(model_values(config) | changes | {"layers": layers}), job, Hook())
        for layers in (2, 3)
    )
    return (long - short) / TOKENS - 3 * 2 * TOKENS * HEADS * HEAD_DIM


def test_frozen_block_behind_a_trained_projector():
    def freeze(module):
        module.requires_grad_(False).enable_input_require_grads()
        return module

    changes = {"frozen": True, "encoders": [{"kind": "projector", "input_width": 8, "hidden": HIDDEN}]}
    measured, ledger = real(LLAMA, "sdpa", prepare=freeze), listed(LLAMA, "flash", changes=changes)
    assert measured[:2] == ledger[:2] and ledger.trainable == 0
    assert measured.all_flops == layer_flops(LLAMA, changes)
    # Both drop the 16-bit copy that only a norm's weight gradient needs. The ledger leaves out its one statistic.
    assert measured.saved_bytes - ledger.saved_bytes == 2 * RMS


def test_lora_block():
    import peft

    def adapt(module):
        adapters = peft.LoraConfig(r=8, target_modules="all-linear")
        return peft.get_peft_model(module, adapters, autocast_adapter_dtype=False)

    config = SHAPE | {"model_type": "phi3", "eos_token_id": 1}  # its projections are fused, as Megatron's are
    assert (real(config, "eager", prepare=adapt) - listed(config, "unfused", lora_rank=8))[:3] == (0, 0, 0)
    measured = real(config, "sdpa", prepare=adapt)
    assert measured.all_flops == layer_flops(config, {}, lora_rank=8)
    # The values are a view that holds the unrotated queries and keys alive, and attention's output is copied.
    views = 2 * (HEADS + KV_HEADS) * HEAD_DIM + ROW
    assert measured.saved_bytes - listed(config, "flash", lora_rank=8).saved_bytes == views + 2 * RMS


# The CPU runs reference scans in fp32, so their saved tensors say nothing of the fused kernels that training uses.


def test_mamba_block():
    heads, head_dim, state, chunk, tokens = 8, 64, 32, 64, 128
    config = SHAPE | {"model_type": "nemotron_h", "mamba_num_heads": heads, "mamba_head_dim": head_dim}
    config |= {"ssm_state_size": state, "n_groups": heads, "chunk_size": chunk, "use_mamba_kernels": False}
    measured = real(config, "eager", "hybrid_override_pattern", ("*M", "*MM"), tokens=tokens)
    ledger = listed(config | {"hybrid_override_pattern": "M"}, "flash", tokens=tokens)
    convolution = 2 * 4 * heads * (head_dim + 2 * state) * (tokens + 3) / tokens
    between_chunks = 2 * heads * head_dim * state * (tokens // chunk + 1) ** 2 / tokens
    assert (measured - ledger)[:3] == (0, 0, convolution + between_chunks)


def test_linear_attention_block():
    key_heads, heads, key_dim, value_dim, tokens = 2, 4, 64, 96, 128
    config = SHAPE | {"model_type": "qwen3_5_text", "linear_num_key_heads": key_heads, "linear_num_value_heads": heads}
    config |= {"linear_key_head_dim": key_dim, "linear_value_head_dim": value_dim}
    difference = real(config, "eager", tokens=tokens) - listed(config, "flash", layer=0, tokens=tokens)
    convolution = 2 * 4 * (2 * key_heads * key_dim + heads * value_dim) * (tokens + 3) / tokens
    solves = 2 * 64 * heads * (key_dim + value_dim)  # two products are triangular solves here, which go uncounted
    assert difference[:3] == (0, 0, convolution - solves)
