"""Graph capture, on devices that follow CUDA's way."""

from typing import Any

from torch import Tensor

from treadle.backends.torch.device import Device, Function


class CapturingDevice(Device):
    graph_class: str
    graph_mode = "capture"
    _pool: Any = None  # of working memory, which all graphs share: one runs at a time

    def record(self, function: Function) -> Function:
        graph, kept = getattr(self.api, self.graph_class)(), list[Tensor]()

        def replay(*inputs: Tensor) -> None:
            if kept:
                for own, given in zip(kept, inputs, strict=True):
                    own.copy_(given)
                graph.replay()
                return
            function(*inputs)  # capturing runs nothing, and cannot set libraries up
            self._pool = self._pool or self.api.graph_pool_handle()
            with self.api.graph(graph, pool=self._pool):
                function(*inputs)
            kept.extend(inputs)

        return replay
