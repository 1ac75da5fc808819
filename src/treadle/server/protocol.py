"""What the API's dialects share: the body's common fields, and the form of a reply."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, ClassVar, Literal

import msgspec

from treadle.engine.messages import Ticket
from treadle.engine.sampling import (
    MAX_CHOICES,
    SamplingParams,
    StructuredOutputsParams,
    checked_integer,
)
from treadle.errors import RequestError
from treadle.frontend import Frontend, Prompt
from treadle.server.wire import ForModel, Json
from treadle.text.choice import Choice, Delta

LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


class StreamOptions(msgspec.Struct):
    include_usage: bool | None = None


class NamedSchema(msgspec.Struct):
    schema: Json | None = None


class ResponseFormat(msgspec.Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None


class StructuredOutputs(msgspec.Struct):
    json: Json | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: list[str] | None = None


class KvTransfer(msgspec.Struct):
    """vLLM's protocol between prefill and decode instances. A proxy passes it on unchanged."""

    do_remote_decode: bool | None = None
    do_remote_prefill: bool | None = None
    remote_engine_id: str | None = None  # here, the ticket's secret
    remote_host: str | None = None
    remote_port: int | None = None

    def ticket(self) -> Ticket | None:
        if not (self.do_remote_prefill and self.remote_host):
            return None
        port = checked_integer("kv_transfer_params", self.remote_port, 1, 65535)
        return Ticket(self.remote_host[:256], port, (self.remote_engine_id or "")[:256])

    @staticmethod
    def write(ticket: Ticket) -> Json:
        own = KvTransfer(False, True, ticket.secret, ticket.host, ticket.port)
        return msgspec.structs.asdict(own) | {"remote_block_ids": list(range(ticket.num_blocks))}


class Body(ForModel, kw_only=True):
    stream: bool | None = None
    stream_options: StreamOptions | None = None
    echo: bool | None = None
    cache_salt: str | None = None
    kv_transfer_params: KvTransfer | None = None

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

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: Any = None
    suffix: Any = None
    functions: Any = None

    def structure(self) -> tuple[str, StructuredOutputsParams | None]:
        """What the answer must be, and the field that says so."""
        given: dict[str, Json] = {
            f"guided_{kind}": {kind: value}
            for kind in ("json", "regex", "choice")
            if (value := getattr(self, f"guided_{kind}")) is not None
        }
        if self.structured_outputs:
            given["structured_outputs"] = msgspec.structs.asdict(self.structured_outputs)
        match self.response_format:
            case ResponseFormat("json_object"):
                given["response_format"] = {"json_object": True}
            case ResponseFormat("json_schema", NamedSchema(schema)):
                given["response_format"] = {"json": schema or {}}
            case ResponseFormat("json_schema"):
                raise RequestError("response_format lacks its json_schema.", "response_format")
        if len(given) > 1:
            raise RequestError(f"Give only one of {' and '.join(given)}.", next(iter(given)))
        for field, own in given.items():
            if own.get("choice") == []:
                raise RequestError(f"{field} has nothing to choose from.", field)
            return field, StructuredOutputsParams(**own)
        return "", None

    @property
    def is_constrained(self) -> bool:
        return self.structure()[1] is not None


def finite(logprob: float) -> float:
    return logprob if math.isfinite(logprob) else LEAST_LOGPROB


class Call(ABC):
    """One API call: the choices that it asks for, and how to write their answers."""

    body_type: ClassVar[type[Body]]
    id_prefix: ClassVar[str]
    reply_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, frontend: Frontend, model: str) -> None:
        # Tolerating these as unknown fields would give an answer that looks as if it obeyed them.
        for name in ("suffix", "guided_grammar", "functions"):
            if getattr(body, name):
                raise RequestError(f"{name} is not supported.", name)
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
        names = (own.name for own in fields(SamplingParams) if own.name != "structured_outputs")
        given = {name: v for name in names if (v := getattr(self.body, name, None)) is not None}
        if (transfer := self.body.kv_transfer_params) and transfer.do_remote_decode:
            given.pop("min_tokens", None)  # the proxy has lowered max_tokens to 1
        if given.get("stop") == "":
            del given["stop"]
        params = SamplingParams(**(self.frontend.sampling_defaults | given | own))
        if num_prompts * params.n > MAX_CHOICES:
            problem = f"The number of prompts times n may be at most {MAX_CHOICES}."
            raise RequestError(problem, "n" if params.n > 1 else "prompt")
        return params

    def add_choices(self, prompt: Prompt, params: SamplingParams) -> None:
        if not self.choices:
            field, structure = self.body.structure()
            field = "tools" if prompt.turn.must_call else field
            self._guide = self.frontend.guide(prompt.turn, structure, field)
        salt = self.body.cache_salt or ""
        choices = self.frontend.choices(prompt, params, len(self.choices), salt, self._guide)
        if (transfer := self.body.kv_transfer_params) and not self.choices:  # the first prompt's
            for choice in choices:
                hands_over = bool(transfer.do_remote_decode and not choice.index)
                choice.request = replace(
                    choice.request, hands_over=hands_over, ticket=transfer.ticket()
                )
        self.choices += choices

    def reply(self) -> Json:
        choices = [_ended(c, c.answer, self.write_answer(c)) for c in self.choices]
        reply = {**self._header, "object": self.reply_object, "choices": choices}
        if ticket := self.choices[0].ticket:
            reply["kv_transfer_params"] = KvTransfer.write(ticket)
        return {**reply, "usage": self._usage()}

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
    called = delta.finish_reason == "stop" and choice.answer.calls
    ending = {
        "finish_reason": "tool_calls" if called else delta.finish_reason,
        "stop_reason": delta.stop_reason,
    }
    return {"index": choice.index, **own, **ending}
