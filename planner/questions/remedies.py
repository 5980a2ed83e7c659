"""The kinds of change that save memory. Each lists its variants of a plan, the mildest first."""

import math
from collections.abc import Callable, Iterator
from itertools import accumulate, islice
from typing import Any, Literal, NamedTuple

from planner.inputs.defaults import is_hugging_face
from planner.optimize import savers
from planner.optimize.savers import Alters, Saver, with_savers
from planner.plan import Plan
from searchspaces.layouts import divisors
from searchspaces.rules import rules_of
from searchspaces.rules.trainer import cp_mode_of
from simulator.schedules import SCHEDULES
from simulator.spec.record import MAX_GPUS

MOST_VARIANTS = 6  # of one degree
LOSS_PIECES = (2, 4, 8, 16)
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
    new = old.replace(**changes)
    new = new.replace(dp=max(1, plan.cluster.gpus // (new.tp * new.pp * new.cp)))
    if new.vpp != old.vpp and new.schedule in ("1f1b", "interleaved"):
        new = new.replace(schedule="interleaved" if new.vpp > 1 else "1f1b")
    if new.zero_group and "zero_group" not in changes:
        replicas = new.dp * new.cp
        was_all_replicas = old.zero_group == old.dp * old.cp
        new = new.replace(zero_group=replicas if was_all_replicas else math.gcd(new.zero_group, replicas))
    if (new.pp, new.vpp) != (old.pp, old.vpp):
        counts = new.recompute_layers
        most = max(counts) if isinstance(counts, tuple) else counts
        new = new.replace(layers_per_stage=None, encoder_layers_per_stage=None, recompute_layers=most)
    return plan.replace(strategy=new)


def within_rules(plan: Plan) -> Plan:
    """With the switches that the framework lacks set to the nearest that it has."""
    strategy = plan.chosen
    rules = rules_of(plan.framework)
    modules = tuple(name for name in strategy.recompute_modules if name in rules.modules)
    changes: dict[str, Any] = {"recompute_modules": modules}
    if strategy.zero not in rules.zeros:
        changes["zero"] = next((zero for zero in rules.zeros if zero > strategy.zero), rules.zeros[-1])
    has_traffic = {"dp": strategy.dp * strategy.cp > 1, "tp": strategy.tp > 1, "ep": True}
    for name, applies in has_traffic.items():
        if applies and name not in rules.overlaps:
            changes[f"overlap_{name}"] = False
    if strategy.cp > 1 and (mode := _cp_mode(plan)):
        changes["cp_mode"] = mode
    return changed(plan, **changes)


def _cp_mode(plan: Plan) -> str | None:
    """The plan's own if the framework has it for this model, or else the framework's first."""
    if is_hugging_face(plan.framework):
        return cp_mode_of(plan.job, plan.framework)
    modes = [mode for mode in rules_of(plan.framework).cp_modes if mode != "ring" or not plan.model.sliding_window]
    if plan.chosen.cp_mode in modes:
        return plan.chosen.cp_mode
    return modes[0] if modes else None


def _larger(degree: int, dividing: int, most: int) -> Iterator[int]:
    return islice((value for value in divisors(dividing) if degree < value <= most), MOST_VARIANTS)


def _micro_batch(plan: Plan) -> Iterator[Plan]:
    strategy = plan.chosen
    for size in reversed(divisors(plan.job.global_batch // strategy.dp)):
        if size < strategy.micro_batch:
            yield changed(plan, micro_batch=size)


def _sequence_parallel(plan: Plan) -> Iterator[Plan]:
    if plan.chosen.tp > 1 and not plan.chosen.sequence_parallel:
        yield changed(plan, sequence_parallel=True)


def _zero(plan: Plan) -> Iterator[Plan]:
    """First larger groups of the same stage, then the higher stages over all replicas."""
    strategy = plan.chosen
    rules = rules_of(plan.framework)
    replicas = strategy.dp * strategy.cp
    if strategy.zero_group and strategy.zero:
        for size in _larger(strategy.zero_group, replicas, MAX_GPUS):
            yield changed(plan, zero_group=size)
    whole_group = {"zero_group": replicas} if strategy.zero_group else {}
    for zero in rules.zeros:
        if zero > strategy.zero:
            overlaps = strategy.overlap_dp or (zero > 1 and "dp" in rules.overlaps)
            yield changed(plan, zero=zero, overlap_dp=overlaps, **whole_group)


def _tp(plan: Plan) -> Iterator[Plan]:
    strategy = plan.chosen
    most = max(plan.cluster.nvlink_domain, 2 * strategy.tp)
    for tp in _larger(strategy.tp, math.gcd(strategy.tp * strategy.dp, plan.model.heads), most):
        yield changed(plan, tp=tp, sequence_parallel=strategy.sequence_parallel or strategy.tp == 1)


def _pp(plan: Plan) -> Iterator[Plan]:
    strategy = plan.chosen
    layers = plan.model.layers
    for pp in _larger(strategy.pp, strategy.pp * strategy.dp, layers):
        vpp = SCHEDULES[strategy.schedule].chunks or min(strategy.vpp, layers // pp)
        ep = math.gcd(strategy.ep, plan.cluster.gpus // (pp * strategy.etp))
        yield changed(plan, pp=pp, vpp=vpp, ep=ep)


def _ep(plan: Plan) -> Iterator[Plan]:
    strategy = plan.chosen
    if moe := plan.model.moe:
        room = math.gcd(moe.experts, plan.cluster.gpus // (strategy.pp * strategy.etp))
        yield from (changed(plan, ep=ep) for ep in divisors(room) if ep > strategy.ep)


def _etp(plan: Plan) -> Iterator[Plan]:
    strategy = plan.chosen
    if plan.model.moe:
        room = plan.cluster.gpus // (strategy.pp * strategy.ep)
        yield from (changed(plan, etp=etp) for etp in _larger(strategy.etp, room, plan.cluster.gpus_per_node))


def _cp(plan: Plan) -> Iterator[Plan]:
    strategy = plan.chosen
    if mode := _cp_mode(plan):
        for cp in _larger(strategy.cp, math.gcd(strategy.cp * strategy.dp, plan.job.seq_len), MAX_GPUS):
            yield changed(plan, cp=cp, cp_mode=mode)


def _schedule(plan: Plan) -> Iterator[Plan]:
    """Fewer chunks, or plain 1F1B, keep fewer micro-batches in flight."""
    strategy = plan.chosen
    if strategy.schedule == "interleaved":
        yield from (changed(plan, vpp=vpp) for vpp in reversed(divisors(strategy.vpp)) if 1 < vpp < strategy.vpp)
    if strategy.vpp > 1 or strategy.schedule != "1f1b":
        yield changed(plan, vpp=1, schedule="1f1b", overlap_ep=strategy.overlap_ep and strategy.pp == 1)


def _modules(plan: Plan) -> Iterator[Plan]:
    """One more module; one more with the cheapest; then ever more of them."""
    recomputed = plan.chosen.recompute_modules
    useless = set(recomputed)
    if not plan.model.moe:
        useless |= {"moe", "moe_act", "shared_experts"}
    if not plan.model.mla:
        useless.add("mla_up_proj")
    if plan.job.attention != "unfused":  # a flash kernel saves no scores
        useless.add("core_attn")
    allowed = rules_of(plan.framework).modules
    singles: list[tuple[str, ...]] = [(name,) for name in _MODULES if name in allowed and name not in useless]
    with_cheapest = [singles[0] + other for other in singles[1:]]
    for names in dict.fromkeys([*singles, *with_cheapest, *accumulate(singles)]):
        yield changed(plan, recompute_modules=tuple(sorted({*recomputed, *names})))


def _layers(plan: Plan) -> Iterator[Plan]:
    strategy = plan.chosen
    rules = rules_of(plan.framework)
    old = strategy.recompute_layers
    if old == "all" or not strategy.layers_per_stage:
        return
    if rules.recompute != "all":
        modules = strategy.recompute_modules if rules.mixes_recompute else ()
        encoder_layers = strategy.encoder_layers_per_stage or (0,) * strategy.stages
        largest_stage = max(own + ahead for own, ahead in zip(strategy.layers_per_stage, encoder_layers, strict=True))
        fewest = min(old) if isinstance(old, tuple) else old
        for count in range(fewest + 1, largest_stage):
            counts = tuple(max(count, own) for own in old) if isinstance(old, tuple) else count
            yield changed(plan, recompute_layers=counts, recompute_modules=modules)
    yield changed(plan, recompute_layers="all", recompute_modules=())


def _loss_pieces(plan: Plan) -> Iterator[Plan]:
    for pieces in LOSS_PIECES:
        if pieces > plan.job.cross_entropy_chunks and savers.CHUNKED_LOSS.wanted(plan):
            yield plan.replace(job=plan.job.replace(cross_entropy_chunks=pieces))


def _gpus(plan: Plan) -> Iterator[Plan]:
    """Twice the devices, spent on each degree in turn."""
    strategy = plan.chosen
    gpus = 2 * plan.cluster.gpus
    if gpus > MAX_GPUS:
        return
    larger = plan.replace(cluster=plan.cluster.replace(gpus=gpus))
    yield changed(larger)
    if 2 * strategy.tp <= plan.cluster.nvlink_domain:
        yield changed(larger, tp=2 * strategy.tp)
    if 2 * strategy.stages <= plan.model.layers:
        yield changed(larger, pp=2 * strategy.pp)
    if mode := _cp_mode(plan):
        yield changed(larger, cp=2 * strategy.cp, cp_mode=mode)
    if plan.model.moe:
        yield changed(larger, ep=2 * strategy.ep)


def _of_saver(saver: Saver) -> Remedy:
    def variants(plan: Plan) -> Iterator[Plan]:
        if not saver.changes(plan):
            return
        saving = with_savers(plan, [saver])
        yield saving
        # Hugging Face's trainers offload only what is sharded, or the inputs of recomputed layers.
        if saver in savers.OFFLOADS and is_hugging_face(plan.framework):
            yield from _layers(saving) if saver.name == "activation_offload" else _zero(saving)

    return Remedy(saver.name, variants, saver.alters)


MORE_GPUS = Remedy("gpus", _gpus, "job", "fastest")
OFFLOADS = tuple(map(_of_saver, savers.OFFLOADS))
ROUNDINGS = tuple(map(_of_saver, savers.ROUNDINGS))
# Those that alter the numerics or the job, in the order of what they cost.
ALTERING = (MORE_GPUS, *OFFLOADS, *ROUNDINGS, *map(_of_saver, savers.ADAPTERS))
# In a pair the earlier one is made first, so those with the finest steps come last.
PLAIN = (
    *map(_of_saver, savers.KERNELS),
    Remedy("sequence_parallel", _sequence_parallel),
    Remedy("zero", _zero),
    Remedy("tp", _tp),
    Remedy("pp", _pp),
    Remedy("ep", _ep),
    Remedy("etp", _etp),
    Remedy("cp", _cp),
    Remedy("schedule", _schedule),
    Remedy("micro_batch", _micro_batch),
    Remedy("cross_entropy_chunks", _loss_pieces),
    Remedy("recompute_modules", _modules, pick="fastest"),
    Remedy("recompute_layers", _layers, pick="fewest"),
)
