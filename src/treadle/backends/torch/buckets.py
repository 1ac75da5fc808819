"""The few shapes that every step is padded to, for devices that compile or capture each shape."""

from collections.abc import Iterator
from dataclasses import dataclass

from treadle.backends.base import BatchLimits

PAGE = 16  # positions that are read from the cache together
SPAN = 128  # positions of one request that a decoding token attends to together
LEAST_TOKENS = 32
PAIRS = 1 << 24  # of a prompt's token and a position, at a time
DECODE_CONTEXT = 1 << 17  # positions of all decoding requests, at a time


def ladder(least: int, most: int) -> list[int]:
    """Doubles, and ends with `most` itself."""
    rungs = []
    while least < most:
        rungs.append(least)
        least *= 2
    return [*rungs, most]


def round_up(size: int, rungs: list[int]) -> int:
    return next((rung for rung in rungs if rung >= size), size)


def spans(positions: int) -> int:
    return -(-positions // SPAN)


@dataclass(frozen=True)
class Buckets:
    """A shape is its rows and its spans of context. The rows are a prompt's tokens, or requests."""

    limits: BatchLimits
    padded: bool

    @property
    def most_requests(self) -> int:
        return min(self.limits.max_requests, self.limits.max_tokens)

    def most_spans(self, decoding: bool) -> int:
        longest = spans(self.limits.max_model_len)
        if decoding:
            return max(min(DECODE_CONTEXT // SPAN, longest * self.most_requests), longest)
        return max(longest, 2 * spans(self.limits.max_tokens))

    def most_rows(self, decoding: bool, num_spans: int) -> int:
        if decoding:
            return self.most_requests
        context = round_up(num_spans, self._span_rungs(False)) * SPAN
        rungs = self._row_rungs(False)
        return max((rows for rows in rungs if rows * context <= PAIRS), default=rungs[0])

    def shape(self, decoding: bool, rows: int, num_spans: int) -> tuple[int, int]:
        if not self.padded:
            return rows, num_spans
        rows = round_up(rows, self._row_rungs(decoding))
        least = rows if decoding else 1
        return rows, round_up(max(num_spans, least), self._span_rungs(decoding))

    def shapes(self, decoding: bool) -> Iterator[tuple[int, int]]:
        """All that `shape` can give."""
        longest = spans(self.limits.max_model_len)
        for rows in self._row_rungs(decoding):
            reach = self.shape(decoding, rows, 1)[1], self.shape(decoding, rows, rows * longest)[1]
            for count in self._span_rungs(decoding):
                if reach[0] <= count <= reach[1] and rows <= self.most_rows(decoding, count):
                    yield rows, count

    def _row_rungs(self, decoding: bool) -> list[int]:
        return (
            ladder(1, self.most_requests)
            if decoding
            else ladder(LEAST_TOKENS, self.limits.max_tokens)
        )

    def _span_rungs(self, decoding: bool) -> list[int]:
        return ladder(2, max(self.most_spans(decoding), self.most_requests * decoding))
