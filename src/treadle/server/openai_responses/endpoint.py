"""Implements POST /v1/responses."""

import itertools
import time
from collections.abc import Iterable, Iterator

import msgspec

from treadle.errors import TreadleError
from treadle.frontend import Frontend
from treadle.sampling_params import SamplingParams
from treadle.server.block_endpoint import BlockEndpoint
from treadle.server.blocks import BlockEvent
from treadle.server.errors import error_json, renaming_fields
from treadle.server.openai_responses.body import ResponsesBody, TextFormat
from treadle.server.openai_responses.items import new_id
from treadle.server.openai_responses.output import REASONING, SUMMARY, OutputWriter
from treadle.server.openai_responses.store import Item, StoredResponse
from treadle.server.responses import Json, pre_encode
from treadle.text.choice import Choice, Delta, TokenUsage


class ResponsesEndpoint(BlockEndpoint):
    """Serves one request of the Responses API, and stores the response before it is sent."""

    body_type = ResponsesBody

    def __init__(self, body: ResponsesBody, frontend: Frontend, model_name: str) -> None:
        super().__init__(body, frontend, model_name)
        include = body.include or ()
        text_format = (body.text and body.text.format) or TextFormat("text")
        requested = body.sampling_fields(
            max_tokens=body.max_output_tokens,
            structured_outputs=text_format.to_structured_outputs(),
        )
        if body.top_logprobs or "message.output_text.logprobs" in include:
            requested["logprobs"] = body.top_logprobs or 0
        names = {"messages": "input", "max_tokens": "max_output_tokens", "logprobs": "top_logprobs"}
        with renaming_fields(names):
            params = SamplingParams(**frontend.sampling_defaults | requested)
            self.create_choices([self.prompt], params, "text.format", bool(text_format.strict))

        wants_summary = body.reasoning and body.reasoning.summary not in (None, "none")
        self._writer = OutputWriter(
            frontend.tokenizer,
            body.tool_names,
            SUMMARY if wants_summary else REASONING,
            packs_reasoning="reasoning.encrypted_content" in include,
        )
        self._id = new_id("resp")
        self._store = None if body.store is False else body.response_store
        self._input_items = body.input_items() if self._store else []
        self._sequence_numbers = itertools.count()
        self._response = {
            "id": self._id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": [],
            **_echo_settings(body, params, text_format),
        }

    def format_response(self) -> Json:
        output = [Item.encode(self._writer.format_item(block)) for block in self.blocks]
        response = self._response | {
            "output": [msgspec.Raw(item.json) for item in output],
            "usage": self._format_usage(),
        }
        if self.choices[0].answer.finish_reason == "length":
            details = {"reason": "max_output_tokens"}
            response |= {"status": "incomplete", "incomplete_details": details}
        else:
            response |= {"status": "completed", "completed_at": int(time.time())}
        if self._store:
            stored = StoredResponse(msgspec.json.encode(response), self._input_items, output)
            self._store.add(self._id, stored)
        return response

    def format_event(self, event: BlockEvent) -> Iterator[Json]:
        return self._writer.format_event(event)

    def encode_events(self, events: Iterable[Json]) -> bytes:
        return super().encode_events(
            event | {"sequence_number": next(self._sequence_numbers)} for event in events
        )

    def encode_stream_start(self) -> bytes:
        names = ("response.created", "response.in_progress")
        return self.encode_events({"type": name, "response": self._response} for name in names)

    def encode_delta(self, choice: Choice, delta: Delta) -> bytes:
        events = super().encode_delta(choice, delta)
        if delta.finish_reason:  # here, a long response is formatted off the event loop
            self._response = self.format_response()
        return events

    def encode_stream_end(self) -> bytes:
        event = {"type": f"response.{self._response['status']}", "response": self._response}
        return self.encode_events([event])

    def encode_stream_error(self, error: TreadleError) -> bytes:
        details = error_json(error)["error"]
        cause = {"code": "server_error", "message": details["message"]}
        response = self._response | {"status": "failed", "error": cause}
        # The `openai` client raises only at an event that has an `error`, which the spec's lacks.
        event = {**details, "type": "error", "error": details}
        return self.encode_events([event, {"type": "response.failed", "response": response}])

    def _format_usage(self) -> Json:
        usage = TokenUsage.of(self.choices)
        return {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": self.num_reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }


def _echo_settings(body: ResponsesBody, params: SamplingParams, text_format: TextFormat) -> Json:
    """Return the fields in which a response repeats its request. Its tools are those in use."""
    tools = [
        {"parameters": None, "strict": False} | tool if tool["type"] == "function" else tool
        for tool in body.tools or ()
        if tool["type"] in ("function", "custom", "namespace")
    ]
    return {
        "instructions": pre_encode(body.instructions),
        "previous_response_id": body.previous_response_id,
        "tools": pre_encode(tools),
        "tool_choice": body.tool_choice or "auto",
        "parallel_tool_calls": body.chat.parallel_tool_calls,
        "reasoning": body.reasoning,
        "text": pre_encode({"format": text_format}),
        "temperature": params.temperature,
        "top_p": params.top_p,
        "top_logprobs": params.logprobs,
        "max_output_tokens": body.max_output_tokens,
        "truncation": "disabled",
        "store": body.store is not False,
        "metadata": pre_encode(body.metadata or {}),
    }
