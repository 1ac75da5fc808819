"""Serves a GGUF file's tensors under the names and in the order of the original checkpoint."""

import math
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.quantized import WHOLE_ROW, Codes, Factor, QuantizedRows, QuantizedTensor
from treadle.backends.weights import TensorSlice
from treadle.checkpoint.config import Config
from treadle.checkpoint.gguf.blocks import widen
from treadle.checkpoint.gguf.header import GgufTensor
from treadle.checkpoint.gguf.metadata import ROPE_TENSORS
from treadle.checkpoint.gguf.names import GgufName, translate_name
from treadle.checkpoint.gguf.repository import GgufRepository
from treadle.errors import LoadError

# The converter makes neighbours of the rows of q and k that rope pairs, for these architectures.
INTERLEAVED_ARCHITECTURES = ("llama", "granite", "granitemoe", "mistral3", "smollm3")
# Maps a tensor that the converter may write to the modules whose rows it then holds, in order.
MERGED_MODULES = {
    "attn_qkv": ("attn_q", "attn_k", "attn_v"),
    "attn_qkv_gate": ("attn_qkv", "attn_gate"),
    "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
}


class _Location(NamedTuple):
    """Says where a TensorSlice's first row is in a tensor of the file."""

    tensor: GgufTensor
    first_row: int  # for a vector, its first value
    is_interleaved: bool = False
    # If this is set, the slice is a part of one head's matrix, which is stored transposed.
    transposed_head: int | None = None


