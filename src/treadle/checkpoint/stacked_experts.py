"""Shows experts that a checkpoint stacks in one tensor as if it stored each by itself."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace

from treadle.checkpoint.stored import ALL_DTYPES, StoredTensor

MAX_EXPERTS = 4095
# Maps what follows a stacked module's name to what follows that of one expert's.
SUFFIXES = {
    "": "weight",
    ".weight": "weight",
    "_bias": "bias",
    "_blocks": "weight_packed",
    "_scales": "weight_scale",
    "_scale_inv": "weight_scale_inv",
}
STACKED = re.compile(rf"(.*\.experts\.)(gate_up|down)_proj({'|'.join(map(re.escape, SUFFIXES))})")


def unstack_experts(stored: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    """Return the tensors, with `experts.N.gate_proj` and the like in place of each stacked one."""
    unstacked = {}
    for name, tensor in stored.items():
        match = STACKED.fullmatch(name)
        is_valid = tensor.dtype in ALL_DTYPES and len(tensor.shape) > 1 and tensor.size
        if not (match and is_valid and tensor.shape[0] <= MAX_EXPERTS):
            unstacked[name] = tensor
            continue
        prefix, module, suffix = match.groups()
        is_gpt_oss = f"{prefix}gate_up_proj_bias" in stored  # which alternates gate and up
        is_transposed = not suffix and _has_inputs_first(stored, prefix)
        for part, expert, view in _split(tensor, module.split("_"), is_gpt_oss, is_transposed):
            unstacked[f"{prefix}{expert}.{part}_proj.{SUFFIXES[suffix]}"] = view
    return unstacked


def _has_inputs_first(stored: dict[str, StoredTensor], prefix: str) -> bool:
    """Return whether a layer's experts are [inputs, outputs], as gpt-oss's and Qwen3-VL's are."""
    gate_up, down = (stored.get(f"{prefix}{module}_proj") for module in ("gate_up", "down"))
    if not (gate_up and down and len(gate_up.shape) == len(down.shape) == 3):
        return False
    return gate_up.shape[2] == 2 * down.shape[1]


def _split(
    tensor: StoredTensor, parts: list[str], is_interleaved: bool, is_transposed: bool
) -> Iterator[tuple[str, int, StoredTensor]]:
    """Yield each part of each expert of an [experts, outputs, ...] tensor, as a view of it."""
    num_experts, num_rows, *columns = tensor.shape
    width, item_bytes = math.prod(columns), ALL_DTYPES[tensor.dtype].itemsize
    row_stride, column_stride = width, 1
    if is_transposed:
        num_rows, width, row_stride, column_stride = width, num_rows, 1, width
    shape = (num_rows // len(parts), width) if columns else (num_rows // len(parts),)
    step = len(parts) if is_interleaved else 1
    strides = (row_stride * step, column_stride)[: len(shape)]
    view = replace(tensor, shape=shape, strides=strides if step > 1 or is_transposed else None)
    for expert in range(num_experts):
        for index, part in enumerate(parts):
            first_row = index if is_interleaved else index * shape[0]
            start = expert * num_rows * width + first_row * row_stride
            yield part, expert, replace(view, offset=tensor.offset + start * item_bytes)
