"""Keeps prompts' logprobs, so that a request for them can skip a prefix too."""

from collections import OrderedDict

from treadle.backends.base import Score

MOST_ENTRIES = 1 << 18  # tokens and their listed rivals: about 50 MB


class ScoreCache:
    """By the key of a block, the scores of its tokens. They depend on nothing after it."""

    def __init__(self) -> None:
        self._blocks = OrderedDict[bytes, list[Score]]()  # least recently used first
        self._entries = 0

    def get(self, key: bytes, num_best: int) -> list[Score] | None:
        scores = self._blocks.get(key)
        if scores is None or len(scores[0].best) < num_best:
            return None
        self._blocks.move_to_end(key)
        return [score._replace(best=score.best[:num_best]) for score in scores]

    def put(self, key: bytes, scores: list[Score]) -> None:
        if (known := self._blocks.get(key)) and len(known[0].best) >= len(scores[0].best):
            return
        self._entries += _size(scores) - _size(known or [])
        self._blocks[key] = scores
        while self._entries > MOST_ENTRIES:
            self._entries -= _size(self._blocks.popitem(last=False)[1])


def _size(scores: list[Score]) -> int:
    return sum(1 + len(score.best) for score in scores)