class GgufTensors:
    """A TensorSource that reads GGUF files. All but reading needs only their header."""

    def __init__(self, repository: GgufRepository, config: Config) -> None:
        self._repository = repository
        self._tensors = repository.header.tensors
        self._config = config
        self._head_dim = config.get_positive_int("head_dim")
        self._num_layers = config.get_non_negative_int("num_hidden_layers")
        self._architecture = repository.header.metadata["general.architecture"]

    def check(self, declared: Collection[TensorSlice]) -> None:
        """Raise LoadError unless the file has the declared tensors, and no others that matter."""
        used = set(ROPE_TENSORS)
        for tensor in {self._locate(rows).tensor.name for rows in declared}:
            used |= {tensor, tensor.removesuffix("weight") + "input_scale"}
            if self._tensors[tensor].type.name == "NVFP4":
                used.add(tensor.removesuffix("weight") + "scale")
        unused_prefixes = self._unused_prefixes()
        for name in sorted(self._tensors.keys() - used):
            if not name.startswith(unused_prefixes):
                raise self._error(f"has {name!r:.100}, which the model would not use")

    def _unused_prefixes(self) -> tuple[str, ...]:
        """Name the MTP layers, and the keys and values of layers that read another's cache."""
        num_mtp_layers, num_shared = (
            min(self._config.get_non_negative_int(key), 1024)
            for key in ("num_nextn_predict_layers", "num_kv_shared_layers")
        )
        end = self._num_layers
        return (
            *(f"blk.{layer}." for layer in range(end, end + num_mtp_layers)),
            *(
                f"blk.{layer}.attn_{part}"
                for layer in range(end - num_shared, end)
                for part in "kv"
            ),
        )

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        dtype = self._locate(rows).tensor.type.dtype
        return np.dtype(np.float32) if dtype is None else dtype

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        location = self._locate(rows)
        tensor, first_row = location.tensor, location.first_row
        if len(rows.shape) == 1:
            row, start = divmod(first_row, tensor.shape[-1])
            values = self._read_values(_Location(tensor, row), 1)[0, start : start + rows.width]
            if tensor.name.endswith(".ssm_a"):  # it holds -exp(A_log)
                with np.errstate(all="ignore"):  # the caller reports values that are not finite
                    values = np.log(-values)
            return self._deinterleave(values, location).reshape(1, -1)
        if (head := location.transposed_head) is not None:
            values = self._read_values(_Location(tensor, head * rows.width), rows.width)
            return np.ascontiguousarray(values.T[first_row : first_row + rows.num_rows])
        return self._read_values(location, rows.num_rows)

    def quantized(self, rows: TensorSlice, transposed: bool = False) -> QuantizedTensor | None:
        location = self._locate(rows)
        tensor, head = location.tensor, location.transposed_head
        if len(rows.shape) == 1 or transposed != (head is not None):
            return None
        if head is None:
            return self._quantized(location, rows.num_rows)
        return self._quantized(_Location(tensor, head * rows.width), rows.width)

    def scales(self, rows: TensorSlice) -> NDArray[np.float32]:
        raise self._error(f"has no FP8 scales for {rows.name}")

    def input_scale(self, rows: TensorSlice) -> float | None:
        return None

    def _read_values(self, location: _Location, num_rows: int) -> NDArray[Any]:
        """Return rows as floats: in their own dtype, or else dequantised to float32."""
        if quantized := self._quantized(location, num_rows):
            return quantized.dequantize()
        raw, block_type = self._read_rows(location, 0, num_rows), location.tensor.type
        return widen(block_type, raw) if block_type.dtype is None else raw.view(block_type.dtype)

    def _quantized(self, location: _Location, num_rows: int) -> QuantizedTensor | None:
        """Return the rows from this location on, or None unless their type has a scheme."""
        tensor = location.tensor
        scheme, unpack = tensor.type.scheme, tensor.type.unpack
        if not (scheme and unpack):
            return None
        is_nvfp4 = tensor.type.name == "NVFP4"
        if is_nvfp4:
            factors = scheme.factors | {"super_scale": Factor("float32", WHOLE_ROW)}
            scheme = replace(scheme, factors=factors)

        def read(first_row: int, count: int) -> QuantizedRows:
            raw = self._read_rows(location, first_row, count)
            codes, arrays = unpack(raw.reshape(-1, tensor.type.block_bytes))
            arrays = {role: values.reshape(count, -1) for role, values in arrays.items()}
            if is_nvfp4:  # halved, since the levels are doubled
                arrays["super_scale"] = self._global_scales(location, first_row, count) / 2
            return QuantizedRows(codes.reshape(count, -1), arrays)

        return QuantizedTensor(scheme, num_rows, tensor.shape[-1], read)

    def _global_scales(self, location: _Location, first: int, count: int) -> NDArray[np.float32]:
        """Return NVFP4's [count, 1] scales, of which a tensor or each of its experts has one."""
        tensor = location.tensor
        stored = self._tensors.get(tensor.name.removesuffix("weight") + "scale")
        # Gemma 4's router applies that of ffn_down_exps, as its per_expert_scale.
        if not stored or (self._architecture == "gemma4" and "ffn_down_exps" in stored.name):
            return np.ones((count, 1), np.float32)
        if math.prod(stored.shape) != stored.shape[-1] or stored.shape[-1] != math.prod(
            tensor.shape[:-2]
        ):
            raise self._error(f"has {stored.name} in a shape that does not fit {tensor.name}")
        scales = self._read_values(_Location(stored, 0), 1).astype(np.float32).reshape(-1, 1)
        return scales[(location.first_row + first + np.arange(count)) // tensor.shape[-2]]

    def _read_rows(self, location: _Location, first: int, count: int) -> Codes:
        """Return [count, bytes] of the rows that start `first` after a location."""
        tensor, start = location.tensor, location.first_row + first
        unit = self._head_dim if location.is_interleaved else 1  # whole heads are read
        begin, end = start // unit * unit, -(-(start + count) // unit) * unit
        data = self._repository.files[tensor.file_index].read(
            tensor.offset + begin * tensor.row_bytes, (end - begin) * tensor.row_bytes
        )
        raw = np.frombuffer(data, np.uint8).reshape(end - begin, -1)
        return self._deinterleave(raw, location)[start - begin :][:count]

    def _deinterleave(self, heads: NDArray[Any], location: _Location) -> NDArray[Any]:
        """Put the rows of whole heads back in the checkpoint's order, if they are out of it."""
        if not location.is_interleaved:
            return heads
        pairs = heads.reshape(-1, self._head_dim // 2, 2, *heads.shape[1:])
        return pairs.swapaxes(1, 2).reshape(heads.shape)

    def _locate(self, rows: TensorSlice) -> _Location:
        """Find a slice in the file. Raises LoadError unless its tensor has the right shape."""
        name = translate_name(rows.name, self._architecture, self._num_layers)
        module = name.module
        is_interleaved = self._architecture in INTERLEAVED_ARCHITECTURES and module in (
            "attn_q",
            "attn_k",
        )
        if module.endswith("_exps") and name.suffix != ".scale":
            return self._locate_expert(rows, name)
        if module == "attn_kv_b" and str(name) not in self._tensors:
            return self._locate_latent_head(rows, name.prefix)
        for merged, modules in MERGED_MODULES.items():
            if module in modules and name.of(merged) in self._tensors:
                sizes, index = self._merged_sizes(name, merged), modules.index(module)
                sizes[index] = rows.shape[0]
                tensor = self._find(name.of(merged), (sum(sizes), *rows.shape[1:]))
                return _Location(tensor, sum(sizes[:index]) + rows.first_row, is_interleaved)
        return _Location(self._find(str(name), rows.shape), rows.first_row, is_interleaved)

    def _merged_sizes(self, name: GgufName, merged: str) -> list[int]:
        """Return the rows of each module in a merged tensor, whose heads may differ by layer."""
        total = self._tensors[name.of(merged)].shape[0]
        if merged == "ssm_beta_alpha":
            return [total // 2] * 2
        if merged == "attn_qkv_gate":
            values = self._get(f"{name.prefix}ssm_out.weight").shape[-1]
            return [max(total - values, 0), values]
        queries = self._get(f"{name.prefix}attn_output.weight").shape[-1]
        if self._config.has("linear_num_key_heads"):  # Qwen's hybrids have a gate with each query
            queries *= 2
        return [queries, *[max(total - queries, 0) // 2] * 2]

    def _locate_expert(self, rows: TensorSlice, name: GgufName) -> _Location:
        """Find a slice of one expert. Both sides may stack the experts, and join gate and up."""
        module, expert = name.module, name.expert
        height, *columns = rows.shape[-2:]  # a bias has no columns
        row = rows.first_row
        if expert is None:
            expert, row = divmod(row, height)
        if module == "ffn_gate_up_exps":
            height //= 2
            module, row = ("ffn_gate_exps", "ffn_up_exps")[row // height], row % height
        if module != "ffn_down_exps" and name.of("ffn_gate_up_exps") in self._tensors:
            row += height * (module == "ffn_up_exps")
            module, height = "ffn_gate_up_exps", 2 * height
        router = self._tensors.get(f"{name.prefix}ffn_gate_inp.weight")
        num_experts = router.shape[0] if router else expert + 1
        tensor = self._find(name.of(module), (num_experts, height, *columns))
        if expert >= num_experts:
            raise self._error(f"has only {num_experts} experts in {tensor.name}")
        return _Location(tensor, expert * height + row)

    def _locate_latent_head(self, rows: TensorSlice, prefix: str) -> _Location:
        """Find a slice of kv_b_proj, which the file splits into transposed keys, and values."""
        keys = "num_attention_heads", "qk_nope_head_dim", "v_head_dim"
        num_heads, key_dim, value_dim = map(self._config.get_positive_int, keys)
        head, row = divmod(rows.first_row, key_dim + value_dim)
        if row < key_dim:
            tensor = self._find(f"{prefix}attn_k_b.weight", (num_heads, rows.width, key_dim))
            return _Location(tensor, row, transposed_head=head)
        tensor = self._find(f"{prefix}attn_v_b.weight", (num_heads, value_dim, rows.width))
        return _Location(tensor, head * value_dim + row - key_dim)

    def _get(self, name: str) -> GgufTensor:
        if not (tensor := self._tensors.get(name)):
            raise self._error(f"has no tensor {name}")
        return tensor

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        """Return a tensor of this shape, but for outer dimensions of 1, or raise LoadError."""
        tensor = self._get(name)
        if _squeezed(tensor.shape) != _squeezed(shape):
            raise self._error(
                f"has {name} in the shape {list(tensor.shape)}, "
                f"but its metadata implies {list(shape)}"
            )
        return tensor

    def _error(self, problem: str) -> LoadError:
        return LoadError(f"{self._repository.files[0].name} {problem}.")


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [*(size for size in shape[:-1] if size != 1), shape[-1]]
