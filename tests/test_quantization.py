"""Checks integer weights and KV caches: their error, their size, and that sums do not overflow."""

import json

import ml_dtypes
import numpy as np
import pytest
from helpers import GRANITE, PASSAGE, SMOLLM, shared_file
from numpy.testing import assert_allclose, assert_array_equal
from op_runner import OpRunner

from treadle.backends.base import CacheShape
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.weights import Precision
from treadle.checkpoint.config import Config
from treadle.checkpoint.dummy import DummyTensors
from treadle.checkpoint.hub import Repository
from treadle.engine.options import EngineOptions
from treadle.measure.divergence import measure_divergence
from treadle.models import build_model

# The error's share of a product's norm, on normal values: about 2^-bits times 1.4 to 2.5.
FORMATS = [
    ("int16", Precision.NORMAL, 0.00015),
    ("int8", Precision.NORMAL, 0.011),
    ("int8", Precision.HIGH, 0.0095),
    ("int4", Precision.HIGH, 0.027),
    ("int4", Precision.NORMAL, 0.087),
]
every_format = pytest.mark.parametrize(("name", "precision", "max_error"), FORMATS)


def relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def round_trip(name, precision, weights):
    """Return the weights as they read back, after being quantised to the named format."""
    step = OpRunner(CpuBackend(dtype=name)).on_batch(lambda ops, x: x, weights, precision=precision)
    return step((0, range(len(weights)), []))


def compile_linear(name, precision, weights):
    """Return a function that multiplies rows by the weights, quantised to the named format."""
    op_runner = OpRunner(CpuBackend(3, name))
    matrix = op_runner.matrix([weights], precision=precision)
    return lambda rows: op_runner.apply(lambda ops, x: ops.linear(x, matrix), rows)


@every_format
@pytest.mark.parametrize("inputs", [19, 1203])
def test_linear_is_close_and_the_same_for_any_number_of_rows(
    isa, normal, name, precision, max_error, inputs
):
    weights, x = normal(101, inputs), normal(230, inputs)
    linear = compile_linear(name, precision, weights)
    all_at_once = linear(x)
    assert relative_error(all_at_once, x @ weights.T) < max_error
    for num_rows in range(27):
        assert_array_equal(linear(x[7 : 7 + num_rows]), all_at_once[7 : 7 + num_rows])


@every_format
@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_outliers_offsets_and_magnitudes_cost_little(
    isa, normal, name, precision, max_error, scale
):
    weights, x = normal(200, 256) / scale, (normal(100, 256) + 2) * scale
    x[:, ::50] *= 100
    actual = compile_linear(name, precision, weights)(x)
    assert relative_error(actual, x @ weights.T) < 1.3 * max_error


