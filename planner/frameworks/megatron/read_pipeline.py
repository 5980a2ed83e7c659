"""The pipeline split and the recompute that Megatron's and MindSpeed's arguments ask for."""

import re
from itertools import accumulate
from typing import NamedTuple, get_args

from planner.frameworks.megatron.read_layers import hybrid_stages, padded_layers
from planner.frameworks.megatron.read_model import has_experts
from planner.inputs.reading import Reading, Unknown
from planner.inputs.settings import LESS_MEMORY, Settings, whole
from planner.inputs.stages import chunks_per_rank, dealt, one_or_each, stage_count, uneven, with_ends
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS
from simulator.spec.strategy import Module

_LAYOUT = "pipeline_model_parallel_layout"
_FIRST = ("decoder_first_pipeline_num_layers", "num_layers_in_first_pipeline_stage")
_LAST = ("decoder_last_pipeline_num_layers", "num_layers_in_last_pipeline_stage")
_LONGEST_LAYOUT = 4 * MAX_LAYERS  # letters, once repeats are written out


class _Listed(NamedTuple):
    """Stages whose sizes are written out."""

    sizes: list[int]
    setting: str


def fill_pipeline(reading: Reading, args: Settings) -> None:
    reading.fill(
        "strategy",
        pp=lambda: ranks(args),
        vpp=lambda: _chunks(args),
        schedule=lambda: "dualpipev" if _is_dualpipev(args) else None,
        layers_per_stage=lambda: _layers_per_stage(args),
        recompute_layers=lambda: _recompute_layers(args),
        recompute_modules=lambda: _recompute_modules(args, reading.notes),
    )


def ranks(args: Settings) -> int:
    return args.count("pipeline_model_parallel_size", default=1, most=MAX_LAYERS)


def _is_dualpipev(args: Settings) -> bool:
    return args.word("schedules_method") == "dualpipev"


def _layout(args: Settings) -> list[int]:
    """The decoder layers of each stage of a layout such as `Et*3|(tt|)*2,L`, or of its form as lists."""
    given = args.raw(_LAYOUT)
    name = args.spell(_LAYOUT)
    if isinstance(given, list) or "decoder" in str(given):
        stages = given if isinstance(given, list) else re.findall(r"\[[^][]*]", str(given))
        return [str(stage).count("decoder") for stage in stages]
    letters = 0

    def written_out(repeat: re.Match[str]) -> str:
        nonlocal letters
        times = whole(repeat[2], name, most=MAX_LAYERS)
        letters += len(repeat[1]) * times
        if letters > _LONGEST_LAYOUT:
            raise InputError(f"{name} passes the limit of {MAX_LAYERS} layers")
        return repeat[1] * times

    text = re.sub(r"""[,'"\\]""", "", str(given).strip())
    text = re.sub(r"\(([^()]+)\)\*(\d+)", written_out, text)
    text = re.sub(r"(.)(?<!\))\*(\d+)", written_out, text)
    if strange := re.search(r"[^EtmL|]", text):
        raise InputError(f"{name}: {strange[0]!r} is not E, t, m, L or |")
    return [stage.count("t") for stage in text.split("|")]


def _listed(args: Settings) -> _Listed | None:
    if args.has(_LAYOUT):
        return _Listed(_layout(args), args.spell(_LAYOUT))
    hybrid = hybrid_stages(args)
    if len(hybrid) > 1:
        return _Listed([len(stage) for stage in hybrid], "the hybrid layer pattern")
    if counts := args.counts("num_layer_list"):
        return _Listed(counts, args.spell("num_layer_list"))
    if by_rank := args.counts("pipeline_num_transformer_layers"):  # each rank's chunks, rank after rank
        name = args.spell("pipeline_num_transformer_layers")
        vpp = chunks_per_rank(len(by_rank), ranks(args), name)
        return _Listed([count for chunk in range(vpp) for count in by_rank[chunk::vpp]], name)
    return None


def _end_slots(args: Settings) -> tuple[int, int]:
    """How many layers the embedding and the loss count as in an even split."""
    if "embedding" in args.word("pp_partition_method"):  # BigScience's fork counts both
        return 1, 1
    embedding = 1 if args.on("account_for_embedding_in_pipeline_split") else 0
    loss = 1 if args.on("account_for_loss_in_pipeline_split") else 0
    return embedding, loss


