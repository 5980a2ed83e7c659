"""A model as an ordered list of layer kinds, each a list of parts that yield operators."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from simulator.errors import InputError
from simulator.layers import attention, ends, mlp, moe, recurrent, sparse_attention
from simulator.layers.habits import with_habits
from simulator.layers.hook import Hook, hooked_layer, hooked_operator
from simulator.layers.op import Op
from simulator.layers.shard import Shard
from simulator.layers.traced import traced_layer
from simulator.layers.variants import vary
from simulator.spec import Encoder, Framework, Job, Model
from simulator.spec.model import MeasuredLayer
from simulator.spec.record import suggest

Build = Callable[[Shard], list[Op]]

PARTS: dict[str, tuple[Build, ...]] = {
    "attention": (attention.attention,),
    "window": (attention.windowed_attention,),
    "cross": (attention.cross_attention,),
    "borrowed_attention": (partial(attention.attention, borrows_kv=True),),
    "borrowed_window": (partial(attention.windowed_attention, borrows_kv=True),),
    "sparse": (sparse_attention.sparse_attention,),
    "csa": (sparse_attention.compressed_sparse_attention,),
    "hca": (sparse_attention.heavily_compressed_attention,),
    "mamba": (recurrent.mamba,),
    "linear": (recurrent.linear_attention,),
    "mlp": (mlp.mlp,),
    "wide_mlp": (mlp.wide_mlp,),
    "moe": (moe.router, moe.experts, mlp.mlp_exit),
}
_TOKEN_BY_TOKEN = frozenset({mlp.mlp, mlp.mlp_exit, moe.router, moe.experts, ends.embedding, ends.head})
_PLAIN = Framework(name="plain", version="any")
_OCCASIONAL_OPERATORS = ("scores", "ring_merge", "cp_reorder")  # only unfused attention and CP have them


class Part(NamedTuple):
    build: Build
    encoder: int | None = None  # the sub-model that it belongs to
    has_backward: bool = True  # not where it and all before it are frozen

    @property
    def routed(self) -> bool:
        return self.build is moe.experts

    @property
    def mixes_tokens(self) -> bool:
        """Whether it may. If not, it is the same in every mode of CP."""
        return self.build not in _TOKEN_BY_TOKEN


class LayerKind(NamedTuple):
    name: str
    parts: tuple[Part, ...]

    @property
    def routes(self) -> bool:
        return any(part.routed for part in self.parts)

    @property
    def has_self_attention(self) -> bool:
        return any(part.build in (attention.attention, attention.windowed_attention) for part in self.parts)


def mtp_kind(kinds: Sequence[str]) -> str:
    """The layer between a multi-token-prediction module's entry and its head: one more like the model's last.

    Where each part is a layer, as in Nemotron-H, it is attention and the last feed-forward part.
    """
    feed_forwards = [kind for kind in kinds if kind in ("mlp", "moe")]
    if feed_forwards and "attention" in kinds and not any("+" in kind for kind in kinds):
        return f"attention+{feed_forwards[-1]}"
    return kinds[-1]


class Stack:
    """`layers` indexes `kinds`, sub-models first. `first` and `last` ride on the pipeline's end stages."""

    def __init__(self, model: Model, job: Job, hook: Hook) -> None:
        self.model = model
        self.job = job
        self.hook = hook
        self._known = PARTS | {layer.name: (partial(_measured, layer),) for layer in model.measured_layers}
        self._known |= {name: (partial(hooked_layer, hook, name),) for name in hook.layers}
        if model.traced:
            self._known |= {layer.name: (partial(traced_layer, layer),) for layer in model.traced.layers}
        if model.compressed_attention:
            self._known["window"] = (sparse_attention.window_only_attention,)
        self._towers = [_as_model(encoder, model) for encoder in model.encoders]
        ordered, entry = self._encoder_layers()
        trains = not model.frozen or job.lora_rank > 0 or any(not encoder.frozen for encoder in model.encoders)
        if not trains:
            raise InputError("every part of the model is frozen; unfreeze one, or give --lora-rank")
        names = model.layer_kinds()
        by_name = {name: LayerKind(name, self._parts(name)) for name in dict.fromkeys(names)}
        ordered += [by_name[name] for name in names]
        self.kinds = list(dict.fromkeys(ordered))
        self.layers = tuple(map(self.kinds.index, ordered))
        self.counts = [self.layers.count(kind) for kind in range(len(self.kinds))]
        trains_embedding = not (model.frozen or job.lora_rank)
        self.first = LayerKind("embedding", (*entry, Part(ends.embedding, has_backward=trains_embedding)))
        mtp = (Part(ends.mtp_entry), *self._parts(mtp_kind(names)), Part(ends.mtp_head))
        self.last = LayerKind("head", (*mtp * model.mtp_layers, Part(ends.head)))
        self._refuse_unused()

    def _refuse_unused(self) -> None:
        """A layer or formula that nothing uses is a mistake, which would leave the estimate wrong in silence."""
        model = self.model
        used = {part for kind in model.layer_pattern for part in kind.split("+")}
        defined = {layer.name: "measured_layers" for layer in model.measured_layers}
        if model.mamba:
            defined["mamba"] = "mamba"
        if model.linear_attention:
            defined["linear"] = "linear_attention"
        for part, key in defined.items():
            if part not in used:
                raise InputError(f"model.{key} is given, but layer_pattern does not name {part!r}")
        if self.hook.operators:
            shard = self.unsharded()
            kinds = (self.first, *self.kinds, self.last)
            names = {op.name for kind in kinds for part in kind.parts for op in self._built(part, shard)}
            for name in self.hook.operators.keys() - names - set(_OCCASIONAL_OPERATORS):
                raise InputError(
                    f"the hook rewrites {name!r}, but the model has no such operator; {suggest(name, names)}"
                )

    def unsharded(self) -> Shard:
        """One sequence on one device."""
        model = self.model
        job = self.job
        return Shard(model, job, _PLAIN, job.seq_len, frozen=model.frozen, lora_rank=job.lora_rank)

    def _encoder_layers(self) -> tuple[list[LayerKind], list[Part]]:
        """The sub-models' layers in order, and their parts that ride on the first stage."""
        layers = []
        entry = []
        trained = False  # gradients flow through every sub-model after the first that is trained
        for index, encoder in enumerate(self.model.encoders):
            trained = trained or not encoder.frozen
            if encoder.kind == "projector":
                build = mlp.projector if encoder.ffn_hidden else _linear_projector
                layers += [LayerKind(encoder.name, (Part(build, index, trained),))] * encoder.layers
                continue
            entry.append(Part(ends.patches, index, trained))
            feed_forward = Part(mlp.mlp, index, trained)
            usual = LayerKind(encoder.name, (Part(attention.windowed_attention, index, trained), feed_forward))
            full = LayerKind(
                f"{encoder.name}, full attention", (Part(attention.attention, index, trained), feed_forward)
            )
            layers += [full if layer in encoder.full_attention_layers else usual for layer in range(encoder.layers)]
        return layers, entry

    def _parts(self, kind: str) -> tuple[Part, ...]:
        for name in kind.split("+"):
            if name not in self._known:
                hint = suggest(name, self._known)
                raise InputError(f"model.layer_pattern: unknown part {name!r}; {hint} (your own needs --hook)")
        return tuple(Part(build) for name in kind.split("+") for build in self._known[name])

    def view(self, part: Part, shard: Shard) -> Shard:
        """The shard as this part sees it: latent experts are narrower, and a sub-model has its own shape and tokens."""
        if part.routed and self.model.moe and self.model.moe.latent_hidden:
            return shard._replace(model=self.model.replace(hidden=self.model.moe.latent_hidden))
        if part.encoder is None:
            return shard
        encoder = self.model.encoders[part.encoder]
        tokens = encoder.tokens or shard.seq_len
        # A projector is small and new to both of its neighbours, so LoRA recipes train all of it.
        lora_rank = 0 if encoder.frozen or encoder.kind == "projector" else shard.lora_rank
        return shard._replace(
            model=self._towers[part.encoder], seq_len=tokens, causal=False, frozen=encoder.frozen, lora_rank=lora_rank
        )

    def _built(self, part: Part, shard: Shard) -> list[Op]:
        shard = self.view(part, shard)
        return with_habits(vary(part.build(shard), shard), shard)

    def ops(self, part: Part, shard: Shard) -> list[Op]:
        ops = self._built(part, shard)
        if rewrites := self.hook.operators:
            seen = self.view(part, shard)
            ops = [hooked_operator(self.hook, op, seen) if op.name in rewrites else op for op in ops]
        if not part.has_backward:
            ops = [op._replace(saved_bytes=0, temp_bytes=0, backward_comm=()) for op in ops]
        return ops


