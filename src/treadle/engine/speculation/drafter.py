"""Drafts with a network: a smaller model, or the checkpoint's multi-token-prediction layer.

It has a small KV cache of its own, and reads only the recent end of a sequence, when it is first
asked. So a prompt costs no more to read, KV blocks mean the same with and without it, and not
drafting costs nothing. Quoting from further back is the lookup's work.
"""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np

from treadle.backends.base import Backend, Batch, Chunk, Floats, Limits
from treadle.engine.forward import Forward
from treadle.engine.ranks import Ranks
from treadle.engine.sequence import Sequence
from treadle.models.decoder import Decoder
from treadle.models.predictor import Predictor

SEATS = 16  # sequences at a time
WINDOW = 512  # tokens in a seat. When it is full, the reading starts again
FIRST_READ = 256  # tokens
MOST_ROWS = 512  # in a pass


@dataclass(eq=False)
class Reading:
    """How much of a sequence the drafter knows."""

    sequence: Sequence
    states: deque[Floats] = field(default_factory=lambda: deque(maxlen=FIRST_READ))
    first: int = 0  # the position that its seat starts at
    end: int = 0


class Drafter:
    """`backend` is for it alone. A Predictor reads each token with the hidden state that it was
    drawn from, so it starts at the answer."""

    def __init__(
        self, backend: Backend, network: Decoder | Predictor, vocab_size: int, ranks: Ranks
    ) -> None:
        backend.allocate_cache(network.cache_shape, SEATS, WINDOW)
        self.takes_states = isinstance(network, Predictor)
        limits = Limits(MOST_ROWS, SEATS, WINDOW, network.hidden_size, vocab_size)
        backend.prepare(replace(limits, takes_states=self.takes_states), [network.rope])
        self.forward = Forward(backend, network, ranks)
        self.pass_seconds = 0.0  # without catching up
        self._vocab_size = vocab_size
        self._seats: list[Reading | None] = [None] * SEATS

    def release(self, reading: Reading) -> None:
        self._seats = [None if own is reading else own for own in self._seats]

    def draft(self, readings: list[Reading], count: int) -> dict[int, list[int]]:
        """By request id, for at most SEATS. Those with too much to catch up on wait a step."""
        batch, seated = Batch([], [], [], []), dict[int, Reading]()
        for reading in readings:
            seat, tokens = self._seat(reading, readings, count), reading.sequence.tokens
            if len(batch.tokens) + (unread := len(tokens) - reading.end) <= MOST_ROWS:
                states = list(reading.states)[-unread:]
                self._add(batch, seat, reading.end - reading.first, tokens[-unread:], states)
                seated[seat], reading.end = reading, len(tokens)

        drafts: dict[int, list[int]] = {own.sequence.request.id: [] for own in seated.values()}
        for ahead in range(count):
            drawn, states = self._pass(batch, [own.sequence for own in seated.values()], ahead)
            batch = Batch([], [], [], [])
            for index, (seat, own) in enumerate(seated.items()):
                drafts[own.sequence.request.id].append(drawn[index])
                position = own.end - own.first + ahead
                self._add(batch, seat, position, [drawn[index]], states[index : index + 1])
        return drafts

    def _seat(self, reading: Reading, staying: list[Reading], count: int) -> int:
        length = len(reading.sequence.tokens)
        known = len(reading.states) if self.takes_states else min(length, FIRST_READ)
        seat = next((i for i, own in enumerate(self._seats) if own is reading), None)
        if seat is None or length - reading.end > known or length + count - reading.first > WINDOW:
            reading.first = reading.end = length - known
        if seat is None:
            seat = next(i for i, own in enumerate(self._seats) if own not in staying)
            self._seats[seat] = reading
        return seat

    def _add(
        self, batch: Batch, seat: int, start: int, tokens: list[int], states: Iterable[Floats]
    ) -> None:
        batch.tokens.extend(token % self._vocab_size for token in tokens)  # padding may differ
        batch.rope_positions.extend(range(start, start + len(tokens)))
        batch.chunks.append(Chunk(start, len(tokens), [seat]))
        batch.selected.append(len(batch.tokens) - 1)
        batch.states.extend(states)

    def _pass(
        self, batch: Batch, sequences: list[Sequence], ahead: int
    ) -> tuple[list[int], list[Floats]]:
        """Draws with the model's own random numbers, so that the two tend to agree."""
        began, forward = time.perf_counter(), self.forward
        draws = [sequence.draw(ahead) for sequence in sequences]
        for draw in draws:  # a smaller model may lack the padding that a request names
            draw.bias = {id: bias for id, bias in draw.bias.items() if id < self._vocab_size}
            draw.repeated = [id for id in draw.repeated if id < self._vocab_size]
        with forward.ranks.in_step():
            [logits] = forward.logits(batch)
            drawn = forward.backend.sample(logits, draws, self._vocab_size)
        states = list(np.array(forward.states)) if self.takes_states else []
        if len(batch.tokens) <= 2 * len(sequences):
            self.pass_seconds += (time.perf_counter() - began - self.pass_seconds) / 4
        return drawn, states
