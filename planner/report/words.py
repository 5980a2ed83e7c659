"""Numbers and strategies as short text."""

from collections.abc import Sequence
from itertools import groupby

from planner.plan import Plan
from simulator.spec import Strategy
from simulator.step.prediction import Prediction

CAUSES = {
    "matmul": "matmuls",
    "attention": "attention",
    "elementwise": "element-wise",
    "tp": "TP traffic",
    "cp": "CP traffic",
    "ep": "EP traffic",
    "dp": "DP traffic",
    "host": "kernel launches",
    "imbalance": "uneven load",
    "recompute": "recompute",
    "offload": "offload",
    "bubble": "pipeline bubble",
    "data": "waiting for the data loader's mask",
    "optimizer": "optimizer",
}


def printable(text: object) -> str:
    """A user's text, without what would steer a terminal."""
    return "".join(letter if letter.isprintable() else "?" for letter in str(text))


def printable_lines(text: object) -> str:
    return "\n".join(map(printable, str(text).split("\n")))


def listed(items: Sequence[str]) -> str:
    """`a`, `a and b`, or `a, b and c`."""
    if len(items) < 3:
        return " and ".join(items)
    return f"{', '.join(items[:-1])} and {items[-1]}"


def rates(plan: Plan) -> str:
    """In the units of published tables."""
    assert plan.predicted
    peak = " of the 16-bit peak" if plan.job.is_quantised else ""
    tokens = f"{plan.tokens_per_s_per_gpu():,.0f} tokens/s"
    return f"{tokens}, {plan.tflops_per_gpu():,.0f} TFLOP/s, MFU {plan.predicted.mfu:.1%}{peak}"


def sharding(plan: Plan) -> str:
    """By the name that the framework's users know."""
    strategy = plan.chosen
    if strategy.zero == 0:
        return "none (DDP)"
    name = f"ZeRO-{strategy.zero}"
    if strategy.zero_group:
        name += f" in groups of {strategy.zero_group}"
    if strategy.zero < 2 or "deepspeed" in plan.framework:
        return name
    if plan.framework == "megatron":
        return f"{name} (Megatron FSDP)"
    return f"{name} ({'HSDP' if strategy.zero_group else 'FSDP'})"


def objections(plan: Plan) -> list[str]:
    return [
        f"{plan.framework} would refuse this: {objection}{printable(plan.doubt())}" for objection in plan.objections
    ]


def seconds(time_s: float) -> str:
    return f"{time_s:,.0f} s" if time_s >= 1000 else f"{time_s:#.3g}".rstrip(".") + " s"


def count(number: float) -> str:
    for size, suffix in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if number >= size:
            return f"{number / size:.4g}{suffix}" if number < 100 * size else f"{number / size:,.0f}{suffix}"
    return f"{number:.0f}"


def runs(values: tuple[int, ...]) -> str:
    """3, 4, 4, 4, 3 becomes `3, 4 x3, 3`."""
    groups = [(value, len(list(same))) for value, same in groupby(values)]
    return ", ".join(f"{value} x{size}" if size > 2 else ", ".join([str(value)] * size) for value, size in groups)


def layout(s: Strategy) -> str:
    """The degrees in use, the micro-batch and the sharding."""
    words = [
        f"{name} {getattr(s, name)}"
        for name in ("tp", "cp", "pp", "vpp", "dp", "ep", "etp")
        if getattr(s, name) > 1 or name in ("tp", "pp", "dp")
    ]
    words += [
        f"micro-batch {s.micro_batch}",
        f"zero {s.zero}" + (f" in groups of {s.zero_group}" if s.zero_group else ""),
    ]
    return ", ".join(words)


def recompute(s: Strategy) -> str:
    layers = s.recompute_layers
    words = []
    if isinstance(layers, tuple) and any(layers):
        words.append(f"layers by stage: {runs(layers)}")
    elif layers and not isinstance(layers, tuple):
        words.append("all layers" if layers == "all" else f"{layers} {'layer' if layers == 1 else 'layers'} a stage")
    return ", ".join([*words, *s.recompute_modules]) or "none"


def features(s: Strategy) -> str:
    """The schedule and the switches that have an effect."""
    overlaps = [
        name
        for name, on in (
            ("DP", s.overlap_dp and s.dp * s.cp > 1),
            ("TP", s.overlap_tp and s.tp > 1),
            ("EP", s.overlap_ep),
        )
        if on
    ]
    words = {
        f"{s.schedule} schedule": s.pp > 1,
        "sequence parallel": s.sequence_parallel and s.tp > 1,
        f"{s.cp_mode} CP": s.cp > 1,
        f"{listed(overlaps)} overlap": overlaps,
    }
    return ", ".join(word for word, applies in words.items() if applies)


def offloads(plan: Plan) -> str:
    """What the job keeps in the host's memory."""
    job = plan.job
    share = plan.chosen.activation_offload_share
    parts = {
        "optimizer": job.optimizer_offload,
        "weights": job.weight_offload,
        "activations" if share == 1 else f"{share:.0%} of activations": job.activation_offload,
    }
    names = [name for name, is_offloaded in parts.items() if is_offloaded]
    return f"{listed(names)} offloaded" if names else ""


def cause(name: str, plan: Plan) -> str:
    """The simulator counts the forward of DPO's reference model with the recompute."""
    if name != "recompute" or plan.job.objective != "dpo":
        return CAUSES[name]
    return "reference model" if recompute(plan.chosen) == "none" else "recompute and reference model"


def resuming(predicted: Prediction) -> str:
    """Empty unless a plan that fits cannot load its own checkpoint."""
    if not (predicted.fits and predicted.fails_to_resume):
        return ""
    return (
        f"loading the optimizer's checkpoint needs {predicted.resume_needed_gib:.1f} GiB, which does not fit; "
        "resume on more GPUs, or load only the weights"
    )
