"""Finds a Device by name, among Treadle's and those that other packages add by entry point."""

import logging
from collections.abc import Callable
from importlib.metadata import entry_points

from treadle.backends.torch.device import Device
from treadle.backends.torch.devices.cpu import Cpu
from treadle.backends.torch.devices.cuda import Cuda
from treadle.backends.torch.devices.hpu import Gaudi
from treadle.backends.torch.devices.npu import Ascend
from treadle.backends.torch.devices.xpu import Xpu
from treadle.errors import LoadError

log = logging.getLogger(__name__)

ENTRY_POINT_GROUP = "treadle.devices"


def open_device(name: str) -> Device:
    """Return the device that `--device` names. Raises LoadError if it is unknown or absent.

    "auto" takes the first accelerator that is present, or else the CPU.
    """
    built_in = {device_class.name: device_class for device_class in (Gaudi, Ascend, Cuda, Xpu)}
    plugins = {
        entry_point.name: _plugin_factory(entry_point.name, entry_point.load)
        for entry_point in entry_points(group=ENTRY_POINT_GROUP)
    }
    known = built_in | plugins | {"cpu": Cpu}
    if name in known:
        return known[name]()
    if name != "auto":
        problem = f"--device must be one of auto, {', '.join(known)}, not {name!r}."
        raise LoadError(f"{problem} A variable such as CUDA_VISIBLE_DEVICES chooses the card.")
    for accelerator in list(known)[:-1]:
        try:
            return known[accelerator]()
        except LoadError as error:
            log.info("%s", error)
    log.warning("There is no accelerator, so --device auto takes the CPU")
    return Cpu()


def _plugin_factory(name: str, load: Callable[[], type[Device]]) -> Callable[[], Device]:
    """Return a function that imports and constructs another package's device, when called."""

    def open_plugin() -> Device:
        """Construct the device, and turn any failure of the package into a LoadError."""
        try:
            device_class = load()
            return device_class()
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(f"The package that adds --device {name} is broken: {error!r}") from None

    return open_plugin
