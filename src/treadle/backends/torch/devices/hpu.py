"""Supports Intel Gaudi accelerators."""

import importlib
import os
from typing import Any

import torch
from torch import Tensor

from treadle.backends.torch.device import Device, Function
from treadle.backends.torch.weight import DeviceWeight, quantise


class Gaudi(Device):
    """An Intel Gaudi (HPU): with HPU graphs in lazy mode, and otherwise through torch.compile."""

    name = "hpu"
    module = "habana_frameworks.torch"
    install = "the Intel Gaudi software, with its own build of PyTorch"
    collectives = "hccl"
    compiler = "hpu_backend"
    compiles_every_shape = True

    def __init__(self) -> None:
        os.environ.setdefault("PT_HPU_WEIGHT_SHARING", "0")  # read at the import
        os.environ.setdefault("PT_HPU_ENABLE_LAZY_COLLECTIVES", "true")
        super().__init__()
        self.graph_mode = "lazy" if self.vendor.utils.internal.is_lazy() else "compile"
        self.multiplies_fp8 = self.card() != "GAUDI"
        if self.card().startswith("GAUDI2"):
            self.fp8_max = 240.0

    def select(self) -> None:
        """Do nothing: Gaudi's PyTorch bridge takes a free device among the visible ones.

        `set_device` would name one, but releases differ on whether by index or by module id.
        """

    def collective_library(self) -> str:
        importlib.import_module(f"{self.module}.distributed.hccl")
        return self.collectives

    def mark_step(self) -> None:
        if self.graph_mode == "lazy":
            self.vendor.core.mark_step()

    def record(self, function: Function) -> Function:
        module = torch.nn.Module()
        module.forward = function
        graphed: Function = self.vendor.hpu.wrap_in_hpu_graph(module, disable_tensor_cache=True)
        return graphed

    def default_experts(self, activations: str) -> str:
        # Older releases' fused experts take no dynamic scales, and none takes block scales.
        return "masked" if activations in ("dynamic", "none") else "routed"

    def fp8_product(self, codes: Tensor, scales: Tensor, matrix: DeviceWeight) -> Tensor | None:
        if not self.multiplies_fp8:
            return None
        assert matrix.scales is not None
        product: Tensor = torch.ops.hpu.fp8_gemm_v2(
            A=codes,
            trans_A=False,
            B=matrix.values[0],
            trans_B=True,
            D=None,
            out_dtype=matrix.dtype,
            A_scale_inv=scales,
            B_scale_inv=matrix.scales.view(-1),
            bias=None,
            accumulate=False,
        )
        return product

    def mixture(
        self, x: Tensor, weights: Tensor, chosen: Tensor, gate_up: DeviceWeight, down: DeviceWeight
    ) -> Tensor | None:
        if gate_up.activations != down.activations or gate_up.activations == "none":
            return None
        scale_arguments: dict[str, Any] = {}
        if gate_up.scales is not None and down.scales is not None:
            static_scale = None if gate_up.input_scales is None else gate_up.input_scales[0]
            x, scales = quantise(x, static_scale, self.fp8_max)
            scale_arguments = {
                "d_scale_hidden_states": scales if static_scale is None else static_scale.view(()),
                "d_scale_w12": list(gate_up.scales[..., 0]),
                "d_scale_w3": list(down.scales[..., 0]),
            }
            if down.input_scales is not None:
                scale_arguments["d_scale_intermediate_hidden_states"] = list(
                    down.input_scales.view(-1)
                )
        out: Tensor = torch.ops.hpu.mixture_of_experts(
            hidden_states=x,
            expert_routing_table=chosen,
            router_weights=weights.to(down.dtype),
            w12=list(gate_up.values),
            w3=list(down.values),
            permuted_weights=True,
            activation="silu",
            experts_min=0,
            experts_max=len(down.values) - 1,
            **scale_arguments,
        )
        return out
