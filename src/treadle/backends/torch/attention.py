"""Paged attention for a whole pass at once. passes.py describes the layout."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from treadle.backends.base import CacheShape
from treadle.backends.torch.buckets import PAGE, SPAN
from treadle.backends.torch.device import Device

HIDDEN = -1e30  # finite, so that a row that sees nothing gives no NaN


class KvCache:
    """For each layer, keys and then any values, as [heads, slots, head_dim]. The last page is for
    padding to write to, and is never read."""

    def __init__(self, device: Device, shape: CacheShape, slots: int, dtype: torch.dtype) -> None:
        size, parts = (
            (shape.num_kv_heads, slots + PAGE, shape.head_dim),
            1 if shape.latent_dim else 2,
        )
        self.layers = [
            [device.zeros(size, dtype) for _ in range(parts)] for _ in range(shape.num_layers)
        ]

    def read(self, slots: Tensor) -> Tensor:
        """[heads, slots, bytes]"""
        parts = [stored.index_select(1, slots) for layer in self.layers for stored in layer]
        return torch.cat(parts, 2).cpu().view(torch.uint8)

    def write(self, slots: Tensor, contents: Tensor) -> None:
        parts = [stored for layer in self.layers for stored in layer]
        given = contents.view(parts[0].dtype).to(slots.device).nan_to_num(0, 0, 0)
        for index, stored in enumerate(parts):
            size = stored.shape[2]
            stored.index_copy_(1, slots, given.narrow(2, index * size, size))

    def exchange(self, layer: int, new: list[Tensor], slots: Tensor, pages: Tensor) -> list[Tensor]:
        """Writes the new rows, and reads the pages."""
        read = []
        for stored, rows in zip(self.layers[layer], new, strict=True):
            heads, _, size = stored.shape
            # The cache stays finite, so that a hidden slot times a zero weight is zero.
            rows = rows.to(stored.dtype).nan_to_num(0, 0, 0).view(len(rows), heads, size)
            stored.index_copy_(1, slots, rows.transpose(0, 1))
            read.append(
                stored.view(heads, -1, PAGE * size).index_select(1, pages).view(heads, -1, size)
            )
        return read


class Context:
    """What a pass's rows may see. Queries are [rows, heads, group, size], and keys and values are
    [heads, positions, size]."""

    def __init__(self, device: Device, positions: Tensor, pages: Tensor, sees: Tensor) -> None:
        self._device, self._decoding = device, not len(sees)
        self.pages, starts, owners = pages[0], pages[1], pages[2]  # lazy tensors cannot unbind
        places = starts[:, None] + torch.arange(PAGE, device=starts.device)
        if self._decoding:
            self._owners = owners[:: SPAN // PAGE].contiguous()
            self._ages = positions.index_select(0, self._owners)[:, None] - places.view(-1, SPAN)
            rows = torch.arange(len(positions), device=starts.device)
            self._owned = (rows[:, None] == self._owners).float()  # [rows, spans]
            self._unowned = (1 - self._owned[..., None]) * HIDDEN
        else:
            self._ages = (
                (positions[:, None, None] - places).masked_fill(~sees[..., None], -1).flatten(1)
            )
        self._biases: dict[int | None, Tensor] = {}

    def attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None
    ) -> Tensor:
        if window not in self._biases:
            hidden = (self._ages < 0) | (self._ages >= window) if window else self._ages < 0
            dtype = torch.float32 if self._decoding else keys.dtype
            self._biases[window] = bias_for(hidden, dtype)
        attend = self._by_spans if self._decoding else under_bias
        return attend(queries.to(keys.dtype), keys, values, scale, self._biases[window])

    def _by_spans(
        self, queries: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor
    ) -> Tensor:
        rows, heads, group, size = queries.shape
        count, product = len(self._owners), self._device.float_product
        own = queries.transpose(0, 1).index_select(1, self._owners).reshape(-1, group, size)
        scores = product(own, keys.view(-1, SPAN, size).mT).view(heads, count, group, SPAN)
        scores = torch.add(bias[:, None], scores, alpha=scale)
        # [heads, rows, spans, group], and then the largest of each row's own spans.
        peaks = (scores.max(-1).values.nan_to_num()[:, None] + self._unowned).max(2).values
        weights = (scores - peaks.index_select(1, self._owners)[..., None]).exp()
        parts = product(
            weights.to(values.dtype).view(-1, group, SPAN),
            values.unflatten(1, (count, SPAN)).flatten(0, 1),
        )
        parts = torch.cat([parts, weights.sum(-1).view(-1, group, 1)], -1)
        # A product sums in a fixed order, but would pass one request's NaN on to the others.
        sums: Tensor = (self._owned @ parts.view(heads, count, -1).nan_to_num(0, 0, 0)).view(
            heads, rows, group, -1
        )
        return (sums[..., :-1] / sums[..., -1:].clamp(min=1e-30)).transpose(0, 1).reshape(rows, -1)


def bias_for(hidden: Tensor, dtype: torch.dtype) -> Tensor:
    least = max(HIDDEN, torch.finfo(dtype).min / 2)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, least)


def under_bias(queries: Tensor, keys: Tensor, values: Tensor, scale: float, bias: Tensor) -> Tensor:
    group = queries.shape[2]
    keys, values = (own[:, None].expand(-1, group, -1, -1) for own in (keys, values))
    out = scaled_dot_product_attention(queries.permute(1, 2, 0, 3), keys, values, bias, scale=scale)
    return out.permute(2, 0, 1, 3).flatten(1)
