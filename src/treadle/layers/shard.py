"""Divides a model's heads, features and experts among tensor-parallel ranks."""

from dataclasses import dataclass

from treadle.errors import LoadError


@dataclass(frozen=True)
class ShardSpec:
    """Says which rank this is, and works out which part of each dimension it holds."""

    rank: int = 0
    world_size: int = 1
    expert_parallel: bool = False  # a rank holds whole experts, in place of a part of each
    alignment: int = 16  # partition_aligned cuts on multiples of this

    def partition(self, size: int, rank: int | None = None) -> range:
        """Divide range(size) as evenly as possible, and return this rank's part, or `rank`'s."""
        if size < self.world_size:
            raise LoadError(f"{self.world_size} ranks cannot share a width of {size}.")
        rank = self.rank if rank is None else rank
        return range(size * rank // self.world_size, size * (rank + 1) // self.world_size)

    def partition_aligned(self, size: int) -> range:
        """Return this rank's part of range(size), cut on multiples of `alignment`.

        A size that is too small to give every rank that much is cut without alignment.
        """
        alignment = self.alignment if size >= self.alignment * self.world_size else 1
        groups = self.partition(-(-size // alignment))
        return range(groups.start * alignment, min(groups.stop * alignment, size))

    def partition_heads(self, num_heads: int, num_kv_heads: int) -> tuple[range, range]:
        """Return this rank's query heads and KV heads. Raises LoadError if they do not divide."""

        def divides_heads(world_size: int) -> bool:
            """Return whether this many ranks can each hold an equal number of heads."""
            return num_heads % world_size == 0 and (
                num_kv_heads % world_size == 0 or world_size % num_kv_heads == 0
            )

        if not divides_heads(self.world_size):
            sizes = ", ".join(str(size) for size in range(1, num_heads + 1) if divides_heads(size))
            noun = "KV heads" if num_kv_heads > 1 else "KV head"
            raise LoadError(
                f"--tensor-parallel-size {self.world_size} cannot split {num_heads} attention "
                f"heads over {num_kv_heads} {noun}. These sizes can: {sizes}."
            )
        return self.partition(num_heads), self.kv_heads(num_kv_heads)

    def kv_heads(self, num_kv_heads: int) -> range:
        """Return this rank's KV heads. With more ranks than heads, neighbours replicate one."""
        start = self.rank * num_kv_heads // self.world_size
        return range(start, start + max(num_kv_heads // self.world_size, 1))


UNSHARDED = ShardSpec()


def head_features(heads: range, head_dim: int) -> range:
    """Return the range of features that these heads occupy when heads lie side by side."""
    return range(heads.start * head_dim, heads.stop * head_dim)
