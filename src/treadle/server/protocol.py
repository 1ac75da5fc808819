"""What the API's dialects share: the body's common fields, errors, and the form of a reply."""

import math
import re
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, ClassVar, TypeVar

import msgspec

from treadle.engine.sampling import MAX_CHOICES, SamplingParams
from treadle.errors import RequestError
from treadle.frontend import Frontend, Prompt
from treadle.text.choice import Choice, Delta

Json = dict[str, Any]

LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks
# Tolerating these as unknown fields would give an answer that looks as if they had been obeyed.
UNSUPPORTED = ("suffix", "guided_json", "guided_regex", "guided_choice", "structured_outputs")


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class Body(msgspec.Struct, kw_only=True):
    """Null means the same as absent, and unknown fields are ignored."""

    model: str | None = None
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    cache_salt: str | None = None

    n: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None

    response_format: Json | None = None
    suffix: Any = None
    guided_json: Any = None
    guided_regex: Any = None
    guided_choice: Any = None
    structured_outputs: Any = None


B = TypeVar("B", bound=Body)


def decode_body(raw: bytes, kind: type[B]) -> B:
    try:
        body = msgspec.json.decode(raw, type=kind)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.([^`]+)`|required field `(\w+)`", str(error))
        field = (named[1] or named[2]).removesuffix("[...]") if named else None
        raise RequestError(f"Invalid {field or 'request'}: {error}.", field) from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    for name in UNSUPPORTED:
        if getattr(body, name):
            raise RequestError(f"{name} is not supported.", name)
    if body.response_format and body.response_format.get("type") != "text":
        raise RequestError("Only the response_format text is supported.", "response_format")
    return body


def error_json(
    message: str, status: int, field: str | None = None, code: str | None = None
) -> Json:
    kind = "server_error" if status >= 500 else "invalid_request_error"
    return {"error": {"message": message, "type": kind, "param": field, "code": code}}


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else LEAST_LOGPROB


class Call(ABC):
    """One API call: the choices that it asks for, and how to write their answers."""

    body_type: ClassVar[type[Body]]
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, frontend: Frontend, model: str) -> None:
        self.body = body
        self.frontend = frontend
        self.choices: list[Choice] = []
        self._header = {
            "id": self.id_prefix + secrets.token_hex(12),
            "created": int(time.time()),
            "model": model,
        }
        self._usage_streamed = bool(body.stream_options and body.stream_options.include_usage)

    @abstractmethod
    def write_answer(self, choice: Choice) -> Json:
        """A finished choice's own fields."""

    @abstractmethod
    def write_delta(self, choice: Choice, delta: Delta, first: bool) -> Json | None:
        """A streamed piece's own fields, or None if there is nothing to send yet."""

    def sampling_params(self, num_prompts: int, **own: Any) -> SamplingParams:
        names = (field.name for field in fields(SamplingParams))
        given = {name: v for name in names if (v := getattr(self.body, name, None)) is not None}
        if given.get("stop") == "":
            del given["stop"]
        params = SamplingParams(**(self.frontend.sampling_defaults | given | own))
        if num_prompts * params.n > MAX_CHOICES:
            problem = f"The number of prompts times n may be at most {MAX_CHOICES}."
            raise RequestError(problem, "n" if params.n > 1 else "prompt")
        return params

    def add_choices(self, prompt: Prompt, params: SamplingParams) -> None:
        salt = self.body.cache_salt or ""
        self.choices += self.frontend.choices(prompt, params, len(self.choices), salt)

    def reply(self) -> Json:
        choices = [_ended(c, c.answer, self.write_answer(c)) for c in self.choices]
        usage = self._usage()
        return {**self._header, "object": self.reply_object, "choices": choices, "usage": usage}

    def chunk(self, choice: Choice, delta: Delta) -> Json | None:
        first = len(choice.answer.tokens) == len(delta.tokens)
        own = self.write_delta(choice, delta, first)
        return own and self._chunk([_ended(choice, delta, own)], None)

    def closing_chunks(self) -> Iterator[Json]:
        if self._usage_streamed:
            yield self._chunk([], self._usage())

    def _chunk(self, choices: list[Json], usage: Json | None) -> Json:
        chunk = {**self._header, "object": self.chunk_object, "choices": choices}
        return {**chunk, "usage": usage} if self._usage_streamed else chunk

    def _usage(self) -> Json:
        firsts = [choice for choice in self.choices if choice.request.choice == 0]
        prompt = sum(len(choice.request.prompt) for choice in firsts)
        completion = sum(len(choice.answer.tokens) for choice in self.choices)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
            "prompt_tokens_details": {"cached_tokens": sum(c.num_cached_tokens for c in firsts)},
        }


def _ended(choice: Choice, delta: Delta, own: Json) -> Json:
    ending = {"finish_reason": delta.finish_reason, "stop_reason": delta.stop_reason}
    return {"index": choice.index, **own, **ending}
