"""Runs each case on the device and on the CPU kernels, and compares them."""

import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from treadle.backends.base import Backend, Batch, BatchLimits, Chunk, SamplingMetadata
from treadle.backends.cpu.backend import CpuBackend
from treadle.engine.loading.backend import choose_backend
from treadle.engine.options import EngineOptions
from treadle.selftest import cases
from treadle.selftest.cases import VOCAB, WIDTH, Case
from treadle.selftest.tensors import RandomTensors

# Of a row's length, for one operation. A whole model may be four times as far off.
TOLERANCES = {"float32": 1e-3, "float16": 3e-3, "bfloat16": 1.5e-2}
FP8_TOLERANCE = 0.1  # activations keep three bits
LIMITS = BatchLimits(
    max_tokens=256, max_requests=4, max_model_len=384, hidden_size=WIDTH, vocab_size=VOCAB
)
# Each request's start and size: a chunked prompt, two beside a decoding token, then only those.
STEPS = [[(0, 150)], [(150, 1), (0, 140), (0, 9)], [(151, 99), (140, 1), (9, 1)]]
STEPS += [[(250 + step, 1), (141 + step, 1), (10 + step, 1)] for step in range(8)]


@dataclass(frozen=True)
class Verdict:
    name: str
    error: float = np.nan
    tolerance: float = 0
    milliseconds: float = np.nan  # of a decoding step
    failure: str = ""

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance


def run_checks(options: EngineOptions, only: str = "") -> Iterator[Verdict]:
    """Those whose names hold `only`. One that raises has failed, and the rest still run."""
    operations = list(cases.operations())
    checks: dict[str, Callable[[], Verdict]] = {
        case.name: partial(_compare, case, options) for case in (*operations, *cases.families())
    }
    if choose_backend(options).device.name != "cpu":  # type: ignore[attr-defined]
        for case in operations:
            if case.quantises:
                checks[f"{case.name}, closely"] = partial(_compare_fp8, case, options)
    checks["sample, score"] = partial(_compare_sampling, operations[0], options)
    for name, check in checks.items():
        if only in name:
            try:
                yield replace(check(), name=name)
            except Exception as error:
                yield Verdict(name, failure=" ".join(repr(error).split())[:500])


def _compare(case: Case, options: EngineOptions) -> Verdict:
    backend: Any = choose_backend(replace(options, **case.options))  # type: ignore[arg-type]
    tolerance = TOLERANCES[_dtype(backend)] * (4 if case.deep else 1)
    if case.quantises:
        tolerance = FP8_TOLERANCE * (2 if case.deep else 1)
    return _verdict(case, backend, CpuBackend(), tolerance)


def _compare_fp8(case: Case, options: EngineOptions) -> Verdict:
    """The kernels keep activations in floats, so a closer check needs PyTorch's CPU device, which
    rounds them as the card does. Between two products, rounding tips a few codes."""
    options = replace(options, **case.options)  # type: ignore[arg-type]
    backend: Any = choose_backend(options)
    twin: Any = choose_backend(
        replace(options, device="cpu", dtype=_dtype(backend), graph_mode="auto")
    )
    twin.device.fp8_max = backend.device.fp8_max
    return _verdict(case, backend, twin, 0.06 if "experts" in case.options else 0.015)


def _dtype(backend: Any) -> str:
    return str(backend.dtype).removeprefix("torch.")


def _verdict(case: Case, backend: Backend, reference: Backend, tolerance: float) -> Verdict:
    (expected, _), (actual, seconds) = _run(reference, case), _run(backend, case)
    # Step by step, so that the prompts' many rows cannot hide a fault in decoding.
    groups = zip(actual, expected, strict=True)
    errors = [np.linalg.norm(a - b, axis=1) / np.linalg.norm(b, axis=1) for a, b in groups]
    error = np.max([(np.median if case.deep else np.max)(own) for own in errors])
    return Verdict("", float(error), tolerance, seconds * 1e3)


