"""How far rounding moves a model's predictions, over the same windows as llama-perplexity."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from treadle.engine.options import EngineOptions
from treadle.errors import TreadleError
from treadle.frontend import Frontend
from treadle.launch import load_model


@dataclass(frozen=True)
class Divergence:
    """One entry for each scored position."""

    kl: NDArray[np.float64]
    same_top_token: NDArray[np.bool_]


def measure_divergence(
    model: str,
    options: EngineOptions,
    text: str,
    window_size: int,
    num_windows: int,
    reference: str | None = None,
) -> Divergence:
    """The two models load one after the other, and the exact one's predictions wait on disk."""
    options = replace(options, max_model_len=window_size, max_num_batched_tokens=window_size)
    if options.backend == "torch" or options.device not in (None, "cpu"):
        options = replace(options, skip_warmup=True)
    shared = ("revision", "download_dir", "hf_overrides", "load_format", "max_model_len", "threads")
    exact = EngineOptions(**{name: getattr(options, name) for name in shared})
    kl, same = [], []
    with tempfile.TemporaryFile() as spool:
        for logprobs in _logprobs(reference or model, exact, text, num_windows):
            try:
                np.save(spool, logprobs)
            except OSError as error:
                folder = tempfile.gettempdir()
                raise TreadleError(f"Cannot write to {folder} ({error}). Set TMPDIR.") from None
        spool.seek(0)
        for logprobs in _logprobs(model, options, text, num_windows):
            expected = np.load(spool)
            if expected.shape != logprobs.shape:
                raise TreadleError("The two models' vocabularies differ.")
            kl.append((np.exp(expected) * (expected - logprobs)).sum(-1, dtype=np.float64))
            same.append(expected.argmax(-1) == logprobs.argmax(-1))
    return Divergence(np.concatenate(kl), np.concatenate(same))


def _logprobs(
    model: str, options: EngineOptions, text: str, num_windows: int
) -> Iterator[NDArray[np.float32]]:
    """For the second half of each window, so that every prediction has some context."""
    frontend, engine = load_model(model, options)
    size = frontend.max_model_len
    blocks = list(range(-(-size // options.block_size)))
    for window in _windows(frontend, text, size, num_windows):
        batch = engine.runner.single_sequence_batch(window[:-1], size // 2, blocks)
        for logits in map(np.asarray, engine.runner.compute_logits(batch)):
            shifted = logits - logits.max(-1, keepdims=True)
            total = np.exp(shifted).sum(-1, keepdims=True, dtype=np.float64)
            yield shifted - np.log(total).astype(np.float32)


def _windows(frontend: Frontend, text: str, size: int, count: int) -> list[list[int]]:
    """If the model wants a start token, it replaces each window's first."""
    tokens, start = frontend.text_prompt(text).tokens, frontend.text_prompt("").tokens[:1]
    if len(tokens) < size * count:
        raise TreadleError(
            f"The text has {len(tokens):,} tokens, and {count} windows of {size} need "
            f"{size * count:,}. Give a longer text, or lower --windows or --window-size."
        )
    return [start + tokens[i * size + len(start) : (i + 1) * size] for i in range(count)]
