"""Runs the model on a step's work, and samples."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.backends.base import Array, Backend, Batch, Chunk, Score
from treadle.engine.scheduler import Work
from treadle.engine.sequence import Sequence
from treadle.models.decoder import Decoder

HEAD_ROWS = 128  # logits at a time: 78 MB for the largest vocabularies


@dataclass(slots=True)
class Result:
    tokens: list[int] = field(default_factory=list)
    scores: list[Score] = field(default_factory=list)
    prompt_scores: list[Score] = field(default_factory=list)


class _Row(NamedTuple):
    """A token whose logits are needed."""

    sequence: Sequence
    position: int
    result: Result


class Runner:
    """Tokens from `vocab_size` on are padding that the tokenizer lacks, and are never drawn."""

    def __init__(self, backend: Backend, model: Decoder, vocab_size: int) -> None:
        self.backend = backend
        self._trunk = backend.compile_trunk(model.trunk)
        self._head = backend.compile_head(model.head, model.hidden_size)
        self._vocab_size = vocab_size

    def run(self, plan: list[Work]) -> list[Result]:
        batch = Batch([], [], [], [])
        results = [Result() for _ in plan]
        rows: list[_Row] = []
        for (sequence, start, end), result in zip(plan, results, strict=True):
            last = end if sequence.request.max_tokens else min(end, len(sequence.tokens) - 1)
            for position in range(max(start, sequence.first_logits_position), last):
                batch.selected.append(len(batch.tokens) + position - start)
                rows.append(_Row(sequence, position, result))
            batch.tokens.extend(sequence.tokens[start:end])
            batch.rope_positions.extend(range(start, end))
            batch.chunks.append(Chunk(start, end - start, sequence.blocks))

        hidden = self._trunk(batch)
        for first in range(0, len(rows), HEAD_ROWS):
            logits = self._head(hidden[first : first + HEAD_ROWS])
            self._sample(logits, rows[first : first + HEAD_ROWS])
            self._score(logits, rows[first : first + HEAD_ROWS])
        return results

    def logits(self, tokens: list[int], first: int, blocks: list[int]) -> Iterator[Array]:
        """One sequence's logits from position `first` on, in slices, each valid until the next."""
        positions = list(range(len(tokens)))
        hidden = self._trunk(
            Batch(tokens, positions, [Chunk(0, len(tokens), blocks)], positions[first:])
        )
        for row in range(0, len(hidden), HEAD_ROWS):
            yield self._head(hidden[row : row + HEAD_ROWS])

    def _sample(self, logits: Array, rows: list[_Row]) -> None:
        last = [i for i, row in enumerate(rows) if row.position + 1 == len(row.sequence.tokens)]
        draws = [rows[i].sequence.next_draw() for i in last]
        tokens = self.backend.sample(_take(logits, last), draws, self._vocab_size)
        for i, token in zip(last, tokens, strict=True):
            rows[i].result.tokens.append(token)

    def _score(self, logits: Array, rows: list[_Row]) -> None:
        if wanted := list(_wanted_scores(rows)):
            indices, tokens, counts, destinations = map(list, zip(*wanted, strict=True))
            scores = self.backend.score(_take(logits, indices), tokens, max(counts))
            for score, count, destination in zip(scores, counts, destinations, strict=True):
                destination.append(score._replace(best=score.best[:count]))


def _wanted_scores(rows: list[_Row]) -> Iterator[tuple[int, int, int, list[Score]]]:
    """For each: the row, the token that follows it, how many rivals to list, and where it goes."""
    for index, (sequence, position, result) in enumerate(rows):
        params = sequence.request.params
        if position + 1 < len(sequence.tokens):
            token = sequence.tokens[position + 1]
            yield index, token, params.prompt_logprobs or 0, result.prompt_scores
        elif params.logprobs is not None:
            yield index, result.tokens[-1], params.logprobs, result.scores


def _take(logits: Array, indices: list[int]) -> Array:
    return logits if len(indices) == len(logits) else logits[indices]
