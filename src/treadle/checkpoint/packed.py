"""Reads the integer and FP4 weights of safetensors checkpoints, each of which is several tensors.

A module's tensors show its layout, since a checkpoint can mix layouts, and leave modules as floats.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.quantized import (
    WHOLE_ROW,
    Codes,
    Factor,
    QuantizedRows,
    QuantizedTensor,
    QuantScheme,
)
from treadle.checkpoint.bits import halve_e8m0, unpack_fields
from treadle.checkpoint.quantization import INTEGER_BITS, MXFP4, NVFP4, Quantization
from treadle.checkpoint.stored import ALL_DTYPES, StoredTensor
from treadle.errors import LoadError

ReadRows = Callable[[int, int], NDArray[Any]]  # takes the first row, and the number of rows

FLOATS = ("F16", "BF16", "F32")
AWQ_NIBBLES = np.array([0, 4, 1, 5, 2, 6, 3, 7], np.uint32)  # where in a word each output is


class PackedWeight:
    """Finds the tensors that stand for one weight of a checkpoint, and checks their shapes.

    `tensor` is None unless the weight is packed. `names` lists the tensors that it is made of.
    """

    def __init__(
        self,
        stored: Mapping[str, StoredTensor],
        name: str,
        shape: tuple[int, ...],
        quantization: Quantization,
    ) -> None:
        self._stored = stored
        self._name = name
        self._prefix = name.removesuffix("weight")
        self._quantization = quantization
        self._leading, self._num_rows, self._width = shape[:-1], math.prod(shape[:-1]), shape[-1]
        self.names: set[str] = set()
        self.tensor = self._open()

    def _open(self) -> QuantizedTensor | None:
        if self._has("qweight"):
            return self._open_awq() if self._quantization.method == "awq" else self._open_gptq()
        key = "weight_packed" if self._has("weight_packed") else "weight"
        match self._stored[self._prefix + key].dtype if self._has(key) else None:
            case "U8":
                return self._open_fp4(self._find(key, ("U8",), (*self._leading, self._width // 2)))
            case "I32" | "I8":
                return self._open_compressed_integers(key)
        return None

    def _open_awq(self) -> QuantizedTensor:
        """Open AWQ's GEMM layout, which is [inputs, outputs / 8], in an order of its own."""

        def read_nibbles(tensor: StoredTensor) -> ReadRows:
            def read(first: int, count: int) -> Codes:
                words = tensor.map()[:, first // 8 : -(-(first + count) // 8)].view(np.uint32)
                shifted = np.ascontiguousarray(words.T)[:, None] >> 4 * AWQ_NIBBLES[:, None]
                return (shifted.astype(np.uint8) & np.uint8(15)).reshape(-1, len(words))[
                    first % 8 :
                ][:count]

            return read

        num_words = -(-self._num_rows // 8)
        codes = self._find("qweight", ("I32",), (self._width, num_words))
        scales = self._find("scales", FLOATS, (None, self._num_rows))
        zeros = self._find("qzeros", ("I32",), (scales.shape[0], num_words))
        read_scales = _read_columns(scales)
        return self._integers(
            "AWQ", 4, read_nibbles(codes), scales, scales.shape[0], read_scales, read_nibbles(zeros)
        )

    def _open_gptq(self) -> QuantizedTensor:
        """Open GPTQ's layout, which is [inputs / per word, outputs]."""
        if self._quantization.method != "gptq":
            raise LoadError(f"{self._prefix}qweight needs a quantization_config for AWQ or GPTQ.")
        codes = self._find("qweight", ("I32",), (None, self._num_rows))
        bits = self._count_bits(codes.shape[0])
        scales = self._find("scales", FLOATS, (None, self._num_rows))
        zeros = self._find("qzeros", ("I32",), (scales.shape[0], -(-self._num_rows * bits // 32)))
        # Adding to the whole word undoes the borrow that a zero of 0 took from its neighbour.
        ones = 0xFFFFFFFF // ((1 << bits) - 1) * self._quantization.stores_zeros_less_one

        def read_zeros(first: int, count: int) -> Codes:
            words = zeros.map().view(np.uint32) + np.uint32(ones)
            return _unpack_words(words, bits)[:, first : first + count].T

        def read_codes(first: int, count: int) -> Codes:
            return _unpack_words(_read_columns(codes)(first, count), bits)[:, : self._width]

        return self._integers(
            "GPTQ",
            bits,
            read_codes,
            scales,
            scales.shape[0],
            _read_columns(scales),
            read_zeros,
            "g_idx",
        )

    def _open_compressed_integers(self, key: str) -> QuantizedTensor:
        """Open compressed-tensors' pack-quantized or int-quantized layout, of signed integers."""
        is_packed = key == "weight_packed"
        shape = (*self._leading, None if is_packed else self._width)
        codes = self._find(key, ("I32",) if is_packed else ("I8",), shape)
        bits = self._count_bits(codes.shape[-1]) if is_packed else 8
        self.names.add(self._prefix + "weight_shape")
        scales = self._find_by_row("weight_scale", FLOATS)
        num_groups = max(scales.size // self._num_rows, 1)

        def read_codes(first: int, count: int) -> Codes:
            rows = self._read_rows(codes)(first, count)
            return _unpack_words(rows, bits)[:, : self._width] if is_packed else _unsigned(rows)

        read_zeros: ReadRows | None = None
        if self._has("weight_zero_point"):
            read_zeros = self._open_compressed_zeros(bits, is_packed, num_groups)
        return self._integers(
            f"W{bits}",
            bits,
            read_codes,
            scales,
            num_groups,
            self._read_rows(scales),
            read_zeros,
            "weight_g_idx",
        )

    def _open_compressed_zeros(self, bits: int, is_packed: bool, num_groups: int) -> ReadRows:
        """Return a reader of zero points as codes. They are signed, or packed along the outputs."""
        if self._stored[self._prefix + "weight_zero_point"].dtype == "I8":
            signed = self._find_by_row("weight_zero_point", ("I8",))
            offset = 1 << bits - 1 if is_packed else 128
            return lambda *rows: self._read_rows(signed)(*rows).astype(np.int16) + offset
        shape = -(-self._num_rows * bits // 32), num_groups
        packed = self._find("weight_zero_point", ("I32",), shape)
        return lambda first, count: _unpack_words(packed.map().T, bits).T[first : first + count]

    def _integers(
        self,
        name: str,
        bits: int,
        read_codes: ReadRows,
        scales: StoredTensor,
        num_groups: int,
        read_scales: ReadRows,
        read_zeros: ReadRows | None,
        order_key: str | None = None,
    ) -> QuantizedTensor:
        """Return integer weights with a scale, and perhaps a zero, for each group of inputs."""
        span, middle = self._group_size(num_groups), 1 << bits - 1
        if read_zeros and bits == 8 and (read_zeros(0, self._num_rows) == middle).all():
            read_zeros = None  # the kernels take 8 bits only if they are symmetric
        factors = {"scale": Factor(ALL_DTYPES[scales.dtype].name, span)}
        zero_dtype = "int16" if bits == 8 else "int8"
        if read_zeros:
            factors["zero"] = Factor(zero_dtype, span)
        order = self._read_order(order_key, span) if order_key else None

        def read(first: int, count: int) -> QuantizedRows:
            arrays = {"scale": read_scales(first, count)}
            if read_zeros:
                zeros = read_zeros(first, count).astype(zero_dtype)
                arrays["zero"] = np.broadcast_to(zeros, (count, num_groups))
            codes = read_codes(first, count)
            return QuantizedRows(codes if order is None else codes.take(order, 1), arrays)

        scheme = QuantScheme(name, bits, factors, 0 if read_zeros else middle)
        return QuantizedTensor(scheme, self._num_rows, self._width, read, order)

    def _read_order(self, key: str, group_size: int) -> NDArray[np.int32] | None:
        """Return the inputs in the order of their groups, or None if they are in that order."""
        if not self._has(key):
            return None
        groups = self._find(key, ("I32", "I64"), (self._width,)).read(0, self._width)
        in_order = np.arange(self._width) // group_size
        if (groups == in_order).all() or (groups == -1).all():
            return None
        order = np.argsort(groups, kind="stable").astype(np.int32)
        if (groups[order] != in_order).any():
            raise LoadError(f"{self._prefix}{key} does not put {group_size} inputs in each group.")
        return order

    def _open_fp4(self, codes: StoredTensor) -> QuantizedTensor:
        """Open NVFP4 or MXFP4, as their scales show. A byte holds neighbours, the first below."""
        if self._find("weight_scale", ("F8_E4M3", "U8", "F8_E8M0"), None).dtype != "F8_E4M3":
            return self._open_mxfp4(codes)
        scales = self._find("weight_scale", ("F8_E4M3",), (*self._leading, -(-self._width // 16)))
        divides = self._has("weight_global_scale")  # as compressed-tensors has it
        key = "weight_global_scale" if divides else "weight_scale_2"
        global_scale = self._find(key, FLOATS, None)
        if global_scale.size != 1:
            raise LoadError(f"{self._prefix}{key} must be one number.")

        def read(first: int, count: int) -> QuantizedRows:
            by_group = self._read_rows(scales)(first, count)
            if (by_group.view(np.uint8) > 0x7F).any():
                raise LoadError(f"{self._prefix}weight_scale must not be negative.")
            [factor] = global_scale.read(0, 1).astype(np.float32)
            with np.errstate(all="ignore"):  # halved, since the levels are doubled
                by_row = np.full((count, 1), 0.5 / factor if divides else factor / 2, np.float32)
            nibbles = unpack_fields(self._read_rows(codes)(first, count), 4)
            return QuantizedRows(nibbles, {"scale": by_group, "super_scale": by_row})

        return QuantizedTensor(NVFP4, self._num_rows, self._width, read)

    def _open_mxfp4(self, codes: StoredTensor) -> QuantizedTensor:
        scales = self._find(
            "weight_scale", ("U8", "F8_E8M0"), (*self._leading, -(-self._width // 32))
        )

        def read(first: int, count: int) -> QuantizedRows:
            nibbles = unpack_fields(self._read_rows(codes)(first, count), 4)
            return QuantizedRows(
                nibbles, {"scale": halve_e8m0(self._read_rows(scales)(first, count))}
            )

        return QuantizedTensor(MXFP4, self._num_rows, self._width, read)

    def _count_bits(self, num_words: int) -> int:
        """Return the bits in each code, given the 32-bit words that a row of them takes."""
        for bits in INTEGER_BITS:
            if -(-self._width * bits // 32) == num_words:
                return bits
        raise LoadError(
            f"{self._name} has {num_words} words for {self._width} inputs, "
            "which is not 2, 4 or 8 bits each."
        )

    def _group_size(self, num_groups: int) -> int:
        """Return the config's group size that gives this many groups."""
        if num_groups == 1:
            return WHOLE_ROW
        for size in sorted(self._quantization.group_sizes, key=lambda size: self._width % size):
            if -(-self._width // size) == num_groups:
                return size
        raise LoadError(
            f"{self._name} has {num_groups} scales for {self._width} inputs, "
            "which fits no group_size in config.json."
        )

    def _read_rows(self, tensor: StoredTensor) -> ReadRows:
        """Return a reader of a tensor that has a row for each of the weight's, or one value."""
        if tensor.size == 1:
            return lambda _, count: tensor.read(0, 1).repeat(count).reshape(count, 1)
        width = tensor.size // self._num_rows
        return lambda first, count: tensor.read(first * width, count * width).reshape(count, width)

    def _has(self, key: str) -> bool:
        return self._prefix + key in self._stored

    def _find_by_row(self, key: str, dtypes: tuple[str, ...]) -> StoredTensor:
        """Return a tensor that has one value, or one or more for each row."""
        tensor = self._find(key, dtypes, None)
        if tensor.size == 1 or tensor.shape == self._leading:
            return tensor
        return self._find(key, dtypes, (*self._leading, None))

    def _find(
        self, key: str, dtypes: tuple[str, ...], shape: tuple[int | None, ...] | None
    ) -> StoredTensor:
        """Return a tensor of the module, or raise LoadError. None matches any size or shape."""
        name = self._prefix + key
        if not (tensor := self._stored.get(name)):
            raise LoadError(f"{self._name} is quantised, but the checkpoint has no {name}.")
        fits = shape is None or (
            len(shape) == len(tensor.shape)
            and all(
                size in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True)
            )
        )
        if tensor.dtype not in dtypes or not fits or not tensor.size:
            raise LoadError(
                f"{name} in {tensor.path} is {tensor.dtype} {list(tensor.shape)}, which does not "
                f"fit the {[*self._leading, self._width]} weights that config.json implies."
            )
        self.names.add(name)
        return tensor


def _read_columns(tensor: StoredTensor) -> ReadRows:
    """Return a reader of a tensor that has a column for each row of the weight."""
    return lambda first, count: np.array(tensor.map()[:, first : first + count].T, order="C")


def _unpack_words(words: NDArray[Any], bits: int) -> Codes:
    """Return the fields of [rows, 32-bit words], lowest first, one in each byte."""
    return unpack_fields(np.ascontiguousarray(words).view(np.uint8), bits)


def _unsigned(signed: NDArray[np.int8]) -> Codes:
    """Return signed bytes plus 128."""
    return signed.view(np.uint8) ^ np.uint8(0x80)
