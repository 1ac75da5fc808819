from collections.abc import Sequence
from enum import Enum

import numpy as np
from numpy.typing import NDArray

_Floats = NDArray[np.float32]
_Draw = tuple[float, int, float, float, float]

PACK_ROWS: int
PAGE_SLOTS: int

def instruction_sets() -> list[str]: ...

class Format(Enum):
    float32 = ...
    float16 = ...
    bfloat16 = ...
    float8_e4m3fn = ...
    int8 = ...
    int6 = ...
    int4 = ...

class Cells(Enum):
    float16 = ...
    int16 = ...
    int8 = ...

class Matrix:
    def watch_inputs(self) -> None: ...
    def input_peaks(self) -> list[float]: ...

class Routing:
    def __init__(
        self,
        sigmoid: bool,
        normalise: bool,
        least_total: float,
        scale: float,
        groups: int,
        top_groups: int,
        group_best: int,
        /,
    ) -> None: ...

class Buffer: ...

class Tensor:
    def __init__(self, width: int, buffer: Buffer, /) -> None: ...
    def columns(self, first: int, count: int, /) -> Tensor: ...
    def write(self, rows: _Floats, /) -> None: ...
    def view(self) -> _Floats: ...

class KvCache:
    def __init__(
        self,
        layers: int,
        heads: int,
        head_dim: int,
        latent_dim: int,
        cells: Cells,
        blocks: int,
        block_size: int,
        /,
    ) -> None: ...
    @staticmethod
    def slot_bytes(head_dim: int, latent_dim: int, cells: Cells, /) -> int: ...

class Device:
    def __init__(
        self,
        instruction_set: str,
        threads: int,
        cpus: Sequence[Sequence[int]],
        nodes: Sequence[int],
        /,
    ) -> None: ...
    def measure_limits(self, bytes: int, /) -> tuple[float, float, float]: ...
    def matrix_bytes(
        self, format: Format, experts: int, outputs: int, inputs: int, gated: bool, /
    ) -> int: ...
    def matrix(
        self, format: Format, experts: int, outputs: int, inputs: int, gated: bool, /
    ) -> Matrix: ...
    def pack(
        self,
        matrix: Matrix,
        rows: NDArray[np.uint8],
        format: Format,
        expert: int,
        first: int,
        up: bool,
        scales: _Floats,
        /,
    ) -> None: ...
    def sample(self, logits: _Floats, draws: Sequence[_Draw], /) -> list[int]: ...
    def distribution(self, logits: _Floats, draw: _Draw, /) -> list[float]: ...
    def score(
        self, logits: _Floats, tokens: Sequence[int], best: int, /
    ) -> list[tuple[float, int, list[tuple[int, float]]]]: ...

class Program:
    def __init__(self, device: Device, timed: bool, /) -> None: ...
    def take_costs(self) -> list[tuple[float, float, float, float]]: ...
    def run(
        self,
        tokens: Sequence[int],
        rope_positions: Sequence[int],
        chunks: Sequence[tuple[int, int, list[int]]],
        selected: Sequence[int],
        replaced: Sequence[int],
        embeddings: _Floats,
        cache: KvCache | None,
    ) -> None: ...
