"""Checks each kernel against float64 arithmetic, on every instruction set that this CPU has."""

from itertools import pairwise

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from op_runner import OpRunner

from treadle.backends.base import Batch, CacheShape, Chunk
from treadle.backends.cpu.backend import CpuBackend
from treadle.backends.ops import Rope, Routing
from treadle.backends.weights import Activation

DTYPES = [ml_dtypes.bfloat16, np.float16, np.float32]


def linear_float64(x, weights):
    """Return x @ weights.T, computed in float64."""
    return x.astype(np.float64) @ weights.astype(np.float64).T


def silu_and_mul(gates, ups):
    return gates / (1 + np.exp(-gates)) * ups


def softmax(scores):
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (37, 19), (64, 256), (101, 1203)])
def test_linear_is_right_and_the_same_for_any_number_of_rows(
    op_runner, normal, dtype, outputs, inputs
):
    parts = [
        (normal(num_rows, inputs) / inputs**0.5).astype(dtype) for num_rows in (outputs, 5, 18)
    ]
    x, bias = normal(230, inputs), normal(outputs + 23)
    matrix, vector = op_runner.matrix(parts), op_runner.vector(bias)

    def linear(rows):
        return op_runner.apply(lambda ops, x: ops.linear(x, matrix, vector), rows)

    all_at_once = linear(x)
    assert_allclose(all_at_once, linear_float64(x, np.concatenate(parts)) + bias, atol=2e-5)
    for num_rows in range(27):
        assert_array_equal(linear(x[7 : 7 + num_rows]), all_at_once[7 : 7 + num_rows])


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_gated_linear_gives_silu_of_the_gate_times_up(op_runner, normal, dtype):
    gates, ups = ((normal(107, 50) / 2).astype(dtype) for _ in range(2))
    x, biases = normal(15, 50), normal(2, 107)
    matrix, bias = op_runner.matrix([gates, ups], gated=True), op_runner.vector(*biases)
    expected = silu_and_mul(
        linear_float64(x, gates) + biases[0], linear_float64(x, ups) + biases[1]
    )
    actual = op_runner.apply(lambda ops, x: ops.linear(x, matrix, bias), x)
    assert_allclose(actual, expected, rtol=1e-5, atol=3e-5)


@pytest.mark.parametrize("share_of_zeros", [0.003, 0.5], ids=["patched", "too many to patch"])
def test_bfloat16_loses_nothing_however_it_is_packed(op_runner, normal, share_of_zeros):
    weights = normal(70, 192) * np.logspace(-20, 20, 70)[:, None]
    rare = np.random.default_rng(0).random(weights.shape)
    tiny_weights = weights[rare > 0.998] / 1e7
    weights[rare < share_of_zeros] = 0
    weights[rare > 0.998] = tiny_weights
    weights[5] = 0
    weights, x = weights.astype(ml_dtypes.bfloat16), normal(30, 192)
    assert_array_equal(op_runner.on_batch(lambda ops, x: x, weights)((0, range(70), [])), weights)
    bfloat16_matrix = op_runner.matrix([weights])
    float32_matrix = op_runner.matrix([weights.astype(np.float32)])
    for num_rows in (1, 3, 10, 30):
        packed, plain = (
            op_runner.apply(lambda ops, x, matrix=matrix: ops.linear(x, matrix), x[:num_rows])
            for matrix in (bfloat16_matrix, float32_matrix)
        )
        assert_array_equal(packed, plain)


def test_parts_of_different_dtypes_stay_exact(op_runner, normal):
    parts = [normal(9, 20).astype(dtype) for dtype in DTYPES]
    matrix = op_runner.matrix(parts)
    actual = op_runner.apply(lambda ops, x: ops.linear(x, matrix), np.eye(20, dtype=np.float32))
    assert_array_equal(actual.T, np.concatenate([part.astype(np.float32) for part in parts]))


