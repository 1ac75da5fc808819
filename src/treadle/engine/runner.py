"""Runs the model on a step's work, and samples."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from treadle.backends.base import HEAD_ROWS, Array, Backend, Batch, Blocks, Chunk, Floats, Score
from treadle.engine.forward import Forward
from treadle.engine.images import Image, overlapping, rope_positions
from treadle.engine.ranks import Ranks
from treadle.engine.scheduler import Work
from treadle.engine.sequence import Sequence
from treadle.models.decoder import Decoder

KEPT_IMAGES = 4


@dataclass(slots=True)
class Result:
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)
    states: list[Floats] = field(default_factory=list)  # that `tokens` were drawn from, if kept


class _Row(NamedTuple):
    """A token whose logits are needed."""

    sequence: Sequence
    position: int
    token: int
    result: Result

    @property
    def is_due(self) -> bool:
        """Whether a token is to be drawn from it. After a wrong draft, no row is."""
        tokens = self.sequence.tokens
        is_last = self.position + 1 == len(tokens) and self.token == tokens[-1]
        return is_last and not self.sequence.finish_reason


class Runner(Forward):
    """Tokens from `vocab_size` on are padding that the tokenizer lacks, and are never drawn."""

    def __init__(
        self, backend: Backend, model: Decoder, vocab_size: int, ranks: Ranks | None = None
    ) -> None:
        super().__init__(backend, model, ranks or Ranks())
        self.keeps_states = False
        self._vocab_size = vocab_size
        self._model = model
        self._images: dict[tuple[str, bytes], Array] = {}
        if model.vision and not self.ranks.rank:
            self._encoder = backend.compile_encoder(model.vision, model.vision.embedding.inputs)

    def run(self, plan: list[Work]) -> list[Result]:
        """Appends the tokens that it draws to their sequences."""
        batch = Batch([], [], [], [])
        results = [Result() for _ in plan]
        rows: list[_Row] = []
        for (sequence, start, end, draft), result in zip(plan, results, strict=True):
            tokens, stop = [*sequence.tokens[start:end], *draft], end + len(draft)
            last = stop if sequence.request.max_tokens else min(end, len(sequence.tokens) - 1)
            for position in range(max(start, sequence.first_logits_position), last):
                batch.selected.append(len(batch.tokens) + position - start)
                rows.append(_Row(sequence, position, tokens[position - start], result))
            if sequence.request.images:
                self._add_images(batch, sequence, start, end)
            batch.tokens.extend(tokens)
            batch.rope_positions.extend(self._positions(sequence.request.images, start, stop))
            batch.chunks.append(Chunk(start, len(tokens), sequence.blocks))

        drawn_from: list[int] = []
        with self.ranks.in_step():
            for first, logits in zip(itertools.count(0, HEAD_ROWS), self.logits(batch)):
                drawn = self._sample(logits, rows[first : first + HEAD_ROWS])
                self._score(logits, rows[first : first + HEAD_ROWS], drawn)
                drawn_from += (first + index for index in drawn)
        if self.keeps_states and drawn_from:
            for index, state in zip(drawn_from, np.asarray(self.states[drawn_from]), strict=True):
                rows[index].result.states.append(state.copy())
        return results

    def window(self, tokens: list[int], first: int, blocks: list[int]) -> Batch:
        """One sequence, outside any scheduler, with logits from position `first` on."""
        positions, wanted = list(self._positions((), 0, len(tokens))), range(first, len(tokens))
        return Batch(tokens, positions, [Chunk(0, len(tokens), blocks)], list(wanted))

    def read_blocks(self, blocks: list[int]) -> Blocks:
        """With all the model's heads, however the ranks divide them."""
        own = self.backend.read_blocks(blocks)
        return self.ranks.collect(blocks, own, self._model.all_kv_heads)

    def write_blocks(self, blocks: list[int], contents: Blocks) -> None:
        self.backend.write_blocks(blocks, self.ranks.distribute(blocks, contents))

    def _positions(self, images: tuple[Image, ...], start: int, end: int) -> Iterable[int]:
        return rope_positions(images, start, end) if self._model.rope.axes else range(start, end)

    def _add_images(self, batch: Batch, sequence: Sequence, start: int, end: int) -> None:
        for image in overlapping(sequence.request.images, start, end):
            encoded = self._encoded(image, sequence.request.cache_salt)
            first, stop = max(start, image.start), min(end, image.end)
            offset = len(batch.tokens) - start
            batch.replaced.extend(range(offset + first, offset + stop))
            batch.embeddings.append(encoded[first - image.start : stop - image.start])

    def _encoded(self, image: Image, salt: str) -> Array:
        """The latest few are kept, for an image's next chunk and for the next question about it."""
        assert self._model.vision
        if (encoded := self._images.pop((salt, image.digest), None)) is None:
            patches, order = self._model.vision.cut(image.normalised())
            encoded = self._encoder(patches)[order]
        self._images[salt, image.digest] = encoded
        if len(self._images) > KEPT_IMAGES:
            del self._images[next(iter(self._images))]
        return encoded

    def _sample(self, logits: Array, rows: list[_Row]) -> list[int]:
        """Returns the rows drawn from. A drafted token's row has its turn once that very token has
        been drawn, so penalties and grammars see what they would without drafts."""
        drawn: list[int] = []
        due = [index for index, row in enumerate(rows) if row.is_due]
        while due:
            draws = [rows[index].sequence.next_draw() for index in due]
            tokens = self.backend.sample(_take(logits, due), draws, self._vocab_size)
            for index, token in zip(due, tokens, strict=True):
                rows[index].sequence.append(token)
                rows[index].result.tokens.append(token)
            drawn += due
            due = [index + 1 for index in due if index + 1 < len(rows) and rows[index + 1].is_due]
        return drawn

    def _score(self, logits: Array, rows: list[_Row], drawn: list[int]) -> None:
        if wanted := list(_wanted_scores(rows, set(drawn))):
            indices, tokens, counts, destinations = map(list, zip(*wanted, strict=True))
            scores = self.backend.score(_take(logits, indices), tokens, max(counts))
            for score, count, destination in zip(scores, counts, destinations, strict=True):
                destination.append(score._replace(best=score.best[:count]))


def _wanted_scores(
    rows: list[_Row], drawn: set[int]
) -> Iterator[tuple[int, int, int, list[Score]]]:
    """For each: the row, the token that follows it, how many rivals to list, and where it goes."""
    for index, (sequence, position, _, result) in enumerate(rows):
        params, tokens = sequence.request.params, sequence.tokens
        if position + 1 < len(sequence.request.prompt):
            yield index, tokens[position + 1], params.prompt_logprobs or 0, result.prompt_scores
        elif params.logprobs is not None and index in drawn:
            yield index, tokens[position + 1], params.logprobs, result.scores


def _take(logits: Array, indices: list[int]) -> Array:
    return logits if len(indices) == len(logits) else logits[indices]