@every_format
def test_sums_do_not_overflow_when_weights_and_activations_align(
    isa, normal, name, precision, max_error
):
    # A vector times itself is where 16-bit sums come closest to their limit. Vectors made of a
    # few rows of the rotation put all their weight on a few neighbouring bytes.
    hadamard = np.array([[(-1) ** (i & j).bit_count() for j in range(64)] for i in range(64)])
    rotation = hadamard * [(-1) ** (0x9E3779B97F4A7C15 >> i & 1) for i in range(64)]
    runs = [np.arange(64) // width == 0 for width in (1, 2, 4, 8, 16, 32, 64)]
    rotated = np.concatenate([runs, np.sign(normal(50, 64)), normal(200, 64)])
    vectors = (np.concatenate([rotated, -rotated]) @ rotation).astype(np.float32)
    actual = compile_linear(name, precision, vectors)(vectors)
    norms = np.linalg.norm(vectors, axis=1)
    expected = (
        vectors @ round_trip(name, precision, vectors).T
    )  # leaves only the activations' rounding
    # 64 errors of half a step, at most norm * sqrt(2) / 127. An overflow adds 0.25 or more.
    assert (abs(actual - expected) < 4 * 2**0.5 / 127 * np.outer(norms, norms)).all()


@every_format
def test_zero_stays_zero_and_nan_stays_in_its_row(isa, normal, name, precision, max_error):
    weights, x = normal(20, 128), normal(9, 128)
    weights[3], x[1] = 0, 0
    linear = compile_linear(name, precision, weights)
    clean = linear(x)
    assert not clean[1].any()
    assert not clean[:, 3].any()
    x[2, 5], clean[2] = np.nan, np.nan
    assert_array_equal(linear(x), clean)


@every_format
def test_embedding_reads_the_table_back(isa, normal, name, precision, max_error):
    table = normal(50, 150)
    assert relative_error(round_trip(name, precision, table), table) < max_error


def test_int16_sums_do_not_overflow_and_nearly_all_bfloat16_is_exact(isa, normal):
    runs = [np.arange(64) < width for width in range(1, 65)]
    vectors = np.concatenate([runs, np.sign(normal(20, 64))]).astype(np.float32)
    for scale in np.linspace(1, 2, 17, dtype=np.float32):  # across the scales' powers of two
        actual = compile_linear("int16", Precision.NORMAL, vectors * scale)(-vectors)
        assert_allclose(actual, -vectors @ vectors.T * scale, atol=0.02)
    table = normal(200, 128).astype(ml_dtypes.bfloat16)
    assert (round_trip("int16", Precision.NORMAL, table) == table).mean() > 0.97


@pytest.mark.parametrize("head_dim", [22, 64, 136])
def test_integer_caches_are_close_to_float16_and_of_the_expected_size(isa, normal, head_dim):
    x = normal(300, 8 * head_dim)
    if head_dim >= 64:
        x[:, 4 * head_dim + 1] += 30  # an outlier in the keys, as Qwen2's biases make
    x = x.astype(np.float16)  # so that the float16 cache is exact

    def attention(cache_dtype):
        """Return attention's output with a cache of this dtype, and that cache's bytes a token."""
        op_runner = OpRunner(CpuBackend(3, cache_dtype=cache_dtype))
        shape = CacheShape(1, 2, head_dim)
        op_runner.backend.allocate_cache(shape, 19, 16)
        widths = 4 * head_dim, 2 * head_dim, 2 * head_dim
        step = op_runner.on_batch(
            lambda ops, x: ops.attention(*ops.split(x, widths), 0, head_dim**-0.5, None), x
        )
        all_at_once = step((0, range(300), range(19)))
        assert_array_equal(step((290, [290], range(19))), all_at_once[290:291])
        return all_at_once, op_runner.backend.kv_bytes_per_token(shape)

    exact, exact_bytes = attention("float16")
    for name, max_error, size_ratio in [("int8", 0.015, 0.5), ("int16", 0.0004, 1)]:
        rounded, rounded_bytes = attention(name)
        assert relative_error(rounded, exact) < max_error
        assert_allclose(rounded_bytes / exact_bytes, size_ratio, atol=0.04)


WORD_PROBLEMS = (
    "Question: A weaver makes 6 scarves a day and sells each for $14. Wool costs her $5 a scarf. "
    "How much profit does she make in 5 days?\n"
    "Answer: Each scarf earns 14 - 5 = 9 dollars. She makes 6 * 5 = 30 scarves, so her profit is "
    "30 * 9 = 270 dollars.\n\n"
    "Question: A mill has 48 bobbins. A quarter of them are empty, and half of the rest hold red "
    "thread. How many hold red thread?\n"
    "Answer: There are 48 / 4 = 12 empty bobbins, which leaves 48 - 12 = 36. Half of those is "
    "36 / 2 = 18 bobbins.\n\n"
    "Question: A potter fires 3 shelves of 20 bowls, and one bowl in ten cracks. He packs the "
    "others in boxes of 9. How many boxes does he need?\n"
    "Answer: He fires 3 * 20 = 60 bowls, and 60 / 10 = 6 of them crack. The other 54 fill "
    "54 / 9 = 6 boxes.\n\n"
)


# About one and a half times the mean KL divergence that was measured on this text.
@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.0045), ("int4", 0.24)])
def test_a_real_model_diverges_only_a_little(quantization, limit):
    options = EngineOptions(quantization=quantization)
    result = measure_divergence(SMOLLM, options, PASSAGE + WORD_PROBLEMS, 112, 3)
    assert len(result.kl) == 3 * 55
    assert limit / 10 < result.kl.mean() < limit


# llama.cpp's mean KL divergence on the same windows: Q8_0's, and two thirds of Q4_0's.
@pytest.mark.parametrize(("quantization", "limit"), [("int8", 0.0028), ("int4", 0.176 * 2 / 3)])
def test_a_real_model_diverges_less_than_with_llama_cpp_on_gsm8k(quantization, limit):
    rows = map(json.loads, shared_file("data/gsm8k/train-head.jsonl").read_text().splitlines())
    text = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in rows)
    result = measure_divergence(SMOLLM, EngineOptions(quantization=quantization), text, 512, 4)
    assert len(result.kl) == 4 * 255
    assert limit / 10 < result.kl.mean() < limit


@pytest.mark.parametrize(("model", "q4_k_m_bytes"), [(SMOLLM, 105e6), (GRANITE, 822e6)])
def test_int4_is_no_larger_than_q4_k_m(model, q4_k_m_bytes):
    decoder = build_model(Config.read(Repository(model).folder / "config.json"))
    backend, source = CpuBackend(dtype="int4"), DummyTensors("bfloat16")
    assert sum(backend.weight_bytes(weight, source) for weight in decoder.weights) < q4_k_m_bytes
