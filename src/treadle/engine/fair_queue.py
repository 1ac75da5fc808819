"""Shares an engine's running slots among API calls, however many choices each has."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from treadle.engine.messages import Request
from treadle.engine.sequence import Sequence

CALLS_PER_PROMOTION = 8  # of those that end while one of a worse priority is in the engine


@dataclass(eq=False)
class SequenceGroup:
    """Holds the unfinished choices of one API call. Both dicts are by request id, oldest first."""

    priority: int  # its requests' own, until it is promoted
    arrival: int
    turn: int  # the group with the lowest has gone longest without being served
    admitted: dict[int, Sequence] = field(default_factory=dict)  # each of these has a slot
    queued: OrderedDict[int, Sequence] = field(default_factory=OrderedDict)

    def rank(self) -> tuple[int, int, int]:
        """Return a key by which the group that should get the next slot sorts first."""
        return self.priority, len(self.admitted), self.turn


class FairQueue:
    """Gives each slot to the group of the best priority that has the fewest.

    When none is free, a group takes one from another that has at least two more, and no better
    priority. So shares even out and then stay, and no group loses its last slot. Now and then
    a group is promoted to the priority of those that keep passing it, so that none starves.
    """

    def __init__(self, num_slots: int) -> None:
        self.num_admitted = 0
        self.admitted_groups: dict[int, SequenceGroup] = {}  # those with a slot, by arrival
        self._num_slots = num_slots
        self._groups: dict[tuple[int, int, bool], SequenceGroup] = {}
        self._queued_groups: list[SequenceGroup] = []  # those that want a slot, by rank
        self._clock = itertools.count()
        self._num_passing_calls = 0  # since the last promotion

    def group_of(self, sequence: Sequence) -> SequenceGroup:
        return self._groups[_group_key(sequence.request)]

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence behind the others of its group."""
        request = sequence.request
        if (key := _group_key(request)) not in self._groups:
            now = next(self._clock)
            self._groups[key] = SequenceGroup(request.priority, arrival=now, turn=now)
        with self._updating(self._groups[key]) as group:
            group.queued[request.id] = sequence

    def remove(self, sequence: Sequence) -> None:
        """Drop a sequence. If it has a slot, that is freed and its group's turn ends."""
        with self._updating(self.group_of(sequence)) as group:
            if not group.queued.pop(sequence.request.id, None):
                del group.admitted[sequence.request.id]
                group.turn = next(self._clock)
        if not (group.admitted or group.queued):
            del self._groups[_group_key(sequence.request)]
            self._promote_behind(group)

    def end_turn(self, sequence: Sequence) -> None:
        """Put a sequence's group behind the others, now that it has been served."""
        with self._updating(self.group_of(sequence)) as group:
            group.turn = next(self._clock)

    def admit(self) -> list[Sequence]:
        """Give slots to as many queued sequences as may have one. Return those that lost theirs."""
        displaced = []
        while self._queued_groups:
            claimant = self._queued_groups[0]
            if self.num_admitted >= self._num_slots:
                if not (victim := next(self.victims(lambda _: True, claimant), None)):
                    break
                with self._updating(self.group_of(victim)) as group:
                    group.queued[victim.request.id] = group.admitted.pop(victim.request.id)
                    group.queued.move_to_end(victim.request.id, last=False)
                displaced.append(victim)
            with self._updating(claimant):
                request_id, sequence = claimant.queued.popitem(last=False)
                claimant.admitted[request_id] = sequence
        return displaced

    def victims(
        self, is_holder: Callable[[Sequence], bool], claimant: SequenceGroup | None = None
    ) -> Iterator[Sequence]:
        """Yield the admitted sequences that hold something scarce, in the order to take it back.

        That is the worst priority first, then the group with the most holders, then the newest.
        Given a `claimant`, it yields only those that must make way for that group.
        """
        holders = {
            group: list(filter(is_holder, group.admitted.values()))
            for group in self.admitted_groups.values()
            if not claimant or (group.priority >= claimant.priority and len(group.admitted) > 1)
        }
        num_spared = sum(map(is_holder, claimant.admitted.values())) + 1 if claimant else 0
        while groups := [group for group in holders if len(holders[group]) > num_spared]:
            yield holders[max(groups, key=lambda g: (g.priority, len(holders[g]), g.arrival))].pop()

    def _promote_behind(self, ended: SequenceGroup) -> None:
        """After every few groups, give their priority to the worse one that has waited longest."""
        candidates = *self.admitted_groups.values(), *self._queued_groups[-1:]
        if any(group.priority > ended.priority for group in candidates):
            self._num_passing_calls += 1
        if self._num_passing_calls == CALLS_PER_PROMOTION:
            self._num_passing_calls = 0
            worse = (group for group in self._groups.values() if group.priority > ended.priority)
            with self._updating(min(worse, key=lambda group: group.turn)) as group:
                group.priority = ended.priority

    @contextmanager
    def _updating(self, group: SequenceGroup) -> Iterator[SequenceGroup]:
        """Take a group out of the indexes while it is changed, and then put it in its new place."""
        queue, rank = self._queued_groups, SequenceGroup.rank
        if group.queued:
            del queue[bisect.bisect_left(queue, group.rank(), key=rank)]
        self.admitted_groups.pop(group.arrival, None)
        self.num_admitted -= len(group.admitted)
        yield group
        self.num_admitted += len(group.admitted)
        if group.admitted:
            self.admitted_groups[group.arrival] = group
        if group.queued:
            bisect.insort(queue, group, key=rank)


def _group_key(request: Request) -> tuple[int, int, bool]:
    """Return a key that is equal for the requests of one group, which all have one priority."""
    if request.group_id is None:
        return request.priority, request.id, False
    return request.priority, request.group_id, True
