"""Implements the paged KV cache and attention in plain PyTorch, for a whole forward pass at once.

model_input.py describes how a pass's rows and pages are laid out.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from treadle.backends.base import CacheShape
from treadle.backends.torch.buckets import PAGE_SIZE, SPAN_SIZE
from treadle.backends.torch.device import Device
from treadle.backends.torch.model_input import PAGE_IDS, PAGE_ROWS, PAGE_STARTS, WINDOW_PAGE_IDS

MASK_VALUE = -1e30  # finite, so that a row that attends to nothing gives no NaN


class KvCache:
    """Holds each layer's keys and values (or its latents alone), as [KV heads, slots, head_dim].

    After `num_slots` comes one spare page, which rows of padding write to and nothing reads.
    """

    def __init__(
        self, device: Device, shape: CacheShape, num_slots: int, dtype: torch.dtype
    ) -> None:
        self.num_slots = num_slots
        size = (shape.num_kv_heads, num_slots + PAGE_SIZE, shape.head_dim)
        tensors_per_layer = 1 if shape.latent_dim else 2
        self.layers = [
            [device.zeros(size, dtype) for _ in range(tensors_per_layer)]
            for _ in range(shape.num_layers)
        ]

    def read_bytes(self, slots: Tensor) -> Tensor:
        """Copy these slots of all layers to the host, as [KV heads, slots, bytes]."""
        parts = [cache.index_select(1, slots) for layer in self.layers for cache in layer]
        return torch.cat(parts, 2).cpu().view(torch.uint8)

    def write_bytes(self, slots: Tensor, contents: Tensor) -> None:
        """Overwrite these slots with bytes from `read_bytes`. NaN and infinities become zeros."""
        caches = [cache for layer in self.layers for cache in layer]
        values = contents.view(caches[0].dtype).to(slots.device).nan_to_num(0, 0, 0)
        for index, cache in enumerate(caches):
            head_dim = cache.shape[2]
            cache.index_copy_(1, slots, values.narrow(2, index * head_dim, head_dim))

    def write(self, layer: int, new_kv: list[Tensor], slot_mapping: Tensor) -> None:
        """Write a pass's keys and values to a layer's slots.

        `new_kv` is the keys and the values, or the latents alone, each [rows, KV heads * head_dim].
        """
        for cache, rows in zip(self.layers[layer], new_kv, strict=True):
            num_heads, _, head_dim = cache.shape
            # The cache stays finite, so that a masked slot times a zero weight is zero.
            rows = rows.to(cache.dtype).nan_to_num(0, 0, 0).view(len(rows), num_heads, head_dim)
            cache.index_copy_(1, slot_mapping, rows.transpose(0, 1))

    def gather(self, layer: int, page_ids: Tensor) -> list[Tensor]:
        """Return these pages of a layer's keys and values, as [KV heads, positions, head_dim]."""
        gathered = []
        for cache in self.layers[layer]:
            num_heads, _, head_dim = cache.shape
            pages = cache.view(num_heads, -1, PAGE_SIZE * head_dim).index_select(1, page_ids)
            gathered.append(pages.view(num_heads, -1, head_dim))
        return gathered


