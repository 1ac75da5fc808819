"""Guesses how much of a prompt a replica has cached, from the prompts that it was sent."""

from collections import OrderedDict

from treadle.engine.messages import Request

RUN = 64  # tokens


def prefix_keys(request: Request) -> list[int]:
    """One for each run of the prompt. A collision costs a cache miss, and nothing else."""
    keys = [hash(request.cache_salt)]
    for end in range(RUN, len(request.prompt), RUN):
        images = (image.digest for image in request.images if image.start < end)
        keys.append(hash((keys[-1], *request.prompt[end - RUN : end], *images)))
    return keys[1:]


class SeenPrefixes:
    def __init__(self, tokens: int) -> None:
        self._most, self._keys = tokens // RUN, OrderedDict[int, None]()

    def cached_tokens(self, keys: list[int]) -> int:
        return RUN * next((n for n, key in enumerate(keys) if key not in self._keys), len(keys))

    def add(self, keys: list[int]) -> None:
        for key in reversed(keys):  # a prefix outlives its continuations
            self._keys[key] = None
            self._keys.move_to_end(key)
        while len(self._keys) > self._most:
            self._keys.popitem(last=False)
