"""A model as an ordered list of layer kinds, each a list of parts that yield operators."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from simulator.errors import InputError
from simulator.layers import attention, ends, mlp, moe, recurrent
from simulator.layers.hook import Hook
from simulator.layers.op import Op
from simulator.layers.shard import Shard
from simulator.spec import Encoder, Job, Model
from simulator.spec.model import MeasuredLayer
from simulator.spec.record import suggest

Build = Callable[[Shard], list[Op]]

PARTS: dict[str, tuple[Build, ...]] = {
    "attention": (attention.attention,),
    "window": (attention.windowed_attention,),
    "cross": (attention.cross_attention,),
    "mamba": (recurrent.mamba,),
    "linear": (recurrent.linear_attention,),
    "mlp": (mlp.mlp,),
    "moe": (moe.router, moe.experts, mlp.mlp_exit),
}


class Part(NamedTuple):
    build: Build
    encoder: int | None = None  # the sub-model that it belongs to
    has_backward: bool = True  # not where it and all before it are frozen

    @property
    def routed(self) -> bool:
        return self.build is moe.experts


class LayerKind(NamedTuple):
    name: str
    parts: tuple[Part, ...]


class Stack:
    """`layers` indexes `kinds`, sub-models first. `first` and `last` ride on the pipeline's end stages."""

    def __init__(self, model: Model, job: Job, hook: Hook) -> None:
        self.model, self.job, self.hook = model, job, hook
        self._known = PARTS | {layer.name: (partial(_measured, layer),) for layer in model.measured_layers}
        self._known |= {name: (build,) for name, build in hook.layers.items()}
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
        mtp = (Part(ends.mtp_entry), *ordered[-1].parts, Part(ends.mtp_head)) * model.mtp_layers
        self.first = LayerKind("embedding", (*entry, Part(ends.embedding, None, not (model.frozen or job.lora_rank))))
        self.last = LayerKind("head", (*mtp, Part(ends.head)))

    def _encoder_layers(self) -> tuple[list[LayerKind], list[Part]]:
        layers, entry, trained = [], [], False
        for index, encoder in enumerate(self.model.encoders):
            trained = trained or not encoder.frozen
            builds: tuple[Build, ...] = (mlp.projector,)
            if encoder.kind != "projector":
                builds = (attention.windowed_attention, mlp.mlp)
                entry.append(Part(ends.patches, index, trained))
            layers += [LayerKind(encoder.name, tuple(Part(b, index, trained) for b in builds))] * encoder.layers
        return layers, entry

    def _parts(self, kind: str) -> tuple[Part, ...]:
        for name in kind.split("+"):
            if name not in self._known:
                hint = suggest(name, self._known)
                raise InputError(f"model.layer_pattern: unknown part {name!r}; {hint} (your own needs --hook)")
        return tuple(Part(build) for name in kind.split("+") for build in self._known[name])

    def view(self, part: Part, shard: Shard) -> Shard:
        """The shard as this part sees it: a sub-model has its own shape and tokens."""
        if part.encoder is None:
            return shard
        encoder = self.model.encoders[part.encoder]
        tokens = encoder.tokens or shard.seq_len
        return shard._replace(
            model=self._towers[part.encoder], seq_len=tokens, causal=False, frozen=encoder.frozen, lora_rank=0
        )

    def ops(self, part: Part, shard: Shard) -> list[Op]:
        shard = self.view(part, shard)
        ops = part.build(shard)
        if rewrites := self.hook.operators:
            ops = [rewrites[op.name](op, shard) if op.name in rewrites else op for op in ops]
        if not part.has_backward:
            ops = [op._replace(saved_bytes=0, temp_bytes=0, backward_comm=()) for op in ops]
        return ops


def _as_model(encoder: Encoder, language: Model) -> Model:
    return Model(
        layers=encoder.layers,
        hidden=encoder.hidden,
        ffn_hidden=encoder.ffn_hidden,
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


def _measured(layer: MeasuredLayer, shard: Shard) -> list[Op]:
    share, weights = shard.tokens / layer.tokens / shard.tp, layer.parameters / shard.tp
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
