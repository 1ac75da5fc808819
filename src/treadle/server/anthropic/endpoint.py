"""Implements POST /v1/messages."""

from collections.abc import Iterator
from dataclasses import replace

import msgspec

from treadle.errors import TreadleError
from treadle.frontend import Frontend
from treadle.sampling_params import SamplingParams, StructuredOutputsParams
from treadle.server.anthropic.body import MessagesBody
from treadle.server.block_endpoint import BlockEndpoint
from treadle.server.blocks import Block, BlockEvent
from treadle.server.errors import anthropic_error_json, renaming_fields
from treadle.server.responses import Json, encode_named_event
from treadle.server.translation import pack_reasoning, refuse
from treadle.text.choice import Choice, Delta, TokenUsage


class MessagesEndpoint(BlockEndpoint):
    """Serves one request of the Messages API."""

    body_type = MessagesBody
    ping_event = encode_named_event({"type": "ping"})

    def __init__(self, body: MessagesBody, frontend: Frontend, model_name: str) -> None:
        super().__init__(body, frontend, model_name)
        requested = body.sampling_fields(stop=body.stop_sequences)
        format_field, output_format = body.resolve_format()
        if output_format:
            if body.chat.continue_final_message:
                refuse(format_field, "cannot apply to an answer that the request has begun")
            requested["structured_outputs"] = StructuredOutputsParams(json=output_format.schema)
        with renaming_fields({"stop": "stop_sequences"}):
            params = SamplingParams(**frontend.sampling_defaults | requested)
        # Clients must give max_tokens, and by default give more than a small context holds.
        self._room = frontend.max_model_len - len(self.prompt.tokens)
        self._max_tokens = body.max_tokens
        if body.max_tokens > self._room:
            params = replace(params, max_tokens=None)
        self.create_choices([self.prompt], params, format_field, strict=bool(output_format))

        self._id = f"msg_{body.request_id}"
        self._omits_thinking = bool(body.thinking and body.thinking.display == "omitted")
        self._eager_tools = {
            str(tool.get("name")) for tool in body.tools or () if tool.get("eager_input_streaming")
        }
        self._has_started = False

    def format_response(self) -> Json:
        content = [self._format_block(block) for block in self.blocks]
        return self._format_message() | {"content": content} | self._format_ending()

    def encode_delta(self, choice: Choice, delta: Delta) -> bytes:
        start = b""
        if not self._has_started:  # only now is it known how much of the prompt was cached
            self._has_started = True
            message = self._format_message()
            start = encode_named_event({"type": "message_start", "message": message})
        return start + super().encode_delta(choice, delta)

    def format_event(self, event: BlockEvent) -> Iterator[Json]:
        block = event.block
        place = {"index": block.index}
        if event.action == "open":
            content = self._format_block(block)
            yield {"type": "content_block_start", **place, "content_block": content}
        elif delta := self._format_growth(event):
            yield {"type": "content_block_delta", **place, "delta": delta}
        if event.action == "close":
            yield {"type": "content_block_stop", **place}

    def encode_stream_end(self) -> bytes:
        ending = {"delta": self._format_ending(), "usage": self._format_usage()}
        return self.encode_events([{"type": "message_delta", **ending}, {"type": "message_stop"}])

    def encode_stream_error(self, error: TreadleError) -> bytes:
        return encode_named_event(anthropic_error_json(error))

    def _format_growth(self, event: BlockEvent) -> Json | None:
        """Return what to add to a block as it grows or closes, if anything.

        A call's input is sent once it is known to be valid, unless its tool asks for it sooner.
        """
        block = event.block
        is_eager = block.name in self._eager_tools
        match block.kind, event.action:
            case "text", "grow":
                return {"type": "text_delta", "text": event.text}
            case "reasoning", "grow" if not self._omits_thinking:
                return {"type": "thinking_delta", "thinking": event.text}
            case "reasoning", "close":
                return {"type": "signature_delta", "signature": pack_reasoning(block.text)}
            case "call", "grow" if is_eager:
                return {"type": "input_json_delta", "partial_json": event.text}
            case "call", "close" if not is_eager:
                arguments = msgspec.json.encode(block.arguments()).decode()
                return {"type": "input_json_delta", "partial_json": arguments}
        return None

    def _format_block(self, block: Block) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": block.text}
        if block.kind == "call":
            call = {"id": block.call_id, "name": block.name, "input": block.arguments()}
            return {"type": "tool_use", **call}
        return {
            "type": "thinking",
            "thinking": "" if self._omits_thinking else block.text,
            "signature": pack_reasoning(block.text) if block.is_closed else "",
        }

    def _format_message(self) -> Json:
        """Return the message without its content and its ending."""
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.model_name,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": self._format_usage(),
        }

    def _format_ending(self) -> Json:
        answer = self.choices[0].answer
        stop_sequence = answer.stop_reason if isinstance(answer.stop_reason, str) else None
        if answer.finish_reason == "length":
            is_full = self._max_tokens > self._room == len(answer.tokens)
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        elif answer.tool_calls:
            reason, stop_sequence = "tool_use", None
        else:
            reason = "stop_sequence" if stop_sequence else "end_turn"
        return {"stop_reason": reason, "stop_sequence": stop_sequence}

    def _format_usage(self) -> Json:
        """Return the token counts, of which the three for the input add up to the prompt."""
        usage = TokenUsage.of(self.choices)
        return {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
