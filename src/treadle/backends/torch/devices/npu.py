"""Supports Huawei Ascend accelerators."""

import torch
from torch import Tensor

from treadle.backends.torch.capture import CapturingDevice
from treadle.backends.torch.weight import DeviceWeight

MAX_FUSED_TOP_K = 1024  # the largest k that every release of the fused filter takes


class Ascend(CapturingDevice):
    """A Huawei Ascend NPU, with graphs and fused operators on all but the 310 series."""

    name = "npu"
    module = "torch_npu"
    install = "CANN with its set_env.sh sourced, and the torch_npu that matches PyTorch"
    collectives = "hccl"
    graph_class = "NPUGraph"
    compiler = "aot_eager"
    pins_memory = True

    def __init__(self) -> None:
        super().__init__()
        self._is_310 = "310" in self.card()
        if self._is_310:
            self.graph_mode = "eager"

    def compute_dtype(self) -> tuple[torch.dtype, str]:
        if self._is_310:
            return torch.float16, "the 310P has no bfloat16"
        return super().compute_dtype()

    def grouped_product(
        self, x: Tensor, scales: Tensor | None, matrix: DeviceWeight, ends: Tensor
    ) -> Tensor | None:
        if self._is_310 or matrix.scales is not None:
            return None
        products: list[Tensor] = self.vendor.npu_grouped_matmul(
            x=[x],
            weight=[matrix.values.mT],
            split_item=2,
            group_type=0,
            group_list_type=0,  # ends, not counts
            group_list=ends,
        )
        return products[0]

    def top_k_top_p(self, logits: Tensor, k: Tensor, p: Tensor, most: int) -> Tensor | None:
        if self._is_310 or most > MAX_FUSED_TOP_K or not hasattr(self.vendor, "npu_top_k_top_p"):
            return None
        filtered: Tensor = self.vendor.npu_top_k_top_p(logits, p, k.int())
        return filtered
