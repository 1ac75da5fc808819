"""Checks chat messages, and converts them from OpenAI's form to the one that templates expect."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import RequestError

Message = Mapping[str, Any]

# Where a part holds its reasoning, as Anthropic, Mistral, LangChain and OpenAI write it.
REASONING_KEYS = ("thinking", "reasoning", "text", "content", "summary")


def normalize_messages(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Return copies of the messages in the form that templates expect, or raise RequestError."""
    if isinstance(messages, str | Mapping) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    return [
        _normalize_message(message, f"messages[{index}]") for index, message in enumerate(messages)
    ]


def _normalize_message(message: Message, field: str) -> dict[str, Any]:
    """Return a copy of one message without nulls, and with its role, content and calls converted.

    Errors name it as `field`.
    """
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{field} must be an object with a role.", f"{field}.role")
    result = {key: value for key, value in message.items() if value is not None}
    if result["role"] == "developer":
        result["role"] = "system"
    default_content = "" if result["role"] == "assistant" else None
    content = result.get("content", default_content)
    is_answer = result["role"] == "assistant"
    result["content"] = _normalize_content(content, f"{field}.content", is_answer)
    for alias in ("reasoning", "thinking"):
        if alias in result:
            result.setdefault("reasoning_content", result[alias])
    if calls := result.pop("tool_calls", None):
        result["tool_calls"] = _normalize_tool_calls(calls, f"{field}.tool_calls")
    if is_answer and isinstance(content, list | tuple):
        if thoughts := [text for part in content if (text := _reasoning_of(part))]:
            result["reasoning_content"] = result.get("reasoning_content") or "\n".join(thoughts)
        ids = {str(call.get("id")) for call in result.get("tool_calls", ())}
        part_calls = (call for part in content if (call := _call_of(part)))
        if calls := [call for call in part_calls if call["id"] not in ids]:
            others = _normalize_tool_calls(calls, f"{field}.content")
            result["tool_calls"] = result.get("tool_calls", []) + others
    return result


def _reasoning_of(part: object) -> str | None:
    """Return the text of a content part that is reasoning, or None for any other part."""
    match part:
        case {"type": "thinking" | "reasoning" | "redacted_thinking", **fields}:
            value = next(filter(None, map(fields.get, REASONING_KEYS)), "")
            pieces = value if isinstance(value, list) else [value]
            texts = [piece.get("text") if isinstance(piece, Mapping) else piece for piece in pieces]
            if all(isinstance(text, str) for text in texts):
                return "\n".join(map(str, texts))
    return None


def _call_of(part: object) -> dict[str, Any] | None:
    """Return a content part that is a call as an entry of `tool_calls`, or None for any other."""
    match part:
        case {"type": "tool_use" | "tool_call", "id": str(id), "name": str(name), **fields}:
            arguments = fields.get("input", fields.get("args"))
            return {"id": id, "function": {"name": name, "arguments": arguments}}
    return None


def find_image_urls(messages: Sequence[Message]) -> dict[str, str]:
    """Return the messages' image URLs in order, keyed by field. The messages must be valid."""
    return {
        f"messages[{i}].content[{j}]": url
        for i, message in enumerate(messages)
        if isinstance(message.get("content"), list | tuple)
        for j, part in enumerate(message["content"])
        if (url := _image_url(part)) is not None
    }


def _image_url(part: object) -> str | None:
    """Return the URL of a content part that is an image, or None for any other part."""
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return url
    return None


def _normalize_content(content: object, field: str, is_answer: bool) -> str | list[dict[str, str]]:
    """Return a message's content as one string or, if it has images, as a list of parts.

    An answer's parts that are reasoning or calls are left out.
    """
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise RequestError(f"{field} must be a string or a list of parts.", field)
    parts = []
    for index, part in enumerate(content):
        match part:
            case (
                str(text)
                | {"type": "text", "text": str(text)}
                | {"type": "refusal", "refusal": str(text)}
            ):
                parts.append({"type": "text", "text": text})
            case _ if _image_url(part) is not None:
                parts.append({"type": "image"})
            case _ if is_answer and (_reasoning_of(part) is not None or _call_of(part)):
                pass
            case _:
                part_field = f"{field}[{index}]"
                raise RequestError(f"{part_field} must be a text or an image_url part.", part_field)
    if all("text" in part for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _normalize_tool_calls(calls: object, field: str) -> list[dict[str, Any]]:
    """Return a message's tool calls, with their arguments parsed wherever they are valid JSON."""
    problem = f"{field} must be a list of function calls."
    if not isinstance(calls, list | tuple):
        raise RequestError(problem, field)
    parsed = []
    for call in calls:
        if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
            raise RequestError(problem, field)
        # The API carries arguments as JSON text; templates take the object.
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        parsed.append(
            {"type": "function", **call, "function": {**call["function"], "arguments": arguments}}
        )
    return parsed
