"""The kinds of change that save memory. Each lists its variants of a plan, the mildest first."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from typing import Any, Literal, NamedTuple

from planner.inputs.defaults import LORA_RANK
from planner.plan import Plan
from searchspaces.layouts import divisors
from searchspaces.rules import rules_of
from simulator.schedules import SCHEDULES
from simulator.spec.record import MAX_GPUS

Alters = Literal["nothing", "numerics", "job"]
MOST_STEPS = 6  # variants of one degree
# Cheapest to run again first.
_MODULES = ("layernorm", "moe_act", "core_attn", "mla_up_proj", "shared_experts", "mlp", "moe", "per_op")


class Remedy(NamedTuple):
    name: str
    variants: Callable[[Plan], Iterator[Plan]]
    alters: Alters = "nothing"
    # How to choose a variant. mildest: the first that is safe; fewest: the same, by bisection; fastest: try all.
    pick: Literal["mildest", "fewest", "fastest"] = "mildest"


def changed(plan: Plan, **changes: Any) -> Plan:
    """With other strategy values, and with what follows from them brought up to date."""
    old = plan.chosen
    s = old.replace(**changes)
    s = s.replace(dp=max(1, plan.cluster.gpus // (s.tp * s.pp * s.cp)))
    if s.vpp != old.vpp and s.schedule in ("1f1b", "interleaved"):
        s = s.replace(schedule="interleaved" if s.vpp > 1 else "1f1b")
    if s.zero_group and "zero_group" not in changes:
        whole = old.zero_group == old.dp * old.cp
        s = s.replace(zero_group=s.dp * s.cp if whole else math.gcd(s.zero_group, s.dp * s.cp))
    if (s.pp, s.vpp) != (old.pp, old.vpp):
        most = max(s.recompute_layers) if isinstance(s.recompute_layers, tuple) else s.recompute_layers
        s = s.replace(layers_per_stage=None, encoder_layers_per_stage=None, recompute_layers=most)
    return plan.replace(strategy=s)


def within_rules(plan: Plan) -> Plan:
    """With the switches that the framework lacks set to the nearest that it has."""
    s, rules = plan.chosen, rules_of(plan.framework)
    changes: dict[str, Any] = {"recompute_modules": tuple(m for m in s.recompute_modules if m in rules.modules)}
    if s.zero not in rules.zeros:
        changes["zero"] = min(rules.zeros, key=lambda zero: (zero < s.zero, abs(zero - s.zero)))
    for name, applies in (("dp", s.dp * s.cp > 1), ("tp", s.tp > 1), ("ep", True)):
        if applies and name not in rules.overlaps:
            changes[f"overlap_{name}"] = False
    if s.cp > 1 and s.cp_mode not in rules.cp_modes:
        changes["cp_mode"] = rules.cp_modes[0]
    return changed(plan, **changes)


def _larger(degree: int, of: int, most: int) -> Iterator[int]:
    return islice((value for value in divisors(of) if degree < value <= most), MOST_STEPS)


def _micro_batch(plan: Plan) -> Iterator[Plan]:
    s = plan.chosen
    sizes = [size for size in divisors(plan.job.global_batch // s.dp) if size < s.micro_batch]
    return (changed(plan, micro_batch=size) for size in reversed(sizes))


def _sequence_parallel(plan: Plan) -> Iterator[Plan]:
    if plan.chosen.tp > 1 and not plan.chosen.sequence_parallel:
        yield changed(plan, sequence_parallel=True)


def _zero(plan: Plan) -> Iterator[Plan]:
    s, rules = plan.chosen, rules_of(plan.framework)
    whole = {"zero_group": s.dp * s.cp} if s.zero_group else {}
    if s.zero_group and s.zero:
        yield from (changed(plan, zero_group=size) for size in _larger(s.zero_group, s.dp * s.cp, MAX_GPUS))
    for zero in (zero for zero in rules.zeros if zero > s.zero):
        overlap = s.overlap_dp or (zero > 1 and "dp" in rules.overlaps)
        yield changed(plan, zero=zero, overlap_dp=overlap, **whole)


def _tp(plan: Plan) -> Iterator[Plan]:
    s = plan.chosen
    for tp in _larger(s.tp, math.gcd(s.tp * s.dp, plan.model.heads), max(plan.cluster.nvlink_domain, 2 * s.tp)):
        yield changed(plan, tp=tp, sequence_parallel=s.sequence_parallel or s.tp == 1)


def _pp(plan: Plan) -> Iterator[Plan]:
    s, layers = plan.chosen, plan.model.layers
    for pp in _larger(s.pp, s.pp * s.dp, layers):
        vpp = SCHEDULES[s.schedule].chunks or min(s.vpp, layers // pp)
        yield changed(plan, pp=pp, vpp=vpp, ep=math.gcd(s.ep, plan.cluster.gpus // (pp * s.etp)))


def _ep(plan: Plan) -> Iterator[Plan]:
    s = plan.chosen
    if moe := plan.model.moe:
        room = math.gcd(moe.experts, plan.cluster.gpus // (s.pp * s.etp))
        yield from (changed(plan, ep=ep) for ep in divisors(room) if ep > s.ep)


def _etp(plan: Plan) -> Iterator[Plan]:
    s = plan.chosen
    if plan.model.moe:
        room = plan.cluster.gpus // (s.pp * s.ep)
        yield from (changed(plan, etp=etp) for etp in _larger(s.etp, room, plan.cluster.gpus_per_node))


def _cp(plan: Plan) -> Iterator[Plan]:
    s, modes = plan.chosen, rules_of(plan.framework).cp_modes
    usable = [
        mode for mode in (s.cp_mode, *modes) if mode in modes and (mode != "ring" or not plan.model.sliding_window)
    ]
    for cp in _larger(s.cp, math.gcd(s.cp * s.dp, plan.job.seq_len), MAX_GPUS):
        yield from (changed(plan, cp=cp, cp_mode=mode) for mode in usable[:1])


def _schedule(plan: Plan) -> Iterator[Plan]:
    """Fewer chunks, or plain 1F1B, keep fewer micro-batches in flight."""
    s = plan.chosen
    if s.schedule == "interleaved":
        yield from (changed(plan, vpp=vpp) for vpp in reversed(divisors(s.vpp)[1:-1]))
    if s.vpp > 1 or s.schedule != "1f1b":
        yield changed(plan, vpp=1, schedule="1f1b", overlap_ep=s.overlap_ep and s.pp == 1)


def _modules(plan: Plan) -> Iterator[Plan]:
    s, model, allowed = plan.chosen, plan.model, rules_of(plan.framework).modules
    lacking: tuple[str, ...] = () if model.moe else ("moe", "moe_act", "shared_experts")
    lacking += () if model.mla else ("mla_up_proj",)
    lacking += ("core_attn",) * (plan.job.attention != "unfused")  # a flash kernel saves no scores
    more = [(name,) for name in _MODULES if name in allowed and name not in (*s.recompute_modules, *lacking)]
    with_cheapest = [more[0] + names for names in more[1:]]
    for names in dict.fromkeys([*more, *with_cheapest, *accumulate(more)]):
        yield changed(plan, recompute_modules=tuple(sorted({*s.recompute_modules, *names})))


def _layers(plan: Plan) -> Iterator[Plan]:
    s, rules = plan.chosen, rules_of(plan.framework)
    if s.recompute_layers == "all" or not s.layers_per_stage:
        return
    old, modules = s.recompute_layers, s.recompute_modules if rules.mixes_recompute else ()
    most = max(map(int.__add__, s.layers_per_stage, s.encoder_layers_per_stage or (0,) * s.stages))
    if rules.recompute != "all":
        for count in range(1 + (min(old) if isinstance(old, tuple) else old), most):
            counts = tuple(max(count, own) for own in old) if isinstance(old, tuple) else count
            yield changed(plan, recompute_layers=counts, recompute_modules=modules)
    yield changed(plan, recompute_layers="all", recompute_modules=())


def _job(key: str, *values: Any) -> Callable[[Plan], Iterator[Plan]]:
    """Those of `values` that come after the job's own."""

    def variants(plan: Plan) -> Iterator[Plan]:
        own = getattr(plan.job, key)
        for value in values:
            if value > own if isinstance(value, int) else value != own:
                yield plan.replace(job=plan.job.replace(**{key: value}))

    return variants


