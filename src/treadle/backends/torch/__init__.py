"""The PyTorch backend. Other packages add a device by subclassing Device."""

from treadle.backends.torch.device import Device

__all__ = ["Device"]
