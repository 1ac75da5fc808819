"""What the API's dialects share: from a body to its choices, and from those to a reply."""

import math
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import fields, replace
from typing import Any, ClassVar

from treadle.errors import RequestError
from treadle.frontend import Frontend, Prompt
from treadle.sampling_params import (
    MAX_CHOICES,
    SamplingParams,
)
from treadle.server.body import Body, KvTransfer
from treadle.server.wire import Json
from treadle.text.choice import Choice, Delta

LEAST_LOGPROB = -9999.0  # stands for minus infinity, which JSON lacks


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
            field = "tools" if prompt.output_spec.must_call else field
            self._guide = self.frontend.compile_grammar(prompt.output_spec, structure, field)
        salt = self.body.cache_salt or ""
        choices = self.frontend.create_choices(prompt, params, len(self.choices), salt, self._guide)
        if (transfer := self.body.kv_transfer_params) and not self.choices:  # the first prompt's
            for choice in choices:
                do_remote_decode = bool(transfer.do_remote_decode and not choice.index)
                choice.request = replace(
                    choice.request,
                    do_remote_decode=do_remote_decode,
                    kv_transfer_params=transfer.ticket(),
                )
        self.choices += choices

    def reply(self) -> Json:
        choices = [_ended(c, c.answer, self.write_answer(c)) for c in self.choices]
        reply = {**self._header, "object": self.reply_object, "choices": choices}
        if ticket := self.choices[0].kv_transfer_params:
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
        firsts = [choice for choice in self.choices if choice.request.choice_index == 0]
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
