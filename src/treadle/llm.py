"""Provides the Python API, which follows vLLM's."""

import os
import threading
from collections.abc import Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from numbers import Integral
from typing import Any, cast

from treadle.backends.base import TokenLogprobs
from treadle.engine.engine import Engine
from treadle.engine.options import EngineOptions
from treadle.errors import RequestError
from treadle.frontend import PLAIN_TEXT, Prompt
from treadle.launch import load_model
from treadle.sampling_params import SamplingParams
from treadle.text.choice import Choice, Delta, rank_tokens
from treadle.text.messages import Message

PromptInput = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None

# vLLM takes these beside a prompt. Dropping one would give an answer to some other prompt.
UNSUPPORTED_PROMPT_KEYS = ("multi_modal_data", "prompt_embeds", "encoder_prompt", "decoder_prompt")


@dataclass(frozen=True)
class Logprob:
    """Holds one token's log-probability at one position, and its rank, from 1."""

    logprob: float
    rank: int
    decoded_token: str


@dataclass(frozen=True)
class CompletionOutput:
    """Holds one of a prompt's n completions."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    finish_reason: str | None
    stop_reason: str | int | None


@dataclass(frozen=True)
class RequestOutput:
    """Holds one prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    num_cached_tokens: int


class LLM:
    """Loads a model from a hub name or a folder, and generates with it in this process.

    `options` are the flags of `treadle serve` with underscores, such as `max_model_len=4096`.
    """

    def __init__(
        self, model: str | os.PathLike[str], *, chat_template: str | None = None, **options: Any
    ) -> None:
        self._frontend, self._engine = load_model(
            os.fspath(model), EngineOptions(**options), chat_template
        )
        self._lock = threading.Lock()

    def generate(
        self, prompts: PromptInput | Sequence[PromptInput], sampling_params: Params = None
    ) -> list[RequestOutput]:
        """Complete each prompt: a text, token ids, or {"prompt_token_ids": [...]}."""
        is_single = isinstance(prompts, str | Mapping) or (
            len(prompts) > 0 and isinstance(prompts[0], Integral)
        )
        batch = cast(Sequence[PromptInput], [prompts] if is_single else prompts)
        return self._generate_all(
            [self._tokenize_prompt(prompt) for prompt in batch], sampling_params
        )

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
        """Answer one conversation, or each of several."""
        if tools:
            self._frontend.check_renders_tools()
        is_batch = bool(messages) and all(isinstance(item, list | tuple) for item in messages)
        prompts = [
            self._frontend.chat_prompt(
                conversation,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                variables={**(chat_template_kwargs or {}), **({"tools": tools} if tools else {})},
            )
            for conversation in cast(list[Sequence[Message]], messages if is_batch else [messages])
        ]
        return self._generate_all(prompts, sampling_params)

    def _tokenize_prompt(self, prompt: PromptInput) -> Prompt:
        """Tokenize or check one prompt, in any of the forms that `generate` takes."""
        cache_salt = ""
        if isinstance(prompt, Mapping):
            for key in UNSUPPORTED_PROMPT_KEYS:
                if prompt.get(key) is not None and len(prompt[key]):
                    problem = f"{key} is not supported. To send images, use `chat` with image_url."
                    raise RequestError(problem, key)
            cache_salt = str(prompt.get("cache_salt") or "")
            prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
        if not isinstance(prompt, Iterable):
            raise RequestError("A prompt must be a text or a list of token ids.", "prompt")
        tokenized = self._frontend.text_prompt(cast(str | Sequence[int], prompt))
        return replace(tokenized, cache_salt=cache_salt)

    def _generate_all(self, prompts: list[Prompt], params: Params) -> list[RequestOutput]:
        """Run all the prompts to their ends in one batch. If any is invalid, none runs."""
        if params is None:
            params = SamplingParams(**self._frontend.sampling_defaults)
        if isinstance(params, SamplingParams):
            params = [params] * len(prompts)
        if len(params) != len(prompts):
            problem = f"There are {len(prompts)} prompts, but {len(params)} sampling_params."
            raise RequestError(problem, "sampling_params")
        groups: list[list[Choice]] = []  # one for each prompt
        for _, run in groupby(zip(prompts, params, strict=True), lambda pair: id(pair[1])):
            run_prompts, (shared, *_) = zip(*run, strict=True)
            choices = self._frontend.create_choices(run_prompts, shared)
            structure = shared.structured_outputs
            self._frontend.constrain(choices, PLAIN_TEXT, structure, "structured_outputs")
            groups += [choices[i : i + shared.n] for i in range(0, len(choices), shared.n)]
        with self._lock:
            for _ in stream_choices(self._engine, [choice for group in groups for choice in group]):
                pass
        return [self._request_output(group) for group in groups]

    def _request_output(self, choices: list[Choice]) -> RequestOutput:
        """Convert one prompt's finished choices to the public result."""
        first = choices[0]
        request = first.request
        prompt_logprobs: list[dict[int, Logprob] | None] | None = None
        if first.params.prompt_logprobs is not None:
            prompt_logprobs = [
                None,
                *map(self._logprobs_by_token, request.prompt[1:], first.prompt_logprobs),
            ]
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
        """Convert one finished choice to the public result."""
        answer, has_logprobs = choice.answer, choice.params.logprobs is not None
        ids = [token.id for token in answer.tokens]
        logprobs = [token.logprobs for token in answer.tokens if token.logprobs]
        return CompletionOutput(
            choice.request.choice_index,
            answer.text,
            ids,
            sum(entry.logprob for entry in logprobs) if has_logprobs else None,
            list(map(self._logprobs_by_token, ids, logprobs)) if has_logprobs else None,
            answer.finish_reason,
            answer.stop_reason,
        )

    def _logprobs_by_token(self, token: int, entry: TokenLogprobs) -> dict[int, Logprob]:
        """Return one position's logprobs by token id: the token's own, and the top tokens'."""
        token_text = self._frontend.tokenizer.token_text
        ranked = rank_tokens(token, entry).items()
        return {id: Logprob(logprob, rank, token_text(id)) for id, (logprob, rank) in ranked}


def stream_choices(engine: Engine, choices: list[Choice]) -> Generator[Delta]:
    """Step the engine on the caller's thread, and yield the choices' deltas until all have ended.

    Closing the generator aborts those that have not.
    """
    pending = {choice.request.id: choice for choice in choices}
    try:
        for choice in choices:
            engine.add_request(choice.request)
        while pending:
            for output in engine.step():
                delta = pending[output.request_id].advance(output)
                if delta.finish_reason:
                    engine.abort_request(output.request_id)
                    del pending[output.request_id]
                yield delta
    finally:
        for request_id in pending:
            engine.abort_request(request_id)