@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_every_finite_16_bit_code_survives_packing(op_runner, dtype):
    table = np.arange(1 << 16, dtype=np.uint16).view(dtype).reshape(256, 256)
    with np.errstate(invalid="ignore"):
        table[~np.isfinite(table)] = 1
    op_runner.backend.allocate_cache(CacheShape(1, 1, 2), 16, 16)
    rows = op_runner.on_batch(lambda ops, x: x, table)((0, range(256), range(16)))
    assert_array_equal(rows, table.astype(np.float32))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_narrowing_rounds_to_nearest_even(isa, normal, dtype):
    table = normal(64, 64) * 2.0 ** np.arange(-30, 18, 0.75, dtype=np.float32)
    table[0, :4] = 1 + 2.0 ** np.array([-8, -11, -8, -11]) * [1, 1, 3, 3]  # ties
    step = OpRunner(CpuBackend(dtype=dtype)).on_batch(lambda ops, x: x, table)
    with np.errstate(over="ignore"):
        assert_array_equal(step((0, range(64), [])), table.astype(dtype).astype(np.float32))


@pytest.mark.parametrize("head_dim", [7, 42])
def test_rms_norm_normalises_each_head_or_the_whole_row(op_runner, normal, head_dim):
    x, gains = normal(300, 42), normal(head_dim)
    vector = op_runner.vector(gains)
    groups = x.reshape(300, -1, head_dim).astype(np.float64)
    expected = groups / np.sqrt((groups**2).mean(-1, keepdims=True) + 0.1) * gains
    actual = op_runner.apply(lambda ops, x: ops.rms_norm(x, vector, 0.1), x)
    assert_allclose(actual, expected.reshape(x.shape), atol=1e-5)


@pytest.mark.parametrize("num_rows", [0, 1, 300])
def test_fused_operations_give_the_bits_of_separate_ones(isa, normal, num_rows):
    op_runner = OpRunner(CpuBackend(threads=3, profile=True))
    x, gains = normal(num_rows, 200), op_runner.vector(normal(50))
    operations = [
        lambda ops, x: ops.add(x, x, 0.3),
        lambda ops, x: ops.rms_norm(x, gains, 1e-5),
        lambda ops, x: ops.concat(x, x, 4),  # a reused buffer would get another stride
        lambda ops, x: ops.activate(ops.split(x, [150, 250])[1], Activation.GELU),
        lambda ops, x: ops.scale(x, 3),
    ]

    def chain(ops, x):
        for operation in operations:
            x = operation(ops, x)
        return x

    fused = op_runner.apply(chain, x)
    assert set(op_runner.backend.take_costs()) == {"sample", "add, norm, concat, activate, scale"}
    for operation in operations:
        x = op_runner.apply(operation, x)
    assert_array_equal(fused, x)


