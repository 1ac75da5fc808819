"""Images in a prompt. Each stands in for a run of tokens, row by row."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Image:
    start: int  # its first token's position
    rows: int  # of tokens
    columns: int
    digest: bytes  # of its size and pixels: all images have the same token ids
    pixels: NDArray[np.uint8] = field(compare=False, repr=False)  # [height, width, 3], resized
    levels: NDArray[np.float32] = field(compare=False, repr=False)  # [256, 3]: what a byte becomes

    @property
    def end(self) -> int:
        return self.start + self.rows * self.columns

    def normalised(self) -> NDArray[np.float32]:
        return self.levels[self.pixels, np.arange(3)]


def overlapping(images: Sequence[Image], start: int, end: int) -> list[Image]:
    return [image for image in images if image.start < end and start < image.end]


def rope_positions(images: Sequence[Image], start: int, end: int) -> Iterator[int]:
    """Time, row and column for each token. An image takes as many positions as its longer side."""
    for position in range(start, end):
        time, row, column = position, 0, 0
        for image in images:
            if image.end <= position:
                time -= image.rows * image.columns - max(image.rows, image.columns)
            elif image.start <= position:
                time -= position - image.start
                row, column = divmod(position - image.start, image.columns)
        yield from (time, time + row, time + column)
