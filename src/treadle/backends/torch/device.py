"""All that the backend needs to know of a kind of device."""

import importlib
import os
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor

from treadle.backends.torch.weight import DeviceWeight
from treadle.backends.visibility import VARIABLES
from treadle.errors import LoadError

Function = Callable[..., Any]


class Device:
    """The defaults suit a device whose `torch.NAME` module is shaped as `torch.cuda` is. A fused
    operator returns None for what it cannot take, and plain PyTorch does that instead."""

    name: ClassVar[str]  # PyTorch's device type
    install: ClassVar[str]  # what to install, for an error message
    module: ClassVar[str] = "torch"  # importing it registers the device
    collectives: ClassVar[str] = "gloo"  # torch.distributed's backend
    compiler: ClassVar[str] = "inductor"  # torch.compile's backend
    compiles_every_shape: ClassVar[bool] = False  # even when it runs eagerly
    pins_memory: ClassVar[bool] = False

    index = 0  # among the visible cards
    graph_mode = "eager"  # or "capture", "compile" or "lazy"
    fp8_max = 448.0
    multiplies_fp8 = False

    def __init__(self) -> None:
        """Raises LoadError, saying what to do, if the software or the card is absent."""
        try:
            self.vendor: Any = importlib.import_module(self.module)
            self.api: Any = getattr(torch, self.name)
            found = self.api.is_available()
        except Exception as error:  # a vendor's import fails in many ways without its driver
            problem = f"--device {self.name} needs {self.install}. Loading it failed: {error}"
            raise LoadError(problem) from None
        if not found:
            raise LoadError(
                f"PyTorch finds no {self.name} card{self.visibility()}. "
                f"It needs the card's driver, and {self.install}."
            )

    @property
    def visible_variable(self) -> str:
        return VARIABLES.get(self.name, "")

    def visibility(self) -> str:
        visible = os.environ.get(self.visible_variable)
        return "" if visible is None else f" with {self.visible_variable}={visible!r}"

    def select(self) -> None:
        """Makes the card at `index` this thread's."""
        if self.index >= (count := self.api.device_count()):
            raise LoadError(
                f"The ranks and replicas need {self.index + 1} {self.name} cards or more, "
                f"and PyTorch finds {count}{self.visibility()}."
            )
        self.api.set_device(self.index)

    def collective_library(self) -> str:
        """Registers it with torch.distributed, where that is needed."""
        return self.collectives

    def card(self) -> str:
        return str(self.api.get_device_name())

    def memory(self) -> tuple[int, int]:
        """Bytes that are free, and in all."""
        free, total = self.api.mem_get_info()
        return free, total

    def compute_dtype(self) -> tuple[torch.dtype, str]:
        """With the reason."""
        return torch.bfloat16, "the card multiplies it natively"

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device=self.name)

    def upload(self, tensor: Tensor) -> Tensor:
        """Without waiting for the device."""
        if self.pins_memory:
            return tensor.pin_memory().to(self.name, non_blocking=True)
        return tensor.to(self.name)

    def synchronize(self) -> None:
        self.api.synchronize()

    def mark_step(self) -> None:
        """Launches what a lazy device has queued."""

    def record(self, function: Function) -> Function:
        """In "capture" and "lazy" modes: a function that replays this one, given inputs of the same
        shapes as in its first call. The function leaves its results in tensors that it keeps."""
        return function

    def default_experts(self, activations: str) -> str:
        return "routed"

    def float_product(self, left: Tensor, right: Tensor) -> Tensor:
        """Batched, and never rounded to 16 bits: attention's scores can be in the thousands."""
        return torch.bmm(left.float(), right.float())

    def fp8_product(self, codes: Tensor, scales: Tensor, matrix: DeviceWeight) -> Tensor | None:
        """[rows, inputs] FP8 codes with [rows, 1] scales, times one expert of a matrix."""
        return None

    def grouped_product(
        self, x: Tensor, scales: Tensor | None, matrix: DeviceWeight, ends: Tensor
    ) -> Tensor | None:
        """Rows sorted by expert, with where each expert's end. With `scales` they are FP8 codes."""
        return None

    def mixture(
        self, x: Tensor, weights: Tensor, chosen: Tensor, gate_up: DeviceWeight, down: DeviceWeight
    ) -> Tensor | None:
        """All of a layer's routed experts. A choice past the last is another rank's."""
        return None

    def top_k_top_p(self, logits: Tensor, k: Tensor, p: Tensor, most: int) -> Tensor | None:
        """The logits, with minus infinity for those dropped. No k is above `most`."""
        return None
