"""What drafted tokens add to a step's time.

That is next to nothing while memory is the limit, and as much as any other token once arithmetic
is. It depends on the model, the machine and the load, so it is measured, by comparing each step
with the one before: a slow drift in the machine's speed or the contexts' length then cancels.
"""

import math
from collections import defaultdict
from itertools import accumulate

NOISE = 0.15  # in the log of the ratio of two steps' times
OUTLIER = 0.4  # in the same unit
LEAST_PRICE = 0.03
DRIFT = 0.001  # towards the prior, each step: an estimate that stops all drafts must not last


class _Estimate:
    def __init__(self, prior: float, deviation: float) -> None:
        self.value, self.variance = self._prior = prior, deviation**2

    def drift(self) -> None:
        self.value += DRIFT * (self._prior[0] - self.value)
        self.variance += DRIFT * (self._prior[1] - self.variance)


class _Prices:
    """Of a drafted token under one load, where a sequence's own token costs 1. Tiles and experts
    make that uneven, so each doubling of the tokens drafted adds a term to it."""

    def __init__(self, sequences: int) -> None:
        self.terms = [_Estimate(sequences / (sequences + 3), 0.2)]

    def terms_of(self, drafted: int) -> list[_Estimate]:
        while len(self.terms) < drafted.bit_length():
            self.terms.append(_Estimate(0, 0.08))
        return self.terms[: drafted.bit_length()]

    def of(self, drafted: int) -> float:
        return max(sum(term.value for term in self.terms_of(drafted)), LEAST_PRICE)


class Costs:
    def __init__(self) -> None:
        self.token_seconds = 0.0  # for each sequence, of a recent step had it drafted nothing
        self._by_load: dict[int, _Prices] = {}
        self._last = 0, 0, 0.0

    def of(self, sequences: int, drafted: int) -> float:
        """A step's time, in units of `token_seconds`."""
        return sequences + (drafted and drafted * self._prices(sequences).of(drafted))

    def least_price(self, sequences: int) -> float:
        return min(accumulate(term.value for term in self._prices(sequences).terms))

    def observe(self, sequences: int, drafted: int, seconds: float) -> None:
        before, self._last = self._last, (sequences, drafted, seconds)
        for estimate in self._prices(sequences).terms:
            estimate.drift()
        if before[0] == sequences and before[1] != drafted and min(seconds, before[2]) > 0:
            self._correct(sequences, before[1], drafted, seconds / before[2])
        self.token_seconds = seconds / self.of(sequences, drafted)

    def _correct(self, sequences: int, before: int, after: int, ratio: float) -> None:
        """A step of a Kalman filter that ignores covariances."""
        surprise = math.log(ratio * self.of(sequences, before) / self.of(sequences, after))
        surprise = min(max(surprise, -OUTLIER), OUTLIER)
        prices, slopes = self._prices(sequences), defaultdict[_Estimate, float](float)
        for sign, drafted in ((-1, before), (1, after)):
            for estimate in prices.terms_of(drafted):
                slopes[estimate] += sign * drafted / self.of(sequences, drafted)
        total = NOISE**2 + sum(estimate.variance * slope**2 for estimate, slope in slopes.items())
        for estimate, slope in slopes.items():
            gain = estimate.variance * slope / total
            estimate.value += gain * surprise
            estimate.variance *= 1 - gain * slope
        prices.terms[0].value = max(prices.terms[0].value, LEAST_PRICE)

    def _prices(self, sequences: int) -> _Prices:
        if not (prices := self._by_load.get(sequences.bit_length())):
            prices = self._by_load[sequences.bit_length()] = _Prices(sequences)
        return prices
