"""The published FP8 formats. In each, a weight is its stored value times its scale."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import SCALE_GROUP, TensorSlice
from treadle.checkpoint.config import Config
from treadle.checkpoint.stored import StoredTensor
from treadle.errors import LoadError

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # after "weight"; despite its name, the first multiplies


@dataclass(frozen=True)
class Fp8Config:
    block: tuple[int, int] | None  # rows and columns, where the config names a block size

    @classmethod
    def from_config(cls, config: Config) -> "Fp8Config | None":
        if not config.has("quantization_config"):
            return None
        settings = config.section("quantization_config")
        method = settings.get("quant_method", str)
        if method == "fp8":
            found = [(settings.get("fmt", str, "e4m3") == "e4m3", settings, "weight_block_size")]
        else:
            groups = settings.section("config_groups")
            weights = [groups.section(name).section("weights") for name in groups.keys]
            found = [(_is_fp8(own), own, "block_structure") for own in weights]
        if method not in ("fp8", "compressed-tensors") or not all(ok for ok, _, _ in found):
            raise config.error(
                f"this checkpoint is quantised with {method}, and Treadle reads only the FP8 E4M3 "
                "of fp8 and compressed-tensors. Use the unquantised one"
            )
        blocks = {own.get(key, tuple[int, int]) for _, own, key in found if own.has(key)}
        block = blocks.pop() if blocks else None
        if blocks or (block and (min(block) < 1 or block[1] % SCALE_GROUP)):
            raise config.error(f"FP8 blocks must all be one size, a multiple of {SCALE_GROUP} wide")
        return cls(block)

    def tile(self, name: str, shape: tuple[int, ...], scale: StoredTensor) -> tuple[int, int]:
        """The rows and columns under each scale. Edge blocks are short, so dividing cannot tell."""
        *stack, rows, columns = shape
        if self.block:
            grid = -(-rows // self.block[0]), -(-columns // self.block[1])
            if scale.shape == (*stack, *grid):
                return self.block
        if scale.shape in ((*stack, rows), (*stack, rows, 1)):
            return 1, columns
        if scale.size == math.prod(stack):
            return rows, columns
        raise LoadError(
            f"{name} is {list(shape)}, and scales of {list(scale.shape)} do not fit it."
        )

    def read_scales(self, rows: TensorSlice, scale: StoredTensor) -> NDArray[np.float32]:
        """Implements TensorSource.scales."""
        height, width = self.tile(rows.name, rows.shape, scale)
        down, across = -(-rows.shape[-2] // height), -(-rows.width // width)
        matrix, row = np.divmod(np.arange(rows.first, rows.first + rows.count), rows.shape[-2])
        lines = matrix * down + row // height
        values: NDArray[Any] = scale.read(lines[0] * across, (lines[-1] + 1 - lines[0]) * across)
        grid = values.astype(np.float32).reshape(-1, across)
        if not np.isfinite(grid).all():
            raise LoadError(f"The scales of {rows.name} are not all finite.")
        by_row: NDArray[np.float32] = grid[lines - lines[0]]
        return by_row[:, np.arange(0, rows.width, SCALE_GROUP) // width]


def _is_fp8(weights: Config) -> bool:
    kind = weights.get("type", str, "int"), weights.get("num_bits", int, 8)
    return kind == ("float", 8) and weights.get("strategy", str) in ("tensor", "channel", "block")