def _lora(plan: Plan) -> Iterator[Plan]:
    return iter(()) if plan.job.lora_rank else _job("lora_rank", LORA_RANK)(plan)


def _gpus(plan: Plan) -> Iterator[Plan]:
    """Twice the devices, spent on each degree in turn."""
    s, gpus = plan.chosen, 2 * plan.cluster.gpus
    if gpus <= MAX_GPUS:
        larger = plan.replace(cluster=plan.cluster.replace(gpus=gpus))
        yield changed(larger)
        if 2 * s.tp <= plan.cluster.nvlink_domain:
            yield changed(larger, tp=2 * s.tp)
        if 2 * s.stages <= plan.model.layers:
            yield changed(larger, pp=2 * s.pp)
        yield changed(larger, cp=2 * s.cp)
        if plan.model.moe:
            yield changed(larger, ep=2 * s.ep)


MORE_GPUS = Remedy("gpus", _gpus, "job", "fastest")
# In a pair the earlier one is made first, so those with the finest steps come last.
REMEDIES = (
    MORE_GPUS,
    Remedy("grad_dtype", _job("grad_dtype", "bf16"), "numerics"),
    Remedy("optimizer_dtype", _job("optimizer_dtype", "bf16"), "numerics"),
    Remedy("optimizer_offload", _job("optimizer_offload", True), "job"),
    Remedy("activation_offload", _job("activation_offload", True), "job"),
    Remedy("lora_rank", _lora, "job"),
    Remedy("attention", _job("attention", "flash")),
    Remedy("fused_cross_entropy", _job("fused_cross_entropy", True)),
    Remedy("sequence_parallel", _sequence_parallel),
    Remedy("zero", _zero),
    Remedy("tp", _tp),
    Remedy("pp", _pp),
    Remedy("ep", _ep),
    Remedy("etp", _etp),
    Remedy("cp", _cp),
    Remedy("schedule", _schedule),
    Remedy("micro_batch", _micro_batch),
    Remedy("cross_entropy_chunks", _job("cross_entropy_chunks", 2, 4, 8, 16)),
    Remedy("recompute_modules", _modules, pick="fastest"),
    Remedy("recompute_layers", _layers, pick="fewest"),
)