def _load(backend: Backend, case: Case) -> Callable[[Batch], Any]:
    source = RandomTensors(case.fp8)
    for weight in case.weights:
        backend.load(weight, source)
    backend.allocate_cache(case.cache, 72, 16)
    limits, ropes = replace(LIMITS, hidden_size=case.width), [case.rope]
    if case.vision:
        limits = replace(limits, max_patches=256, patches_per_token=4)
        ropes.append(case.vision.rope)
    backend.prepare(limits, ropes)
    return backend.compile_trunk(case.trunk)


def _batch(case: Case, step: list[tuple[int, int]]) -> Batch:
    chunks = [Chunk(*own, list(range(71 - index, 0, -3))) for index, own in enumerate(step)]
    positions = np.concatenate([np.arange(start, start + size) for start, size in step])
    tokens = np.random.default_rng(len(positions) + step[0][0]).integers(VOCAB, size=len(positions))
    if case.rope.axes:
        positions = np.stack([positions, positions // 2, positions % 7], 1).ravel()
    return Batch(tokens.tolist(), positions.tolist(), chunks, list(range(len(tokens))))


def _run(backend: Backend, case: Case) -> tuple[list[NDArray[np.float32]], float]:
    """The rows of each step with a prompt, of the rest, and of any image; and a step's time."""
    trunk, batches = _load(backend, case), [_batch(case, step) for step in STEPS]
    image = []
    if tower := case.vision:
        pixels = np.random.default_rng(0).standard_normal((168, 196, 3), np.float32)
        image = [
            backend.compile_encoder(tower, tower.embedding.inputs)(tower.patchify(pixels)[0]).copy()
        ]
        batches[0] = replace(batches[0], embedding_indices=list(range(5, 47)), embeddings=image)
    rows, times = [], []
    for batch in batches:
        start = time.perf_counter()
        rows.append(np.array(trunk(batch)))
        times.append(time.perf_counter() - start)
    return [*rows[:3], np.concatenate(rows[3:]), *image], float(np.median(times[3:]))


def _compare_sampling(case: Case, options: EngineOptions) -> Verdict:
    """The error is the share of draws and scores that differ. Rounding may tip a rare one."""
    random = np.random.default_rng(0)

    def draw(index: int) -> SamplingMetadata:
        bias, allowed = {int(random.integers(WIDTH)): 3.0}, random.random(WIDTH) < 0.5
        adjusted = (1.3, range(0, WIDTH, 3), bias, allowed) if index % 5 == 0 else ()
        filters = {"top_k": [0, 1, 5, 70][index % 4], "top_p": [1, 0.9, 0.3][index % 3]}
        filters["min_p"] = 0.2 * (index % 11 < 3)
        settings: dict[str, Any] = {"temperature": index % 7 / 4, "uniform": random.random()}
        return SamplingMetadata(*adjusted, **settings, **filters)  # type: ignore[arg-type,misc]

    draws, results, seconds = [draw(index) for index in range(128)], [], 0.0
    for backend in (CpuBackend(), choose_backend(options)):
        hidden = _load(backend, case)(_batch(case, STEPS[0]))
        logits = backend.compile_head(lambda ops, x: ops.scale(x, 3), WIDTH)(hidden[:128])
        limited = [i for i, own in enumerate(draws) if own.top_k]  # so a fused filter can take them
        tokens = backend.sample(logits, draws, WIDTH)
        tokens += backend.sample(logits[limited], [draws[i] for i in limited], WIDTH)
        start = time.perf_counter()
        backend.sample(logits, draws, WIDTH)
        seconds = time.perf_counter() - start
        scores = backend.compute_logprobs(logits, range(128), 1)
        results.append(
            [*tokens, *(n for own in scores for n in (own.logprob, own.top_logprobs[0][1]))]
        )
    differing = ~np.isclose(results[0], results[1], rtol=0, atol=1e-3)
    return Verdict("", float(differing.mean()), 0.01, seconds * 1e3)
