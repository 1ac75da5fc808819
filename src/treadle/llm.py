"""The Python API, shaped as vLLM's."""

import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any, cast

from treadle.backends.base import Score
from treadle.cluster.start import load
from treadle.engine.engine import Engine
from treadle.engine.options import EngineOptions
from treadle.engine.sampling import SamplingParams
from treadle.errors import RequestError
from treadle.frontend import Prompt
from treadle.text.choice import Choice, Delta
from treadle.text.messages import Message

PromptInput = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass(frozen=True)
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass(frozen=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int


class LLM:
    """A model, from a hub name or a folder.

    `options` are the flags of `treadle serve` with underscores, such as `max_model_len=4096`.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | None = None, **options: Any
    ) -> None:
        self._frontend, self._engine = load(
            os.fspath(model), EngineOptions(**options), chat_template
        )
        self._lock = threading.Lock()

    def generate(
        self, prompts: PromptInput | Sequence[PromptInput], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Completes each prompt: a text, token ids, or {"prompt_token_ids": [...]}."""
        single = isinstance(prompts, str | Mapping) or (
            len(prompts) > 0 and isinstance(prompts[0], Integral)
        )
        batch = cast(Sequence[PromptInput], [prompts] if single else prompts)
        return self._run([self._prompt(prompt) for prompt in batch], sampling_params)

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
    ) -> list[RequestOutput]:
        """Answers one conversation, or each of several."""
        several = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        prompts = [
            self._frontend.chat_prompt(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables={**(chat_template_kwargs or {}), **({"tools": tools} if tools else {})},
            )
            for conversation in cast(list[Sequence[Message]], messages if several else [messages])
        ]
        return self._run(prompts, sampling_params)

    def _prompt(self, prompt: PromptInput) -> Prompt:
        if isinstance(prompt, Mapping):
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if not isinstance(prompt, Iterable):
            raise RequestError("A prompt must be a text or a list of token ids.", "prompt")
        return self._frontend.prompt(cast(str | Sequence[int], prompt))

    def _run(self, prompts: list[Prompt], params: Params) -> list[RequestOutput]:
        if params is None:
            params = SamplingParams(**self._frontend.sampling_defaults)
        if isinstance(params, SamplingParams):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            problem = f"There are {len(prompts)} prompts, but {len(params)} sampling_params."
            raise RequestError(problem, "sampling_params")
        groups = list(map(self._frontend.choices, prompts, params))
        with self._lock:
            for _ in run_choices(self._engine, [choice for group in groups for choice in group]):
                pass
        return [self._request_output(group) for group in groups]

    def _request_output(self, choices: list[Choice]) -> RequestOutput:
        first = choices[0]
        request = first.request
        prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if request.params.prompt_logprobs is not None:
            prompt_logprobs = [None, *map(self._logprobs, request.prompt[1:], first.prompt_scores)]
        outputs = [self._completion_output(choice) for choice in choices]
        return RequestOutput(
            str(request.id),
            first.prompt_text,
            request.prompt,
            prompt_logprobs,
            outputs,
            first.num_cached_tokens,
        )

    def _completion_output(self, choice: Choice) -> CompletionOutput:
        answer, scored = choice.answer, choice.request.params.logprobs is not None
        ids = [token.id for token in answer.tokens]
        scores = [token.score for token in answer.tokens if token.score]
        return CompletionOutput(
            choice.index,
            answer.text,
            ids,
            sum(score.logprob for score in scores) if scored else None,
            list(map(self._logprobs, ids, scores)) if scored else None,
            answer.finish_reason,
            answer.stop_reason,
        )

    def _logprobs(self, token: int, score: Score) -> dict[int, Logprob]:
        name = self._frontend.tokenizer.token_text
        entries = {token: Logprob(score.logprob, score.rank, name(token))}
        for rank, (rival, logprob) in enumerate(score.best, 1):
            entries.setdefault(rival, Logprob(logprob, rank, name(rival)))
        return entries


def run_choices(engine: Engine, choices: list[Choice]) -> Generator[Delta]:
    """Steps the engine on the caller's thread until the choices end. Leaving early aborts them."""
    pending = {choice.request.id: choice for choice in choices}
    try:
        for choice in choices:
            engine.add(choice.request)
        while pending:
            for output in engine.step():
                delta = pending[output.request_id].advance(output)
                if delta.finish_reason:
                    engine.abort(output.request_id)
                    del pending[output.request_id]
                yield delta
    finally:
        for request_id in pending:
            engine.abort(request_id)
