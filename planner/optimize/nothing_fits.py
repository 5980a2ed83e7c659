"""What to say when nothing fits: how near the search came, and what would make the job fit.

Each way out is proved by a search of its own, which stops at the first plan that fits, and whose plan can be exported.
Those searches share a limit of effort. One that reaches it proves nothing, and the message then claims nothing.
"""

import math
from collections.abc import Iterator, Sequence

from planner.optimize.nearest import Miss
from planner.optimize.problem import last_resorts
from planner.optimize.result import Options
from planner.optimize.savers import (
    ADAPTERS,
    CHUNKED_LOSS,
    KERNELS,
    OFFLOADS,
    ROUNDINGS,
    STATE_OFFLOADS,
    Saver,
    export_objections,
    flag_words,
    with_savers,
)
from planner.optimize.winner import best_plan
from planner.plan import Plan
from planner.scenarios import priced, scenario_of
from searchspaces.knobs import job_settings
from searchspaces.layouts import divisors
from searchspaces.rules import objections, rules_of
from simulator.errors import InputError, NothingFitsError
from simulator.layers.hook import Hook
from simulator.spec import Strategy
from simulator.spec.record import MAX_GPUS

ANY_PLAN_GAP = 10
# In CPU seconds, counted alike on every machine: for all searches, and for any one.
MOST_WORK_S = 6
MOST_WORK_S_EACH = 1.5
MOST_DOUBLINGS = 10
MOST_DIVISORS = 4  # of the batch, tried as GPU counts
_LOSSLESS = (*KERNELS, CHUNKED_LOSS, *OFFLOADS)


def nothing_fits(miss: Miss, options: Options, hook: Hook | None, *, is_proven: bool) -> NothingFitsError:
    plan = miss.plan
    nearest = plan.chosen
    degrees = [f"{name} {getattr(nearest, name)}" for name in ("tp", "pp", "cp", "ep") if getattr(nearest, name) > 1]
    layout = ", ".join([*degrees, f"zero {nearest.zero}"])
    finder = _WayFinder(plan, nearest, options, hook)
    cluster = f"{plan.cluster.gpus:,} x {plan.cluster.device_name}"
    verdict = f"nothing fits on {cluster}."
    if not is_proven:
        verdict = f"no plan that fits on {cluster} was found within the limit of effort; --time-limit SECONDS lifts it."
    lines = [f"{verdict} The nearest plan ({layout}) {_shortfall(miss, hook)}. {finder.more_gpus()}"]
    if lossless := finder.fewest_savers((), _LOSSLESS):
        lines.append(f"On these GPUs it fits with {finder.flags(lossless)}.")
    # Where lossless savers do, other numerics are worth it only if they spare the slowest of those.
    pool = [saver for saver in _LOSSLESS if not lossless or saver not in STATE_OFFLOADS]
    if trades := list(finder.trades(pool)):
        lines.append("These fit on these GPUs, but change what is trained, the first the least:")
        lines += [f"  {finder.flags(savers)}" for savers in trades]
    return NothingFitsError("\n".join(lines))


def _shortfall(miss: Miss, hook: Hook | None) -> str:
    predicted = priced(miss.plan, hook).predicted
    assert predicted
    if predicted.overfills_host:
        node_gib = miss.plan.cluster.host_memory_gib
        return f"offloads {predicted.host_memory_gib:,.0f} GiB to a host that has {node_gib:,.0f}"
    return f"is {max(miss.over_gib, 0.1):,.1f} GiB a GPU over, with the safety margin"


