"""Lays a batch out as passes of fixed shapes, on the host.

Decoding tokens go together, each against its own spans of the cache. Prompts go together against
all of their pages, under a mask, so that a prefix that they share is read once. What exceeds the
largest bucket takes another pass.
"""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Batch, Chunk
from treadle.backends.torch.buckets import PAGE, SPAN, Buckets, spans

Ints = NDArray[np.int64]

AXES = 3
NEVER = 1 << 40  # the position of a page of padding, which no token has reached


class Pass(NamedTuple):
    """Padding writes to a spare slot and a spare output. It reads page 0, with no weight."""

    rows: Ints  # [4 + AXES, rows]: token, position, slot, output, then the rope's positions
    pages: Ints  # [3, pages]: the page, its first position, and in decoding the row that owns it
    sees: NDArray[np.bool_]  # [rows, pages], for prompts
    images: NDArray[np.float32]  # [rows, width] in place of the tokens that are -1, for prompts
    states: NDArray[np.float32]  # [rows, width], if the batch gives them


class _Run(NamedTuple):
    first: int  # its index in the batch's tokens
    chunk: Chunk


class Layout:
    def __init__(self, buckets: Buckets, block_size: int, spare_slot: int) -> None:
        self._buckets, self._block_size, self._spare_slot = buckets, block_size, spare_slot
        self.image_width = self.state_width = 0

    def blank(self, decoding: bool, num_rows: int, num_spans: int) -> Pass:
        count, prompt_rows = num_spans * SPAN // PAGE, 0 if decoding else num_rows
        rows, pages = np.zeros((4 + AXES, num_rows), np.int64), np.zeros((3, count), np.int64)
        rows[2], rows[3], pages[1] = self._spare_slot, self._buckets.limits.max_tokens, NEVER
        images = np.zeros((prompt_rows, self.image_width), np.float32)
        states = np.zeros((num_rows, self.state_width), np.float32)
        return Pass(rows, pages, np.zeros((prompt_rows, count), np.bool_), images, states)

    def passes(self, batch: Batch) -> Iterator[Pass]:
        count = len(batch.tokens)
        tokens, outputs = np.array(batch.tokens), np.full(count, self._buckets.limits.max_tokens)
        tokens[batch.embedding_indices], outputs[batch.logits_indices] = (
            -1,
            np.arange(len(batch.logits_indices)),
        )
        rope = np.array(batch.rope_positions).reshape(count, -1).T
        images = np.concatenate(batch.embeddings) if batch.embeddings else None

        runs: dict[bool, list[_Run]] = {True: [], False: []}
        first = 0
        for chunk in batch.chunks:
            runs[bool(chunk.size == 1 and tokens[first] >= 0)].append(_Run(first, chunk))
            first += chunk.size
        for decoding, own in runs.items():
            for group in self._groups(decoding, own):
                taken, laid = self._lay_out(decoding, group)
                rows = laid.rows[:, : len(taken)]
                rows[0], rows[3], rows[4:] = tokens[taken], outputs[taken], rope[:, taken]
                if images is not None and len(replaced := np.flatnonzero(rows[0] < 0)):
                    laid.images[replaced] = images[
                        np.searchsorted(batch.embedding_indices, taken[replaced])
                    ]
                if batch.hidden_states:
                    laid.states[: len(taken)] = [batch.hidden_states[index] for index in taken]
                yield laid

    def _groups(self, decoding: bool, runs: list[_Run]) -> Iterator[list[_Run]]:
        buckets, group, rows, context = self._buckets, list[_Run](), 0, 0
        most_spans = buckets.most_spans(decoding)
        blocks: set[int] = set()  # prompts read a shared block once
        for first, (start, size, own) in runs if decoding else self._cut(runs):
            if decoding:
                added = whole = spans(start + size) * SPAN
            else:
                used = own[: -(-(start + size) // self._block_size)]
                whole = -(-(start + size) // PAGE) * PAGE
                added = whole - self._block_size * len(blocks.intersection(used[:-1]))
            total = spans(context + added)
            if group and (total > most_spans or rows + size > buckets.most_rows(decoding, total)):
                yield group
                group, rows, context, added = [], 0, 0, whole
                blocks.clear()
            group.append(_Run(first, Chunk(start, size, own)))
            rows, context = rows + size, context + added
            if not decoding:
                blocks.update(used[:-1])
        if group:
            yield group

    def _cut(self, runs: list[_Run]) -> Iterator[_Run]:
        """The longer a prompt's context, the fewer of its tokens go at a time."""
        for first, (start, size, blocks) in runs:
            step = self._buckets.most_rows(False, spans(start + size))
            for done in range(0, size, step):
                yield _Run(first + done, Chunk(start + done, min(step, size - done), blocks))

    def _lay_out(self, decoding: bool, runs: list[_Run]) -> tuple[Ints, Pass]:
        """Fills in what concerns the cache. Also returns each row's index in the batch."""
        firsts, starts, sizes, lengths = np.array(
            [(first, own.start, own.size, len(own.blocks)) for first, own in runs]
        ).T
        blocks = np.fromiter(chain.from_iterable(own.blocks for _, own in runs), np.int64)
        offsets, ends = lengths.cumsum() - lengths, starts + sizes

        def slots(owners: Ints, positions: Ints) -> Ints:
            index, within = np.divmod(positions, self._block_size)
            found: Ints = blocks[offsets[owners] + index] * self._block_size + within
            return found

        row_owners, nth = _expand(sizes)
        positions = starts[row_owners] + nth
        unit = SPAN if decoding else PAGE
        owners, page_starts = _expand(-(-ends // unit) * (unit // PAGE))
        page_starts *= PAGE
        pages = slots(owners, np.minimum(page_starts, ends[owners] - 1)) // PAGE
        if not decoding:
            pages, once, columns = np.unique(pages, return_index=True, return_inverse=True)
            seen = np.zeros((len(runs), len(pages)), np.bool_)
            seen[owners, columns] = True
            owners, page_starts = owners[once], page_starts[once]

        laid = self.blank(
            decoding, *self._buckets.shape(decoding, len(nth), spans(len(pages) * PAGE))
        )
        laid.rows[1:3, : len(nth)] = positions, slots(row_owners, positions)
        laid.pages[:, : len(pages)] = pages, page_starts, owners
        if not decoding:
            laid.sees[: len(nth), : len(pages)] = seen[row_owners]
        return firsts[row_owners] + nth, laid


def _expand(counts: Ints) -> tuple[Ints, Ints]:
    """For counts of 2 and 1: the owners 0, 0, 1, and each one's place in its owner: 0, 1, 0."""
    owners = np.repeat(np.arange(len(counts)), counts)
    return owners, np.arange(len(owners)) - (counts.cumsum() - counts)[owners]
