"""PyTorch's own CPU kernels: for checking this backend. Treadle's are much faster."""

import math

import numpy as np
import torch
from torch import Tensor

from treadle.backends.cpu import _kernels, machine
from treadle.backends.torch.device import Device
from treadle.backends.torch.weight import DeviceWeight, aligned


class Cpu(Device):
    name, install = "cpu", "PyTorch"

    def select(self) -> None:
        pass

    def card(self) -> str:
        return machine.processor_name()

    def memory(self) -> tuple[int, int]:
        return machine.available_memory(), 0  # no share of it is held back

    def compute_dtype(self) -> tuple[torch.dtype, str]:
        if "amx" in _kernels.instruction_sets():
            return torch.bfloat16, "this CPU has AMX"
        return torch.float32, "without AMX, PyTorch's 16-bit products can be many times slower"

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        untouched = np.zeros(math.prod(shape) * dtype.itemsize, np.uint8)  # takes memory when used
        return torch.from_numpy(untouched).view(dtype).view(shape)

    def grouped_product(
        self, x: Tensor, scales: Tensor | None, matrix: DeviceWeight, ends: Tensor
    ) -> Tensor | None:
        # Tracing knows this operator only in bfloat16.
        traced = torch.compiler.is_compiling() or type(x) is not Tensor
        if matrix.scales is not None or not aligned(matrix) or traced:
            return None
        return torch._grouped_mm(x, matrix.values.mT, ends.int())
