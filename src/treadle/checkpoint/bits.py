"""Unpacks the small numbers that quantised files store several to a byte."""

from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from treadle.backends.quantized import Codes


def unpack_fields(packed: Codes, bits: int, run: int = 1) -> Codes:
    """Return the `bits`-wide fields of [rows, bytes], one in each byte.

    Each `run` bytes give their lowest fields, then their next lowest, and so on.
    """
    num_rows, per_byte = len(packed), 8 // bits
    word = np.dtype(f"u{min(run & -run, 8)}")  # several bytes at a time
    words = np.ascontiguousarray(packed).view(word).reshape(-1)
    mask = np.frombuffer(bytes([(1 << bits) - 1]) * word.itemsize, word)
    run_dtype = word if run == word.itemsize else np.dtype(f"V{run}")
    fields = np.empty((packed.size // run, per_byte), run_dtype)
    for index in range(per_byte):
        fields[:, index] = (words >> index * bits & mask).view(run_dtype)
    return fields.view(np.uint8).reshape(num_rows, -1)


def halve_e8m0(exponents: Codes) -> NDArray[Any]:
    """Return half of each MX scale, 2 ** (exponent - 128), as bfloat16, which is exact."""
    with np.errstate(under="ignore"):
        return np.ldexp(np.float32(1), np.arange(-128, 128)).astype(ml_dtypes.bfloat16)[exponents]