def test_rope_rotates_accurately_at_large_positions(op_runner, normal):
    x, frequencies = normal(9, 3 * 22), 0.5 ** np.arange(11)
    rope = Rope(tuple(frequencies), 1.2)
    step = op_runner.on_batch(lambda ops, x: ops.rope(x, ops.rope_cos_sin(rope)), x)
    first, second = np.split(x.reshape(9, 3, 22), 2, axis=-1)
    rotated = (
        (first + 1j * second)
        * 1.2
        * np.exp(1j * np.arange(70_000, 70_009)[:, None, None] * frequencies)
    )
    expected = np.concatenate([rotated.real, rotated.imag], -1).reshape(x.shape)
    assert_allclose(step((70_000, range(9), [])), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", DTYPES)
def test_experts_give_the_weighted_sum_for_any_number_of_rows(op_runner, normal, dtype):
    gates, ups = (normal(2, 7, 45, 30) / 5).astype(dtype)
    downs = (normal(7, 30, 45) / 7).astype(dtype)
    gate_up = op_runner.matrix(*zip(gates, ups, strict=True), gated=True)
    down = op_runner.matrix(*downs[:, None])
    x, logits = normal(500, 30), normal(500, 7).round()  # rounded, for ties

    def mixture(ops, x_and_logits):
        """Route by the last seven columns, and run the experts on the rest."""
        x, logits = ops.split(x_and_logits, [30, 7])
        return ops.experts(x, ops.route(logits, Routing(3)), gate_up, down)

    chosen = np.argsort(-logits, kind="stable")[:, :3]
    expert_outputs = np.stack(
        [
            linear_float64(
                silu_and_mul(linear_float64(x, gates[e]), linear_float64(x, ups[e])), downs[e]
            )
            for e in range(7)
        ],
        1,
    )
    weights = softmax(np.take_along_axis(logits, chosen, 1).astype(np.float64))
    expected = (np.take_along_axis(expert_outputs, chosen[..., None], 1) * weights[..., None]).sum(
        1
    )
    x_and_logits = np.hstack([x, logits])
    all_at_once = op_runner.apply(mixture, x_and_logits)
    assert_allclose(all_at_once, expected, atol=2e-5)
    assert_array_equal(op_runner.apply(mixture, x_and_logits[11:12]), all_at_once[11:12])


def compile_attention(
    op_runner, rows, num_heads, num_kv_heads, head_dim, window=None, block_size=16
):
    """Return a function that runs attention on chunks of `rows`, as `OpRunner.on_batch` does.

    Each row holds the queries, keys and values of one token.
    """
    op_runner.backend.allocate_cache(CacheShape(2, num_kv_heads, head_dim), 128, block_size)
    widths = num_heads * head_dim, num_kv_heads * head_dim, num_kv_heads * head_dim
    return op_runner.on_batch(
        lambda ops, x: ops.attention(*ops.split(x, widths), 1, head_dim**-0.5, window), rows
    )


@pytest.mark.parametrize(
    ("num_heads", "num_kv_heads", "head_dim", "window", "block_size"),
    [(9, 3, 64, None, 16), (2, 2, 22, None, 48), (14, 1, 80, 300, 32), (4, 2, 8, 5, 16)],
)
def test_attention_is_right_and_the_same_however_it_is_chunked(
    op_runner, normal, num_heads, num_kv_heads, head_dim, window, block_size
):
    length = 700
    x = normal(length, (num_heads + 2 * num_kv_heads) * head_dim).astype(
        np.float16
    )  # as the cache rounds
    step = compile_attention(op_runner, x, num_heads, num_kv_heads, head_dim, window, block_size)
    blocks = np.random.default_rng(1).permutation(128).tolist()

    queries, keys, values = np.split(
        x.reshape(length, -1, head_dim).transpose(1, 0, 2).astype(np.float64),
        [num_heads, num_heads + num_kv_heads],
    )
    keys, values = (np.repeat(part, num_heads // num_kv_heads, 0) for part in (keys, values))
    distances = np.arange(length)[:, None] - np.arange(length)
    is_visible = (distances >= 0) & (distances < (window or length))
    scores = np.where(is_visible, queries @ keys.transpose(0, 2, 1) * head_dim**-0.5, -np.inf)
    expected = (softmax(scores) @ values).transpose(1, 0, 2).reshape(length, -1)
    all_at_once = step((0, range(length), blocks))
    assert_allclose(all_at_once, expected, atol=1e-5)

    blocks.reverse()
    cuts = [0, 1, 2, 19, 255, 256, 257, 511, 513, 514, 515, 690, 699, 700]
    for start, end in pairwise(cuts):
        assert_array_equal(step((start, range(start, end), blocks)), all_at_once[start:end])


def test_sequences_that_share_a_prefix_attend_as_they_would_alone(op_runner, normal):
    step = compile_attention(op_runner, normal(1000, 5 * 32), 3, 1, 32)
    step((0, range(528), range(33)))
    chunks = [
        (
            16 * num_shared,
            range(600 + 30 * i, 600 + 30 * i + num_rows),
            [*range(num_shared), 40 + i, 60 + i],
        )
        for i, (num_shared, num_rows) in enumerate(
            [(33, 1), (33, 1), (32, 20), (17, 1), (16, 3), (3, 1)]
        )
    ]
    assert_array_equal(step(*chunks), np.concatenate([step(chunk) for chunk in chunks]))


@pytest.mark.parametrize("cache_dtype", ["float16", "int16", "int8"])
def test_what_a_block_held_before_does_not_matter(isa, normal, cache_dtype):
    op_runner = OpRunner(CpuBackend(threads=3, cache_dtype=cache_dtype))
    step = compile_attention(op_runner, normal(40, 3 * 16), 1, 1, 16)
    chunks = (0, range(5), [0]), (0, range(5, 24), [1, 2])
    clean = step(*chunks)
    every_bit_set = op_runner.backend.read_blocks(range(4)) | 255  # NaN, as a value or a scale
    op_runner.backend.write_blocks(range(4), every_bit_set)
    assert_array_equal(step(*chunks), clean)


@pytest.mark.parametrize("factor", [0.5, -0.5], ids=["infinity", "nan"])
def test_a_sequence_that_overflows_leaves_the_cache_finite(op_runner, factor):
    def attend(ops, x):
        x = ops.scale(x, 4)
        return ops.attention(*ops.split(ops.add(x, x, factor), [22] * 3), 0, 1, None)

    op_runner.backend.allocate_cache(CacheShape(1, 1, 22), 1, 16)
    op_runner.on_batch(attend, np.full((16, 66), 3e38, np.float32))((0, range(16), [0]))
    stored = op_runner.backend.read_blocks([0]).view(np.float16)
    assert stored.any()
    assert np.isfinite(stored).all()


@pytest.mark.parametrize(
    "batch",
    [
        Batch([9], [0], [Chunk(0, 1, [0])], [0]),
        Batch([-1], [0], [Chunk(0, 1, [0])], [0]),
        Batch([0], [0], [Chunk(0, 1, [4])], [0]),
        Batch([0], [0], [Chunk(0, 1, [-1])], [0]),
        Batch([0], [0], [Chunk(16, 1, [0])], [0]),
        Batch([0], [0], [Chunk(-1, 1, [0])], [0]),
        Batch([0], [0], [Chunk(0, 2, [0])], [0]),
        Batch([0], [0], [], [0]),
        Batch([0], [], [Chunk(0, 1, [0])], [0]),
        Batch([0], [0], [Chunk(0, 1, [0])], [1]),
    ],
)
def test_a_bad_batch_raises_and_the_next_one_runs(op_runner, normal, batch):
    op_runner.backend.allocate_cache(CacheShape(1, 1, 4), 4, 16)
    table = op_runner.matrix([normal(9, 4)])

    def trunk(ops):
        x = ops.rope(ops.embed(table), ops.rope_cos_sin(Rope((1.0, 0.1))))
        return ops.select_rows(ops.attention(x, x, x, 0, 1.0, None))

    run = op_runner.backend.compile_trunk(trunk)
    with pytest.raises(ValueError):
        run(batch)
    assert run(Batch([8], [0], [Chunk(0, 1, [3])], [0])).shape == (1, 4)


def test_latent_attention_is_right_and_the_same_however_it_is_chunked(op_runner, normal):
    num_heads, head_dim, latent_dim, length = 5, 46, 36, 600
    x = normal(length, (num_heads + 1) * head_dim).astype(np.float16)
    shape = CacheShape(1, 1, head_dim, latent_dim)
    op_runner.backend.allocate_cache(shape, 64, 16)
    step = op_runner.on_batch(
        lambda ops, x: ops.latent_attention(
            *ops.split(x, [num_heads * head_dim, head_dim]), 0, 0.2, latent_dim
        ),
        x,
    )
    *queries, latents = x.reshape(length, -1, head_dim).transpose(1, 0, 2).astype(np.float64)
    scores = np.where(np.tri(length), np.array(queries) @ latents.T * 0.2, -np.inf)
    expected = (softmax(scores) @ latents[:, :latent_dim]).transpose(1, 0, 2).reshape(length, -1)
    all_at_once = step((0, range(length), range(64)))
    assert_allclose(all_at_once, expected, atol=1e-5)
    for start, end in pairwise([0, 1, 255, 258, 599, 600]):
        assert_array_equal(
            step((start, range(start, end), range(63, -1, -1))), all_at_once[start:end]
        )
    assert op_runner.backend.kv_bytes_per_token(CacheShape(1, 1, 576, 512)) == 2 * 576
