"""Rounds tensors to FP8, a slice at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8, TensorSlice, TensorSource, read_floats
from treadle.errors import LoadError

BLOCK_SIZE = 128  # the side of a block that shares a scale, and the rows that are quantised at once


@dataclass(frozen=True)
class Fp8Scheme:
    """Says how to quantise a checkpoint to FP8, and so which published format it is written in."""

    by_block: bool  # whether a scale covers a block, and not an output channel
    fp8_max: int  # 448, or Gaudi2's 240
    static_activations: bool  # whether activations have stored scales

    @property
    def scale_suffix(self) -> str:
        """Return what the format appends to a weight's name to name its scales."""
        return "_scale_inv" if self.by_block else "_scale"

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        """Return the shape of the scales for a weight of this shape."""
        *leading_dims, num_rows, num_columns = shape
        if self.by_block:
            return *leading_dims, -(-num_rows // BLOCK_SIZE), -(-num_columns // BLOCK_SIZE)
        return *leading_dims, num_rows, 1

    def quantization_config(self, ignored: list[str]) -> dict[str, Any]:
        """Return config.json's quantization_config. `ignored` names the modules not in FP8."""
        if self.by_block:
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [BLOCK_SIZE, BLOCK_SIZE],
                "modules_to_not_convert": ignored,
                "ignored_layers": ignored,
            }
        common = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
        inputs = (
            {"strategy": "tensor"}
            if self.static_activations
            else {"strategy": "token", "dynamic": True}
        )
        group = {
            "targets": ["Linear"],
            "weights": common | {"strategy": "channel"},
            "input_activations": common | inputs,
        }
        return {
            "quant_method": "compressed-tensors",
            "format": "float-quantized",
            "quantization_status": "compressed",
            "config_groups": {"group_0": group},
            "ignore": ignored,
        }

    def quantise(
        self, source: TensorSource, name: str, shape: tuple[int, ...]
    ) -> Iterator[NDArray[Any]]:
        """Yield a tensor's FP8 values a few rows at a time, and after them all its scales."""
        *leading_dims, num_rows, num_columns = shape
        tile_width = BLOCK_SIZE if self.by_block else num_columns
        all_scales = []
        for expert_start in range(0, math.prod(leading_dims) * num_rows, num_rows):
            for row in range(0, num_rows, BLOCK_SIZE):
                rows = TensorSlice(name, shape, expert_start + row, min(BLOCK_SIZE, num_rows - row))
                values = read_floats(source, rows)
                tile_starts = np.arange(0, num_columns, tile_width)
                amax = np.maximum.reduceat(abs(values), tile_starts, axis=1)
                if not np.isfinite(amax).all():
                    raise LoadError(f"{name} holds values that are not finite.")
                if self.by_block:
                    amax = amax.max(0, keepdims=True)
                scales = np.maximum(amax / np.float32(self.fp8_max), np.finfo(np.float32).tiny)
                values /= scales.repeat(tile_width, 1)[:, :num_columns]
                yield values.clip(-self.fp8_max, self.fp8_max, out=values).astype(FLOAT8)
                all_scales.append(scales)
        yield from all_scales
