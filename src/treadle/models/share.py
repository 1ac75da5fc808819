"""Which part of a model one rank holds."""

from dataclasses import dataclass

from treadle.errors import LoadError


@dataclass(frozen=True)
class Share:
    rank: int = 0
    ranks: int = 1
    by_expert: bool = False  # whole experts, in place of a part of each
    unit: int = 16  # a width is cut on multiples of this

    def some(self, count: int, rank: int | None = None) -> range:
        """Of `count` things, as even a part as there can be."""
        if count < self.ranks:
            raise LoadError(f"{self.ranks} ranks cannot share a width of {count}.")
        rank = self.rank if rank is None else rank
        return range(count * rank // self.ranks, count * (rank + 1) // self.ranks)

    def width(self, size: int) -> range:
        unit = self.unit if size >= self.unit * self.ranks else 1
        own = self.some(-(-size // unit))
        return range(own.start * unit, min(own.stop * unit, size))

    def heads(self, heads: int, kv_heads: int) -> tuple[range, range]:
        def works(ranks: int) -> bool:
            return heads % ranks == 0 and (kv_heads % ranks == 0 or ranks % kv_heads == 0)

        if not works(self.ranks):
            sizes = ", ".join(str(own) for own in range(1, heads + 1) if works(own))
            raise LoadError(
                f"--tensor-parallel-size {self.ranks} cannot split {heads} attention heads "
                f"over {kv_heads} KV head{'s' * (kv_heads > 1)}. These sizes can: {sizes}."
            )
        return self.some(heads), self.kv_heads(kv_heads)

    def kv_heads(self, count: int) -> range:
        """With more ranks than heads, neighbours each keep a copy of the same one."""
        first = self.rank * count // self.ranks
        return range(first, first + max(count // self.ranks, 1))


WHOLE = Share()


def scaled(heads: range, size: int) -> range:
    """The values of these heads."""
    return range(heads.start * size, heads.stop * size)
