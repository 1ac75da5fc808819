"""Defines the one record in which readers give backends the weights that came quantised.

GGUF's types, AWQ, GPTQ, compressed-tensors and the FP4 formats all fit it. A weight is

    (level - zero_point - zero) * scale * super_scale + offset * super_offset

where `level` is its code, or its code's entry in a table. The last five are factors. Each is an
array with one value for every `span` inputs of a row, and all but `scale` may be absent.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

ROLES = ("scale", "super_scale", "offset", "super_offset", "zero")
WHOLE_ROW = 1 << 24  # the span of a factor that has one value for each row
E2M1_LEVELS = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)  # FP4's values, doubled

Codes = NDArray[np.uint8]
Indices = NDArray[np.int32]


class Factor(NamedTuple):
    """Describes an array of scales, offsets or zeros."""

    dtype: str  # as numpy and ml_dtypes name it
    span: int  # the number of consecutive inputs that share a value


@dataclass(frozen=True)
class QuantScheme:
    """Says how codes and factors make weights. Schemes that differ only in name are equal."""

    name: str = field(compare=False)
    bits: int
    factors: dict[str, Factor]  # by their roles
    zero_point: int = 0
    levels: tuple[int, ...] = ()


class QuantizedRows(NamedTuple):
    """Holds the codes and factors of some rows."""

    codes: Codes  # [rows, width], one in each byte
    factors: dict[str, NDArray[Any]]  # [rows, ceil(width / span)], in their factors' dtypes


@dataclass(frozen=True, eq=False)
class QuantizedTensor:
    """Describes quantised rows of a checkpoint, and reads any of them when it is asked to."""

    scheme: QuantScheme
    num_rows: int
    width: int  # of the codes
    read: Callable[[int, int], QuantizedRows]  # takes the first row, and the number of rows
    # The input that each column multiplies, if they are out of order. -1 marks padding.
    input_order: Indices | None = None

    def slice_rows(self, first_row: int, num_rows: int) -> "QuantizedTensor":
        """Return `num_rows` of the rows, from `first_row` on."""
        return replace(
            self, num_rows=num_rows, read=lambda first, count: self.read(first_row + first, count)
        )

    def slice_inputs(self, inputs: range) -> "QuantizedTensor":
        """Return the weights of these inputs. A group that they take only a part of is padded."""
        group_size = min(factor.span for factor in self.scheme.factors.values())
        unit = math.gcd(group_size, 32)
        if self.input_order is None and inputs.start % unit == 0:
            return self._take_columns(slice(inputs.start, inputs.stop), inputs.start, None)
        order = np.arange(self.width) if self.input_order is None else self.input_order
        kept = np.flatnonzero((order >= inputs.start) & (order < inputs.stop))
        groups = np.split(kept, np.flatnonzero(np.diff(kept // group_size)) + 1)
        columns = np.concatenate(
            [np.pad(group, (0, -len(group) % unit), "edge") for group in groups]
        )
        is_padding = np.diff(columns, prepend=-1) == 0
        new_order = np.where(is_padding, -1, order[columns] - inputs.start).astype(np.int32)
        return self._take_columns(columns, unit, new_order)

    def _take_columns(
        self, columns: slice | NDArray[np.intp], alignment: int, input_order: Indices | None
    ) -> "QuantizedTensor":
        """Return some columns, whose factors change only at multiples of `alignment`."""
        indices = np.arange(self.width)[columns]
        old = self.scheme.factors
        new = {
            role: Factor(dtype, span if span == WHOLE_ROW else math.gcd(span, alignment))
            for role, (dtype, span) in old.items()
        }

        def read(first_row: int, num_rows: int) -> QuantizedRows:
            codes, factors = self.read(first_row, num_rows)
            taken = {
                role: values[:, indices[:: new[role].span] // old[role].span]
                for role, values in factors.items()
            }
            return QuantizedRows(codes[:, columns], taken)

        scheme = replace(self.scheme, factors=new)
        return QuantizedTensor(scheme, self.num_rows, len(indices), read, input_order)

    def dequantize(self) -> NDArray[np.float32]:
        """Read all the rows as float32, with their inputs in order."""
        scheme = self.scheme
        codes, factors = self.read(0, self.num_rows)

        def expand(role: str, default: float) -> NDArray[np.float32] | np.float32:
            if role not in factors:
                return np.float32(default)
            repeats = min(scheme.factors[role].span, self.width)
            return factors[role].astype(np.float32).repeat(repeats, 1)[:, : self.width]

        values = np.array(scheme.levels, np.float32)[codes] if scheme.levels else codes.astype("f4")
        with np.errstate(all="ignore"):  # the caller reports weights that are not finite
            values -= expand("zero", 0) + scheme.zero_point
            values *= expand("scale", 1) * expand("super_scale", 1)
            if "offset" in factors:
                values += expand("offset", 0) * expand("super_offset", 1)
        if self.input_order is None:
            return values
        return values[:, np.argsort(self.input_order)[np.count_nonzero(self.input_order < 0) :]]
