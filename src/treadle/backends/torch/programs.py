"""Runs a function on the device: eagerly, compiled or as a recorded graph, once for each shape."""

from collections import Counter
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from treadle.backends.torch.device import Device, Function
from treadle.errors import LoadError

MOST_SHAPES = 10_000


class Programs:
    """`mode` is "eager", "padded", "compile", "capture" or "lazy"."""

    def __init__(self, device: Device, mode: str) -> None:
        self.device, self.mode = device, mode
        self.counts = Counter[str]()
        self.warm = False

    def make(self, function: Function, *, recorded: bool = False) -> Function:
        """The result takes tensors on the device and numpy arrays. Only a function that returns
        nothing can be `recorded`."""
        device, by_shape = self.device, dict[tuple[Any, ...], Function]()
        if self.mode == "compile":
            function = _compiled(function, device.compiler)
        records = recorded and self.mode in ("capture", "lazy")

        def run(*inputs: Tensor | NDArray[Any]) -> Any:
            own, shapes = function, tuple(tuple(given.shape) for given in inputs)
            if self.mode != "eager":
                if shapes not in by_shape:
                    by_shape[shapes] = device.record(function) if records else function
                    self.counts["compilations"] += 1
                    self.counts["compilations_after_warmup"] += self.warm
                own = by_shape[shapes]
            out = own(
                *(
                    device.upload(torch.from_numpy(given))
                    if isinstance(given, np.ndarray)
                    else given
                    for given in inputs
                )
            )
            device.mark_step()
            return out

        return run


def _compiled(function: Function, compiler: str) -> Function:
    compiled = torch.compile(function, backend=compiler, dynamic=False, fullgraph=True)

    def run(*inputs: Tensor) -> Any:
        limits = {"recompile_limit": MOST_SHAPES, "accumulated_recompile_limit": MOST_SHAPES}
        with torch._dynamo.config.patch(limits):  # each thread has its own
            try:
                return compiled(*inputs)
            except torch._dynamo.exc.BackendCompilerFailed as error:
                reason = str(error.inner_exception).partition("\n")[0]
                raise LoadError(f"{compiler} failed: {reason}. Try --enforce-eager.") from error

    return run
