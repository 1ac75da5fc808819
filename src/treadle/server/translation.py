"""Builds a Chat from the pieces of another dialect's request."""

import base64
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from treadle.errors import RequestError
from treadle.frontend import Frontend, Prompt
from treadle.server.chat import Chat, parse_tool, without_billing_line
from treadle.server.errors import renaming_fields
from treadle.server.field_limits import MAX_MESSAGES, MAX_TOOLS
from treadle.server.responses import Json

PACKED_PREFIX = "treadle1:"  # with the version of the format


@dataclass(kw_only=True)
class Translation(Chat):
    """A Chat that a dialect fills piece by piece, and whose errors name that dialect's fields."""

    messages_field: str
    left_out: list[str] = field(default_factory=list)  # the types of built-in tools and their items
    unenforced: list[str] = field(default_factory=list)  # as `Frontend.constrain` returns them
    _tool_names: set[str] = field(default_factory=set)

    def add_message(self, role: str, parts: list[Json], **fields: str) -> None:
        """Append a message. Its parts come from `text_part` and `image_part`."""
        self._append({"role": role, "content": parts, **fields})

    def add_output(self, *, text: str = "", reasoning: str = "") -> None:
        """Append to the assistant's turn, which begins here if another role spoke last."""
        turn = self._assistant_turn()
        turn["content"] += [text] if text else []
        turn["reasoning_content"] += [reasoning] if reasoning else []

    def add_call(self, id: str, name: str, arguments: str | Json) -> None:
        """Append a tool call to the assistant's turn."""
        function = {"name": name, "arguments": arguments}
        call = {"id": id, "type": "function", "function": function}
        self._assistant_turn()["tool_calls"].append(call)

    def start_assistant_turn(self) -> None:
        """Begin a turn of the assistant's. Its texts are lists of pieces until `finish`."""
        self._append(
            {"role": "assistant", "content": [], "reasoning_content": [], "tool_calls": []}
        )

    def finish(self) -> None:
        """Join the pieces of the assistant's turns, which the model wrote with nothing between."""
        for message in self.messages:
            if message["role"] == "assistant":
                message["content"] = "".join(message["content"])
                message["reasoning_content"] = "".join(message["reasoning_content"]) or None

    def add_tool(
        self, field: str, name: object, description: str | None, parameters: object, strict: object
    ) -> None:
        """Offer a function to the model, or raise a RequestError that names `field`."""
        function = {"name": name, "description": description, "parameters": parameters}
        tool = parse_tool({"function": function | {"strict": strict}}, field)
        if tool.name in self._tool_names:
            refuse(field, f"is a second tool with the name {tool.name[:200]!r}")
        if len(self.tools) == MAX_TOOLS:
            refuse(field, f"is beyond the limit of {MAX_TOOLS:,} functions")
        self._tool_names.add(tool.name)
        function["strict"] = tool.strict or None
        given = {key: value for key, value in function.items() if value is not None}
        self.tools.append({"type": "function", "function": given})

    def render(self, frontend: Frontend) -> Prompt:
        with renaming_fields(self._field_names()):
            return super().render(frontend)

    def _field_names(self) -> dict[str, str]:
        """Return the dialect's names for the fields that the frontend may name in an error."""
        names = {"messages": self.messages_field}
        for i, message in enumerate(without_billing_line(self.messages)):
            for j, part in enumerate(message["content"] if message["role"] != "assistant" else ()):
                if isinstance(part, dict) and "field" in part:
                    names[f"messages[{i}].content[{j}]"] = part["field"]
        return names

    def _assistant_turn(self) -> Json:
        if not self.messages or self.messages[-1]["role"] != "assistant":
            self.start_assistant_turn()
        return self.messages[-1]

    def _append(self, message: Json) -> None:
        if len(self.messages) == MAX_MESSAGES:
            refuse(self.messages_field, f"may hold at most {MAX_MESSAGES:,} messages and results")
        self.messages.append(message)


def text_part(text: str) -> Json:
    """Return a part of a message that holds text."""
    return {"type": "text", "text": text}


def image_part(url: str, field: str) -> Json:
    """Return a part of a message that holds an image, which errors will call `field`."""
    return {"type": "image_url", "image_url": {"url": url}, "field": field}


def enumerate_parts(content: object, field: str, text_type: str) -> Iterator[tuple[str, Any]]:
    """Yield the field and the value of each part of a content. A string is one part of text."""
    if isinstance(content, str) or content == []:
        yield field, {"type": text_type, "text": content or ""}
    elif isinstance(content, list):
        yield from ((f"{field}[{index}]", part) for index, part in enumerate(content))
    else:
        refuse(field, "must be a string or a list")


def refuse(field: str, problem: str) -> NoReturn:
    """Raise a RequestError whose message is the field and then the problem."""
    raise RequestError(f"{field} {problem}.", field)


def pack_reasoning(text: str) -> str:
    """Return reasoning as an opaque string for a client to send back. It is not encrypted."""
    return PACKED_PREFIX + base64.b64encode(text.encode()).decode()


def unpack_reasoning(packed: object) -> str:
    """Return the reasoning from `pack_reasoning`, or nothing if another server made the string."""
    if isinstance(packed, str) and packed.startswith(PACKED_PREFIX):
        with suppress(ValueError):
            return base64.b64decode(packed.removeprefix(PACKED_PREFIX)).decode()
    return ""
