"""Holds the CPU kernels' KV caches and recurrent states, and copies their contents in and out."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import MAX_LOGGED_DRAFTS, CacheShape, KVBlocks, Snapshot, StateShape
from treadle.backends.cpu import _kernels


class PagedCache:
    """Holds one KV cache of the kernels, and reads and writes its blocks as bytes."""

    def __init__(
        self,
        shape: CacheShape,
        dtype: _kernels.KvDtype,
        num_blocks: int,
        block_size: int,
        arithmetic: _kernels.Arithmetic,
    ) -> None:
        sizes = shape.num_layers, shape.num_kv_heads, shape.head_dim, shape.latent_dim
        self.native = _kernels.KvCache(
            *sizes, dtype, num_blocks, block_size, arithmetic, bool(shape.window)
        )
        layout = 2 if self.native.arithmetic is _kernels.Arithmetic.int16 else 1
        self.format = f"kernels {layout}, {dtype.name}"
        self.num_kv_heads = shape.num_kv_heads
        self._pages_per_block = block_size // _kernels.PAGE_SLOTS

    def read(self, blocks: Sequence[int], out: KVBlocks | None = None) -> KVBlocks:
        """Return a copy of these blocks: in `out`, if it is given."""
        memory, slabs, pages_in_slab = self._locate_pages(blocks)
        _, num_layers, num_heads, _, page_bytes = memory.shape
        shape = len(blocks), num_heads, self._pages_per_block, num_layers, page_bytes
        pages = np.empty(shape, np.uint8) if out is None else out.reshape(shape)
        for (block, page), slab in np.ndenumerate(slabs):
            pages[block, :, page] = memory[slab, :, :, pages_in_slab[block, page]].swapaxes(0, 1)
        return pages.reshape(len(blocks), num_heads, -1)

    def write(self, blocks: Sequence[int], contents: KVBlocks) -> None:
        """Overwrite these blocks with contents that came from `read`."""
        memory, slabs, pages_in_slab = self._locate_pages(blocks)
        pages = contents.reshape(*contents.shape[:2], self._pages_per_block, memory.shape[1], -1)
        memory[slabs, :, :, pages_in_slab] = np.moveaxis(pages, 1, 3)

    def _locate_pages(
        self, blocks: Sequence[int]
    ) -> tuple[KVBlocks, NDArray[np.intp], NDArray[np.intp]]:
        """Return the cache's memory, and the slab and index there of each page of these blocks.

        The kernels lay the memory out as [slabs, layers, heads, pages, bytes], where a slab is a
        fixed number of pages. The other two arrays are [blocks, pages in a block].
        """
        memory = self.native.view()
        pages = np.array(blocks)[:, None] * self._pages_per_block + np.arange(self._pages_per_block)
        return memory, pages // memory.shape[3], pages % memory.shape[3]


@dataclass
class Caches:
    """Holds those of a model's caches that have been allocated."""

    full: PagedCache | None = None
    window: PagedCache | None = None
    states: _kernels.StateCache | None = None

    def native(
        self,
    ) -> tuple[_kernels.KvCache | None, _kernels.KvCache | None, _kernels.StateCache | None]:
        """Return the caches as a program takes them."""
        full, window = (cache.native if cache else None for cache in (self.full, self.window))
        return full, window, self.states

    def read_snapshot(self, snapshot: Snapshot) -> NDArray[np.uint8]:
        """Return the bytes of a snapshot's states, and then of its window blocks."""
        parts = [np.empty(0, np.uint8), *map(self._state_bytes, snapshot.state_slots)]
        if self.window and snapshot.window_blocks:
            parts.append(self.window.read(snapshot.window_blocks).reshape(-1))
        return np.concatenate(parts)

    def write_snapshot(self, snapshot: Snapshot, contents: NDArray[np.uint8]) -> None:
        """Overwrite a snapshot's states and window blocks with bytes from `read_snapshot`."""
        for state in map(self._state_bytes, snapshot.state_slots):
            state[:], contents = np.split(contents, [len(state)])
        if self.window and (blocks := snapshot.window_blocks):
            self.window.write(blocks, contents.reshape(len(blocks), self.window.num_kv_heads, -1))

    def _state_bytes(self, slot: int) -> NDArray[np.uint8]:
        """Return a view of one slot's states, without its logs."""
        assert self.states
        return self.states.view()[slot, : self.states.states_size].view(np.uint8)


def state_sizes(shapes: Sequence[StateShape]) -> list[int]:
    """Return the floats in each of these states, and then in each one's log of draft tokens."""
    unit = _kernels.STRIP_WIDTH
    states = [shape.num_heads * shape.num_rows * -(-shape.width // unit) * unit for shape in shapes]
    return states + [MAX_LOGGED_DRAFTS * shape.input_size for shape in shapes]
