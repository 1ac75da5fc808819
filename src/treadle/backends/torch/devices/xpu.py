"""Supports Intel GPUs."""

from treadle.backends.torch.device import Device


class Xpu(Device):
    """An Intel GPU, which runs eagerly and with no fused operators."""

    name = "xpu"
    install = "a build of PyTorch for XPU"
    collectives = "xccl"
    pins_memory = True