def _as_model(encoder: Encoder, language: Model) -> Model:
    return Model(
        layers=encoder.layers,
        hidden=encoder.hidden,
        ffn_hidden=encoder.ffn_hidden or encoder.hidden,
        heads=encoder.heads,
        head_dim=encoder.head_dim or encoder.hidden // encoder.heads,
        vocab=1,
        gated_mlp=encoder.gated_mlp,
        norm=encoder.norm,
        dropout=language.dropout and encoder.kind == "text",
        qkv_bias=encoder.bias,
        attention_out_bias=encoder.bias,
        mlp_bias=encoder.bias,
        learned_positions=encoder.learned_positions,
        sliding_window=encoder.attention_span,
        encoders=(encoder,),
    )


def _linear_projector(shard: Shard) -> list[Op]:
    model = shard.model
    return [shard.linear("projector", model.encoders[0].input_width, model.hidden, bias=model.mlp_bias)]


def _measured(layer: MeasuredLayer, shard: Shard) -> list[Op]:
    share = shard.tokens / layer.tokens / shard.tp  # of the work that was measured
    weights = layer.parameters / shard.tp
    times = (share * layer.forward_s, share * layer.backward_s)
    trainable = shard.trained(weights)
    return [
        Op(
            layer.name,
            "measured",
            parameters=weights,
            trainable=trainable,
            saved_bytes=share * layer.saved_bytes,
            measured_s=times,
            launches=0,
        )
    ]