class _WayFinder:
    def __init__(self, plan: Plan, nearest: Strategy, options: Options, hook: Hook | None) -> None:
        self.plan = plan.replace(strategy=None)
        self.options = Options(options.space.narrowed({"dp": "auto"}), options.per_stage_recompute, gap=ANY_PLAN_GAP)
        self.work_left_s: float = MOST_WORK_S
        self.gave_up = False  # in some search
        self.hook = hook
        self.nearest = nearest
        # Such as a model that the launcher cannot build, which no flag changes.
        self.known_objections = export_objections(plan.replace(strategy=nearest), hook)
        # Savers are tried for legality on the layout that admits the most of them.
        self.lean = nearest.replace(zero=rules_of(plan.framework).zeros[-1] if nearest.pp == 1 else nearest.zero)
        # The search has tried its own last resorts already.
        tried = [plan.job.replace(**job_settings([choice])) for choice in last_resorts(plan, hook)]
        self._fits = {(job, plan.cluster.gpus): False for job in tried}

    def fits(self, plan: Plan) -> bool:
        key = (plan.job, plan.cluster.gpus)
        if key not in self._fits:
            try:
                found = self._nearest_if_it_does(plan) or self._any_plan(plan)
            except InputError:
                found = None
            self._fits[key] = found is not None and export_objections(found, self.hook) <= self.known_objections
        return self._fits[key]

    def _any_plan(self, plan: Plan) -> Plan | None:
        """With no work left, a search still tries its leanest layouts."""
        attempt = best_plan(plan, self.options, self.hook, min(self.work_left_s, MOST_WORK_S_EACH))
        self.work_left_s -= attempt.work_s
        if attempt.gave_up:
            self.gave_up = True
        return attempt.plan

    def _nearest_if_it_does(self, plan: Plan) -> Plan | None:
        """Pricing one layout is far quicker than a search, and often proof enough."""
        if plan.cluster.gpus != self.nearest.gpus:
            return None
        tried = priced(plan.replace(strategy=self.nearest), self.hook)
        assert tried.predicted
        return tried if tried.predicted.safe and not tried.objections else None

    def flags(self, savers: Sequence[Saver]) -> str:
        job = with_savers(self.plan, savers).job
        changed = [(key, value) for key, value in job if value != getattr(self.plan.job, key)]
        return " ".join(word for key, value in changed for word in flag_words(key, value))

    def more_gpus(self) -> str:
        plan = self.plan
        counts = _larger_counts(plan)
        for count in counts:
            if self.fits(plan.replace(cluster=plan.cluster.replace(gpus=count))):
                return f"It fits with --gpus {count}."
        # Sharding needs more replicas, and each of them needs a sequence.
        for count in _doublings(plan.cluster.gpus):
            unit = count * self.lean.micro_batch
            batch = math.ceil(plan.job.global_batch / unit) * unit
            larger = plan.replace(cluster=plan.cluster.replace(gpus=count), job=plan.job.replace(global_batch=batch))
            if self.fits(larger):
                return f"It fits with --gpus {count} --global-batch {batch}."
        if not counts:
            return "Shorten the sequence, or free the pinned values."
        verdict = "A short search found no plan" if self.gave_up else "Nor does it fit"
        return (
            f"{verdict} on the {len(counts)} larger counts that were tried, up to {counts[-1]:,} GPUs: "
            "shorten the sequence, or free the pinned values."
        )

    def _usable(self, savers: Sequence[Saver]) -> bool:
        """Whether the last of these changes anything, and the framework and its export take them together."""
        before = with_savers(self.plan, savers[:-1])
        if not savers[-1].changes(before):
            return False
        after = with_savers(before, savers[-1:])
        refused_before = set(objections(scenario_of(before, self.hook), self.lean))
        refused_after = set(objections(scenario_of(after, self.hook), self.lean))
        return refused_after <= refused_before and export_objections(after, self.hook) <= self.known_objections

    def _joined(self, first: Sequence[Saver], more: Sequence[Saver]) -> list[Saver]:
        """The first savers, and as many of the others as go with them."""
        savers = list(first)
        for saver in more:
            if self._usable([*savers, saver]):
                savers.append(saver)
        return savers

    def fewest_savers(self, trade: Sequence[Saver], pool: Sequence[Saver]) -> list[Saver]:
        """The trade and the cheapest of the pool with which the job fits; empty if even all of them do not do."""
        savers = self._joined(trade, pool)
        if not savers or not self.fits(with_savers(self.plan, savers)):
            return []
        if trade and self.fits(with_savers(self.plan, trade)):
            return list(trade)
        for saver in reversed(savers[len(trade) :]):  # the dearest goes first
            fewer = [other for other in savers if other is not saver]
            if fewer and self.fits(with_savers(self.plan, fewer)):
                savers = fewer
        return savers

    def trades(self, pool: Sequence[Saver]) -> Iterator[list[Saver]]:
        """Ways to fit that change the numerics: the mildest rounding that does, or all together; then adapters."""
        singles = [[saver] for saver in (*ROUNDINGS, *ADAPTERS) if self._usable([saver])]
        roundings = [trade for trade in singles if trade[0] in ROUNDINGS]
        adapters = [trade for trade in singles if trade[0] in ADAPTERS]
        for group in (roundings, [self._joined((), ROUNDINGS[::-1])]):
            if found := next(filter(None, (self.fewest_savers(trade, pool) for trade in group if trade)), None):
                yield found
                break
        for trade in adapters:
            if found := self.fewest_savers(trade, pool):
                yield found
                if not set(found) & set(OFFLOADS):
                    break  # quantising would gain nothing


def _doublings(gpus: int) -> list[int]:
    return [gpus << times for times in range(1, MOST_DOUBLINGS + 1) if gpus << times <= MAX_GPUS]


def _larger_counts(plan: Plan) -> list[int]:
    """Twice as many, and so on. Replicas must divide the batch, so also the counts that do."""
    gpus, batch = plan.cluster.gpus, plan.job.global_batch
    counts = _doublings(gpus)
    most = max(counts, default=0)
    dividing = [count for count in divisors(batch) if gpus < count <= most]
    whole_nodes = [count for count in dividing if count % plan.cluster.gpus_per_node == 0]
    return sorted({*counts, *(whole_nodes or dividing)[:MOST_DIVISORS], *dividing[-1:]})
