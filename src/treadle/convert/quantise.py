"""Rounds tensors to FP8, a slice at a time."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import FLOAT8, TensorSlice, TensorSource, read_floats
from treadle.errors import LoadError

BLOCK = 128


@dataclass(frozen=True)
class Scheme:
    by_block: bool  # or else by channel
    largest: int  # 448, or Gaudi2's 240
    static: bool  # whether activations have stored scales

    @property
    def scale_suffix(self) -> str:
        return "_scale_inv" if self.by_block else "_scale"

    def scale_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        *stack, rows, columns = shape
        return (
            (*stack, -(-rows // BLOCK), -(-columns // BLOCK))
            if self.by_block
            else (*stack, rows, 1)
        )

    def describe(self, ignored: list[str]) -> dict[str, Any]:
        """config.json's quantization_config. `ignored` names the modules that are not FP8."""
        if self.by_block:
            return {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [BLOCK, BLOCK],
                "modules_to_not_convert": ignored,
                "ignored_layers": ignored,
            }
        common = {"type": "float", "num_bits": 8, "symmetric": True, "dynamic": False}
        inputs = {"strategy": "tensor"} if self.static else {"strategy": "token", "dynamic": True}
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
        """Yields the tensor's codes, and after them its scales."""
        *stack, rows, columns = shape
        width, all_scales = BLOCK if self.by_block else columns, []
        for start in range(0, math.prod(stack) * rows, rows):
            for first in range(0, rows, BLOCK):
                values = read_floats(
                    source, TensorSlice(name, shape, start + first, min(BLOCK, rows - first))
                )
                peaks = np.maximum.reduceat(abs(values), np.arange(0, columns, width), axis=1)
                if not np.isfinite(peaks).all():
                    raise LoadError(f"{name} holds values that are not finite.")
                peaks = peaks.max(0, keepdims=True) if self.by_block else peaks
                scales = np.maximum(peaks / np.float32(self.largest), np.finfo(np.float32).tiny)
                values /= scales.repeat(width, 1)[:, :columns]
                yield values.clip(-self.largest, self.largest, out=values).astype(FLOAT8)
                all_scales.append(scales)
        yield from all_scales
