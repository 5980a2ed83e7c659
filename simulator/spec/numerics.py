"""What a model computes beyond its shape. None of it changes a cost; it is kept so that an export trains that model."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from simulator.spec.record import AnyCase, Layers, NonNegative, Numeric, Positive, Record, Size

Share = Annotated[float, Field(ge=0, le=1), Numeric]
Epsilon = Annotated[float, Field(gt=0, lt=1), Numeric]
Activation = Literal["silu", "gelu", "gelu_tanh", "quick_gelu", "relu", "squared_relu"]


class RotaryScaling(Record):
    """How the rotary frequencies are stretched for long sequences. The defaults are those of each method's paper."""

    kind: Annotated[Literal["linear", "llama3", "yarn"], AnyCase]
    factor: Positive
    original_positions: Size | None = Field(default=None, description="The length before the stretch; not for linear")
    low_frequency_factor: Positive = Field(default=1, description="For llama3")
    high_frequency_factor: Positive = Field(default=4, description="For llama3")
    beta_fast: Positive = Field(default=32, description="For yarn, as are the keys below")
    beta_slow: Positive = 1
    mscale: NonNegative = 1
    mscale_all_dim: NonNegative = 0
    truncate: bool = Field(default=True, description="The ends of the blended range are rounded to whole dimensions")

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.kind != "linear" and self.original_positions is None:
            raise ValueError(f"{self.kind} scaling needs original_positions")
        return self


class Numerics(Record):
    """Every key is optional.

    The first group holds what any model with that part must choose. There an absent key is unknown, and an export
    names it in a warning. The second holds departures from a Llama, and an absent key means that there is none.
    """

    rotary_base: Positive | None = None
    norm_epsilon: Epsilon | None = None
    activation: Annotated[Activation, AnyCase] | None = Field(
        default=None, description="Of the gate, in a gated MLP: silu makes SwiGLU"
    )
    hidden_dropout: Share | None = Field(default=None, description="Counts only if the model has `dropout`")
    attention_dropout: Share | None = Field(default=None, description="Counts only if the model has `dropout`")
    init_std: Positive | None = Field(default=None, description="Standard deviation of the initial weights")
    router_score: Annotated[Literal["softmax", "sigmoid"], AnyCase] | None = None
    router_normalized: bool | None = Field(default=None, description="The top-k weights are rescaled to sum to 1")
    router_loss_weight: NonNegative | None = Field(default=None, description="Of the balancing loss; 0: there is none")
    mtp_loss_weight: NonNegative | None = None

    rotary_share: Share | None = Field(default=None, description="Of each head that is rotated; 0: no positions at all")
    rotary_scaling: RotaryScaling | None = None
    rotary_interleaved: bool | None = Field(default=None, description="Neighbours are paired, not a head's two halves")
    window_rotary_base: Positive | None = Field(default=None, description="Windowed layers' own base, never scaled")
    no_rotary_period: Layers | None = Field(default=None, description="Every n-th layer has no rotary")
    zero_centered_norm: bool | None = Field(default=None, description="A norm multiplies by 1 + its weight")
    activation_limit: Positive | None = Field(default=None, description="Both halves of a gated MLP are clamped to it")
    gate_offset: NonNegative | None = Field(default=None, description="Added to the linear half of a gated MLP")
    attention_scale: Positive | None = Field(default=None, description="Replaces 1 / sqrt(head_dim)")
    attention_softcap: Positive | None = Field(default=None, description="Scores pass through cap x tanh(score / cap)")
    logit_softcap: Positive | None = Field(default=None, description="The same for the logits")
    embedding_scale: Positive | None = Field(default=None, description="Multiplies the embeddings")
    router_scale: Positive | None = Field(default=None, description="Multiplies the top-k weights")
    router_loss_scope: Annotated[Literal["micro_batch", "sequence", "global_batch"], AnyCase] | None = Field(
        default=None, description="The tokens over which the balancing loss evens the load; default: micro_batch"
    )
    router_fp32: bool | None = Field(default=None, description="Megatron's router computes in fp32")
    router_z_loss_weight: NonNegative | None = None
    router_bias_rate: NonNegative | None = Field(default=None, description="The bias's step, under `balancing: bias`")
    unexpressed: tuple[str, ...] | None = Field(
        default=None, description="What else the model does, in words. A target that builds the model refuses it"
    )
