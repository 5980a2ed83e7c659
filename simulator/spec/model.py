"""The shape of a model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from simulator.spec.layer_shapes import CompressedAttention, PerLayerInput, SparseAttention, WindowAttention
from simulator.spec.numerics import Numerics
from simulator.spec.record import (
    MAX_LAYERS,
    AnyCase,
    CommaSeparated,
    Layers,
    LayersOrZero,
    NonNegative,
    Record,
    Size,
    SizeOrZero,
)
from simulator.spec.traced import Traced

Norm = Annotated[Literal["rmsnorm", "layernorm"], AnyCase]

KEY_THAT_A_PART_NEEDS = {
    "window": "sliding_window",
    "borrowed_window": "sliding_window",
    "cross": "encoders",
    "sparse": "sparse_attention",
    "csa": "compressed_attention",
    "hca": "compressed_attention",
    "linear": "linear_attention",
    "mamba": "mamba",
    "moe": "moe",
}


class Moe(Record):
    """Routed experts, in place of the MLP of every layer after the first `dense_layers`."""

    experts: Size
    top_k: Size
    expert_ffn_hidden: Size
    shared_ffn_hidden: SizeOrZero = Field(default=0, description="Width of all shared experts together")
    dense_layers: LayersOrZero = 0
    shared_gate: bool = Field(default=False, description="A learned gate scales the shared experts")
    bias: bool = Field(default=False, description="The experts and the router have biases")
    latent_hidden: Size | None = Field(default=None, description="Tokens are narrowed to this for the routed experts")
    branch_norms: bool = Field(
        default=False, description="The router, the routed experts and the shared ones have norms of their own"
    )
    balancing: Annotated[Literal["aux_loss", "bias"], AnyCase] = Field(
        default="aux_loss", description="What keeps the experts' loads even: an auxiliary loss, or a bias on the router"
    )
    groups: Size | None = Field(default=None, description="Node-limited routing splits the experts into this many")
    top_groups: Size | None = Field(default=None, description="A token's experts lie in this many of the groups")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.top_k > self.experts:
            raise ValueError(f"top_k {self.top_k} exceeds the {self.experts} experts")
        if (self.groups is None) != (self.top_groups is None):
            raise ValueError("give both groups and top_groups, or neither")
        if self.groups and self.top_groups:
            if self.experts % self.groups:
                raise ValueError(f"{self.groups} groups do not divide the {self.experts} experts")
            if self.top_groups > self.groups:
                raise ValueError(f"top_groups {self.top_groups} exceeds the {self.groups} groups")
            if self.top_k > self.top_groups * self.experts // self.groups:
                raise ValueError(
                    f"{self.top_groups} of {self.groups} groups hold fewer than top_k {self.top_k} experts"
                )
        return self


class Mla(Record):
    """Multi-head latent attention."""

    q_lora_rank: SizeOrZero = Field(default=0, description="0: queries are projected directly")
    kv_lora_rank: Size
    qk_nope_head_dim: Size
    qk_rope_head_dim: SizeOrZero
    v_head_dim: Size
    index_heads: SizeOrZero = Field(default=0, description="Heads of a sparse-attention indexer; 0: none")
    index_head_dim: Size = 128


class Mamba(Record):
    """A Mamba-2 mixer."""

    heads: Size
    head_dim: Size
    state_dim: Size
    groups: Size = 1
    conv_kernel: Size = 4
    chunk: Size = 128


class LinearAttention(Record):
    """A gated delta-rule mixer."""

    key_heads: Size
    value_heads: Size
    key_head_dim: Size
    value_head_dim: Size
    conv_kernel: Size = 4


class MeasuredLayer(Record):
    """A layer known only by its costs on one unsharded device. They scale with tokens and divide by TP."""

    name: str
    tokens: Size = Field(description="Tokens in the measured micro-batch")
    forward_s: NonNegative
    backward_s: NonNegative
    saved_bytes: NonNegative
    parameters: NonNegative = 0


class Encoder(Record):
    """A sub-model ahead of the language model. A projector is an MLP from `input_width` to `hidden`."""

    name: str = "encoder"
    kind: Annotated[Literal["vision", "text", "projector"], AnyCase] = "vision"
    layers: Layers = 1
    hidden: Size
    ffn_hidden: SizeOrZero = Field(default=0, description="0, for a projector: it is a single matmul")
    heads: Size = 1
    head_dim: SizeOrZero = Field(default=0, description="0: hidden / heads")
    tokens: SizeOrZero = Field(default=0, description="Tokens it sees for each sequence; 0: the job's seq_len")
    input_width: SizeOrZero = Field(default=0, description="Values in an image patch, or in a projector's input")
    learned_positions: SizeOrZero = 0
    attention_span: SizeOrZero = Field(
        default=0, description="Tokens that attend to each other, as in one image; 0: all"
    )
    full_attention_layers: Annotated[tuple[LayersOrZero, ...], CommaSeparated] = Field(
        default=(), description="Layers, counted from 0, that attention_span does not limit"
    )
    gated_mlp: bool = False
    norm: Norm = "layernorm"
    bias: bool = False
    frozen: bool = False

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind == "projector" and not self.input_width:
            raise ValueError("a projector needs input_width")
        if self.kind != "projector" and not self.ffn_hidden:
            raise ValueError(f"a {self.kind} encoder needs ffn_hidden")
        if not self.head_dim and self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide hidden {self.hidden}; give head_dim")
        return self


class Model(Record):
    """A language model, and any sub-models that feed it. The defaults are a Llama's."""

    name: str = "model"
    layers: Layers
    hidden: Size
    ffn_hidden: Size
    heads: Size
    kv_heads: SizeOrZero = Field(default=0, description="Default: heads")
    head_dim: SizeOrZero = Field(default=0, description="Default: hidden / heads")
    vocab: Size
    gated_mlp: bool = True
    tied_embeddings: bool = False
    norm: Norm = "rmsnorm"
    dropout: bool = False
    qkv_bias: bool = False
    attention_out_bias: bool = False
    mlp_bias: bool = False
    learned_positions: SizeOrZero = Field(default=0, description="Rows of a learned position table; 0: rotary")
    qk_norm: Annotated[Literal["none", "head", "full"], AnyCase] = "none"
    post_norms: bool = Field(default=False, description="A second norm after attention and after the MLP")
    parallel_block: bool = Field(default=False, description="One norm feeds both attention and the MLP")
    norm_weights: Annotated[Literal["all", "scale", "none"], AnyCase] = Field(
        default="all", description="scale: a LayerNorm has no bias; none: a norm learns nothing"
    )
    embedding_norm: bool = False
    head_bias: bool = False
    attention_sinks: bool = False
    attention_gate: bool = Field(default=False, description="The query projection also yields an output gate")
    head_gate: bool = Field(default=False, description="One learned gate for each head scales attention's output")
    value_head_dim: Size | None = Field(default=None, description="Default: head_dim")
    keys_are_values: bool = Field(default=False, description="One projection yields both")
    sliding_window: SizeOrZero = 0
    window_attention: WindowAttention | None = None
    sparse_attention: SparseAttention | None = None
    compressed_attention: CompressedAttention | None = None
    residual_streams: Size = Field(default=1, description="Hyper-connections keep this many copies of the hidden state")
    per_layer_input: PerLayerInput | None = None
    moe: Moe | None = None
    mla: Mla | None = None
    mamba: Mamba | None = None
    linear_attention: LinearAttention | None = None
    mtp_layers: LayersOrZero = 0
    layer_pattern: Annotated[tuple[str, ...], CommaSeparated] = Field(
        default=(),
        max_length=MAX_LAYERS,
        description="Layer kinds, repeated to fill the model. Each joins parts with '+': attention, window, cross, "
        "sparse, csa, hca, borrowed_attention, borrowed_window, mamba, linear, mlp, wide_mlp, moe, "
        "or the name of a measured or hooked layer",
    )
    measured_layers: tuple[MeasuredLayer, ...] = ()
    traced: Traced | None = None
    encoders: tuple[Encoder, ...] = Field(default=(), max_length=16)
    frozen: bool = Field(default=False, description="The language model is not trained")
    numerics: Numerics = Field(default_factory=Numerics, description="What changes the result but not the cost")

    @model_validator(mode="after")
    def _complete(self) -> Self:
        for name in ("kv_heads", "head_dim"):
            if name in self.model_fields_set and not getattr(self, name):
                raise ValueError(f"{name} should be at least 1, not 0")
        if not self.head_dim and not self.mla and self.hidden % self.heads:
            raise ValueError(f"{self.heads} heads do not divide hidden {self.hidden}; give head_dim")
        self.derive("kv_heads", self.kv_heads or self.heads)
        self.derive("head_dim", self.head_dim or (self.mla.v_head_dim if self.mla else self.hidden // self.heads))
        if self.heads % self.kv_heads:
            raise ValueError(f"{self.kv_heads} kv_heads do not divide {self.heads} heads")
        if self.moe and self.moe.dense_layers > self.layers:
            raise ValueError(f"moe.dense_layers {self.moe.dense_layers} exceeds the {self.layers} layers")
        if self.layers + self.encoder_layers > MAX_LAYERS:
            raise ValueError(f"more than {MAX_LAYERS} layers in all")
        windowed = self.in_windowed_layers()
        if windowed.heads % windowed.kv_heads:
            raise ValueError(f"window_attention: {windowed.kv_heads} kv_heads do not divide {windowed.heads} heads")
        for part in sorted({part for kind in self.layer_pattern for part in kind.split("+")}):
            key = KEY_THAT_A_PART_NEEDS.get(part)
            if key and not getattr(self, key):
                raise ValueError(f"layer_pattern uses {part!r}, which needs {key}")
        return self

    @property
    def encoder_layers(self) -> int:
        return sum(encoder.layers for encoder in self.encoders)

    def in_windowed_layers(self) -> "Model":
        """The model as its windowed attention sees it."""
        if self.window_attention is None:
            return self
        return self.replace(**self.window_attention.to_dict())

    @property
    def has_attention_sinks(self) -> bool:
        """In any of its layers."""
        return self.attention_sinks or self.in_windowed_layers().attention_sinks

    def layer_kinds(self) -> list[str]:
        """The kind of each of the language model's layers, in order."""
        if self.layer_pattern:
            return [self.layer_pattern[index % len(self.layer_pattern)] for index in range(self.layers)]
        mixer = "window" if self.sliding_window else "attention"
        dense = self.moe.dense_layers if self.moe else self.layers
        return [f"{mixer}+mlp"] * dense + [f"{mixer}+moe"] * (self.layers - dense)
