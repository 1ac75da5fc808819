"""The models' operations, in PyTorch. The residual stream and the routers are float32."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor
from torch.nn import functional

from treadle.backends import collectives
from treadle.backends.ops import Rope, Routing
from treadle.backends.torch import experts
from treadle.backends.torch.attention import Context, KvCache, bias_for, under_bias
from treadle.backends.torch.device import Device
from treadle.backends.torch.matmul import gate, halves, multiply
from treadle.backends.torch.store import WeightStore
from treadle.backends.weights import Matrix, Vector


@dataclass
class Resident:
    """What stays on the device from one step to the next."""

    device: Device
    dtype: torch.dtype
    weights: WeightStore
    experts: str  # "masked", "routed" or "auto"
    cache: KvCache | None = None
    ropes: dict[int, Tensor] = field(default_factory=dict)  # by id: [axes, frequencies]

    def experts_for(self, activations: str) -> str:
        return self.device.default_experts(activations) if self.experts == "auto" else self.experts

    def add_rope(self, rope: Rope) -> None:
        """Each frequency goes in the row of its own axis."""
        axes = torch.tensor(rope.axes or [0] * len(rope.frequencies))
        table = functional.one_hot(axes).T * torch.tensor(rope.frequencies)
        self.ropes[id(rope)] = table.to(self.device.name)


class TorchOps:
    """Implements Ops[Tensor], for rows that need nothing but themselves. Routes are a row's weights
    and then its experts, and a rotation is its cosines and then its signed sines."""

    def __init__(self, resident: Resident, rope_positions: Tensor | None = None) -> None:
        self._resident, self._device, self._dtype = resident, resident.device, resident.dtype
        self._matrices, self._vectors = resident.weights.matrices, resident.weights.vectors
        self._rope_positions = rope_positions  # [axes, rows]

    def linear(self, x: Tensor, matrix: Matrix, bias: Vector | None = None) -> Tensor:
        out = multiply(self._device, x[None], self._matrices[matrix])[0]
        if bias is not None:
            out = out + self._vectors[bias]
        return gate(out) if matrix.gated else out

    def linear_per_head(self, x: Tensor, matrix: Matrix) -> Tensor:
        heads = x.unflatten(1, (len(matrix.experts), -1)).transpose(0, 1)
        return multiply(self._device, heads, self._matrices[matrix]).transpose(0, 1).flatten(1)

    def gelu(self, x: Tensor) -> Tensor:
        return functional.gelu(x)

    def rms_norm(self, x: Tensor, weight: Vector, epsilon: float) -> Tensor:
        own = self._vectors[weight]
        runs = x.float().unflatten(1, (-1, len(own)))
        return functional.rms_norm(runs, [len(own)], own, epsilon).flatten(1)

    def split(self, x: Tensor, widths: Sequence[int]) -> list[Tensor]:
        return [x[:, start:end] for start, end in pairwise([0, *accumulate(widths)])]

    def concat(self, left: Tensor, right: Tensor, heads: int = 1) -> Tensor:
        return torch.cat([own.unflatten(1, (heads, -1)) for own in (left, right)], 2).flatten(1)

    def merge_rows(self, x: Tensor, count: int) -> Tensor:
        return x.reshape(len(x) // count, -1)

    def rope_cos_sin(self, rope: Rope) -> Tensor:
        assert self._rope_positions is not None
        table = self._resident.ropes[id(rope)]
        angles = (self._rope_positions[: len(table), :, None].float() * table[:, None]).sum(0)
        cosines, sines = angles.cos() * rope.scale, angles.sin() * rope.scale
        return torch.cat([cosines, cosines, -sines, sines], 1)

    def rope(self, x: Tensor, cos_sin: Tensor, adjacent: bool = False) -> Tensor:
        half = cos_sin.shape[1] // 4
        cosines, sines = halves(cos_sin.view(-1, 2, 2, half), 1)
        pairs = x.unflatten(1, (-1, half, 2)).mT if adjacent else x.unflatten(1, (-1, 2, half))
        turned = torch.addcmul(pairs * cosines, pairs.flip(2), sines)
        return (turned.mT if adjacent else turned).flatten(1)

    def route(self, logits: Tensor, routing: Routing, bias: Vector | None = None) -> Tensor:
        steering = None if bias is None else self._vectors[bias]
        weights, chosen = experts.route(logits, routing, steering)
        return torch.cat([weights, chosen.float()], 1)

    def experts(self, x: Tensor, routes: Tensor, gate_up: Matrix, down: Matrix) -> Tensor:
        weights, chosen = halves(routes, 1)
        first, second = self._matrices[gate_up], self._matrices[down]
        masks = len(down.experts) == 1 or self._resident.experts_for(first.activations) == "masked"
        chosen = chosen.long()
        if down.shard_start is not None:
            chosen = chosen - down.shard_start
            chosen = chosen.masked_fill(chosen < 0, len(down.experts)).clamp(max=len(down.experts))
        mix = (
            experts.masked if masks else partial(experts.routed, some=down.shard_start is not None)
        )
        return mix(self._device, x.to(first.dtype), weights, chosen, first, second)

    def all_reduce(self, x: Tensor) -> Tensor:
        total = x.float().contiguous()
        self._device.mark_step()
        torch.distributed.all_reduce(total)
        return total

    def all_gather(self, x: Tensor, widths: Sequence[int]) -> Tensor:
        padded = functional.pad(x, (0, max(widths) - x.shape[1])).contiguous()
        self._device.mark_step()
        parts = collectives.gather(padded)
        return torch.cat([own[:, :width] for own, width in zip(parts, widths, strict=True)], 1)

    def select_rows(self, x: Tensor) -> Tensor:
        return x  # the backend picks them afterwards, so that their count is in no graph's shape

    def scale(self, x: Tensor, factor: float) -> Tensor:
        return x if factor == 1 else x * factor

    def add(self, x: Tensor, update: Tensor, factor: float = 1.0) -> Tensor:
        return torch.add(x.float(), update, alpha=factor)


class TrunkOps(TorchOps):
    """Takes the tensors of a Pass."""

    def __init__(
        self,
        resident: Resident,
        rows: Tensor,
        pages: Tensor,
        sees: Tensor,
        images: Tensor,
        states: Tensor,
    ) -> None:
        super().__init__(resident, rows[4:])
        self._tokens, self._slots, self._images = rows[0], rows[2], images
        self._states = states
        self._context = Context(resident.device, rows[1], pages, sees)

    def embed(self, table: Matrix) -> Tensor:
        rows = self._tokens - (table.shard_start or 0)
        x = self._matrices[table].look_up(rows.clamp(0, table.outputs - 1)).float()
        if table.shard_start is not None:
            x = x.masked_fill(((rows < 0) | (rows >= table.outputs))[:, None], 0)
        if not self._images.numel():
            return x
        return x.masked_fill(self._tokens[:, None] < 0, 0) + self._images

    def hidden_states(self, width: int) -> Tensor:
        return self._states

    def attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        layer: int,
        scale: float,
        window: int | None,
    ) -> Tensor:
        return self._attend(queries, [keys, values], layer, scale, window)

    def latent_attention(
        self, queries: Tensor, latents: Tensor, layer: int, scale: float, rank: int
    ) -> Tensor:
        return self._attend(queries, [latents], layer, scale, None, rank)

    def _attend(
        self,
        queries: Tensor,
        new: list[Tensor],
        layer: int,
        scale: float,
        window: int | None,
        rank: int = 0,
    ) -> Tensor:
        assert self._resident.cache is not None
        read = self._resident.cache.exchange(layer, new, self._slots, self._context.pages)
        keys, values = read[0], read[0][..., :rank] if rank else read[1]
        grouped = queries.unflatten(1, (len(keys), -1, keys.shape[2]))
        return self._context.attend(grouped, keys, values, scale, window)


class EncoderOps(TorchOps):
    """`places` is [3, rows]: each patch's window, or -1 for padding, and its two positions."""

    def __init__(self, resident: Resident, places: Tensor) -> None:
        super().__init__(resident, places[1:])
        windows, self._padding = places[0], places[0] < 0
        self._biases = {
            True: bias_for(windows[:, None] != windows, self._dtype),
            False: bias_for(self._padding[None], self._dtype),
        }

    def patch_attention(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        heads: int,
        scale: float,
        windowed: bool,
    ) -> Tensor:
        queries, keys, values = (
            own.to(self._dtype).masked_fill(self._padding[:, None], 0).unflatten(1, (heads, -1))
            for own in (queries, keys, values)
        )
        keys, values = keys.transpose(0, 1), values.transpose(0, 1)
        return under_bias(queries[:, :, None], keys, values, scale, self._biases[windowed])
