"""What an engine needs of the other processes that run its model."""

from contextlib import AbstractContextManager, nullcontext

from treadle.backends.base import Backend, Batch, Blocks
from treadle.engine.seat import Seat


class Ranks:
    """This one has no others. `treadle.cluster` has the leader of several, and its followers."""

    rank = 0
    fault = ""  # why the ranks can no longer run

    def __init__(self, seat: Seat | None = None) -> None:
        self.seat = seat

    def least(self, number: int) -> int:
        """Of the numbers that all the ranks give. It waits for them."""
        return number

    def join(self, backend: Backend) -> None:
        pass

    def in_step(self) -> AbstractContextManager[None]:
        """Around work that the others mirror, and that therefore cannot stop halfway."""
        return nullcontext()

    def announce(self, batch: Batch) -> None:
        """Has the others run the trunk on it, and the head on all of its selected rows."""

    def collect(self, blocks: list[int], own: Blocks, kv_heads: int) -> Blocks:
        """Adds the other ranks' heads."""
        return own

    def distribute(self, blocks: list[int], contents: Blocks) -> Blocks:
        """Has the others store their heads, and returns this rank's."""
        return contents
