"""Writes an answer's blocks as the items of the Responses API, and as their events."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.server.blocks import Block, BlockEvent
from treadle.server.openai.logprobs import encode_logprobs
from treadle.server.openai_responses.items import new_id
from treadle.server.openai_responses.tools import CUSTOM_ARGUMENT, ToolName
from treadle.server.responses import Json
from treadle.server.translation import pack_reasoning
from treadle.text.choice import Token
from treadle.text.tokenizer import Tokenizer

ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}


class PartKind(NamedTuple):
    """Names the one part that holds an item's text, and the events that stream it."""

    type: str
    list_name: str
    part_event: str
    text_event: str


TEXT = PartKind("output_text", "content", "content_part", "output_text")
REASONING = PartKind("reasoning_text", "content", "content_part", "reasoning_text")
SUMMARY = PartKind("summary_text", "summary", "reasoning_summary_part", "reasoning_summary_text")


@dataclass
class OutputWriter:
    """Formats the items of one response."""

    tokenizer: Tokenizer
    tool_names: Mapping[str, ToolName]
    reasoning_part: PartKind
    packs_reasoning: bool
    _ids: dict[int, str] = field(default_factory=dict)  # by the index of the block

    def format_item(self, block: Block) -> Json:
        """Return a block's item, which has no parts until it closes."""
        final_status = "incomplete" if block.is_cut_short else "completed"
        item: Json = {
            "id": self._item_id(block),
            "status": final_status if block.is_closed else "in_progress",
        }
        if block.kind == "call":
            return item | self._format_call(block)
        if block.kind == "text":
            item |= {"type": "message", "role": "assistant"}
        else:
            item |= {"type": "reasoning", "summary": []}
            if self.packs_reasoning and block.is_closed:
                item["encrypted_content"] = pack_reasoning(block.text)
        parts = [self._format_part(block)] if block.is_closed else []
        return item | {self._part_kind(block).list_name: parts}

    def format_event(self, event: BlockEvent) -> Iterator[Json]:
        """Yield the events for one event of a block, without their sequence numbers."""
        block = event.block
        place = {"output_index": block.index}
        if event.action == "open":
            yield {"type": "response.output_item.added", **place, "item": self.format_item(block)}
        inner_events = self._call_events if block.kind == "call" else self._part_events
        for name, fields in inner_events(event):
            yield {"type": f"response.{name}", "item_id": self._item_id(block), **place, **fields}
        if event.action == "close":
            yield {"type": "response.output_item.done", **place, "item": self.format_item(block)}

    def _part_events(self, event: BlockEvent) -> Iterator[tuple[str, Json]]:
        block, kind = event.block, self._part_kind(event.block)
        place: Json = {f"{kind.list_name}_index": 0}
        if event.action == "open":
            yield f"{kind.part_event}.added", place | {"part": self._format_part(block)}
        elif event.action == "grow":
            logprobs = self._format_logprobs(block, event.tokens)
            yield f"{kind.text_event}.delta", place | {"delta": event.text} | logprobs
        else:
            part = self._format_part(block)
            whole = {key: part[key] for key in ("text", "logprobs") if key in part}
            yield f"{kind.text_event}.done", place | whole
            yield f"{kind.part_event}.done", place | {"part": part}

    def _call_events(self, event: BlockEvent) -> Iterator[tuple[str, Json]]:
        """Yield a call's events. A custom tool's input is known only once its JSON is whole."""
        block = event.block
        tool = self._tool_name(block)
        match event.action, tool.is_custom:
            case "grow", False:
                yield "function_call_arguments.delta", {"delta": event.text}
            case "close", False:
                yield "function_call_arguments.done", {"name": tool.name, "arguments": block.text}
            case "close", True:
                text = _custom_input(block)
                yield "custom_tool_call_input.delta", {"delta": text}
                yield "custom_tool_call_input.done", {"input": text}

    def _format_call(self, block: Block) -> Json:
        tool = self._tool_name(block)
        call = {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            call["namespace"] = tool.namespace
        if tool.is_custom:
            return call | {"type": "custom_tool_call", "input": _custom_input(block)}
        return call | {"type": "function_call", "arguments": block.text}

    def _format_part(self, block: Block) -> Json:
        part: Json = {"type": self._part_kind(block).type, "text": block.text}
        if block.kind == "text":
            part["annotations"] = []
        return part | self._format_logprobs(block, block.tokens)

    def _format_logprobs(self, block: Block, tokens: Iterable[Token]) -> Json:
        """Return the `logprobs` field for text, which is empty if they were not asked for."""
        if block.kind != "text":
            return {}
        return {"logprobs": encode_logprobs(tokens, self.tokenizer, self.tokenizer.token_text)}

    def _item_id(self, block: Block) -> str:
        if block.index not in self._ids:
            self._ids[block.index] = new_id(ID_PREFIXES[block.kind])
        return self._ids[block.index]

    def _part_kind(self, block: Block) -> PartKind:
        return TEXT if block.kind == "text" else self.reasoning_part

    def _tool_name(self, block: Block) -> ToolName:
        return self.tool_names.get(block.name) or ToolName(block.name)


def _custom_input(block: Block) -> str:
    """Return a custom tool's input, or all that the model wrote if that is not in its argument."""
    text = block.arguments().get(CUSTOM_ARGUMENT)
    return text if isinstance(text, str) else block.text
