"""Which part of a model one rank holds."""

from dataclasses import dataclass

from treadle.errors import LoadError


@dataclass(frozen=True)
class ShardSpec:
    rank: int = 0
    world_size: int = 1
    expert_parallel: bool = False  # whole experts, in place of a part of each
    alignment: int = 16  # a width is cut on multiples of this

    def partition(self, count: int, rank: int | None = None) -> range:
        """Of `count` things, as even a part as there can be."""
        if count < self.world_size:
            raise LoadError(f"{self.world_size} ranks cannot share a width of {count}.")
        rank = self.rank if rank is None else rank
        return range(count * rank // self.world_size, count * (rank + 1) // self.world_size)

    def width(self, size: int) -> range:
        alignment = self.alignment if size >= self.alignment * self.world_size else 1
        own = self.partition(-(-size // alignment))
        return range(own.start * alignment, min(own.stop * alignment, size))

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        def works(world_size: int) -> bool:
            return heads % world_size == 0 and (
                kv_heads % world_size == 0 or world_size % kv_heads == 0
            )

        if not works(self.world_size):
            sizes = ", ".join(str(own) for own in range(1, heads + 1) if works(own))
            raise LoadError(
                f"--tensor-parallel-size {self.world_size} cannot split {heads} attention heads "
                f"over {kv_heads} KV head{'s' * (kv_heads > 1)}. These sizes can: {sizes}."
            )
        return self.partition(heads), self.kv_heads(kv_heads)

    def kv_heads(self, count: int) -> range:
        """With more ranks than heads, neighbours each keep a copy of the same one."""
        first = self.rank * count // self.world_size
        return range(first, first + max(count // self.world_size, 1))


UNSHARDED = ShardSpec()


def scaled(heads: range, size: int) -> range:
    """The values of these heads."""
    return range(heads.start * size, heads.stop * size)
