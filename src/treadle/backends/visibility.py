"""The variable by which each vendor's runtime hides cards. Reading it needs no PyTorch."""

import os

from treadle.errors import LoadError

VARIABLES = {
    "npu": "ASCEND_RT_VISIBLE_DEVICES",
    "hpu": "HABANA_VISIBLE_MODULES",
    "cuda": "CUDA_VISIBLE_DEVICES",
    "xpu": "ZE_AFFINITY_MASK",
}


def visible_device_ids(device: str | None) -> list[str]:
    """In the variable's own order. None are listed if all are visible."""
    names = [VARIABLES[device]] if device in VARIABLES else VARIABLES.values()
    listed = next(filter(None, (os.environ.get(name, "").strip() for name in names)), "")
    return [card.strip() for card in listed.split(",") if card.strip()]


def physical_device_id(index: int, device: str | None) -> str:
    visible = visible_device_ids(device)
    if len(set(visible)) < len(visible):
        raise LoadError(f"The visible devices {','.join(visible)} name one twice.")
    if index >= len(visible) > 0:
        raise LoadError(
            f"The ranks and replicas need {index + 1} devices or more, "
            f"and only {','.join(visible)} can be seen."
        )
    return visible[index] if visible else str(index)
