"""Decides which tokens each step computes.

There are no phases. A sequence has tokens, some of them computed, and gets as many of the rest as
the step's budget allows. That one rule covers decoding, chunked prefill and cache hits.
"""

from collections import OrderedDict
from typing import NamedTuple

from treadle.engine.block_pool import BlockPool, block_key, root_key
from treadle.engine.images import overlapping
from treadle.engine.messages import Prefix, Request
from treadle.engine.score_cache import ScoreCache
from treadle.engine.sequence import Sequence


class Work(NamedTuple):
    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()  # guesses at the tokens from `end` on


class Scheduler:
    """Any one sequence must fit in the pool by itself. Then the oldest always makes progress."""

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        prefix_caching: bool,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self._scores = ScoreCache()
        self.block_size = block_size
        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self.prefix_caching = prefix_caching
        # Both by request id, oldest first.
        self.running: dict[int, Sequence] = {}
        self.waiting = OrderedDict[int, Sequence]()
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence.request.id] = sequence

    def remove(self, request_id: int) -> None:
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            self._release(sequence)

    def schedule(self, paced_tokens: int | None = None) -> list[Work]:
        """While any answer is streaming, prompts get `paced_tokens` between them; but no
        fewer than the answers get, or many slow answers would starve them."""
        self._make_room()
        plan: list[Work] = []
        budget = self.max_num_batched_tokens
        if paced_tokens and (streaming := sum(s.is_streaming for s in self.running.values())):
            budget = min(budget, streaming + max(paced_tokens, streaming))
        upcoming: set[bytes] = set()  # keys of the blocks that this step will complete
        running = iter(list(self.running.values()))
        while budget and (sequence := next(running, None) or self._admit(upcoming)):
            start = sequence.num_computed
            end = min(len(sequence.tokens), start + budget)
            plan.append(Work(sequence, start, end))
            budget -= end - start
            upcoming.update(self._keys(sequence, start, end))
        return plan

    def with_draft(self, work: Work, draft: list[int]) -> Work:
        """With as much of it as free blocks can hold. A guess preempts nobody."""
        blocks = work.sequence.blocks
        while len(blocks) * self.block_size < work.end + len(draft) and self.pool.num_free:
            blocks.append(self.pool.allocate())
        return work._replace(draft=tuple(draft[: len(blocks) * self.block_size - work.end]))

    def complete(self, sequence: Sequence, start: int, end: int) -> None:
        """Takes these tokens as computed, and takes back the blocks that only a draft needed."""
        sequence.num_computed = end
        while self._missing_blocks(sequence) < 0:
            self.pool.release([sequence.blocks.pop()])
        for index, key in enumerate(self._keys(sequence, start, end), start // self.block_size):
            sequence.blocks[index] = self.pool.publish(sequence.blocks[index], key)
            first, end = max(index * self.block_size - 1, 0), (index + 1) * self.block_size - 1
            if len(sequence.prompt_scores) >= end > first:  # the first token has no score
                self._scores.put(key, sequence.prompt_scores[first:end])

    def prompt_keys(self, request: Request) -> list[bytes]:
        """Of the blocks before its last token. Any thread may ask."""
        return self._keys(Sequence(request), 0, len(request.prompt) - 1)

    def count_cached(self, keys: list[bytes]) -> int:
        """Any thread may ask, and the answer may not last."""
        return len(self.pool.find_prefix(keys))

    def _make_room(self) -> None:
        """Gives running sequences the blocks for their new tokens, at the newest ones' expense."""
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and self._missing_blocks(sequence):
                if self.pool.num_free:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    self._preempt_newest()

    def _preempt_newest(self) -> None:
        request_id, sequence = self.running.popitem()
        self._release(sequence)
        self.waiting[request_id] = sequence
        self.waiting.move_to_end(request_id, last=False)
        self.num_preemptions += 1

    def _admit(self, upcoming: set[bytes]) -> Sequence | None:
        if not self.waiting or len(self.running) >= self.max_num_seqs:
            return None
        request_id, sequence = next(iter(self.waiting.items()))
        if self._recall_scores(sequence) in upcoming:
            return None  # one step later, its scores may be known too
        keys = self._keys(sequence, 0, sequence.first_logits_position)
        cached = self.pool.find_prefix(keys)
        if len(cached) < len(keys) and keys[len(cached)] in upcoming:
            return None  # one step later, that block will be in the cache
        num_new = self._missing_blocks(sequence) - len(cached)
        if num_new + self.pool.num_unused(cached) > self.pool.num_free:
            return None
        self.pool.share(cached)
        sequence.blocks = cached + [self.pool.allocate() for _ in range(num_new)]
        sequence.num_computed = len(cached) * self.block_size
        if pulled := sequence.pulled:
            lacking = pulled.contents[max(len(cached) - pulled.first, 0) :]
            fits = pulled.first <= len(cached) and len(lacking)
            sequence.pulled = Prefix(len(cached), lacking) if fits else None
            sequence.num_computed += len(lacking) * self.block_size if fits else 0
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed
        self.running[request_id] = self.waiting.pop(request_id)
        return sequence

    def _recall_scores(self, sequence: Sequence) -> bytes | None:
        """Gives it those that are known. Returns the key of the first block that lacks them."""
        num_best, scores = sequence.request.params.prompt_logprobs, sequence.prompt_scores
        if num_best is None or sequence.num_generated:
            return None
        for key in self._keys(sequence, len(scores) + 1, len(sequence.tokens)):
            if (known := self._scores.get(key, num_best)) is None:
                return key
            lacking = self.block_size - (len(scores) + 1) % self.block_size
            scores += known[-lacking:]
        return None

    def _release(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed = [], 0

    def _missing_blocks(self, sequence: Sequence) -> int:
        return -(-len(sequence.tokens) // self.block_size) - len(sequence.blocks)

    def _keys(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """The keys of the blocks that the tokens from `start` to `end` complete."""
        if not self.prefix_caching:
            return []
        keys, size = sequence.block_keys, self.block_size
        for index in range(len(keys), end // size):
            parent = keys[-1] if keys else root_key(sequence.request.cache_salt)
            first, stop = index * size, (index + 1) * size
            digests = b"".join(i.digest for i in overlapping(sequence.request.images, first, stop))
            keys.append(block_key(parent, sequence.tokens[first:stop], digests))
        return keys[start // size : end // size]
