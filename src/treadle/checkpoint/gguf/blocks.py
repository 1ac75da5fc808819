"""Lists GGUF's tensor types, and unpacks the blocks of the quantised ones into codes and factors.

Each `_unpack` function takes [blocks, bytes], and returns the codes and the factors by role.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treadle.backends.quantized import E2M1_LEVELS, Codes, Factor, QuantScheme
from treadle.checkpoint.bits import halve_e8m0, unpack_fields

Unpacked = tuple[Codes, dict[str, NDArray[Any]]]

IQ4_LEVELS = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


class BlockType(NamedTuple):
    """Describes a tensor type. It is a float, has a scheme, or else indexes a codebook."""

    name: str
    block_size: int  # in values
    block_bytes: int
    dtype: np.dtype[Any] | None = None
    scheme: QuantScheme | None = None
    unpack: Callable[[Codes], Unpacked] | None = None


def _half(blocks: Codes, offset: int) -> NDArray[np.float16]:
    """Return the float16 at this byte of each block."""
    return blocks[:, offset : offset + 2].view(np.float16).copy()


def _unpack_q8_0(blocks: Codes) -> Unpacked:
    return blocks[:, 2:] ^ np.uint8(0x80), {"scale": _half(blocks, 0)}


def _unpack_32(blocks: Codes, bits: int = 4, has_offset: bool = False) -> Unpacked:
    """Unpack Q4_0, Q4_1, Q5_0, Q5_1 or IQ4_NL."""
    codes = unpack_fields(blocks[:, -16:], 4, 16)
    if bits == 5:
        high = np.unpackbits(blocks[:, -20:-16].reshape(-1), bitorder="little")
        codes |= high.reshape(codes.shape) * 16
    return codes, {"scale": _half(blocks, 0)} | ({"offset": _half(blocks, 2)} if has_offset else {})


def _unpack_q2_k(blocks: Codes) -> Unpacked:
    return unpack_fields(blocks[:, 16:80], 2, 32), {
        "scale": (blocks[:, :16] & 15).view(ml_dtypes.uint4),
        "super_scale": _half(blocks, 80),
        "offset": (blocks[:, :16] >> 4).view(ml_dtypes.uint4),
        "super_offset": -_half(blocks, 82),
    }


def _unpack_q3_k(blocks: Codes) -> Unpacked:
    codes = unpack_fields(blocks[:, 32:96], 2, 32) | unpack_fields(blocks[:, :32], 1, 32) * 4
    scales = unpack_fields(blocks[:, 96:104], 4, 8) | unpack_fields(blocks[:, 104:108], 2, 4) * 16
    return codes, {"scale": scales.view(np.int8) - 32, "super_scale": _half(blocks, 108)}


def _unpack_q4_k(blocks: Codes, bits: int = 4) -> Unpacked:
    """Unpack Q4_K or Q5_K."""
    codes = unpack_fields(blocks[:, -128:], 4, 32)
    if bits == 5:
        codes |= unpack_fields(blocks[:, 16:48], 1, 32) * 16
    # Two words hold the first four 6-bit scales and offsets, and the top bits of the last four.
    words = blocks[:, 4:16].view(np.uint32)
    factors = {"super_scale": _half(blocks, 0), "super_offset": -_half(blocks, 2)}
    for index, role in enumerate(("scale", "offset")):
        last = words[:, 2] >> 4 * index & 0x0F0F0F0F | words[:, index] >> 2 & 0x30303030
        factors[role] = np.stack([words[:, index] & 0x3F3F3F3F, last], 1).view(np.int8)
    return codes, factors


def _unpack_q6_k(blocks: Codes) -> Unpacked:
    codes = unpack_fields(blocks[:, :128], 4, 64) | unpack_fields(blocks[:, 128:192], 2, 32) * 16
    return codes, {"scale": blocks[:, 192:208].view(np.int8), "super_scale": _half(blocks, 208)}


def _unpack_iq4_xs(blocks: Codes) -> Unpacked:
    scales = unpack_fields(blocks[:, 4:8], 4) | unpack_fields(blocks[:, 2:4], 2) * 16
    factors: dict[str, NDArray[Any]] = {
        "scale": scales.view(np.int8) - 32,
        "super_scale": _half(blocks, 0),
    }
    return unpack_fields(blocks[:, 8:], 4, 16), factors


def _unpack_mxfp4(blocks: Codes) -> Unpacked:
    return unpack_fields(blocks[:, 1:], 4, 16), {"scale": halve_e8m0(blocks[:, :1])}


def _unpack_nvfp4(blocks: Codes) -> Unpacked:
    """Unpack all but the super-scale, which is a tensor of its own. The code for NaN means 0."""
    scales = blocks[:, :4] & 0x7F
    scales[blocks[:, :4] == 0x7F] = 0
    return unpack_fields(blocks[:, 4:], 4, 8), {"scale": scales.view(ml_dtypes.float8_e4m3fn)}


def _quantized(
    name: str,
    block_size: int,
    block_bytes: int,
    unpack: Callable[[Codes], Unpacked],
    bits: int,
    zero_point: int = 0,
    levels: tuple[int, ...] = (),
) -> BlockType:
    """Return a quantised type, whose factors are those that `unpack` gives."""
    _, arrays = unpack(np.zeros((1, block_bytes), np.uint8))
    factors = {
        role: Factor(array.dtype.name, block_size // array.size) for role, array in arrays.items()
    }
    scheme = QuantScheme(name, bits, factors, zero_point, levels)
    return BlockType(name, block_size, block_bytes, None, scheme, unpack)


TYPES = {  # by their ids in a file
    0: BlockType("F32", 1, 4, np.dtype(np.float32)),
    1: BlockType("F16", 1, 2, np.dtype(np.float16)),
    30: BlockType("BF16", 1, 2, np.dtype(ml_dtypes.bfloat16)),
    2: _quantized("Q4_0", 32, 18, _unpack_32, 4, zero_point=8),
    3: _quantized("Q4_1", 32, 20, partial(_unpack_32, has_offset=True), 4),
    6: _quantized("Q5_0", 32, 22, partial(_unpack_32, bits=5), 5, zero_point=16),
    7: _quantized("Q5_1", 32, 24, partial(_unpack_32, bits=5, has_offset=True), 5),
    8: _quantized("Q8_0", 32, 34, _unpack_q8_0, 8, zero_point=128),
    10: _quantized("Q2_K", 256, 84, _unpack_q2_k, 2),
    11: _quantized("Q3_K", 256, 110, _unpack_q3_k, 3, zero_point=4),
    12: _quantized("Q4_K", 256, 144, _unpack_q4_k, 4),
    13: _quantized("Q5_K", 256, 176, partial(_unpack_q4_k, bits=5), 5),
    14: _quantized("Q6_K", 256, 210, _unpack_q6_k, 6, zero_point=32),
    20: _quantized("IQ4_NL", 32, 18, _unpack_32, 4, levels=IQ4_LEVELS),
    23: _quantized("IQ4_XS", 256, 136, _unpack_iq4_xs, 4, levels=IQ4_LEVELS),
    39: _quantized("MXFP4", 32, 17, _unpack_mxfp4, 4, levels=E2M1_LEVELS),
    40: _quantized("NVFP4", 64, 36, _unpack_nvfp4, 4, levels=E2M1_LEVELS),
    19: BlockType("IQ1_S", 256, 50),
    29: BlockType("IQ1_M", 256, 56),
    16: BlockType("IQ2_XXS", 256, 66),
    17: BlockType("IQ2_XS", 256, 74),
    22: BlockType("IQ2_S", 256, 82),
    18: BlockType("IQ3_XXS", 256, 98),
    21: BlockType("IQ3_S", 256, 110),
}


def widen(block_type: BlockType, rows: Codes) -> NDArray[np.float32]:
    """Return [rows, bytes] of a codebook type as float32, by the tables of the `gguf` package."""
    import gguf

    with np.errstate(all="ignore"):  # the caller reports weights that are not finite
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[block_type.name])
    return np.asarray(values, np.float32)


def describe_unknown_type(type_id: int) -> str:
    """Return words for a type that is not in TYPES, with its name if the `gguf` package has it."""
    import gguf

    names = {member.value: member.name for member in gguf.GGMLQuantizationType}
    return f"the type {names[type_id]}" if type_id in names else f"the unknown type {type_id}"
