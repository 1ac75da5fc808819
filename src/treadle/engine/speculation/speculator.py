"""Chooses each step's drafts, for the most tokens a second that can be expected."""

import time
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from treadle.engine.runner import Result
from treadle.engine.scheduler import Work
from treadle.engine.sequence import Sequence
from treadle.engine.speculation.costs import Costs
from treadle.engine.speculation.drafter import SEATS, Drafter, Reading
from treadle.engine.speculation.lookup import Chance, Lookup

MARGIN = 1.02  # a draft must promise this much more speed
DRAFTER_MARGIN = 1.12  # and a drafter this much, since it must also catch up
DRAFTER_CHANCE = 0.7  # until a sequence has shown its own
# A drafter that has lost this many steps' time, net, rests until that is a small share of all time.
OVERDRAFT, LOSS_SHARE = 8, 0.01


@dataclass(slots=True)
class _Guesses:
    """For one sequence."""

    lookup: Lookup
    reading: Reading
    drafter_chance: Chance
    by_drafter: bool = False  # in this step


class _Outlook(NamedTuple):
    """Of a step."""

    speed: float  # 1 without drafts
    chances: list[list[float]]  # of each sequence's drafted tokens


class Speculator:
    """It decides only how soon tokens come. The runner draws each as it would have anyway."""

    def __init__(self, most_tokens: int, drafter: Drafter | None = None) -> None:
        self.drafter = drafter
        self.counts = Counter(drafts=0, draft_tokens=0, accepted_tokens=0)
        self._most, self._costs = most_tokens, Costs()
        self._guesses: dict[int, _Guesses] = {}
        self._debt, self._resting = 0.0, False  # the drafter's, in steps
        self._drafting_seconds = 0.0

    def forget(self, request_id: int) -> None:
        if (own := self._guesses.pop(request_id, None)) and self.drafter:
            self.drafter.release(own.reading)

    def draft(self, plan: list[Work], room: int) -> list[list[int]]:
        """For each work; `room` tokens in all. A step with a prompt in it has no time to spare."""
        self._drafting_seconds = 0.0
        guesses = [
            own
            for sequence, *_ in plan
            if sequence.is_streaming and (own := self._guesses.get(sequence.request.id))
        ]
        if not guesses or len(guesses) < len(plan):
            return [[] for _ in plan]
        mosts = [min(self._most, work.sequence.num_left - 1) for work in plan]
        least = self._costs.least_price(len(plan))
        offers = [own.lookup.chances(most, least) for own, most in zip(guesses, mosts, strict=True)]
        outlook = self._choose(offers, room)
        drafts = [
            own.lookup.draft(len(chances))
            for own, chances in zip(guesses, outlook.chances, strict=True)
        ]
        if self.drafter and not self._resting and self._costs.token_seconds:
            for index, draft in self._ask(self.drafter, guesses, mosts, outlook, room).items():
                drafts[index], guesses[index].by_drafter = draft, True
            for draft in drafts:  # those that it passed over have kept their lookups
                del draft[room:]
                room -= len(draft)
        return drafts

    def observe(self, plan: list[Work], results: list[Result], seconds: float) -> None:
        """`seconds` are the runner's."""
        drafted = sum(len(work.draft) for work in plan)
        if timed := bool(plan) and all(work.end - work.start == 1 for work in plan):
            self._costs.observe(len(plan), drafted, seconds)
        won = tried = 0  # by the drafter
        for (sequence, _, _, draft), result in zip(plan, results, strict=True):
            if not result.tokens or (sequence.finish_reason and not draft):
                continue
            own, accepted = self._follow(sequence, result), len(result.tokens) - 1
            if draft:
                self.counts.update(drafts=1, draft_tokens=len(draft), accepted_tokens=accepted)
            if own.by_drafter:
                won, tried, own.by_drafter = won + accepted, tried + len(draft), False
                for index in range(min(accepted + 1, len(draft))):
                    own.drafter_chance.count(index < accepted)
            elif self.drafter:
                own.drafter_chance.fade()
        if self.drafter and timed and self._costs.token_seconds:
            self._settle(self.drafter, len(plan), drafted, tried, won)

    def _follow(self, sequence: Sequence, result: Result) -> _Guesses:
        if own := self._guesses.get(sequence.request.id):
            own.lookup.extend(result.tokens)
        else:
            own = _Guesses(Lookup(sequence.tokens), Reading(sequence), Chance(DRAFTER_CHANCE))
            self._guesses[sequence.request.id] = own
        own.reading.states.extend(result.states)
        return own

    def _choose(self, offers: list[list[float]], room: int) -> _Outlook:
        """Takes the likeliest of the tokens on offer, as many as is best."""
        count = len(offers)
        ranked = sorted((-chance, index) for index, own in enumerate(offers) for chance in own)
        best, taken, expected = MARGIN, 0, float(count)
        for drafted, (negated, _) in enumerate(ranked[:room], 1):
            expected -= negated
            if (speed := expected / self._costs.of(count, drafted)) > best:
                best, taken = speed, drafted
        chances: list[list[float]] = [[] for _ in offers]
        for negated, index in ranked[:taken]:
            chances[index].append(-negated)
        return _Outlook(best, chances)

    def _ask(
        self,
        drafter: Drafter,
        guesses: list[_Guesses],
        mosts: list[int],
        lookups: _Outlook,
        room: int,
    ) -> dict[int, list[int]]:
        """The drafter's tokens in place of the less likely lookups, if that promises more."""
        chances, count = list(lookups.chances), len(guesses)
        asked = {
            index: own.drafter_chance.value
            for index, own in enumerate(guesses)
            if mosts[index] and own.drafter_chance.value > max(chances[index], default=0)
        }
        asked = dict(list(asked.items())[:SEATS])
        best, depth, pass_cost = lookups.speed, 0, drafter.pass_seconds / self._costs.token_seconds
        for deeper in range(1, max((mosts[index] for index in asked), default=0) + 1):
            for index, chance in asked.items():
                chances[index] = [chance**n for n in range(1, min(deeper, mosts[index]) + 1)]
            drafted, expected = sum(map(len, chances)), count + sum(map(sum, chances))
            speed = expected / (self._costs.of(count, drafted) + deeper * pass_cost)
            if drafted > room or speed <= best:
                break
            best, depth = speed, deeper
        if best < lookups.speed * DRAFTER_MARGIN:
            return {}
        began = time.perf_counter()
        drafts = drafter.draft([guesses[index].reading for index in asked], depth)
        self._drafting_seconds = time.perf_counter() - began
        ids = {guesses[index].reading.sequence.request.id: index for index in asked}
        return {ids[id]: draft[: mosts[ids[id]]] for id, draft in drafts.items()}

    def _settle(self, drafter: Drafter, count: int, drafted: int, tried: int, won: int) -> None:
        """Keeps the drafter's account, which also has what the outlook lacks: its catching up."""
        costs = self._costs
        spent = self._drafting_seconds / costs.token_seconds
        spent += costs.of(count, drafted) - costs.of(count, drafted - tried)
        self._debt = max(self._debt + (spent - won) / count - LOSS_SHARE, 0)
        self._resting = self._debt > (0 if self._resting else OVERDRAFT)
        if not tried:
            drafter.pass_seconds *= 0.995  # one slow pass must not stop it for good
