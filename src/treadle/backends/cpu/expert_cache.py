"""Keeps a model's most used experts in memory, and reads the others from the weight cache."""

import fcntl
import logging
import mmap
import os
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from itertools import accumulate

import numpy as np

from treadle.backends.cpu.weight_cache import Bytes, WeightFile, checksum, map_memory
from treadle.errors import TreadleError

log = logging.getLogger(__name__)

NUM_READ_THREADS = 8
MAX_READ_BYTES = (
    4 << 20
)  # an expert is read in pieces, so that the first to be asked for comes first
# This many experts may be on their way at once, each in the place of one that was in memory.
MAX_PENDING_EXPERTS = 12
HALF_LIFE_STEPS = 256  # a use counts for half as much after this many steps

Key = tuple[int, int]  # a layer and one of its experts
ExpertLoader = Callable[[list[int]], list[tuple[int, int]]]


class ExpertCache:
    """Holds experts in equal slots, and replaces the one that has been used least of late.

    `layers` has each layer's regions of the file. A slot holds one expert's row of each of them.
    Only the engine's thread may use it.
    """

    def __init__(self, file: WeightFile, layers: list[list[int]], max_bytes: int) -> None:
        self._file, self._layers = file, layers
        self._columns: dict[int, slice] = {}  # where in a slot each region's row goes
        for regions in layers:
            ends = accumulate(file.shapes[region][1] for region in regions)
            for region, end in zip(regions, ends, strict=True):
                self._columns[region] = slice(end - file.shapes[region][1], end)
        slot_bytes = max(columns.stop for columns in self._columns.values())
        counts = [file.shapes[regions[0]][0] for regions in layers]
        num_slots = min(max(max_bytes // slot_bytes, 1), sum(counts))
        self.slots = map_memory(-1, num_slots * slot_bytes, mmap.ACCESS_COPY).reshape(num_slots, -1)
        # Each expert's recent uses. The extra layer owns the empty slots.
        self._uses = np.zeros((len(layers) + 1, max(counts)))
        self._uses[-1] = -1
        self._owners = np.tile([len(layers), 0], (num_slots, 1))  # each slot's key
        self._slot_of: dict[Key, int] = {}
        self._pending: dict[Key, list[tuple[int, Future[int]]]] = {}  # each read, with its region
        self._unserved: set[Key] = set()  # what the present layer is still to be given
        self._readers = ThreadPoolExecutor(NUM_READ_THREADS, "expert-read")
        self.counters = Counter({"expert_hits": 0, "expert_misses": 0, "expert_read_bytes": 0})
        with suppress(AttributeError, OSError):  # the system's cache would hold a second copy
            fcntl.fcntl(file.descriptor, fcntl.F_SETFL, os.O_DIRECT)
        log.info(
            "%d of %d experts fit in memory. The others are read from disk", num_slots, sum(counts)
        )

    def region(self, region: int) -> Bytes:
        """Return the part of every slot in which a region's rows lie."""
        return self.slots[:, self._columns[region]]

    def loader(self, layer: int) -> ExpertLoader:
        """Return the function through which the kernels get one layer's experts."""
        return partial(self._next_ready, layer)

    def _next_ready(self, layer: int, experts: list[int]) -> list[tuple[int, int]]:
        """Start to read what is missing, and return some of the experts, each with its slot."""
        needed = [(layer, expert) for expert in experts]
        if set(needed) != self._unserved:
            self._count_uses(layer, needed)
        self._start_reads(needed)
        while not (ready := [key for key in needed if self._has_arrived(key)]):
            wait(read for _, read in next(iter(self._pending.values())))
            self._has_arrived(next(iter(self._pending)))
            self._start_reads(needed)
        self._unserved = set(needed).difference(ready)
        return [(key[1], self._slot_of[key]) for key in ready]

    def _count_uses(self, layer: int, needed: list[Key]) -> None:
        """Record what a layer needs in a new step."""
        self._uses[layer] *= 0.5 ** (1 / HALF_LIFE_STEPS)
        self._uses[layer, [expert for _, expert in needed]] += 1
        num_hits = sum(key in self._slot_of for key in needed)
        self.counters.update(expert_hits=num_hits, expert_misses=len(needed) - num_hits)

    def _start_reads(self, needed: list[Key]) -> None:
        """Give missing experts the slots of the least used others, as far as there is room."""
        missing = [key for key in needed if key not in self._slot_of]
        if not (missing := missing[: MAX_PENDING_EXPERTS - len(self._pending)]):
            return
        uses = self._uses[self._owners[:, 0], self._owners[:, 1]]
        uses[[self._slot_of[key] for key in (*needed, *self._pending) if key in self._slot_of]] = (
            np.inf
        )
        for key in missing:
            if uses[slot := int(uses.argmin())] == np.inf:
                return
            uses[slot] = np.inf
            self._slot_of.pop(tuple(self._owners[slot].tolist()), None)
            self._owners[slot], self._slot_of[key] = key, slot
            self._pending[key] = [
                (region, read)
                for region in self._layers[key[0]]
                for read in self._read(region, key[1], slot)
            ]

    def _read(self, region: int, expert: int, slot: int) -> list[Future[int]]:
        """Start to read an expert's row of one region. Each piece's result is its checksum."""
        row = self.region(region)[slot]
        offset = self._file.offsets[region] + expert * len(row)
        self.counters["expert_read_bytes"] += len(row)

        def read_piece(start: int) -> int:
            piece = row[start : start + MAX_READ_BYTES]
            if os.preadv(self._file.descriptor, [piece.data], offset + start) != len(piece):
                piece.fill(0)  # the file was cut off, which its checksum will show
            return int(checksum(piece, start))

        return [
            self._readers.submit(read_piece, start) for start in range(0, len(row), MAX_READ_BYTES)
        ]

    def _has_arrived(self, key: Key) -> bool:
        """Return whether an expert is in its slot. Raises an error if it arrived damaged."""
        reads = self._pending.get(key)
        if reads is None or not all(read.done() for _, read in reads):
            return reads is None and key in self._slot_of
        del self._pending[key]
        slot = self._slot_of.pop(key)  # until it has been checked
        self._owners[slot] = len(self._layers), 0
        for region in self._layers[key[0]]:
            total = sum(read.result() for index, read in reads if index == region)
            if total % 2**64 != self._file.checksums(region)[key[1]]:
                self._file.discard()
                raise TreadleError(f"{self._file.path} is damaged. The next start makes it again.")
        self._owners[slot], self._slot_of[key] = key, slot
        return True
