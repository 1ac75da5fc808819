"""Serves a GGUF file's tensors under the names and in the order of the original checkpoint."""

import math
import re
from collections.abc import Collection
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from treadle.backends.quantized import WHOLE_ROW, Codes, Factor, QuantizedRows, QuantizedTensor
from treadle.backends.weights import TensorSlice
from treadle.checkpoint.config import Config
from treadle.checkpoint.gguf.blocks import widen
from treadle.checkpoint.gguf.header import GgufTensor
from treadle.checkpoint.gguf.repository import GgufRepository
from treadle.errors import LoadError

# GGUF's name for each of a checkpoint's modules: first those outside the layers.
MODULES = {"model.embed_tokens": "token_embd", "model.norm": "output_norm", "lm_head": "output"}
LAYER_MODULES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "self_attn.q_a_proj": "attn_q_a",
    "self_attn.q_b_proj": "attn_q_b",
    "self_attn.q_a_layernorm": "attn_q_a_norm",
    "self_attn.kv_a_proj_with_mqa": "attn_kv_a_mqa",
    "self_attn.kv_a_layernorm": "attn_kv_a_norm",
    "self_attn.kv_b_proj": "attn_kv_b",
    "mlp.gate": "ffn_gate_inp",
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
    "block_sparse_moe.router.layer": "ffn_gate_inp",
    "block_sparse_moe.input_linear": "ffn_gate_up_exps",
    "block_sparse_moe.output_linear": "ffn_down_exps",
    "eh_proj": "nextn.eh_proj",
    "enorm": "nextn.enorm",
    "hnorm": "nextn.hnorm",
    "shared_head.norm": "nextn.shared_head_norm",
} | {
    f"mlp.{parent}{part}_proj": f"ffn_{part}{suffix}"
    for part in ("gate", "up", "down")
    for parent, suffix in {
        "": "",
        "experts.": "_exps",
        "shared_expert.": "_shexp",
        "shared_experts.": "_shexp",
    }.items()
}
LAYER_TENSOR = re.compile(r"model\.layers\.(\d+)\.(.+?)(?:(?<=experts)\.(\d+)(\..+))?\.(\w+)")
# The converter makes neighbours of the rows of q and k that rope pairs, for these architectures.
INTERLEAVED_ARCHITECTURES = ("llama", "granitemoe")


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
        architecture = repository.header.metadata["general.architecture"]
        self._interleaves = architecture in INTERLEAVED_ARCHITECTURES

    def check(self, declared: Collection[TensorSlice]) -> None:
        """Raise LoadError unless the file has the declared tensors, and no others that matter."""
        used = {"rope_freqs.weight"}
        for tensor in {self._locate(rows).tensor.name for rows in declared}:
            used |= {tensor, tensor.removesuffix("weight") + "input_scale"}
            if self._tensors[tensor].type.name == "NVFP4":
                used.add(tensor.removesuffix("weight") + "scale")
        num_layers = self._config.get_positive_int("num_hidden_layers")
        num_mtp_layers = min(self._config.get_non_negative_int("num_nextn_predict_layers"), 1024)
        mtp_prefixes = tuple(f"blk.{num_layers + index}." for index in range(num_mtp_layers))
        for name in sorted(self._tensors.keys() - used):
            if not name.startswith(mtp_prefixes):
                raise self._error(f"has {name!r:.100}, which the model would not use")

    def dtype(self, rows: TensorSlice) -> np.dtype[Any]:
        dtype = self._locate(rows).tensor.type.dtype
        return np.dtype(np.float32) if dtype is None else dtype

    def read(self, rows: TensorSlice) -> NDArray[Any]:
        location = self._locate(rows)
        tensor, first_row = location.tensor, location.first_row
        if len(rows.shape) == 1:
            values = self._read_values(_Location(tensor, 0), 1).reshape(-1)
            values = values[first_row : first_row + rows.width]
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
        if not (stored := self._tensors.get(tensor.name.removesuffix("weight") + "scale")):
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
        prefix, module, expert, suffix = _translate_name(rows.name)
        name = f"{prefix}{module}.{suffix}"
        is_interleaved = self._interleaves and module in ("attn_q", "attn_k")
        if module.endswith("_exps"):
            return self._locate_expert(rows, prefix, module, expert)
        if module == "attn_kv_b" and name not in self._tensors:
            return self._locate_latent_head(rows, prefix)
        fused = f"{prefix}attn_qkv.{suffix}"
        if module in ("attn_q", "attn_k", "attn_v") and fused in self._tensors:
            keys = "num_attention_heads", "num_key_value_heads", "num_key_value_heads"
            sizes = [self._config.get_positive_int(key) * self._head_dim for key in keys]
            first_row = sum(sizes[: "qkv".index(module[-1])]) + rows.first_row
            tensor = self._find(fused, (sum(sizes), *rows.shape[1:]))
            return _Location(tensor, first_row, is_interleaved)
        return _Location(self._find(name, rows.shape), rows.first_row, is_interleaved)

    def _locate_expert(
        self, rows: TensorSlice, prefix: str, module: str, expert: int | None
    ) -> _Location:
        """Find a slice of one expert. Both sides may stack the experts, and join gate and up."""
        *_, height, width = rows.shape
        row = rows.first_row
        if expert is None:
            expert, row = divmod(row, height)
        if module == "ffn_gate_up_exps":
            height //= 2
            module, row = ("ffn_gate_exps", "ffn_up_exps")[row // height], row % height
        name, fused = f"{prefix}{module}.weight", f"{prefix}ffn_gate_up_exps.weight"
        if module != "ffn_down_exps" and fused in self._tensors:
            name, row, height = fused, row + height * (module == "ffn_up_exps"), 2 * height
        num_experts = self._tensors.get(f"{prefix}ffn_gate_inp.weight")
        shape = num_experts.shape[0] if num_experts else expert + 1, height, width
        tensor = self._find(name, shape)
        if expert >= shape[0]:
            raise self._error(f"has only {shape[0]} experts in {name}")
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

    def _find(self, name: str, shape: tuple[int, ...]) -> GgufTensor:
        """Return a tensor of this shape, but for leading dimensions of 1, or raise LoadError."""
        if not (tensor := self._tensors.get(name)):
            raise self._error(f"has no tensor {name}")
        if (1, 1, 1, *tensor.shape)[-4:] != (1, 1, 1, *shape)[-4:]:
            raise self._error(
                f"has {name} in the shape {list(tensor.shape)}, "
                f"but its metadata implies {list(shape)}"
            )
        return tensor

    def _error(self, problem: str) -> LoadError:
        return LoadError(f"{self._repository.files[0].name} {problem}.")


@cache
def _translate_name(name: str) -> tuple[str, str, int | None, str]:
    """Return a checkpoint tensor's layer prefix, module, expert and suffix, as GGUF has them."""
    if not (match := LAYER_TENSOR.fullmatch(name)):
        module, _, suffix = name.rpartition(".")
        return "", MODULES.get(module, module), None, suffix
    layer, module, expert, submodule, suffix = match.groups()
    if suffix == "e_score_correction_bias":
        return f"blk.{layer}.", "exp_probs_b", None, "bias"
    module += submodule or ""
    return (
        f"blk.{layer}.",
        LAYER_MODULES.get(module, module),
        int(expert) if expert else None,
        suffix,
    )