class PagedAttention:
    """Holds one forward pass's attention metadata, which all layers share, and attends with it.

    It is built from the rows' positions, and a ModelInput's `page_table` and `page_mask`.
    """

    def __init__(
        self, device: Device, positions: Tensor, page_table: Tensor, page_mask: Tensor
    ) -> None:
        self._device = device
        self._decoding = len(page_mask) == 0
        # One index at a time, since lazy tensors cannot unbind.
        self.page_ids = page_table[PAGE_IDS]
        self.window_page_ids = page_table[WINDOW_PAGE_IDS]
        page_starts, page_rows = page_table[PAGE_STARTS], page_table[PAGE_ROWS]
        key_positions = page_starts[:, None] + torch.arange(PAGE_SIZE, device=page_starts.device)
        # `_distances` is the query's position minus the key's, and is negative for a masked key.
        # It is [spans, SPAN_SIZE] in decoding, and [rows, positions] in prefill.
        if self._decoding:
            self._span_rows = page_rows[:: SPAN_SIZE // PAGE_SIZE].contiguous()
            query_positions = positions.index_select(0, self._span_rows)
            self._distances = query_positions[:, None] - key_positions.view(-1, SPAN_SIZE)
            rows = torch.arange(len(positions), device=page_starts.device)
            self._row_has_span = (rows[:, None] == self._span_rows).float()  # [rows, spans]
            self._other_spans_bias = (1 - self._row_has_span[..., None]) * MASK_VALUE
        else:
            distances = positions[:, None, None] - key_positions
            self._distances = distances.masked_fill(~page_mask[..., None], -1).flatten(1)
        self._bias_by_window: dict[int | None, Tensor] = {}

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Attend causally, within any sliding window, and return [rows, heads * head_dim].

        Queries are [rows, KV heads, queries per KV head, head_dim]. Keys and values are the pages
        at `page_ids`, as [KV heads, positions, head_dim]. `sinks` has a score for each head.
        """
        if window not in self._bias_by_window:
            is_masked = self._distances < 0
            if window:
                is_masked = is_masked | (self._distances >= window)
            dtype = torch.float32 if self._decoding else keys.dtype
            self._bias_by_window[window] = make_attention_bias(is_masked, dtype)
        attend = self._attend_decoding if self._decoding else attend_with_bias
        if sinks is not None:
            sinks = sinks.view(len(keys), 1, -1)  # [KV heads, 1, queries per KV head]
        return attend(
            queries.to(keys.dtype), keys, values, scale, self._bias_by_window[window], sinks
        )

    def _attend_decoding(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        bias: Tensor,
        sinks: Tensor | None,
    ) -> Tensor:
        """Attend to each span with its row's query, then merge each row's spans (split-KV)."""
        num_rows, num_heads, group_size, head_dim = queries.shape
        num_spans = len(self._span_rows)
        bmm = self._device.float_product
        span_queries = queries.transpose(0, 1).index_select(1, self._span_rows)
        scores = bmm(
            span_queries.reshape(-1, group_size, head_dim), keys.view(-1, SPAN_SIZE, head_dim).mT
        ).view(num_heads, num_spans, group_size, SPAN_SIZE)
        scores = torch.add(bias[:, None], scores, alpha=scale)
        span_max = scores.max(-1).values.nan_to_num()  # [heads, spans, group]
        # [heads, rows, spans, group], and then the largest over each row's spans.
        row_max = (span_max[:, None] + self._other_spans_bias).max(2).values
        weights = (scores - row_max.index_select(1, self._span_rows)[..., None]).exp()
        span_outputs = bmm(
            weights.to(values.dtype).view(-1, group_size, SPAN_SIZE),
            values.unflatten(1, (num_spans, SPAN_SIZE)).flatten(0, 1),
        )
        # The softmax's denominator goes along as one more column.
        span_outputs = torch.cat([span_outputs, weights.sum(-1).view(-1, group_size, 1)], -1)
        # A matrix product sums in a fixed order, but would pass one request's NaN on to the others.
        span_outputs = span_outputs.view(num_heads, num_spans, -1).nan_to_num(0, 0, 0)
        sums: Tensor = (self._row_has_span @ span_outputs).view(num_heads, num_rows, group_size, -1)
        totals = sums[..., -1:]
        if sinks is not None:
            totals = totals + (sinks - row_max).exp()[..., None]
        out = sums[..., :-1] / totals.clamp(min=1e-30)
        return out.transpose(0, 1).reshape(num_rows, -1)


def make_attention_bias(is_masked: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a bias to add to scores: very negative but finite where masked, and otherwise 0."""
    mask_value = max(MASK_VALUE, torch.finfo(dtype).min / 2)
    return torch.zeros_like(is_masked, dtype=dtype).masked_fill(is_masked, mask_value)


def attend_with_bias(
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    scale: float,
    bias: Tensor,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend from every row to every position, with a [rows, positions] bias added to the scores.

    The shapes are those of `PagedAttention.attend`.
    """
    num_rows, num_heads, group_size, _ = queries.shape
    if sinks is not None:  # each is one more position, whose key and value are zeros
        keys, values = (pad(x, (0, 0, 0, 1)) for x in (keys, values))
        shape = num_heads, group_size, num_rows, -1
        bias = torch.cat([bias.expand(shape), sinks.mT[..., None].to(bias.dtype).expand(shape)], -1)
    keys = keys[:, None].expand(-1, group_size, -1, -1)
    values = values[:, None].expand(-1, group_size, -1, -1)
    out = scaled_dot_product_attention(queries.permute(1, 2, 0, 3), keys, values, bias, scale=scale)
    return out.permute(2, 0, 1, 3).flatten(1)
