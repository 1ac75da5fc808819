"""Drawing and scoring tokens on the device. Only the results go back to the host."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backends.base import MAX_LOGPROBS, SamplingMetadata, TokenLogprobs
from treadle.backends.torch.buckets import round_up
from treadle.backends.torch.device import Device, Function
from treadle.backends.torch.programs import Programs

log = logging.getLogger(__name__)

TOP_KS = [64, 1024]  # how many are sorted, where shapes are fixed; past these, all
ADJUSTMENTS = 1024  # for each row, in one call
LARGEST = 1e30


@dataclass(frozen=True)
class DeviceRows:
    """Some rows of a tensor. Choosing among them is done on the host, and so changes no shape."""

    tensor: Tensor
    indices: NDArray[np.int64]

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, which: slice | list[int]) -> "DeviceRows":
        return DeviceRows(self.tensor, self.indices[which])

    def __array__(self, dtype: object = None, copy: object = None) -> NDArray[np.float32]:
        return np.asarray(self.tensor.cpu().float().numpy()[self.indices])


class Sampler:
    def __init__(self, programs: Programs) -> None:
        self._programs = programs
        self._adjust, self._allow = programs.make(_adjust), programs.make(_allow)
        self._score = programs.make(_score)
        self._draws: dict[tuple[int, int | None], Function] = {}
        self._overflowed = False

    def sample(
        self, logits: DeviceRows, draws: Sequence[SamplingMetadata], vocab_size: int
    ) -> list[int]:
        if not draws:
            return []
        tensor, rows = logits.tensor, dict(zip(logits.indices.tolist(), draws, strict=True))
        size = min(vocab_size, tensor.shape[1])
        for places, changes in _adjustments(rows, *tensor.shape):
            tensor = self._adjust(tensor, places, changes)
        if any(draw.allowed_mask is not None for draw in draws):
            tensor = self._allow(tensor, _allowed_bits(rows, *tensor.shape))

        settings = np.zeros((5, len(tensor), 1), np.float32)
        settings[2] = 1
        settings[:, logits.indices, 0] = np.transpose(
            [
                (d.temperature, d.top_k * (d.top_k < size), d.top_p, d.min_p, d.uniform)
                for d in draws
            ]
        )
        needs = [min(d.top_k or size * (d.top_p < 1), size) for d in draws if d.temperature]
        most = max(needs, default=None)
        if most and self._programs.mode != "eager":
            most = min(round_up(most, [*TOP_KS, size]), size)
        if (size, most) not in self._draws:
            self._draws[size, most] = self._programs.make(
                partial(_draw, self._programs.device, size, most)
            )
        drawn = self._draws[size, most](tensor, settings).cpu().numpy()[logits.indices]
        if (drawn < 0).any() and self._programs.warm and not self._overflowed:
            self._overflowed = True
            log.error("The logits are not finite, so answers are wrong. Try a wider --dtype")
        tokens: list[int] = drawn.clip(min=0).tolist()
        return tokens

    def score(self, logits: DeviceRows, tokens: Sequence[int], num_top: int) -> list[TokenLogprobs]:
        given = np.zeros((len(logits.tensor), 1), np.int64)
        given[logits.indices, 0] = tokens
        logprobs, ids = (
            own.cpu().numpy()[logits.indices, : num_top + 1].tolist()
            for own in self._score(logits.tensor, given)
        )
        return [
            TokenLogprobs(own, rank, list(zip(rivals, theirs, strict=True)))
            for (own, *theirs), (rank, *rivals) in zip(logprobs, ids, strict=True)
        ]

    def warm_up(self, logits: DeviceRows, vocab_size: int) -> None:
        row = logits[:1]
        draws = [
            SamplingMetadata(temperature=0),
            SamplingMetadata(),
            SamplingMetadata(top_p=0.5),
            *(SamplingMetadata(top_k=k) for k in TOP_KS),
        ]
        for draw in (
            *draws,
            SamplingMetadata(logit_bias={0: 1}, allowed_mask=np.ones(vocab_size, np.bool_)),
        ):
            self.sample(row, [draw], vocab_size)
        self.score(row, [0], 0)


def _adjustments(
    rows: dict[int, SamplingMetadata], count: int, width: int
) -> list[tuple[NDArray[Any], ...]]:
    """Places in the flattened logits, with a penalty and a bias for each, in lots of one size."""
    places, changes = [], []
    for row, draw in rows.items():
        if draw.logit_bias or draw.seen_tokens:
            biased, repeated = (
                np.fromiter(draw.logit_bias, np.int64),
                np.fromiter(draw.seen_tokens, np.int64),
            )
            tokens = np.union1d(biased, repeated)
            own = np.tile([[1.0], [0.0]], len(tokens))
            own[0, tokens.searchsorted(repeated)] = np.clip(
                draw.repetition_penalty, 1 / LARGEST, LARGEST
            )
            own[1, tokens.searchsorted(biased)] = list(draw.logit_bias.values())
            places.append(row * width + tokens)
            changes.append(own.astype(np.float32))
    if not places:
        return []
    lot, all_places, all_changes = count * ADJUSTMENTS, np.concatenate(places), np.hstack(changes)
    # A lot is filled by repeating its last entry, which writes the same value again.
    order = np.arange(-(-len(all_places) // lot) * lot).clip(max=len(all_places) - 1)
    return [(all_places[own], np.take(all_changes, own, 1)) for own in order.reshape(-1, lot)]


def _allowed_bits(rows: dict[int, SamplingMetadata], count: int, width: int) -> NDArray[np.uint8]:
    bits = np.full((count, -(-width // 8)), 255, np.uint8)
    for row, draw in rows.items():
        if draw.allowed_mask is not None:
            packed = np.packbits(draw.allowed_mask[:width], bitorder="little")
            bits[row, : len(packed)] = packed
    return bits


def _adjust(logits: Tensor, places: Tensor, changes: Tensor) -> Tensor:
    seen, penalty, bias = logits.flatten().index_select(0, places), changes[0], changes[1]
    changed = torch.where(seen > 0, seen / penalty, seen * penalty) + bias
    return logits.flatten().index_copy(0, places, changed).view(logits.shape)


def _allow(logits: Tensor, bits: Tensor) -> Tensor:
    each = (bits.int()[..., None] >> torch.arange(8, device=bits.device, dtype=torch.int32)) & 1
    return logits.masked_fill(each.flatten(1)[:, : logits.shape[1]] == 0, -math.inf)


def _draw(device: Device, size: int, most: int | None, logits: Tensor, settings: Tensor) -> Tensor:
    """No row needs more than the `most` best in order. None means that all are greedy. A row with
    no finite logit gets -1."""
    logits = logits[:, :size].nan_to_num(-math.inf, LARGEST, -math.inf)
    best = logits.max(-1)
    greedy = best.indices.masked_fill(best.values == -math.inf, -1)
    if most is None:
        return greedy
    temperature, top_k, top_p, min_p, uniform = (settings[index] for index in range(5))
    weights = weigh(device, logits, temperature, top_k, top_p, min_p, most)
    # Inverts the cumulative distribution in token order, as the CPU's kernels do.
    sums = weights.cumsum(-1)
    drawn = ((sums > uniform * sums[:, -1:]) & (weights > 0)).float().max(-1)
    return torch.where((temperature[:, 0] > 0) & (drawn.values > 0), drawn.indices, greedy)


def weigh(
    device: Device,
    logits: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    min_p: Tensor,
    most: int,
) -> Tensor:
    """The unnormalised probabilities that the filters leave. The settings are [rows, 1]."""
    peak, temperature = logits.max(-1, keepdim=True).values, temperature.clamp(min=1e-5)
    scaled = (logits - peak) / temperature
    weights = scaled.exp()
    if most:
        limited = top_k > 0
        k = top_k.masked_fill(~limited, most).clamp(max=most).long()
        if (
            fused := device.top_k_top_p(scaled, k[:, 0], top_p[:, 0].clamp(min=1e-9), most)
        ) is not None:
            dropped = (fused == -math.inf) & (limited | (top_p < 1))
        else:
            ranked = logits.topk(most).values
            floor = ranked.gather(1, k - 1).masked_fill(~limited, -math.inf)
            weights = weights.masked_fill(logits < floor, 0)
            ranked_weights = ((ranked - peak) / temperature).exp().masked_fill(ranked < floor, 0)
            dropped = _beyond_top_p(logits, weights, ranked, ranked_weights, top_p) & (top_p < 1)
        weights = weights.masked_fill(dropped, 0)
    return weights.masked_fill(weights < min_p, 0)


def _beyond_top_p(
    logits: Tensor, weights: Tensor, ranked: Tensor, ranked_weights: Tensor, top_p: Tensor
) -> Tensor:
    """A token stays while the mass ranked above it is short of p. Ties rank by their ids, and any
    that `ranked` lacks tie with its last."""
    goal = top_p * weights.sum(-1, keepdim=True)
    reached = (ranked_weights.cumsum(-1) < goal).sum(-1, keepdim=True)
    last = torch.minimum(reached, (ranked_weights > 0).sum(-1, keepdim=True) - 1).clamp(min=0)
    edge = ranked.gather(1, last)
    above = ranked_weights.masked_fill(ranked <= edge, 0).sum(-1, keepdim=True)
    tied = logits == edge
    before = tied.float().cumsum(-1) - 1
    return (logits < edge) | (tied & (before > 0) & (above + before * weights >= goal))


def _score(logits: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's logprob and its rank, followed by the likeliest tokens' logprobs and ids."""
    logprobs = logits.nan_to_num(-math.inf, LARGEST, -math.inf).log_softmax(-1)
    own, best = logprobs.gather(1, tokens), logprobs.topk(min(MAX_LOGPROBS, logits.shape[1]))
    ranks = (logprobs > own).sum(-1, keepdim=True) + 1
    return torch.cat([own, best.values], 1), torch.cat([ranks, best.indices], 1)
