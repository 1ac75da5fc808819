"""Reads the scales of FP8 checkpoints, in which a weight is its stored value times a scale."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.weights import SCALE_GROUP, TensorSlice
from treadle.checkpoint.stored import StoredTensor
from treadle.errors import LoadError

SCALE_SUFFIXES = ("_scale_inv", "_scale")  # after "weight"; despite its name, the first multiplies


@dataclass(frozen=True)
class Fp8Config:
    """Says how a checkpoint's FP8 scales are laid out: by block, by channel or by tensor."""

    block_size: tuple[int, int] | None  # rows and columns, if the config names a block size

    def tile_shape(self, name: str, shape: tuple[int, ...], scale: StoredTensor) -> tuple[int, int]:
        """Return how many rows and columns of a tensor each of its scales covers.

        Blocks at the edges are short, so dividing the two shapes would not tell. Raises LoadError
        if the scales fit no layout.
        """
        *leading_dims, num_rows, num_columns = shape
        if self.block_size:
            grid = -(-num_rows // self.block_size[0]), -(-num_columns // self.block_size[1])
            if scale.shape == (*leading_dims, *grid):
                return self.block_size
        if scale.shape in ((*leading_dims, num_rows), (*leading_dims, num_rows, 1)):
            return 1, num_columns
        if scale.size == math.prod(leading_dims):
            return num_rows, num_columns
        raise LoadError(
            f"{name} is {list(shape)}, and scales of {list(scale.shape)} do not fit it."
        )

    def read_scales(self, rows: TensorSlice, scale: StoredTensor) -> NDArray[np.float32]:
        """Read the scales of these rows, as one for each row and each SCALE_GROUP columns."""
        tile_height, tile_width = self.tile_shape(rows.name, rows.shape, scale)
        rows_per_expert = rows.shape[-2]  # a dense tensor counts as one expert
        tiles_down = -(-rows_per_expert // tile_height)
        tiles_across = -(-rows.width // tile_width)
        expert, row = np.divmod(
            np.arange(rows.first_row, rows.first_row + rows.num_rows), rows_per_expert
        )
        tile_rows = expert * tiles_down + row // tile_height  # for each weight row
        num_tile_rows = tile_rows[-1] + 1 - tile_rows[0]
        values: NDArray[Any] = scale.read(tile_rows[0] * tiles_across, num_tile_rows * tiles_across)
        grid = values.astype(np.float32).reshape(-1, tiles_across)
        if not np.isfinite(grid).all():
            raise LoadError(f"The scales of {rows.name} are not all finite.")
        by_row: NDArray[np.float32] = grid[tile_rows - tile_rows[0]]
        return by_row[:, np.arange(0, rows.width, SCALE_GROUP) // tile_width]
