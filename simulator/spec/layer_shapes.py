"""The shapes of layer parts that only some model families have."""

from pydantic import Field

from simulator.spec.record import Record, Size


class WindowAttention(Record):
    """What the windowed layers' attention has in place of the model's own keys."""

    heads: Size | None = None
    kv_heads: Size | None = None
    head_dim: Size | None = None
    attention_sinks: bool | None = None
    keys_are_values: bool | None = None


class SparseAttention(Record):
    """A small indexer scores all earlier tokens, and attention reads only the best of them."""

    index_heads: Size
    index_head_dim: Size
    selected_keys: Size = Field(description="Keys that one query attends to")


class CompressedAttention(Record):
    """DeepSeek-V4's attention: one head of keys and values, over a window and over summaries of the earlier tokens."""

    q_lora_rank: Size
    output_groups: Size = Field(description="The heads' outputs are projected down in this many groups")
    output_rank: Size = Field(description="Width of each group after that")
    sparse_ratio: Size = Field(default=4, description="Tokens in one summary, in `csa` layers")
    heavy_ratio: Size = Field(default=128, description="Tokens in one summary, in `hca` layers")
    index_heads: Size = Field(description="Of the indexer that picks a `csa` layer's summaries")
    index_head_dim: Size
    selected_keys: Size = Field(description="Summaries that it picks for one query")


class PerLayerInput(Record):
    """A further, narrow embedding of each token for every layer, as in the small Gemma models."""

    width: Size
    vocab: Size
