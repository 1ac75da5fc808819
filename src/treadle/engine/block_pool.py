"""Tracks which KV blocks are in use, and which prefixes they hold. It handles integers only."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Sequence


def hash_salt(cache_salt: str, lora_digest: bytes = b"") -> bytes:
    """Return the hash that stands as the parent of a sequence's first block."""
    # The tag keeps a salt from passing for a parent hash followed by tokens.
    salt_digest = hashlib.sha256(cache_salt.encode()).digest()
    return hashlib.sha256(b"salt" + salt_digest + lora_digest).digest()


def hash_block(parent_hash: bytes, tokens: Sequence[int], image_digests: bytes) -> bytes:
    """Return a hash of a full block's tokens and images, and of everything before them."""
    return hashlib.sha256(parent_hash + array("i", tokens).tobytes() + image_digests).digest()


class BlockPool:
    """Allocates KV blocks by number, counts their references, and keeps the prefix cache.

    It reuses freed blocks before untouched ones, so that memory grows only with what is kept, and
    evicts a cached block only when there is no other.
    """

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_touched = 0
        self._ref_counts = Counter[int]()
        self._empty: list[int] = []
        self._evictable = OrderedDict[int, None]()  # cached and unused, oldest first
        self._block_by_hash: dict[bytes, int] = {}
        self._hash_by_block: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - self._num_touched + len(self._empty) + len(self._evictable)

    def is_cached(self, block_hash: bytes) -> bool:
        return block_hash in self._block_by_hash

    def find_prefix(self, block_hashes: Iterable[bytes]) -> list[int]:
        """Return the cached blocks that have these hashes, up to the first miss."""
        blocks = []
        for block_hash in block_hashes:
            if (block := self._block_by_hash.get(block_hash)) is None:
                break
            blocks.append(block)
        return blocks

    def num_evictable(self, cached_blocks: Iterable[int]) -> int:
        """Return how many of these blocks count as free now, and would not once acquired."""
        return sum(block in self._evictable for block in cached_blocks)

    def num_unshared(self, blocks: Sequence[int], wanted: Container[int]) -> int:
        """Return how many of a sequence's last blocks only it uses, and are not `wanted`."""
        for count, block in enumerate(reversed(blocks)):
            if self._ref_counts[block] > 1 or block in wanted:
                return count
        return len(blocks)

    def acquire(self, cached_blocks: Iterable[int]) -> None:
        """Add a reference to each of these cached blocks, which protects it from eviction."""
        for block in cached_blocks:
            self._evictable.pop(block, None)
            self._ref_counts[block] += 1

    def allocate(self) -> int:
        """Return a free block, with one reference. `num_free` must be above zero."""
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block = self._evict(self._choose_victim())
        self._ref_counts[block] = 1
        return block

    def cache_block(self, block: int, block_hash: bytes) -> int:
        """Add a computed block to the prefix cache, and return the block to use from now on.

        If the cache already has a block with this hash, the reference moves to that one, whose
        contents are the same bit for bit.
        """
        cached_block = self._block_by_hash.setdefault(block_hash, block)
        if cached_block == block:
            self._hash_by_block[block] = block_hash
        else:
            self.acquire([cached_block])
            self.release([block])
        return cached_block

    def release(self, blocks: Sequence[int]) -> None:
        """Drop a reference to each block. A cached block stays cached until it is evicted."""
        for block in reversed(blocks):  # so that a prefix is evicted after its continuations
            self._ref_counts[block] -= 1
            if self._ref_counts[block]:
                continue
            del self._ref_counts[block]
            if block in self._hash_by_block:
                self._make_evictable(block)
            else:
                self._empty.append(block)

    def _make_evictable(self, block: int) -> None:
        self._evictable[block] = None

    def _choose_victim(self) -> int:
        """Return the cached block to evict next: the least recently used."""
        return next(iter(self._evictable))

    def _evict(self, block: int) -> int:
        """Take an unused block out of the prefix cache, and return it."""
        del self._evictable[block], self._block_by_hash[self._hash_by_block.pop(block)]
        return block
