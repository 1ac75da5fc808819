"""Brings OpenAI's chat messages into the form that templates expect."""

import contextlib
import hashlib
import json
from collections.abc import Mapping, Sequence
from typing import Any

from treadle.errors import RequestError
from treadle.text.markup import DEEPSEEK, MISTRAL, CallMarkup
from treadle.text.tool_calls import ID_LENGTH

Message = Mapping[str, Any]


def normalise(messages: Sequence[Message]) -> list[dict[str, Any]]:
    if isinstance(messages, str | Mapping) or not messages:
        raise RequestError("messages must be a list of at least one message.", "messages")
    return [_normalise(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _normalise(message: Message, field: str) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"{field} must be an object with a role.", f"{field}.role")
    plain = {key: value for key, value in message.items() if value is not None}
    if plain["role"] == "developer":
        plain["role"] = "system"
    no_content = "" if plain["role"] == "assistant" else None
    plain["content"] = _content(plain.get("content", no_content), f"{field}.content")
    if "reasoning" in plain:
        plain.setdefault("reasoning_content", plain["reasoning"])
    if calls := plain.pop("tool_calls", None):
        plain["tool_calls"] = _tool_calls(calls, f"{field}.tool_calls")
    return plain


def image_urls(messages: Sequence[Message]) -> dict[str, str]:
    """In order, by the field that holds each. The messages must be valid."""
    return {
        f"messages[{i}].content[{j}]": url
        for i, message in enumerate(messages)
        if isinstance(message.get("content"), list | tuple)
        for j, part in enumerate(message["content"])
        if (url := _image_url(part)) is not None
    }


def _image_url(part: object) -> str | None:
    match part:
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)}:
            return url
    return None


def _content(content: object, field: str) -> str | list[dict[str, str]]:
    """A string, unless there are images."""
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
            case _:
                where = f"{field}[{index}]"
                raise RequestError(f"{where} must be a text or an image_url part.", where)
    if all("text" in part for part in parts):
        return "\n".join(part["text"] for part in parts)
    return parts


def _tool_calls(calls: object, field: str) -> list[dict[str, Any]]:
    parsed = []
    for call in calls if isinstance(calls, list | tuple) else [None]:
        if not isinstance(call, Mapping) or not isinstance(call.get("function"), Mapping):
            raise RequestError(f"{field} must be a list of function calls.", field)
        # The API carries arguments as JSON text; templates take the object.
        arguments = call["function"].get("arguments") or {}
        if isinstance(arguments, str):
            with contextlib.suppress(ValueError, RecursionError):
                arguments = json.loads(arguments)
        parsed.append(
            {"type": "function", **call, "function": {**call["function"], "arguments": arguments}}
        )
    return parsed


def fit_calls(message: dict[str, Any], markup: CallMarkup, template_writes_calls: bool) -> None:
    """Changes a normalised message's earlier calls, or its answer to one, to suit the template."""
    calls = message.get("tool_calls", [])
    functions = [call["function"] for call in calls]
    if markup is MISTRAL:
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in calls)]:
            if key in holder and len(id := str(holder[key])) != ID_LENGTH:
                holder[key] = hashlib.sha256(ascii(id).encode()).hexdigest()[:ID_LENGTH]
    if markup is DEEPSEEK or not template_writes_calls:
        for function in functions:
            if not isinstance(function["arguments"], str):
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if calls and not template_writes_calls and isinstance(message["content"], str):
        message["content"] += markup.write((str(f.get("name")), f["arguments"]) for f in functions)
