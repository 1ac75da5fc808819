"""The devices that Treadle knows, and those that other packages add."""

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

ENTRY_POINTS = "treadle.devices"


def open_device(name: str) -> Device:
    """auto takes the first that is present, which is the CPU if no other is."""
    added = {own.name: _opener(own.name, own.load) for own in entry_points(group=ENTRY_POINTS)}
    known = {own.name: own for own in (Gaudi, Ascend, Cuda, Xpu)} | added | {"cpu": Cpu}
    if name in known:
        return known[name]()
    if name != "auto":
        problem = f"--device must be one of auto, {', '.join(known)}, not {name!r}."
        raise LoadError(f"{problem} A variable such as CUDA_VISIBLE_DEVICES chooses the card.")
    for own in list(known)[:-1]:
        try:
            return known[own]()
        except LoadError as error:
            log.info("%s", error)
    log.warning("There is no accelerator, so --device auto takes the CPU")
    return Cpu()


def _opener(name: str, load: Callable[[], type[Device]]) -> Callable[[], Device]:
    def open_added() -> Device:
        try:
            return load()()
        except LoadError:
            raise
        except Exception as error:
            raise LoadError(f"The package that adds --device {name} is broken: {error!r}") from None

    return open_added
