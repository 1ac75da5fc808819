"""Compares each of GGUF's types with the `gguf` package, in the reader and in the CPU kernels."""

import gguf
import numpy as np
import pytest
from gguf_files import random_blocks, write_gguf

from treadle import LoadError
from treadle.backends.base import Batch, Chunk
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.weights import Matrix, Split, TensorSlice, Vector, read_floats
from treadle.checkpoint.config import Config
from treadle.checkpoint.gguf.repository import GgufRepository
from treadle.checkpoint.gguf.tensors import GgufTensors
from treadle.checkpoint.sliced import SlicedTensors

QUANTIZED = "Q8_0 Q4_0 Q4_1 Q5_0 Q5_1 Q2_K Q3_K Q4_K Q5_K Q6_K IQ4_NL IQ4_XS MXFP4 NVFP4".split()  # noqa: SIM905
CODEBOOKS = ["IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S"]
ROWS, WIDTH = 45, 768


class Tensors:
    """Holds a file with one random tensor of each named type, and their values by `gguf`."""

    def __init__(self, folder, *type_names, shape=(ROWS, WIDTH), **others):
        stored = {
            f"t{index}.weight": (random_blocks(name, shape, index), name)
            for index, name in enumerate(type_names)
        }
        self.values = [
            gguf.dequantize(blocks, gguf.GGMLQuantizationType[name])
            for blocks, name in stored.values()
        ]
        self.parts = [TensorSlice(name, shape, 0, shape[0]) for name in stored]
        self.num_bytes = sum(blocks.nbytes for blocks, _ in stored.values())
        path = write_gguf(folder / "tensors.gguf", "qwen2", stored | others)
        repository = GgufRepository("", str(path))
        self.source = SlicedTensors(GgufTensors(repository, Config({"head_dim": 2})))

    def linear(self, parts, x, threads=2, bias=None, **kind):
        backend, matrix = CpuBackend(threads), Matrix((tuple(parts),), Split.REPLICATED, **kind)
        for weight in filter(None, (matrix, bias)):
            backend.load(weight, self.source)
        run = backend.compile_head(lambda ops, x: ops.linear(x, matrix, bias), x.shape[1])
        return run(x).copy()


def inputs(num_rows, width=WIDTH):
    return np.random.default_rng(1).standard_normal((num_rows, width), np.float32)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def int8_error(x, weights):
    """Return the error that llama.cpp's finest activations make: a scale for each 32 values."""
    q8_0 = gguf.GGMLQuantizationType.Q8_0
    return relative_error(gguf.dequantize(gguf.quantize(x, q8_0), q8_0) @ weights.T, x @ weights.T)


@pytest.mark.parametrize("name", QUANTIZED + CODEBOOKS)
def test_the_reader_gives_exactly_the_values_of_the_gguf_package(tmp_path, name):
    tensors = Tensors(tmp_path, name)
    [part], [expected] = tensors.parts, tensors.values
    np.testing.assert_array_equal(read_floats(tensors.source, part), expected)
    np.testing.assert_array_equal(
        read_floats(tensors.source, part.slice_rows(7, 3)), expected[7:10]
    )
    assert bool(tensors.source.quantized(part)) == (name in QUANTIZED)


@pytest.mark.parametrize("name", QUANTIZED)
def test_the_kernels_hold_exactly_those_values(tmp_path, isa, name):
    tensors, backend = Tensors(tmp_path, name), CpuBackend(2)
    table = Matrix((tuple(tensors.parts),), Split.REPLICATED)
    backend.load(table, tensors.source)
    tokens = list(range(ROWS))
    rows = backend.compile_trunk(lambda ops: ops.embed(table))(
        Batch(tokens, tokens, [Chunk(0, ROWS, [])], [])
    )
    np.testing.assert_array_equal(rows, tensors.values[0])


@pytest.mark.parametrize("name", QUANTIZED)
def test_a_matrix_takes_at_most_a_tenth_more_than_in_its_file(tmp_path, name):
    tensors = Tensors(tmp_path, name, shape=(128, 2048))
    matrix = Matrix((tuple(tensors.parts),), Split.REPLICATED)
    assert CpuBackend(1).weight_bytes(matrix, tensors.source) <= 1.1 * tensors.num_bytes


