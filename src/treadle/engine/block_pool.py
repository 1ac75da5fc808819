"""Which KV blocks are in use, and which prefixes they hold. Integers only."""

import hashlib
from array import array
from collections import Counter, OrderedDict
from collections.abc import Iterable, Sequence


def root_key(salt: str) -> bytes:
    # The tag keeps a salt from passing for a key followed by tokens.
    return hashlib.sha256(b"salt" + hashlib.sha256(salt.encode()).digest()).digest()


def block_key(parent: bytes, tokens: Sequence[int], image_digests: bytes) -> bytes:
    """Stands for a full block's tokens and images, and for everything before them."""
    return hashlib.sha256(parent + array("i", tokens).tobytes() + image_digests).digest()


class BlockPool:
    """Hands out used blocks before untouched ones, so memory grows only with what is kept, and
    evicts a cached prefix last of all."""

    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self._num_touched = 0
        self._users = Counter[int]()
        self._empty: list[int] = []
        self._evictable = OrderedDict[int, None]()  # cached and unused, oldest first
        self._block_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - self._num_touched + len(self._empty) + len(self._evictable)

    def find_prefix(self, keys: Iterable[bytes]) -> list[int]:
        blocks = []
        for key in keys:
            if (block := self._block_of.get(key)) is None:
                break
            blocks.append(block)
        return blocks

    def num_unused(self, cached: Iterable[int]) -> int:
        """By how much sharing these blocks would lower `num_free`."""
        return sum(block in self._evictable for block in cached)

    def share(self, cached: Iterable[int]) -> None:
        for block in cached:
            self._evictable.pop(block, None)
            self._users[block] += 1

    def allocate(self) -> int:
        if self._empty:
            block = self._empty.pop()
        elif self._num_touched < self.num_blocks:
            block = self._num_touched
            self._num_touched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._block_of[self._key_of.pop(block)]
        self._users[block] = 1
        return block

    def publish(self, block: int, key: bytes) -> int:
        """Offers a computed block to the prefix cache. Returns the block to use from now on: if the
        cache already has a twin, its contents are the same bit for bit."""
        twin = self._block_of.setdefault(key, block)
        if twin == block:
            self._key_of[block] = key
        else:
            self.share([twin])
            self.release([block])
        return twin

    def release(self, blocks: Sequence[int]) -> None:
        for block in reversed(blocks):  # a prefix outlives its continuations
            self._users[block] -= 1
            if self._users[block]:
                continue
            del self._users[block]
            if block in self._key_of:
                self._evictable[block] = None
            else:
                self._empty.append(block)
