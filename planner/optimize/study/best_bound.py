"""The usual order in which layouts are tried: branch and bound."""

import math
from collections.abc import Callable
from typing import NamedTuple

from planner.optimize.bounds.frontier import Frontier
from planner.optimize.objective import Objective
from planner.optimize.study.findings import Findings
from searchspaces.layout import Layout
from simulator.schedules import SCHEDULES

# A trial need only show that its layout is this many times slower than its bound. Then the layout queues again.
PATIENCE = 1.02
# After this many expansions, and each time that they have doubled, some layouts are tried out of turn.
FIRST_LOOK_AHEAD = 100
LOOK_AHEAD_GROWTH = 2
EXPANSIONS_AT_ONCE = 20  # between looks at the limits
SIMPLE_FAMILIES = 4  # that each look ahead opens
WORTH_A_LOOK = 0.95  # of the best time so far
DECENT = 1.75  # times the lowest bound; a time limit would settle for any plan, so a poorer one is not made


class Proposal(NamedTuple):
    layout: Layout
    bound_s: float
    failures: int = 0  # earlier trials of it that spent their budget; the next gets a larger one
    out_of_turn: bool = False

    @property
    def sufficient_bound_s(self) -> float:
        """Its trial may end once it has proven this."""
        return math.inf if self.out_of_turn else PATIENCE * self.bound_s

    @property
    def due_s(self) -> float:
        """A layout that was put off returns when the frontier's bound has reached this."""
        return self.bound_s * PATIENCE**self.failures


class BestBound:
    """Proposes the layout with the lowest lower bound.

    The frontier holds every layout that is still open, by itself or within a family, each under a bound. A trial either
    finds the layout's best split or raises its bound, and the layout goes back under the new bound. The proposals
    run out when the lowest bound reaches the cut-off, and that is the proof of the gap: whatever is left cannot beat
    the best plan by more.

    A hard layout is put off, and still counts in the bound. An easy one that comes up meanwhile often lowers the
    cut-off so far that the hard one needs no proof. A layout that another process is trying is put off to the very end,
    but not dropped: a journal has no heartbeat, so that process may have been killed.

    A large space takes long to yield its first layout in turn. So that a search that is stopped has a decent plan, the
    best layouts met so far are tried out of turn now and then, those without a pipeline first.
    """

    def __init__(
        self,
        objective: Objective,
        frontier: Frontier,
        findings: Findings,
        should_stop: Callable[[], bool],
        most_failures: int,
    ) -> None:
        self._objective = objective
        self._frontier = frontier
        self._findings = findings
        self._should_stop = should_stop
        self._most_failures = most_failures
        self._put_off: list[Proposal] = []
        self._left_to_others: list[Proposal] = []
        self._waits_for_others = True
        self._ahead: list[Proposal] = []
        self._next_look_ahead = FIRST_LOOK_AHEAD
        self._open: Proposal | None = None  # under trial, and in none of the queues

    @property
    def proposal(self) -> Proposal:
        assert self._open
        return self._open

    @property
    def bound_s(self) -> float:
        """No layout is faster, among those that might beat the best plan."""
        outside = [*self._put_off, *self._left_to_others]
        if self._open and not self._open.out_of_turn:
            outside.append(self._open)
        return min([self._frontier.first_bound_s, *(proposal.bound_s for proposal in outside)])

    def propose(self, catch_up: Callable[[], set[Layout]] = set) -> Layout | None:
        """`catch_up` adds other processes' trials to the findings, and returns the layouts that they are trying."""
        while self._open is None:
            if self._should_stop():  # a proposal can take long to find
                return None
            if self._ahead:
                self._open = self._ahead.pop(0)
                continue
            moved_on = self._take_first_leaf(catch_up) or self._look_ahead() or self._take_put_off()
            if not (moved_on or self._stop_waiting()):
                return None
        return self._open.layout

    def _retries(self) -> list[Proposal]:
        cutoff_s = self._findings.cutoff_s
        return [some for some in self._put_off if some.bound_s < cutoff_s and some.failures <= self._most_failures]

    def _take_first_leaf(self, catch_up: Callable[[], set[Layout]]) -> bool:
        frontier = self._frontier
        findings = self._findings
        limit_s = min([findings.cutoff_s, *(retry.due_s for retry in self._retries())])
        expansions = min(EXPANSIONS_AT_ONCE, self._next_look_ahead - frontier.expanded)
        layout = frontier.peek(limit_s, expansions=expansions)
        if layout is None:
            return expansions > 0 and frontier.first_bound_s < limit_s
        running = catch_up()
        known_bound_s = findings.by_layout[layout].bound_s if layout in findings.by_layout else 0
        # With few micro-batches, a schedule that splits its backward has a bubble that only a replay shows.
        if layout.recompute_modules or SCHEDULES[layout.schedule].splits_backward:
            known_bound_s = max(known_bound_s, self._objective.roomy_bound_s(layout, findings.cutoff_s))
        if known_bound_s > frontier.first_bound_s:
            frontier.requeue(known_bound_s)
            return True
        proposal = Proposal(layout, frontier.first_bound_s)
        if layout in running and self._waits_for_others:
            self._left_to_others.append(proposal)
        else:
            self._open = proposal
        frontier.pop()  # last, so that an interrupt never loses its bound
        return True

    def _look_ahead(self) -> bool:
        frontier = self._frontier
        if frontier.expanded < self._next_look_ahead:
            return False
        self._next_look_ahead = LOOK_AHEAD_GROWTH * frontier.expanded
        worthwhile_s = min(WORTH_A_LOOK * self._findings.best_s, DECENT * frontier.first_bound_s)
        for leaves in (frontier.simple_leaves(SIMPLE_FAMILIES), frontier.leaves()):
            for bound_s, layout in leaves:
                if bound_s >= worthwhile_s:
                    break
                if layout not in self._findings.by_layout and self._objective.split_rules(layout):
                    if all(layout != other.layout for other in self._ahead):
                        self._ahead.append(Proposal(layout, bound_s, out_of_turn=True))
                    break
        return True

    def _take_put_off(self) -> bool:
        if not (retries := self._retries()):
            return False
        self._open = min(retries, key=lambda retry: retry.due_s)
        self._put_off.remove(self._open)
        return True

    def _stop_waiting(self) -> bool:
        if not self._left_to_others:
            return False
        self._waits_for_others = False
        for proposal in self._left_to_others:
            self._frontier.put_back(proposal.bound_s, proposal.layout)
        self._left_to_others = []
        return True

    def report(self, proven_s: float) -> None:
        """The bound that the proposal's trial has proven."""
        proposal = self.proposal
        bound_s = max(proposal.bound_s, proven_s)
        if proposal.out_of_turn:
            pass  # it is still in the frontier
        elif bound_s >= min(proposal.sufficient_bound_s, self._findings.cutoff_s):
            self._frontier.put_back(bound_s, proposal.layout)
        else:
            self._put_off.append(Proposal(proposal.layout, bound_s, proposal.failures + 1))
        self._open = None
