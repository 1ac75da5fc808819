"""Intel GPUs."""

from treadle.backends.torch.device import Device


class Xpu(Device):
    name, install = "xpu", "a build of PyTorch for XPU"
    collectives = "xccl"
    pins_memory = True
