"""Estimates how much time draft tokens add to a step.

That is next to nothing while memory is the limit, and as much as any other token once arithmetic
is. It depends on the model, the machine and the load, so it is measured, by comparing each step
with the one before: a slow drift in the machine's speed or the contexts' length then cancels.

A cost is in units of one sequence's share of a step that has no drafts.
"""

import math
from collections import defaultdict
from itertools import accumulate

NOISE = 0.15  # the standard deviation of the log of the ratio of two steps' times
MAX_RESIDUAL = 0.4  # in the same unit. A larger one is an outlier, and is clipped
MIN_TOKEN_COST = 0.03
DRIFT = 0.001  # towards the prior, each step: an estimate that stops all drafts must not last


class _Estimate:
    """Holds the mean and variance of one unknown."""

    def __init__(self, prior: float, deviation: float) -> None:
        self.value, self.variance = self._prior = prior, deviation**2

    def relax_to_prior(self) -> None:
        """Move the mean and the variance a little towards their starting values."""
        self.value += DRIFT * (self._prior[0] - self.value)
        self.variance += DRIFT * (self._prior[1] - self.variance)


class _TokenCost:
    """Estimates the cost of one draft token, at one batch size.

    Tiles and experts make that uneven, so each doubling of the tokens drafted adds a term to it.
    """

    def __init__(self, num_seqs: int) -> None:
        self.terms = [_Estimate(num_seqs / (num_seqs + 3), 0.2)]

    def terms_for(self, num_drafted: int) -> list[_Estimate]:
        """Return the terms that apply to a step with this many draft tokens, adding any new."""
        while len(self.terms) < num_drafted.bit_length():
            self.terms.append(_Estimate(0, 0.08))
        return self.terms[: num_drafted.bit_length()]

    def mean_cost(self, num_drafted: int) -> float:
        """Return the cost of each draft token, in a step that has this many."""
        return max(sum(term.value for term in self.terms_for(num_drafted)), MIN_TOKEN_COST)


class DraftCostModel:
    """Predicts a decoding step's cost from its numbers of sequences and of draft tokens."""

    def __init__(self) -> None:
        self.unit_seconds = 0.0  # what a cost of 1 took in the latest step
        self._token_costs: dict[int, _TokenCost] = {}  # by the bit length of the batch size
        self._last_step = 0, 0, 0.0  # sequences, draft tokens, seconds

    def step_cost(self, num_seqs: int, num_drafted: int) -> float:
        """Return the predicted time of a step, in units of `unit_seconds`."""
        if not num_drafted:
            return num_seqs
        return num_seqs + num_drafted * self._token_cost(num_seqs).mean_cost(num_drafted)

    def min_token_cost(self, num_seqs: int) -> float:
        """Return the lowest cost of a draft token at this batch size, over all draft lengths."""
        return min(accumulate(term.value for term in self._token_cost(num_seqs).terms))

    def observe(self, num_seqs: int, num_drafted: int, seconds: float) -> None:
        """Learn from the measured time of a decoding step."""
        last_num_seqs, last_num_drafted, last_seconds = self._last_step
        self._last_step = num_seqs, num_drafted, seconds
        for term in self._token_cost(num_seqs).terms:
            term.relax_to_prior()
        differs_in_drafts_alone = last_num_seqs == num_seqs and last_num_drafted != num_drafted
        if differs_in_drafts_alone and min(seconds, last_seconds) > 0:
            self._kalman_update(num_seqs, last_num_drafted, num_drafted, seconds / last_seconds)
        self.unit_seconds = seconds / self.step_cost(num_seqs, num_drafted)

    def _kalman_update(
        self, num_seqs: int, drafted_before: int, drafted_after: int, time_ratio: float
    ) -> None:
        """Correct the cost terms by the ratio of two steps' times, ignoring covariances."""
        cost_before = self.step_cost(num_seqs, drafted_before)
        cost_after = self.step_cost(num_seqs, drafted_after)
        residual = math.log(time_ratio * cost_before / cost_after)
        residual = min(max(residual, -MAX_RESIDUAL), MAX_RESIDUAL)
        token_cost, slopes = self._token_cost(num_seqs), defaultdict[_Estimate, float](float)
        for term in token_cost.terms_for(drafted_before):
            slopes[term] -= drafted_before / cost_before
        for term in token_cost.terms_for(drafted_after):
            slopes[term] += drafted_after / cost_after
        variance = NOISE**2 + sum(term.variance * slope**2 for term, slope in slopes.items())
        for term, slope in slopes.items():
            gain = term.variance * slope / variance
            term.value += gain * residual
            term.variance *= 1 - gain * slope
        token_cost.terms[0].value = max(token_cost.terms[0].value, MIN_TOKEN_COST)

    def _token_cost(self, num_seqs: int) -> _TokenCost:
        """Return the estimate for this batch size, which those up to twice it may share."""
        if not (token_cost := self._token_costs.get(num_seqs.bit_length())):
            token_cost = self._token_costs[num_seqs.bit_length()] = _TokenCost(num_seqs)
        return token_cost
