"""Holds a weight matrix on the device, in floats or FP8, and converts between the two."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from treadle.backends.weights import SCALE_GROUP

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class DeviceWeight:
    """`activations` says how an FP8 matrix's inputs are scaled to FP8: "dynamic", by each row's
    own peak; "static", by the checkpoint's; or "none", and they stay floats. Otherwise it is ""."""

    values: Tensor  # [experts, outputs, inputs]; a gate's outputs come before the others
    dtype: torch.dtype  # of the arithmetic
    gated: bool = False
    activations: str = ""
    scales: Tensor | None = None  # [experts, outputs, 1]; under "none", one for each SCALE_GROUP
    input_scales: Tensor | None = None  # [experts, 1, 1]

    @property
    def quantises(self) -> bool:
        return self.activations in ("dynamic", "static")

    def take(self, experts: slice | Tensor) -> "DeviceWeight":
        def pick(tensor: Tensor | None) -> Tensor | None:
            return None if tensor is None else _rows(tensor, experts)

        values = _rows(self.values, experts)
        return replace(
            self, values=values, scales=pick(self.scales), input_scales=pick(self.input_scales)
        )

    def floats(self) -> Tensor:
        return (
            self.values if self.scales is None else dequantise(self.values, self.scales, self.dtype)
        )

    def look_up(self, tokens: Tensor) -> Tensor:
        rows = _rows(self.values[0], tokens)
        if self.scales is None:
            return rows
        return dequantise(rows, _rows(self.scales[0], tokens), self.dtype)


def aligned(matrix: DeviceWeight) -> bool:
    """As PyTorch's FP8 and grouped kernels need."""
    return matrix.values.shape[1] % 16 == matrix.values.shape[2] % 16 == 0


def quantise(x: Tensor, static: Tensor | None, largest: float) -> tuple[Tensor, Tensor]:
    """FP8 codes, and a scale for each row."""
    x = x.float()
    if static is None:
        # CUDA would make a division this product, and one bit of a scale tips codes that tie.
        scales = (x.abs().max(-1, keepdim=True).values * (1 / largest)).clamp(min=1e-30)
    else:
        scales = static.expand(*x.shape[:-1], 1).contiguous()
    return (x / scales).clamp(-largest, largest).to(FP8), scales


def dequantise(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if scales.shape[-1] > 1:
        scales = scales.repeat_interleave(SCALE_GROUP, -1)[..., : codes.shape[-1]]
    return (codes.float() * scales).to(dtype)


def _rows(tensor: Tensor, which: slice | Tensor) -> Tensor:
    if isinstance(which, slice):
        return tensor[which]
    if tensor.dtype == FP8:  # few devices index it
        return tensor.view(torch.uint8).index_select(0, which).view(FP8)
    return tensor.index_select(0, which)