@pytest.mark.parametrize("name", QUANTIZED)
def test_products_are_as_precise_as_llama_cpps_and_ignore_the_batch(tmp_path, isa, name):
    tensors, x = Tensors(tmp_path, name), inputs(50)
    x[:, 5::97] *= 30  # real activations have outliers
    product = tensors.linear(tensors.parts, x)
    assert relative_error(product, x @ tensors.values[0].T) < 1.05 * int8_error(
        x, tensors.values[0]
    )
    for num_rows in (1, 2, 3, 4, 5, 7):
        alone = tensors.linear(tensors.parts, x[-num_rows:], threads=1)
        np.testing.assert_array_equal(alone, product[-num_rows:])


@pytest.mark.parametrize("name", ["Q8_0", "Q4_0", "Q5_0", "Q6_K", "IQ4_NL", "MXFP4"])
@pytest.mark.parametrize("byte", [0x00, 0x77, 0x80, 0xFF])
def test_the_largest_weights_and_inputs_do_not_overflow(tmp_path, isa, name, byte):
    blocks = random_blocks(name, (16, 256))
    kind = gguf.GGMLQuantizationType[name]
    codes = slice(0, 192) if name == "Q6_K" else slice(1 if name == "MXFP4" else 2, None)
    blocks.reshape(-1, gguf.GGML_QUANT_SIZES[kind][1])[:, codes] = byte
    tensors = Tensors(tmp_path, **{"full.weight": (blocks, name)})
    x, weights = np.array([[3] * 256, [-3] * 256], np.float32), gguf.dequantize(blocks, kind)
    product = tensors.linear([TensorSlice("full.weight", (16, 256), 0, 16)], x)
    # Half a step. Beside 8-bit weights, eight equal inputs may have only 31 steps each.
    rounding = 0.5 / (31 if name in ("Q8_0", "IQ4_NL") else 100)
    assert (
        np.abs(product - x @ weights.T) <= rounding * np.abs(x) @ np.abs(weights.T) + 1e-5
    ).all()


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("names", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K"), ("IQ3_S", "Q5_0")])
def test_fused_parts_may_differ_in_type(tmp_path, names, gated):
    biases, x = inputs(2, ROWS), inputs(9)
    tensors = Tensors(tmp_path, *names, **{"a.bias": biases[0], "b.bias": biases[1]})
    bias = Vector(tuple(TensorSlice(f"{key}.bias", (ROWS,), 0, 1) for key in "ab"), Split.COLUMN)
    first, second = (
        tensors.linear([part], x) + row for part, row in zip(tensors.parts, biases, strict=True)
    )
    expected = first / (1 + np.exp(-first)) * second if gated else np.hstack([first, second])
    fused = tensors.linear(tensors.parts, x, bias=bias, gated=gated)
    np.testing.assert_allclose(fused, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("name", ["Q4_K", "Q6_K", "Q8_0", "NVFP4"])
@pytest.mark.parametrize(
    "columns", [range(0, 100), range(256, 768), range(320, 704), range(72, 300)]
)
def test_a_rank_can_take_any_columns_without_widening_them(tmp_path, name, columns):
    tensors, x = Tensors(tmp_path, name), inputs(9, len(columns))
    part = tensors.parts[0].shard(columns, Split.ROW)
    weights = tensors.values[0][:, columns.start : columns.stop]
    np.testing.assert_array_equal(tensors.source.quantized(part).dequantize(), weights)
    assert CpuBackend(1).weight_format(Matrix(((part,),), Split.ROW), tensors.source) == name
    assert relative_error(tensors.linear([part], x), x @ weights.T) < (
        0.008 if name == "Q8_0" else 0.007
    )


def test_nvfp4_takes_its_scale_from_another_tensor(tmp_path):
    tensors = Tensors(tmp_path, "NVFP4", **{"t0.scale": np.array([0.375], np.float32)})
    np.testing.assert_array_equal(
        read_floats(tensors.source, *tensors.parts), tensors.values[0] * 0.375
    )


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    blocks = random_blocks("Q4_K", (ROWS, WIDTH))
    blocks[3, :2] = np.array([np.inf], np.float16).view(np.uint8)
    tensors = Tensors(tmp_path, **{"bad.weight": (blocks, "Q4_K")})
    with pytest.raises(LoadError, match=r"bad\.weight: its scales hold NaN or infinity"):
        tensors.linear([TensorSlice("bad.weight", (ROWS, WIDTH), 0, ROWS)], inputs(1))


def test_an_input_that_is_nan_spoils_only_its_own_row(tmp_path, isa):
    tensors, x = Tensors(tmp_path, "Q4_K"), inputs(3)
    x[1, 700] = np.nan
    assert np.isnan(tensors.linear(tensors.parts, x)).all(1).tolist() == [False, True, False]
