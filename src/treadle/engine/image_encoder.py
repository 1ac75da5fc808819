"""Encodes prompts' images a piece at a time, so that other requests go on meanwhile."""

import math
from collections.abc import Generator, Iterator
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from treadle.backends.base import Array, Backend, Floats, Patches
from treadle.engine.images import Image, images_in_range
from treadle.engine.sequence import Sequence
from treadle.layers.decoder import Decoder

MAX_CACHED_IMAGES = 4
PIECE_PATCHES = 256  # enough rows to keep a matrix product at full speed

_Key = tuple[str, bytes]  # a request's cache_salt, and an image's digest
# It yields the multiplications of each piece that it has computed, and returns the result.
_Work = Generator[int, None, Floats]


class _Encoding:
    """Holds one image's embeddings, or the work that is left to get them."""

    embeddings: Array = None
    pieces: Iterator[int] | None = None


class ImageEncoder:
    """Runs a model's vision tower within each step's budget, and caches the latest few images.

    A piece is some windows going through the blocks between two full attentions, or one head of
    such an attention. A backend whose results would depend on that cut takes an image whole.
    """

    def __init__(self, backend: Backend, model: Decoder) -> None:
        assert model.vision
        self._tower = tower = model.vision
        self._token_cost = len(model.layers) * _layer_cost(model.hidden_size)
        self._encodings = WeakValueDictionary[_Key, _Encoding]()
        self._recent: dict[_Key, _Encoding] = {}  # finished ones, least recently used first
        self._in_use = WeakKeyDictionary[Sequence, dict[Image, _Encoding]]()
        self._is_cut = backend.batch_invariant
        if self._is_cut:
            self._stages = [backend.compile_encoder(s, s.input_size) for s in tower.stages]
            self._attend = backend.compile_encoder(tower.attend_one_head, 3 * tower.head_dim)
        else:
            self._whole = backend.compile_encoder(tower, tower.input_size)

    def prepare(self, sequence: Sequence, start: int, end: int) -> tuple[int, int]:
        """Spend part of a chunk's budget on encoding its images, at most one piece too much.

        Return where the chunk must end now, and how many tokens' worth of work was done.
        """
        in_use = {i: e for i, e in self._in_use.get(sequence, {}).items() if i.end > start}
        self._in_use[sequence] = in_use
        cost, limit = 0, end
        for image in images_in_range(sequence.request.images, start, end):
            key, position = (sequence.request.cache_salt, image.digest), max(image.start, start)
            encoding = in_use[image] = self._encodings.setdefault(key, _Encoding())
            while encoding.embeddings is None and cost < (end - position) * self._token_cost:
                cost += self._advance(encoding, image)
            if encoding.embeddings is None:
                limit = position
                break
            self._recent[key] = self._recent.pop(key, encoding)
            if len(self._recent) > MAX_CACHED_IMAGES:
                del self._recent[next(iter(self._recent))]
        num_tokens = math.ceil(cost / self._token_cost)
        return max(min(limit, end - num_tokens), start), num_tokens

    def embeddings(self, sequence: Sequence, image: Image) -> Array:
        """Return an embedding for each token of an image in the chunk that was just prepared."""
        return self._in_use[sequence][image].embeddings

    def _advance(self, encoding: _Encoding, image: Image) -> int:
        """Compute an image's next piece, and return its cost. If that raises, it starts afresh."""
        pieces, encoding.pieces = encoding.pieces or self._encode(image), None
        try:
            cost = next(pieces)
        except StopIteration as finished:
            encoding.embeddings = finished.value
            return 0
        encoding.pieces = pieces
        return cost

    def _encode(self, image: Image) -> _Work:
        """Compute an embedding for each of an image's tokens."""
        tower = self._tower
        patches, token_order = tower.patchify(image.normalised())
        if not self._is_cut:
            embeddings: Floats = self._whole(patches)[token_order]
            yield len(patches.pixels) * len(tower.blocks) * _layer_cost(tower.hidden_size)
            return embeddings
        deepstack_states, width = [], 4 * tower.hidden_size
        for index in range(len(self._stages) - 1):
            outputs = yield from self._run_stage(index, patches)
            if outputs.shape[1] > width:
                deepstack_states.append(outputs[:, width:].copy())
            patches = patches._replace(pixels=(yield from self._attend_fully(outputs[:, :width])))
        if deepstack_states:
            patches = patches._replace(pixels=np.hstack([patches.pixels, *deepstack_states]))
        return (yield from self._run_stage(-1, patches))[token_order]

    def _run_stage(self, index: int, patches: Patches) -> _Work:
        """Run one of the tower's stages on an image's rows, a few windows at a time."""
        rows, positions, window_sizes = patches
        row_cost = self._tower.stages[index].num_blocks * _layer_cost(self._tower.hidden_size)
        num_windows, outputs, end = max(PIECE_PATCHES // max(window_sizes), 1), [], 0
        for first in range(0, len(window_sizes), num_windows):
            sizes = window_sizes[first : first + num_windows]
            start, end = end, end + sum(sizes)
            piece = Patches(rows[start:end], positions[2 * start : 2 * end], sizes)
            outputs.append(self._stages[index](piece).copy())
            yield (end - start) * row_cost
        return np.concatenate(outputs)

    def _attend_fully(self, projected: Floats) -> _Work:
        """Attend over a whole image, one head at a time, and return the next stage's input."""
        num_rows, head_dim = len(projected), self._tower.head_dim
        by_head = projected.reshape(num_rows, 4, -1, head_dim)  # states, queries, keys and values
        for head in range(by_head.shape[2]):
            qkv = by_head[:, 1:, head].reshape(num_rows, -1)
            by_head[:, 1, head] = self._attend(Patches(np.ascontiguousarray(qkv), [], []))
            yield 2 * num_rows**2 * head_dim
        return np.ascontiguousarray(by_head[:, :2]).reshape(num_rows, -1)


def _layer_cost(hidden_size: int) -> int:
    """Estimate the multiplications for one row in a transformer layer. The clock does the rest."""
    return 12 * hidden_size**2
