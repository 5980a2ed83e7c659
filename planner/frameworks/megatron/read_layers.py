"""Which layers Megatron's arguments build, and of which kind each is."""

import ast

from planner.inputs.reading import Unknown
from planner.inputs.settings import Settings
from simulator.errors import InputError
from simulator.spec.record import MAX_LAYERS, MAX_SIZE

HYBRID = ("hybrid_layer_pattern", "hybrid_override_pattern")
LINEAR_PERIOD = ("linear_attention_freq", "full_attention_interval")  # the second is MindSpeed's
_WINDOW_PERIOD = ("window_attn_skip_freq", "interleave_sliding_window")
_HYBRID_PARTS = {"M": "mamba", "G": "linear", "*": "attention", "+": "attention", "-": "mlp", "E": "moe"}
_MAX_EXPERTS = 2**20


def hybrid_stages(args: Settings) -> list[str]:
    """A hybrid model's letters, stage by stage. What follows a slash is MTP."""
    if not args.has(*HYBRID):
        return []
    return str(args.raw(*HYBRID)).partition("/")[0].split("|")


def hybrid_letters(args: Settings) -> str:
    return "".join(hybrid_stages(args))


def padded_layers(args: Settings) -> int:
    return len(hybrid_letters(args)) or args.need("num_layers", "encoder_num_layers", most=MAX_LAYERS)


def real_layers(args: Settings) -> list[int]:
    """The indices of the layers that exist. MindSpeed pads the count with empty ones."""
    count = padded_layers(args)
    empty = set(args.counts("noop_layers"))
    if empty and max(empty) >= count:
        raise InputError(f"{args.spell('noop_layers')} names layer {max(empty)}, but the last is {count - 1}")
    return [index for index in range(count) if index not in empty]


def experts(args: Settings) -> int:
    counts = set(args.counts("num_experts", "num_moe_experts", most=_MAX_EXPERTS))
    if len(counts) > 1:
        raise Unknown(f"{args.spell('num_experts')} differs between layers, which is not modelled")
    count = max(counts, default=0)
    if count == 1 and not args.states("moe_router_topk"):  # as Megatron-DeepSpeed writes a dense model
        return 0
    return count


def window(args: Settings) -> int:
    """The tokens that a query of a windowed layer sees; 0 if there is no window."""
    sides = args.counts("window_size", least=-1, most=MAX_SIZE)
    if sides and sides[0] >= 0:
        return sides[0] + 1  # those to the left, and the token itself
    return args.count_or_zero("sliding_window")


def routed_layers(args: Settings) -> list[bool]:
    """Which layers have experts."""
    layers = real_layers(args)
    if not experts(args):
        return [False] * len(layers)
    if args.on("deepspeed"):
        period = args.count("expert_interval", default=2)
        return [(index + 1) % period == 0 for index in layers]
    dense = args.count_or_zero("first_k_dense_replace")
    frequency = _frequency(args, "moe_layer_freq") or 1
    if isinstance(frequency, list):
        return [index >= dense and bool(frequency[index]) for index in layers]
    return [index >= dense and index % frequency == 0 for index in layers]


def layer_pattern(args: Settings) -> list[str] | None:
    """None where the model's other keys already say which kind each layer is."""
    if letters := hybrid_letters(args):
        if strange := sorted(set(letters) - set(_HYBRID_PARTS)):
            raise Unknown(f"the hybrid layer {strange[0]!r} is not modelled")
        return [_HYBRID_PARTS[letter] for letter in letters]
    if not args.has(*_WINDOW_PERIOD, *LINEAR_PERIOD, "moe_layer_freq", "deepspeed"):
        return None
    mixers = _mixers(args)
    routed = routed_layers(args)
    usual_mixer = "window" if window(args) else "attention"
    if set(mixers) == {usual_mixer} and routed == sorted(routed):
        return None
    kinds = [f"{mixer}+{'moe' if routes else 'mlp'}" for mixer, routes in zip(mixers, routed, strict=True)]
    period = next(size for size in range(1, len(kinds) + 1) if kinds[size:] == kinds[:-size])
    return kinds[:period]


def _mixers(args: Settings) -> list[str]:
    linear = _all_but_every(args, LINEAR_PERIOD, otherwise=False)
    windowed = _all_but_every(args, _WINDOW_PERIOD, otherwise=True)
    has_window = window(args) > 0
    mixers = []
    for is_linear, is_windowed in zip(linear, windowed, strict=True):
        if is_linear:
            mixers.append("linear")
        elif is_windowed and has_window:
            mixers.append("window")
        else:
            mixers.append("attention")
    return mixers


def _all_but_every(args: Settings, names: tuple[str, ...], *, otherwise: bool) -> list[bool]:
    """For each layer, whether a setting picks it. A period N picks all but every Nth."""
    layers = real_layers(args)
    frequency = _frequency(args, next(filter(args.has, names), names[0]))
    if not frequency:
        return [otherwise] * len(layers)
    if isinstance(frequency, list):
        return [bool(frequency[index]) for index in layers]
    return [(index + 1) % frequency != 0 for index in layers]


def _frequency(args: Settings, name: str) -> int | list[int] | None:
    """A period, or a list with an entry for each layer, which may be written as `([0]*3+[1]*58)`."""
    given = args.raw(name)
    if given is None:
        return None
    try:
        value = _evaluate(ast.parse(str(given).strip().strip("'\""), mode="eval").body)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise InputError(f"{args.spell(name)}: expected a number or a list such as [0]*3+[1]*58") from None
    if isinstance(value, int) or len(value) == padded_layers(args):
        return value
    if len(value) != len(real_layers(args)):
        raise InputError(f"{args.spell(name)} has {len(value)} entries for {padded_layers(args)} layers")
    for index in sorted(set(args.counts("noop_layers"))):
        value.insert(index, 0)
    return value


def _evaluate(node: ast.expr) -> int | list[int]:
    """Megatron gives the text to `eval`. This allows only sums and multiples of lists, within the limit on layers."""
    match node:
        case ast.BinOp(left, ast.Add() | ast.Mult() as operator, right):
            match _evaluate(left), operator, _evaluate(right):
                case list(head), ast.Add(), list(tail) if len(head) + len(tail) <= MAX_LAYERS:
                    return head + tail
                case (list(run), ast.Mult(), int(times)) | (int(times), ast.Mult(), list(run)):
                    if max(len(run), 1) * abs(times) <= MAX_LAYERS:
                        return run * times
        case ast.List(entries):
            return [int(bool(ast.literal_eval(entry))) for entry in entries if isinstance(entry, ast.Constant)]
        case ast.Constant(int(number)) | ast.UnaryOp(ast.USub(), ast.Constant(int(number))):
            return number  # MindSpeed writes -1 for every layer
    raise ValueError
