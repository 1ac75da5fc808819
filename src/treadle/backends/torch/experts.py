"""Mixtures of experts, in shapes that do not depend on the routes."""

import math

import torch
from torch import Tensor

from treadle.backends.ops import Routing
from treadle.backends.torch.device import Device
from treadle.backends.torch.matmul import gate, multiply
from treadle.backends.torch.weight import DeviceWeight, quantise

SLAB_VALUES = 1 << 26  # of weights or activations at a time, which bounds working memory


def route(logits: Tensor, routing: Routing, bias: Tensor | None) -> tuple[Tensor, Tensor]:
    """[rows, top_k] weights, and the experts that they belong to."""
    keys = logits = logits.float()
    scores = logits.sigmoid() if routing.sigmoid else logits.softmax(-1)
    if bias is not None or routing.group_score_top_k > 1:
        keys = scores if bias is None else scores + bias
    if routing.num_groups > 1:
        groups = keys.view(len(keys), routing.num_groups, -1)
        best = (
            groups.topk(routing.group_score_top_k).values.sum(-1).topk(routing.top_k_groups).indices
        )
        kept = _one_hot(best, routing.num_groups).sum(1)
        keys = groups.masked_fill(kept[..., None] == 0, -math.inf).flatten(1)
    chosen = keys.topk(routing.top_k).indices
    weights = scores.gather(1, chosen)
    if routing.renormalize:
        weights = weights / weights.sum(-1, keepdim=True).clamp(min=routing.min_weight_sum)
    return weights * routing.scale, chosen


def masked(
    device: Device,
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: DeviceWeight,
    down: DeviceWeight,
) -> Tensor:
    """Every expert takes every row, and those that were not chosen weigh nothing."""
    count = len(down.values)
    shares = (_one_hot(chosen, count) * weights[..., None]).sum(1).T[..., None]
    total = torch.zeros_like(x, dtype=torch.float32)
    for slab in _slabs(count, len(x), gate_up):
        each = _mlp(device, x.expand(slab.stop - slab.start, -1, -1), gate_up, down, slab)
        total = total + (each * shares[slab]).masked_fill(shares[slab] == 0, 0).sum(0)
    return total


def routed(
    device: Device,
    x: Tensor,
    weights: Tensor,
    chosen: Tensor,
    gate_up: DeviceWeight,
    down: DeviceWeight,
    some: bool = False,
) -> Tensor:
    """Each expert takes only its own rows. A pair is one row with one of its experts. If this rank
    has only `some` experts, the number after its last stands for all the others."""
    count = len(down.values)
    if (mixed := device.mixture(x, weights, chosen, gate_up, down)) is not None:
        return mixed
    experts, order = chosen.flatten().sort()
    rows = torch.arange(len(x), device=x.device)[:, None].expand_as(chosen).flatten()
    pairs = x.index_select(0, rows.index_select(0, order))
    ends = _ends(experts, count)
    experts = experts.clamp(max=count - 1) if some else experts
    if (out := _grouped(device, pairs, gate_up, experts, ends)) is not None:
        out = _grouped(device, gate(out), down, experts, ends)
    if out is None:
        out = _tiled(device, pairs, gate_up, down, experts, _ends(experts, count) if some else ends)
    unsorted = torch.empty_like(out).index_copy(0, order, out).view(*chosen.shape, -1)
    if some:
        unsorted = unsorted.masked_fill(chosen[..., None] == count, 0)
    return (unsorted * weights[..., None]).sum(1)


def _ends(experts: Tensor, count: int) -> Tensor:
    return (experts <= torch.arange(count, device=experts.device)[:, None]).sum(1)


def _grouped(
    device: Device, x: Tensor, matrix: DeviceWeight, experts: Tensor, ends: Tensor
) -> Tensor | None:
    if not matrix.quantises:
        return device.grouped_product(x.to(matrix.dtype), None, matrix, ends)
    static = matrix.input_scales
    static = None if static is None else static[:, 0].index_select(0, experts)
    return device.grouped_product(*quantise(x, static, device.fp8_max), matrix, ends)


def _tiled(
    device: Device,
    pairs: Tensor,
    gate_up: DeviceWeight,
    down: DeviceWeight,
    experts: Tensor,
    ends: Tensor,
) -> Tensor:
    """Without a grouped kernel: pads each expert's rows to tiles, and copies a tile's weights."""
    count, total = len(ends), len(pairs)
    size = 1 if total <= count else -(-2 * total // count)
    tiles = min(total, total // size + count)
    starts = torch.cat([ends[:1] * 0, ends[:-1]])
    own_tiles = (ends - starts + (size - 1)) // size
    tile_ends = own_tiles.cumsum(0)
    shifts = (tile_ends - own_tiles) * size - starts
    places = torch.arange(total, device=pairs.device) + shifts.index_select(0, experts)
    owners = (
        (tile_ends <= torch.arange(tiles, device=pairs.device)[:, None]).sum(1).clamp(max=count - 1)
    )
    padded = (
        pairs.new_zeros(tiles * size, pairs.shape[1])
        .index_copy(0, places, pairs)
        .view(tiles, size, -1)
    )
    out = [
        _mlp(device, padded[own], gate_up, down, owners[own])
        for own in _slabs(tiles, size, gate_up)
    ]
    return torch.cat(out).flatten(0, 1).index_select(0, places)


def _mlp(
    device: Device, x: Tensor, gate_up: DeviceWeight, down: DeviceWeight, which: slice | Tensor
) -> Tensor:
    return multiply(device, gate(multiply(device, x, gate_up.take(which))), down.take(which))


def _slabs(count: int, rows: int, gate_up: DeviceWeight) -> list[slice]:
    _, outputs, inputs = gate_up.values.shape
    step = max(SLAB_VALUES // max(outputs * inputs, rows * (outputs + inputs)), 1)
    return [slice(first, min(first + step, count)) for first in range(0, count, step)]


def _one_hot(indices: Tensor, count: int) -> Tensor:
    """PyTorch's own checks its indices on the host."""
    return (indices[..., None] == torch.arange(count, device=indices.device)).float()
