"""Decides which tokens each step computes.

There are no phases. A sequence has tokens, some of them computed, and gets as many of the rest as
the step's budget allows. That one rule covers decoding, chunked prefill and cache hits.
"""

from collections import OrderedDict
from typing import NamedTuple

from treadle.engine.block_pool import BlockPool, hash_block, hash_salt
from treadle.engine.images import images_in_range
from treadle.engine.logprobs_cache import LogprobsCache
from treadle.engine.messages import PrefixBlocks, Request
from treadle.engine.sequence import Sequence


class ScheduledRequest(NamedTuple):
    """Says that this step computes a sequence's tokens from position `start` up to `end`."""

    sequence: Sequence
    start: int
    end: int
    draft: tuple[int, ...] = ()  # guesses at the tokens from `end` on


class Scheduler:
    """Admits requests in their order of arrival, and preempts the newest when blocks run out.

    Any one sequence must fit in the pool by itself. Then the oldest always makes progress.
    """

    def __init__(
        self,
        num_blocks: int,
        block_size: int,
        max_num_seqs: int,
        max_num_batched_tokens: int,
        enable_prefix_caching: bool,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self._logprobs_cache = LogprobsCache()
        self.block_size = block_size
        self.max_num_seqs = max_num_seqs
        self.max_num_batched_tokens = max_num_batched_tokens
        self.enable_prefix_caching = enable_prefix_caching
        # Both by request id, oldest first.
        self.running: dict[int, Sequence] = {}
        self.waiting = OrderedDict[int, Sequence]()
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        """Put a sequence at the end of the waiting queue."""
        self.waiting[sequence.request.id] = sequence

    def remove(self, request_id: int) -> None:
        """Drop a waiting or running request, and free its blocks. An unknown id is ignored."""
        self.waiting.pop(request_id, None)
        if sequence := self.running.pop(request_id, None):
            self._free_blocks(sequence)

    def schedule(self, prefill_budget: int | None = None) -> list[ScheduledRequest]:
        """Choose the tokens of the next step: running requests' first, then waiting ones'.

        While any request is decoding, the prompts share `prefill_budget` tokens; but they get no
        fewer than the decoding requests do, or many slow answers would starve them.
        """
        self._allocate_for_running()
        scheduled: list[ScheduledRequest] = []
        budget = self.max_num_batched_tokens
        if prefill_budget and (num_decoding := sum(s.is_decoding for s in self.running.values())):
            budget = min(budget, num_decoding + max(prefill_budget, num_decoding))
        pending_hashes: set[bytes] = set()  # of the blocks that this step will complete
        running = iter(list(self.running.values()))
        while budget and (sequence := next(running, None) or self._admit(pending_hashes)):
            start = sequence.num_computed
            end = min(len(sequence.tokens), start + budget)
            scheduled.append(ScheduledRequest(sequence, start, end))
            budget -= end - start
            pending_hashes.update(self._block_hashes(sequence, start, end))
        return scheduled

    def add_draft(self, scheduled: ScheduledRequest, draft: list[int]) -> ScheduledRequest:
        """Return the request with as much of a draft as free blocks hold. It never preempts."""
        blocks = scheduled.sequence.blocks
        while len(blocks) * self.block_size < scheduled.end + len(draft) and self.pool.num_free:
            blocks.append(self.pool.allocate())
        num_fitting = len(blocks) * self.block_size - scheduled.end
        return scheduled._replace(draft=tuple(draft[:num_fitting]))

    def mark_computed(self, sequence: Sequence, start: int, end: int) -> None:
        """Record that the tokens from `start` to `end` are computed, and cache their full blocks.

        It also frees the blocks that only rejected draft tokens needed.
        """
        sequence.num_computed, size = end, self.block_size
        while self._num_missing_blocks(sequence) < 0:
            self.pool.release([sequence.blocks.pop()])
        for index, block_hash in enumerate(self._block_hashes(sequence, start, end), start // size):
            sequence.blocks[index] = self.pool.cache_block(sequence.blocks[index], block_hash)
            # The prompt's first token has no logprob, so entry i is that of token i + 1.
            first, stop = max(index * size - 1, 0), (index + 1) * size - 1
            if len(sequence.prompt_logprobs) >= stop > first:
                self._logprobs_cache.put(block_hash, sequence.prompt_logprobs[first:stop])

    def prompt_block_hashes(self, request: Request) -> list[bytes]:
        """Return the hashes of the prompt's full blocks, excluding its last token. Thread-safe."""
        return self._block_hashes(Sequence(request), 0, len(request.prompt) - 1)

    def num_cached_blocks(self, block_hashes: list[bytes]) -> int:
        """Return how many of these blocks are cached, up to the first miss.

        It is thread-safe, but the next step may evict them.
        """
        return len(self.pool.find_prefix(block_hashes))

    def _allocate_for_running(self) -> None:
        """Give running sequences the blocks for their new tokens, preempting the newest ones."""
        for request_id, sequence in list(self.running.items()):
            while request_id in self.running and self._num_missing_blocks(sequence):
                if self.pool.num_free:
                    sequence.blocks.append(self.pool.allocate())
                else:
                    self._preempt_newest()

    def _preempt_newest(self) -> None:
        """Free the newest running sequence's blocks, and put it first in the waiting queue."""
        request_id, sequence = self.running.popitem()
        self._free_blocks(sequence)
        self.waiting[request_id] = sequence
        self.waiting.move_to_end(request_id, last=False)
        self.num_preemptions += 1

    def _admit(self, pending_hashes: set[bytes]) -> Sequence | None:
        """Start the oldest waiting sequence and return it, or return None if it must wait.

        It waits for room, and for any block of its prefix that this step is about to compute.
        """
        if not self.waiting or len(self.running) >= self.max_num_seqs:
            return None
        request_id, sequence = next(iter(self.waiting.items()))
        if self._load_cached_logprobs(sequence) in pending_hashes:
            return None  # one step later, that block's logprobs may be cached too
        hashes = self._block_hashes(sequence, 0, sequence.first_logits_position)
        cached = self.pool.find_prefix(hashes)
        if len(cached) < len(hashes) and hashes[len(cached)] in pending_hashes:
            return None  # one step later, that block will be in the cache
        num_new = self._num_missing_blocks(sequence) - len(cached)
        if num_new + self.pool.num_evictable(cached) > self.pool.num_free:
            return None
        self.pool.acquire(cached)
        sequence.blocks = cached + [self.pool.allocate() for _ in range(num_new)]
        sequence.num_computed = len(cached) * self.block_size
        if imported := sequence.imported_blocks:
            uncached = imported.data[max(len(cached) - imported.first_block, 0) :]
            extends_prefix = imported.first_block <= len(cached) and len(uncached)
            sequence.imported_blocks = (
                PrefixBlocks(len(cached), uncached) if extends_prefix else None
            )
            sequence.num_computed += len(uncached) * self.block_size if extends_prefix else 0
        if sequence.num_cached_tokens is None:
            sequence.num_cached_tokens = sequence.num_computed
        self.running[request_id] = self.waiting.pop(request_id)
        return sequence

    def _load_cached_logprobs(self, sequence: Sequence) -> bytes | None:
        """Give a sequence that asks for prompt logprobs those that are cached.

        Return the hash of the first full block whose logprobs are not, if there is one.
        """
        num_top, logprobs = sequence.request.params.prompt_logprobs, sequence.prompt_logprobs
        if num_top is None or sequence.num_generated:
            return None
        for block_hash in self._block_hashes(sequence, len(logprobs) + 1, len(sequence.tokens)):
            if (cached := self._logprobs_cache.get(block_hash, num_top)) is None:
                return block_hash
            num_missing = self.block_size - (len(logprobs) + 1) % self.block_size
            logprobs += cached[-num_missing:]
        return None

    def _free_blocks(self, sequence: Sequence) -> None:
        self.pool.release(sequence.blocks)
        sequence.blocks, sequence.num_computed = [], 0

    def _num_missing_blocks(self, sequence: Sequence) -> int:
        """Return how many more blocks the sequence's tokens need. A surplus is negative."""
        return -(-len(sequence.tokens) // self.block_size) - len(sequence.blocks)

    def _block_hashes(self, sequence: Sequence, start: int, end: int) -> list[bytes]:
        """Return the hashes of the blocks that the tokens from `start` to `end` complete."""
        if not self.enable_prefix_caching:
            return []
        request, hashes, size = sequence.request, sequence.block_hashes, self.block_size
        for index in range(len(hashes), end // size):
            parent_hash = hashes[-1] if hashes else hash_salt(request.cache_salt)
            first, stop = index * size, (index + 1) * size
            images = images_in_range(request.images, first, stop)
            image_digests = b"".join(image.digest for image in images)
            hashes.append(hash_block(parent_hash, sequence.tokens[first:stop], image_digests))
        return hashes[start // size : end // size]
