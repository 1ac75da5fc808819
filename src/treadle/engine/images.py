"""Describes the images in a prompt, and the rope positions that they give its tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Image:
    """Holds one resized image, which stands in for a grid of the prompt's tokens, row by row."""

    start: int  # its first token's position
    rows: int  # of tokens
    columns: int
    digest: bytes  # of its size and pixels: all images have the same token ids
    pixels: NDArray[np.uint8] = field(compare=False, repr=False)  # [height, width, 3], resized
    levels: NDArray[np.float32] = field(compare=False, repr=False)  # [256, 3]: float for each byte

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    def normalised(self) -> NDArray[np.float32]:
        """Return the pixels as the normalised floats that the vision tower takes."""
        return self.levels[self.pixels, np.arange(3)]


def images_in_range(images: Sequence[Image], start: int, end: int) -> list[Image]:
    """Return the images that have a token among the positions from `start` to `end`."""
    return [image for image in images if image.start < end and start < image.end]


def mrope_positions(images: Sequence[Image], start: int, end: int) -> Iterator[int]:
    """Yield the M-RoPE time, row and column of each token from `start` to `end`, flattened.

    An image advances the time by as many positions as its longer side has tokens.
    """
    for position in range(start, end):
        time, row, column = position, 0, 0
        for image in images:
            if image.end <= position:
                time -= image.rows * image.columns - max(image.rows, image.columns)
            elif image.start <= position:
                time -= position - image.start
                row, column = divmod(position - image.start, image.columns)
        yield from (time, time + row, time + column)
