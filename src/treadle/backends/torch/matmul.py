"""Matrices on the device, in floats or FP8, and products with them."""

import torch
from torch import Tensor

from treadle.backends.torch.device import Device
from treadle.backends.torch.weight import DeviceWeight, dequantise, quantise


def multiply(device: Device, x: Tensor, matrix: DeviceWeight) -> Tensor:
    """[experts, rows, inputs], each by its own expert. Applies no gate."""
    if matrix.quantises:
        codes, scales = quantise(x, matrix.input_scales, device.fp8_max)
        products = []
        for index in range(len(x)):
            own = device.fp8_product(
                codes[index], scales[index], matrix.take(slice(index, index + 1))
            )
            if own is None:
                break
            products.append(own)
        else:
            return torch.stack(products) if len(x) > 1 else products[0][None]
        x = dequantise(codes, scales, matrix.dtype)
    return torch.bmm(x.to(matrix.dtype), matrix.floats().mT)


def halves(x: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """A lazy device mishandles the views that chunk and split make."""
    half = x.shape[dim] // 2
    return x.narrow(dim, 0, half), x.narrow(dim, half, half)


def gate(both: Tensor) -> Tensor:
    gates, ups = halves(both, -1)
    return torch.nn.functional.silu(gates) * ups
