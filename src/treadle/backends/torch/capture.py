"""Captures and replays graphs, on devices whose API for it is like that of CUDA graphs."""

from typing import Any

from torch import Tensor

from treadle.backends.torch.device import Device, Function


class CapturingDevice(Device):
    """A device that records a function by capturing it as a graph, as `torch.cuda.graph` does."""

    graph_class: str  # its name in `torch.NAME`, such as "CUDAGraph"
    graph_mode = "capture"
    _memory_pool: Any = None  # all graphs share their working memory, since one runs at a time

    def record(self, function: Function) -> Function:
        graph = getattr(self.api, self.graph_class)()
        static_inputs: list[Tensor] = []  # the tensors that the graph reads, once it is captured

        def capture_or_replay(*inputs: Tensor) -> None:
            """Run the function and capture it on the first call, and replay the graph after."""
            if static_inputs:
                for static_input, new_input in zip(static_inputs, inputs, strict=True):
                    static_input.copy_(new_input)
                graph.replay()
                return
            function(*inputs)  # capturing runs nothing, and cannot set libraries up
            self._memory_pool = self._memory_pool or self.api.graph_pool_handle()
            with self.api.graph(graph, pool=self._memory_pool):
                function(*inputs)
            static_inputs.extend(inputs)

        return capture_or_replay
