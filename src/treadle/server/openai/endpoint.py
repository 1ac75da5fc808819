"""Implements what chat and completions share: sampling settings, and the framing of responses."""

import math
import secrets
import time
from abc import abstractmethod
from dataclasses import fields, replace
from typing import Any, ClassVar

from treadle.engine.messages import GrammarMatcher
from treadle.errors import RequestError, TreadleError
from treadle.frontend import Frontend, Prompt
from treadle.sampling_params import MAX_CHOICES, SamplingParams
from treadle.server.endpoint import Endpoint
from treadle.server.errors import error_json
from treadle.server.openai.body import KvTransfer, OpenAIBody
from treadle.server.responses import Json, encode_event
from treadle.text.choice import Choice, Delta

MIN_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
DONE_EVENT = b"data: [DONE]\n\n"


def to_json_logprob(logprob: float) -> float:
    """Return the logprob if it is finite, or else MIN_LOGPROB, which JSON can hold."""
    return logprob if math.isfinite(logprob) else MIN_LOGPROB


class OpenAIEndpoint(Endpoint):
    """The base class of the chat and completions endpoints.

    It writes the ids, usage and finish reasons. A subclass formats the content of each choice.
    """

    id_prefix: ClassVar[str]
    response_object: ClassVar[str]  # the `object` field of a whole response
    chunk_object: ClassVar[str]  # the `object` field of a streamed chunk

    def __init__(self, body: OpenAIBody, frontend: Frontend, model_name: str) -> None:
        super().__init__(body, frontend, model_name)
        # Tolerating these as unknown fields would give an answer that looks as if it obeyed them.
        for name in ("suffix", "guided_grammar", "functions"):
            if getattr(body, name):
                raise RequestError(f"{name} is not supported.", name)
        self.body = body
        self._common_fields = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": self.model_name,
        }
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self._grammar_matcher: GrammarMatcher | None = None

    @abstractmethod
    def format_answer(self, choice: Choice) -> Json:
        """Return the fields that hold a finished choice's content and logprobs."""

    @abstractmethod
    def format_delta(self, choice: Choice, delta: Delta, is_first: bool) -> Json | None:
        """Return the fields that hold a delta's content and logprobs, or None to send no chunk."""

    def build_sampling_params(self, num_prompts: int, **overrides: Any) -> SamplingParams:
        """Return the model's sampling defaults, overridden by the body and then by `overrides`.

        Raises RequestError if a value is invalid, or if the request asks for too many choices.
        """
        requested = {}
        for param in fields(SamplingParams):
            value = getattr(self.body, param.name, None)
            if value is not None and param.name != "structured_outputs":
                requested[param.name] = value
        kv_transfer = self.body.kv_transfer_params
        if kv_transfer and kv_transfer.do_remote_decode:
            requested.pop("min_tokens", None)  # the proxy has lowered max_tokens to 1
        if requested.get("stop") == "":
            del requested["stop"]
        params = SamplingParams(**(self.frontend.sampling_defaults | requested | overrides))
        if num_prompts * params.n > MAX_CHOICES:
            problem = f"The number of prompts times n may be at most {MAX_CHOICES}."
            raise RequestError(problem, "n" if params.n > 1 else "prompt")
        return params

    def add_choices(self, prompt: Prompt, params: SamplingParams) -> None:
        """Append one prompt's n choices to `choices`.

        The first call compiles the grammar for all prompts. Only its prompt can be handed over.
        """
        is_first_prompt = not self.choices
        if is_first_prompt:
            field, structured_outputs = self.body.resolve_structured_outputs()
            if prompt.output_spec.must_call:
                field = "tools"
            self._grammar_matcher = self.frontend.compile_grammar(
                prompt.output_spec, structured_outputs, field
            )
        choices = self.frontend.create_choices(
            prompt, params, len(self.choices), self.body.cache_salt or "", self._grammar_matcher
        )
        kv_transfer = self.body.kv_transfer_params
        if kv_transfer and is_first_prompt:
            for choice in choices:
                choice.request = replace(
                    choice.request,
                    do_remote_decode=bool(kv_transfer.do_remote_decode) and choice.index == 0,
                    kv_transfer_params=kv_transfer.to_engine_params(),
                )
        self.choices += choices

    def format_response(self) -> Json:
        choices = [
            _format_choice(choice, choice.answer, self.format_answer(choice))
            for choice in self.choices
        ]
        response = {**self._common_fields, "object": self.response_object, "choices": choices}
        if kv_transfer_params := self.choices[0].kv_transfer_params:
            response["kv_transfer_params"] = KvTransfer.format_engine_params(kv_transfer_params)
        return {**response, "usage": self._format_usage()}

    def encode_delta(self, choice: Choice, delta: Delta) -> bytes:
        is_first = len(choice.answer.tokens) == len(delta.tokens)
        content_fields = self.format_delta(choice, delta, is_first)
        if not content_fields:
            return b""
        return self._encode_chunk([_format_choice(choice, delta, content_fields)], usage=None)

    def encode_stream_end(self) -> bytes:
        if self._include_usage:
            return self._encode_chunk([], self._format_usage()) + DONE_EVENT
        return DONE_EVENT

    def encode_stream_error(self, error: TreadleError) -> bytes:
        return encode_event(error_json(error)) + DONE_EVENT

    def _encode_chunk(self, choices: list[Json], usage: Json | None) -> bytes:
        """Return one chunk as a server-sent event. It has `usage` only if the request asked."""
        chunk = {**self._common_fields, "object": self.chunk_object, "choices": choices}
        return encode_event({**chunk, "usage": usage} if self._include_usage else chunk)

    def _format_usage(self) -> Json:
        """Return the request's token counts. A prompt counts once, however many choices it has."""
        first_choices = [choice for choice in self.choices if choice.request.choice_index == 0]
        num_prompt_tokens = sum(len(choice.request.prompt) for choice in first_choices)
        num_cached_tokens = sum(choice.num_cached_tokens for choice in first_choices)
        num_completion_tokens = sum(len(choice.answer.tokens) for choice in self.choices)
        return {
            "prompt_tokens": num_prompt_tokens,
            "completion_tokens": num_completion_tokens,
            "total_tokens": num_prompt_tokens + num_completion_tokens,
            "prompt_tokens_details": {"cached_tokens": num_cached_tokens},
        }


def _format_choice(choice: Choice, delta: Delta, content_fields: Json) -> Json:
    """Return an entry of a response's `choices`: the index, the content and why it finished."""
    ends_with_calls = delta.finish_reason == "stop" and choice.answer.tool_calls
    return {
        "index": choice.index,
        **content_fields,
        "finish_reason": "tool_calls" if ends_with_calls else delta.finish_reason,
        "stop_reason": delta.stop_reason,
    }
