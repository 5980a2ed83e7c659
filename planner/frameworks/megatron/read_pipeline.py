"""The pipeline split and the recompute that Megatron's and MindSpeed's arguments ask for."""

import re
from itertools import accumulate
from typing import Any, get_args

from planner.frameworks.megatron.read_model import experts, hybrid_stages, padded_layers
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import LESS_MEMORY, Settings, whole
from planner.inputs.stages import chunks_per_rank, dealt, one_or_each, stage_count, uneven, with_ends
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS
from simulator.spec.strategy import Module

_LAYOUT = "pipeline_model_parallel_layout"
_FIRST = ("decoder_first_pipeline_num_layers", "num_layers_in_first_pipeline_stage")
_LAST = ("decoder_last_pipeline_num_layers", "num_layers_in_last_pipeline_stage")
_ENDS = ("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split")


def fill_pipeline(reading: Reading, args: Settings) -> None:
    reading.fill(
        "strategy",
        pp=lambda: ranks(args),
        vpp=lambda: _chunks(args),
        schedule=lambda: "dualpipev" if _folds(args) else None,
        layers_per_stage=lambda: _layers_per_stage(args),
        recompute_layers=lambda: _recompute_layers(args),
        recompute_modules=lambda: _recompute_modules(args, reading.notes),
    )


def ranks(args: Settings) -> int:
    return args.count("pipeline_model_parallel_size", default=1, most=MAX_LAYERS)


def _folds(args: Settings) -> bool:
    return args.word("schedules_method") == "dualpipev"


def _layout(args: Settings) -> list[int]:
    """The decoder layers of each stage of a layout such as `Et*3|(tt|)*2,L`, or of its form as lists."""
    given, name = args.raw(_LAYOUT), args.spell(_LAYOUT)
    if isinstance(given, list):
        return [str(stage).count("decoder") for stage in given]
    text, room = re.sub(r"""[,'"\\]""", "", str(given).strip()), [4 * MAX_LAYERS]

    def repeat(match: re.Match[str]) -> str:
        times = whole(match[2], name, most=MAX_LAYERS)
        room[0] -= len(match[1]) * times
        if room[0] < 0:
            raise InputError(f"{name} passes the limit of {MAX_LAYERS} layers")
        return match[1] * times

    text = re.sub(r"(.)(?<!\))\*(\d+)", repeat, re.sub(r"\(([^()]+)\)\*(\d+)", repeat, text))
    if strange := re.search(r"[^EtmL|]", text):
        raise InputError(f"{name}: {strange[0]!r} is not E, t, m, L or |")
    return [stage.count("t") for stage in text.split("|")]


def _listed(args: Settings) -> tuple[list[int], str] | None:
    """The stages' sizes, and the setting that gives them, where they are written out."""
    if args.has(_LAYOUT):
        return _layout(args), args.spell(_LAYOUT)
    if len(hybrid := hybrid_stages(args)) > 1:
        return [len(stage) for stage in hybrid], "the hybrid layer pattern"
    if counts := args.counts("num_layer_list"):
        return counts, args.spell("num_layer_list")
    if counts := args.counts("pipeline_num_transformer_layers"):  # [rank][chunk]
        name = args.spell("pipeline_num_transformer_layers")
        vpp = chunks_per_rank(len(counts), ranks(args), name)
        return [count for chunk in range(vpp) for count in counts[chunk::vpp]], name
    return None


def _chunks(args: Settings) -> int:
    if listed := _listed(args):
        return chunks_per_rank(len(listed[0]), ranks(args), listed[1])
    if _folds(args):
        return 2
    if count := args.count("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size"):
        return count
    if not (size := args.count("num_layers_per_virtual_pipeline_stage")):
        return 1
    layers, name = padded_layers(args) + sum(map(args.on, _ENDS)), args.spell("num_layers_per_virtual_pipeline_stage")
    if layers % size:
        raise Unknown(f"{name} {size} does not divide the {layers} layers")
    return chunks_per_rank(layers // size, ranks(args), name)


def _padded_sizes(args: Settings) -> list[int] | None:
    """Each stage's layers, empty ones included. None: the split is the even one."""
    if listed := _listed(args):
        if args.has("num_layers") and sum(listed[0]) != padded_layers(args):
            raise Unknown(f"{listed[1]} holds {sum(listed[0])} layers, but the model has {padded_layers(args)}")
        return listed[0]
    if args.has(*_FIRST, *_LAST):
        first, last = args.count(*_FIRST, least=0), args.count(*_LAST, least=0)
        return dealt(with_ends(padded_layers(args), ranks(args), first, last), _chunks(args))
    embedding, loss = map(args.on, _ENDS)
    if not (embedding or loss or args.has("noop_layers")):
        return None
    layers, stages = padded_layers(args) + embedding + loss, stage_count(ranks(args), _chunks(args))
    if layers % stages:
        raise Unknown(f"{stages} stages do not divide the {layers} layers, with those that only fill the split")
    sizes = [layers // stages] * stages
    sizes[0] -= embedding
    sizes[-1] -= loss
    return sizes


def leaves_a_remainder(args: Settings) -> bool:
    """Whether the split is left to be even, and cannot be."""
    return _padded_sizes(args) is None and padded_layers(args) % (ranks(args) * _chunks(args)) > 0


def _real(args: Settings, sizes: list[int], leading: list[int]) -> list[int]:
    """How many of each stage's leading layers are not empty."""
    empty = set(args.counts("noop_layers"))
    starts = accumulate(sizes, initial=0)
    return [len(set(range(at, at + min(size, n))) - empty) for at, size, n in zip(starts, sizes, leading, strict=False)]


def _layers_per_stage(args: Settings) -> list[int] | None:
    sizes = _padded_sizes(args)
    return sizes and uneven(_real(args, sizes, sizes))


def _recompute_layers(args: Settings) -> Any:
    if args.on("checkpoint_activations"):
        return "all"
    if _granularity(args) != "full":
        return 0
    if args.choice("recompute_method", {"uniform": True, "block": False}, "uniform"):
        return "all"
    count = args.count("recompute_num_layers", least=0, most=MAX_LAYERS)
    if count is None:
        raise Unknown(f"{args.spell('recompute_num_layers')} is not set")
    per_rank = args.on("enable_recompute_layers_per_pp_rank")
    if not per_rank and not args.has("noop_layers"):
        return count
    counts = dealt([count if per_rank else count * _chunks(args)] * ranks(args), _chunks(args))
    if sizes := _padded_sizes(args):
        real = _real(args, sizes, counts)
        if real != list(map(min, counts, _real(args, sizes, sizes))):
            return real
    return one_or_each(counts)


def _granularity(args: Settings) -> str:
    if args.on("recompute_activations"):
        return "selective"
    return str(args.choice("recompute_granularity", {name: name for name in ("full", "selective", "none")}, "none"))


def _recompute_modules(args: Settings, notes: list[str]) -> list[str]:
    named = []
    if _granularity(args) == "selective":
        named = args.items("recompute_modules") if args.has("recompute_modules") else ["core_attn"]
    if args.on("moe_layer_recompute"):
        named.append("moe")
    if args.on("recompute_norm"):
        named.append("layernorm")
    if args.on("recompute_activation_function") and experts(args):
        named.append("moe_act")
    elif args.on("recompute_activation_function"):
        notes.append(f"not modelled: {args.spell('recompute_activation_function')} in a dense MLP ({LESS_MEMORY})")
    notes += [f"not modelled: recomputing the module {name}" for name in named if name not in get_args(Module)]
    return sorted({name for name in named if name in get_args(Module)})
