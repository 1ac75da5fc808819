"""The sampler against the definition that sorts."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from treadle.backends.base import SamplingMetadata
from treadle.backends.cpu import _kernels
from treadle.backends.cpu.backend import CpuBackend

# The kernels weigh tokens in float32. Where a running sum comes this close to p, rounding decides.
ROUNDING = 1e-6


def by_sorting(logits, temperature, top_k, top_p, min_p=0.0):
    order = np.argsort(-logits, kind="stable")
    ranked = logits[order].astype(np.float64)
    weights = np.exp((ranked - ranked[0]) / temperature)
    if 0 < top_k < len(ranked):
        weights[ranked < ranked[top_k - 1]] = 0
    if top_p < 1:
        weights[1:][np.cumsum(weights)[:-1] >= top_p * weights.sum()] = 0
    weights[weights < min_p] = 0
    probabilities = np.empty_like(weights)
    probabilities[order] = weights / weights.sum()
    return probabilities


def by_kernel(isa, logits, temperature, top_k, top_p, min_p=0.0):
    draw = temperature, top_k, top_p, min_p, 0.0
    return np.array(_kernels.Device(isa, 1, [], []).distribution(logits[None], draw))


@st.composite
def rows_of_logits(draw):
    generator = np.random.default_rng(draw(st.integers(0, 2**32)))
    size = draw(st.sampled_from([1, 2, 15, 17, 300, 7168, 49155]))
    logits = generator.standard_normal(size) * draw(st.sampled_from([0, 0.01, 1, 4]))
    if step := draw(st.sampled_from([0, 0, 1 / 16, 1])):  # many ties
        logits = (logits / step).round() * step
    if draw(st.booleans()):
        logits[1:][generator.random(size - 1) < draw(st.sampled_from([0.5, 0.999]))] = -np.inf
    if draw(st.booleans()):
        logits.sort()
    return (logits + draw(st.sampled_from([0, -30, 100]))).astype(np.float32)


@settings(max_examples=400)
@given(
    logits=rows_of_logits(),
    temperature=st.sampled_from([0.5, 0.75, 1, 2]),
    top_k=st.one_of(st.just(0), st.integers(1, 64), st.integers(1, 60_000)),
    top_p=st.one_of(st.just(1.0), st.floats(0, 1), st.floats(0.8, 0.999)),
    min_p=st.sampled_from([0, 0, 0.05, 1]),
)
def test_the_kept_set_is_that_of_a_sort(isa, logits, temperature, top_k, top_p, min_p):
    actual = by_kernel(isa, logits, temperature, top_k, top_p, min_p)
    slack = ROUNDING if top_p < 1 else 0
    least, most = (
        by_sorting(logits, temperature, top_k, top_p + d, min_p) > 0 for d in (-slack, slack)
    )
    kept = actual > 0
    assert (least <= kept).all()
    assert (kept <= most).all()
    if (least == most).all():
        assert_allclose(actual, by_sorting(logits, temperature, top_k, top_p, min_p), rtol=1e-4)


@pytest.mark.parametrize(
    ("logits", "top_k", "top_p", "kept"),
    [
        ([1, 1, 1, 1], 0, 0.5, [0, 1]),  # exactly p is enough, and the lower ids come first
        ([1] * 1000, 0, 0.25, range(250)),
        ([3, 2, 2, 2, 1], 2, 1, [0, 1, 2, 3]),
        (np.log([0.4, 0.3, 0.2, 0.1]), 2, 0.5, [0]),  # 0.4 is 0.57 of what top-k leaves
        ([1, 5, 5], 0, 0, [1]),
        ([1, 5, 4], 0, 1e-9, [1]),
    ],
)
def test_borders(isa, logits, top_k, top_p, kept):
    actual = by_kernel(isa, np.array(logits, np.float32), 1, top_k, top_p)
    assert np.flatnonzero(actual).tolist() == list(kept)


@pytest.mark.parametrize(("top_k", "top_p"), [(0, 1), (0, 0.9), (40, 0.9)])
def test_draws_follow_the_distribution(isa, normal, top_k, top_p):
    logits, count = normal(1500) * 3, 4000
    draws = [SamplingMetadata(top_k=top_k, top_p=top_p, uniform=i / count) for i in range(count)]
    draws[-1].uniform = 1 - 2**-53
    tokens = CpuBackend().sample(np.broadcast_to(logits, (count, 1500)), draws, 1500)
    expected = by_sorting(logits, 1, top_k, top_p)
    assert expected[tokens].all()
    assert_allclose(np.bincount(tokens, minlength=1500), expected * count, atol=2)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38])
@pytest.mark.parametrize("step", [1, 3])
def test_any_logits_give_a_token(isa, normal, odd, step):
    logits = normal(1, 999)
    logits[0, ::step] = odd
    for draw in (
        SamplingMetadata(temperature=0),
        SamplingMetadata(),
        SamplingMetadata(top_k=5, top_p=0.5),
        SamplingMetadata(top_p=0.5, min_p=0.1),
    ):
        [token] = CpuBackend().sample(logits, [draw], 999)
        assert 0 <= token < 999
        assert step == 1 or logits[0, token] > -np.inf


def test_penalties_and_bias_leave_the_logits_alone():
    logits = np.array([[4, 3, -1, 9], [-1, -1.5, -4, 9], [4, 3, -1, 9]], np.float32)
    draws = [
        SamplingMetadata(2, {0}, temperature=0),
        SamplingMetadata(2, {0}, temperature=0),
        SamplingMetadata(logit_bias={2: 6}, temperature=0),
    ]
    before = logits.copy()
    assert CpuBackend().sample(logits, draws, vocab_size=3) == [1, 1, 2]
    assert_array_equal(logits, before)


def test_scores(isa, normal):
    logits = (normal(3, 5003) * 4).round(1)
    expected = logits - np.log(np.exp(logits.astype(np.float64)).sum(-1, keepdims=True))
    for row, score in zip(
        expected, CpuBackend().compute_logprobs(logits, [7, 7, 7], 20), strict=True
    ):
        assert score.logprob == pytest.approx(row[7], abs=1e-5)
        assert score.rank == 1 + (row > row[7]).sum()
        best = np.argsort(-row, kind="stable")[:20]
        assert score.top_logprobs == [(id, pytest.approx(row[id], abs=1e-5)) for id in best]