def _chunks(args: Settings) -> int:
    if listed := _listed(args):
        return chunks_per_rank(len(listed.sizes), ranks(args), listed.setting)
    if _is_dualpipev(args):
        return 2
    if count := args.count("num_virtual_stages_per_pipeline_rank", "virtual_pipeline_model_parallel_size"):
        return count
    size = args.count("num_layers_per_virtual_pipeline_stage")
    if not size:
        return 1
    name = args.spell("num_layers_per_virtual_pipeline_stage")
    slots = padded_layers(args) + sum(_end_slots(args))
    if slots % size:
        raise Unknown(f"{name} {size} does not divide the {slots} layers")
    return chunks_per_rank(slots // size, ranks(args), name)


def _padded_sizes(args: Settings) -> list[int] | None:
    """Each stage's layers, empty ones included. None: the split is the even one."""
    if listed := _listed(args):
        total = sum(listed.sizes)
        if args.has("num_layers") and total != padded_layers(args):
            raise Unknown(f"{listed.setting} holds {total} layers, but the model has {padded_layers(args)}")
        return listed.sizes
    if args.has(*_FIRST, *_LAST):
        first = args.count(*_FIRST, least=0)
        last = args.count(*_LAST, least=0)
        return dealt(with_ends(padded_layers(args), ranks(args), first, last), _chunks(args))
    embedding, loss = _end_slots(args)
    if not (embedding or loss or args.has("noop_layers")):
        return None
    slots = padded_layers(args) + embedding + loss
    stages = stage_count(ranks(args), _chunks(args))
    if slots % stages:
        raise Unknown(f"{stages} stages do not divide the {slots} layers, with those that only fill the split")
    sizes = [slots // stages] * stages
    sizes[0] -= embedding
    sizes[-1] -= loss
    return sizes


def leaves_a_remainder(args: Settings) -> bool:
    """Whether the split is left to be even, and cannot be."""
    return _padded_sizes(args) is None and padded_layers(args) % (ranks(args) * _chunks(args)) > 0


def _without_empty(args: Settings, sizes: list[int], leading: list[int]) -> list[int]:
    """How many of each stage's leading layers are not empty."""
    empty = set(args.counts("noop_layers"))
    starts = accumulate(sizes, initial=0)
    counts = []
    for start, size, count in zip(starts, sizes, leading, strict=False):
        counts.append(len(set(range(start, start + min(size, count))) - empty))
    return counts


def _layers_per_stage(args: Settings) -> list[int] | None:
    sizes = _padded_sizes(args)
    if sizes is None:
        return None
    return uneven(_without_empty(args, sizes, sizes))


def _recompute_layers(args: Settings) -> int | list[int] | str:
    if args.on("checkpoint_activations"):
        return "all"
    if _granularity(args) != "full":
        return 0
    method = args.choice("recompute_method", {"uniform": "uniform", "block": "block"}, "uniform")
    if method == "uniform":
        return "all"
    count = args.count("recompute_num_layers", least=0, most=MAX_LAYERS)
    if count is None:
        raise Unknown(f"{args.spell('recompute_num_layers')} is not set")
    counts_a_rank = args.on("enable_recompute_layers_per_pp_rank")
    if not counts_a_rank and not args.has("noop_layers"):
        return count
    rank_total = count if counts_a_rank else count * _chunks(args)
    counts = dealt([rank_total] * ranks(args), _chunks(args))
    if sizes := _padded_sizes(args):
        # An empty layer among the leading ones uses up a place in the count.
        real = _without_empty(args, sizes, counts)
        if real != list(map(min, counts, _without_empty(args, sizes, sizes))):
            return real
    return one_or_each(counts)


def _granularity(args: Settings) -> str:
    if args.on("recompute_activations"):
        return "selective"
    return args.choice("recompute_granularity", {name: name for name in ("full", "selective", "none")}, "none")


def _recompute_modules(args: Settings, notes: list[str]) -> list[str]:
    named = []
    if _granularity(args) == "selective":
        named = args.items("recompute_modules") if args.has("recompute_modules") else ["core_attn"]
    if args.on("moe_layer_recompute"):
        named.append("moe")
    if args.on("recompute_norm"):
        named.append("layernorm")
    if args.on("recompute_activation_function"):
        if has_experts(args):
            named.append("moe_act")
        else:
            notes.append(f"not modelled: {args.spell('recompute_activation_function')} in a dense MLP ({LESS_MEMORY})")
    notes += [f"not modelled: recomputing the module {name}" for name in named if name not in get_args(Module)]
    return sorted({name for name in named if name in get_args(Module)})
