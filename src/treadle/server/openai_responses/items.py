"""Translates the items of the Responses API's input."""

import secrets

from treadle.server.openai_responses.tools import CUSTOM_ARGUMENT, function_name
from treadle.server.responses import Json
from treadle.server.translation import (
    Translation,
    enumerate_parts,
    image_part,
    refuse,
    text_part,
    unpack_reasoning,
)

ROLES = ("system", "developer", "user", "assistant")
REQUIRED_FIELDS = {
    "message": f"a content, and one of the roles {', '.join(ROLES)}",
    "function_call": "a call_id, a name and arguments, all strings",
    "custom_tool_call": "a call_id, a name and an input, all strings",
    "function_call_output": "a call_id and an output",
    "custom_tool_call_output": "a call_id and an output",
    "additional_tools": "a list of tools",
}
BUILT_IN_ENDINGS = ("_call", "_output", "_list_tools", "_approval_request", "_approval_response")
TEXT_TYPES = ("input_text", "output_text", "reasoning_text", "summary_text", "text")
PART_DEFAULTS: dict[str, Json] = {
    "output_text": {"annotations": [], "logprobs": []},
    "input_image": {"detail": "auto"},
}


def new_id(prefix: str) -> str:
    """Return an id that nobody can guess, since it gives access to what is stored under it."""
    return f"{prefix}_{secrets.token_hex(16)}"


def item_type(item: Json) -> str:
    """Return an item's type, which a message and a reference may leave out."""
    is_reference = "id" in item and "role" not in item
    return str(item.get("type") or ("item_reference" if is_reference else "message"))


def read_item(chat: Translation, item: Json, field: str) -> None:
    """Add an item to the conversation. The assistant's neighbouring items make a single turn."""
    match item_type(item), item:
        case "message", {"role": "assistant", "content": content}:
            last = chat.messages[-1] if chat.messages else {}
            if last.get("role") == "assistant" and last["content"] and not last["tool_calls"]:
                chat.start_assistant_turn()
            chat.add_output(text=_read_text(content, f"{field}.content"))
        case "message", {"role": role, "content": content} if role in ROLES:
            chat.add_message(role, _read_parts(content, f"{field}.content"))
        case "reasoning", _:
            chat.add_output(
                reasoning=_read_text(item.get("content") or "", f"{field}.content")
                or unpack_reasoning(item.get("encrypted_content"))
                or _read_text(item.get("summary") or "", f"{field}.summary")
            )
        case "function_call", {"call_id": str(id), "name": str(), "arguments": str(arguments)}:
            chat.add_call(id, str(function_name(item)), arguments)
        case "custom_tool_call", {"call_id": str(id), "name": str(), "input": str(text)}:
            chat.add_call(id, str(function_name(item)), {CUSTOM_ARGUMENT: text})
        case (
            "function_call_output" | "custom_tool_call_output",
            {"call_id": str(id), "output": output},
        ):
            chat.add_message("tool", _read_parts(output, f"{field}.output"), tool_call_id=id)
        case kind, _ if kind in REQUIRED_FIELDS:
            refuse(field, f"is a {kind}, so it must have {REQUIRED_FIELDS[kind]}")
        case kind, _ if kind.endswith(BUILT_IN_ENDINGS):
            chat.left_out.append(kind)
        case kind, _:
            refuse(field, f"has the type {kind[:200]!r}, which is not supported")


def complete_item(item: Json) -> Json:
    """Return a valid input item with the id and the defaults that a stored one has."""
    kind = item_type(item)
    given = {key: value for key, value in item.items() if value is not None}
    result = {"status": "completed", **given, "type": kind}
    if not isinstance(result.get("id"), str):
        result["id"] = new_id("msg" if kind == "message" else "item")
    if kind == "reasoning":
        result.setdefault("summary", [])
    elif kind == "message":
        text_type = "output_text" if item["role"] == "assistant" else "input_text"
        parts = enumerate_parts(item["content"], "content", text_type)
        result["content"] = [PART_DEFAULTS.get(part["type"], {}) | part for _, part in parts]
    return result


def _read_parts(content: object, field: str) -> list[Json]:
    parts = []
    for part_field, part in enumerate_parts(content, field, "input_text"):
        match part:
            case {"type": "input_image", "image_url": str(url)}:
                parts.append(image_part(url, part_field))
            case {"type": "refusal", "refusal": str(text)}:
                parts.append(text_part(text))
            case {"type": kind, "text": str(text)} if kind in TEXT_TYPES:
                parts.append(text_part(text))
            case _:
                refuse(part_field, "must be text, or an input_image with an image_url")
    return parts


def _read_text(content: object, field: str) -> str:
    parts = _read_parts(content, field)
    if not all("text" in part for part in parts):
        refuse(field, "may hold only text")
    return "\n".join(part["text"] for part in parts)
