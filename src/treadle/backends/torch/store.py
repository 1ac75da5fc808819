"""Streams weights from a checkpoint onto the device."""

import logging
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backends.torch.device import Device
from treadle.backends.torch.weight import FP8, DeviceWeight, dequantise, quantise
from treadle.backends.weights import (
    FLOAT8,
    SCALE_GROUP,
    Matrix,
    Precision,
    TensorSlice,
    TensorSource,
    Vector,
    Weight,
    read_floats,
)
from treadle.errors import LoadError

log = logging.getLogger(__name__)

SLICE_VALUES = 1 << 24


class WeightStore:
    """`activations` is as in Product, or "auto"."""

    def __init__(self, device: Device, dtype: torch.dtype, activations: str) -> None:
        self._device, self._dtype, self._activations = device, dtype, activations
        self.matrices: dict[Matrix, DeviceWeight] = {}
        self.vectors: dict[Vector, Tensor] = {}

    def dtype(self, weight: Weight, source: TensorSource) -> torch.dtype:
        dtypes = {source.dtype(part) for part in weight.parts}
        if isinstance(weight, Vector) or weight.precision is Precision.EXACT:
            return torch.float32
        # Latent attention's matrices for each head are not used the way that they were scaled.
        return (
            FP8
            if dtypes == {FLOAT8} and not (weight.per_head or weight.transposed)
            else self._dtype
        )

    def activations(self, weight: Weight, source: TensorSource) -> str:
        if self.dtype(weight, source) != FP8:
            return ""
        if self._activations != "auto":
            return self._activations
        if not self._device.multiplies_fp8:
            return "none"
        lacking = any(source.input_scale(part) is None for part in weight.parts)
        return "dynamic" if lacking else "static"

    def bytes(self, weight: Weight, source: TensorSource) -> int:
        count = sum(part.count * part.width for part in weight.parts)
        scales = 4 * count // SCALE_GROUP * (self.activations(weight, source) == "none")
        return count * self.dtype(weight, source).itemsize + scales

    def load(self, weight: Weight, source: TensorSource) -> None:
        if isinstance(weight, Vector):
            parts = [read_floats(source, part)[0] for part in weight.parts]
            self.vectors[weight] = self._place(torch.from_numpy(np.concatenate(parts)))
        else:
            self.matrices[weight] = self._load_matrix(weight, source)
        self._device.mark_step()

    def report_unused_flag(self) -> None:
        if self._activations != "auto" and not any(m.activations for m in self.matrices.values()):
            log.warning("--fp8-activations is ignored, because the checkpoint is not in FP8")

    def _load_matrix(self, matrix: Matrix, source: TensorSource) -> DeviceWeight:
        dtype, activations = self.dtype(matrix, source), self.activations(matrix, source)
        pieces = [piece for part in matrix.parts for piece in _slices(part)]
        values = torch.empty(sum(own.count for own in pieces), pieces[0].width, dtype=dtype)
        scales, halved, first = [], False, 0
        for piece in pieces:
            if activations:
                own, scale, beyond = self._read_fp8(piece, source, activations)
                scales.append(scale)
                halved |= beyond
            elif source.dtype(piece) == FLOAT8:
                own = torch.from_numpy(read_floats(source, piece))
            else:
                own = _tensor(source.read(piece))
            values[first : first + piece.count] = own
            first += piece.count
        values = values.view(len(matrix.experts), -1, values.shape[1])
        values = self._place(values.mT.contiguous() if matrix.transposed else values)
        if not activations:
            return DeviceWeight(values, dtype, matrix.gated)
        by_row = self._place(torch.cat(scales).view(*values.shape[:2], -1))
        static = None
        if activations == "static":
            static = torch.tensor(
                [max(_input_scale(source, part) for part in own) for own in matrix.experts]
            )
            if matrix.gated:  # a layer's experts all take the same rows
                static.fill_(static.max())
            static = self._place((static * (2 if halved else 1)).view(-1, 1, 1))
        return DeviceWeight(values, self._dtype, matrix.gated, activations, by_row, static)

    def _read_fp8(
        self, rows: TensorSlice, source: TensorSource, activations: str
    ) -> tuple[Tensor, Tensor, bool]:
        """Codes within the device's range, their scales, and whether they were made for a wider."""
        codes, scales = _tensor(source.read(rows)), torch.from_numpy(source.scales(rows))
        largest = self._device.fp8_max
        peak = (codes.view(torch.uint8) & 0x7F).max().view(FP8).item()
        if np.isnan(peak):
            raise LoadError(f"Cannot load {rows.name}: it holds NaN.")
        beyond = peak > largest
        if activations != "none":
            if not (scales == scales[:, :1]).all():  # devices multiply with one scale for a row
                return *quantise(dequantise(codes, scales, torch.float32), None, largest), beyond
            scales = scales[:, :1]
        if beyond:  # exact, but for the smallest values
            codes, scales = (codes.float() / 2).to(FP8), scales * 2
        return codes, scales, beyond

    def _place(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._device.name)


def _input_scale(source: TensorSource, part: TensorSlice) -> float:
    if (scale := source.input_scale(part)) is None:
        raise LoadError(
            f"--fp8-activations static needs an input_scale for {part.name}. "
            "`treadle convert --calibration` writes them."
        )
    return scale


def _slices(part: TensorSlice) -> list[TensorSlice]:
    step = max(SLICE_VALUES // part.width, 1)
    return [
        part.slice_rows(first, min(step, part.count - first))
        for first in range(0, part.count, step)
    ]


def _tensor(array: NDArray[Any]) -> Tensor:
    """PyTorch does not know ml_dtypes' types, but has the same names for them."""
    raw = np.require(array, requirements=["C", "W"]).view(np.uint8)
    return torch.from_numpy(raw).view(getattr(torch, array.dtype.name))
