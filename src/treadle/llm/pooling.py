"""Embeds texts, and scores pairs of them, for LLM."""

import itertools
import threading
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar, cast

from treadle import progress
from treadle.backends.base import Floats
from treadle.engine.loading.encoder import EncoderCheckpoint, load_pooling_runner
from treadle.engine.options import EngineOptions
from treadle.engine.pooling import EncoderInput
from treadle.errors import RequestError
from treadle.llm.inputs import PromptInput, blame_prompt, list_prompts
from treadle.text.encoder_inputs import EncoderTokenizer

T = TypeVar("T")


@dataclass(frozen=True)
class EmbeddingOutput:
    """Holds one input's vector."""

    embedding: list[float]


@dataclass(frozen=True)
class ScoringOutput:
    """Holds how well one document answers one query."""

    score: float


@dataclass(frozen=True)
class PoolingRequestOutput(Generic[T]):
    """Holds one input of an encoder, and its result."""

    request_id: str
    prompt_token_ids: list[int]
    outputs: T
    finished: bool = True


class Pooler:
    """Loads an embedder or a cross-encoder. Calls from several threads take turns."""

    def __init__(self, model: str, options: EngineOptions) -> None:
        checkpoint = EncoderCheckpoint.read(model, options)
        self._is_cross_encoder = checkpoint.model.is_classifier
        self._tokenizer = EncoderTokenizer(checkpoint)
        self._runner = load_pooling_runner(checkpoint, options)
        self._lock = threading.Lock()
        self._request_ids = map(str, itertools.count())

    def embed(
        self,
        prompts: PromptInput | Iterable[PromptInput],
        truncate_prompt_tokens: int | None,
        prompt_name: str | None,
        show_bar: bool,
    ) -> list[PoolingRequestOutput[EmbeddingOutput]]:
        """Do the work of `LLM.embed`."""
        if self._is_cross_encoder:
            raise RequestError("This model is a cross-encoder, which can only score pairs.")
        tokenizer, inputs = self._tokenizer, []
        prefix, length = (
            tokenizer.prefix(prompt_name),
            tokenizer.truncation_length(truncate_prompt_tokens),
        )
        for index, item in enumerate(list_prompts(prompts)):
            with blame_prompt(index):
                if isinstance(prompt := _unwrap(item), str):
                    inputs.append(tokenizer.encode(prefix + prompt, None, length))
                elif prompt_name:
                    raise RequestError("prompt_name does not apply to token ids.", "prompt_name")
                else:
                    inputs.append(tokenizer.check_tokens(prompt, length))
        return [
            PoolingRequestOutput(next(self._request_ids), tokens, EmbeddingOutput(row.tolist()))
            for (tokens, _), row in zip(inputs, self._run(inputs, show_bar), strict=True)
        ]

    def score(
        self,
        queries: str | Iterable[str],
        documents: str | Iterable[str],
        truncate_prompt_tokens: int | None,
        show_bar: bool,
    ) -> list[PoolingRequestOutput[ScoringOutput]]:
        """Do the work of `LLM.score`."""
        if not self._is_cross_encoder:
            raise RequestError("This model is an embedder. Scoring needs a cross-encoder.")
        firsts, seconds = _list_texts(queries), _list_texts(documents)
        if len(firsts) not in (1, len(seconds)):
            counts = f"{len(firsts)} queries and {len(seconds)} documents"
            raise RequestError(f"Give one query, or one for each document, not {counts}.")
        tokenizer, inputs = self._tokenizer, []
        prefix, length = tokenizer.prefix(None), tokenizer.truncation_length(truncate_prompt_tokens)
        for index, (query, document) in enumerate(zip(itertools.cycle(firsts), seconds)):
            with blame_prompt(index):
                inputs.append(tokenizer.encode(prefix + query, document, length))
        return [
            PoolingRequestOutput(next(self._request_ids), tokens, ScoringOutput(row.item()))
            for (tokens, _), row in zip(inputs, self._run(inputs, show_bar), strict=True)
        ]

    def _run(self, inputs: list[EncoderInput], show_bar: bool) -> list[Floats]:
        rows: list[Floats] = []
        with (
            self._lock,
            progress.counter("Processed prompts", len(inputs), show=show_bar) as report,
        ):
            for row in self._runner.run(inputs):
                rows.append(row)
                report(len(rows))
        return rows


def _unwrap(prompt: object) -> str | Iterable[int]:
    """Return the text or the token ids of a prompt, which may be a TextPrompt or a TokensPrompt."""
    if isinstance(prompt, Mapping):
        if others := prompt.keys() - {"prompt", "prompt_token_ids"}:
            raise RequestError(f"{others.pop()!r:.100} does not apply to an encoder.", "prompt")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes | bytearray | Mapping):
        raise RequestError("A prompt must be a text or a list of token ids.", "prompt")
    return prompt


def _list_texts(texts: object) -> list[str]:
    is_many = isinstance(texts, Iterable) and not isinstance(texts, str | Mapping)
    items = list(cast(Iterable[object], texts)) if is_many else [texts]
    if not all(isinstance(item, str) for item in items):
        raise RequestError("Queries and documents must be texts.", "prompt")
    return cast(list[str], items)
