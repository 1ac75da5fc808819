"""Intel GPUs."""

from treadle.backends.torch.device import Device


class Xpu(Device):
    name, install = "xpu", "a build of PyTorch for XPU"
    visible_variable, collectives = "ZE_AFFINITY_MASK", "xccl"
    pins_memory = True
