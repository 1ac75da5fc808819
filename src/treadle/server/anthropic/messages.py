"""Translates the system prompt and the messages of the Messages API."""

from collections.abc import Iterator

from treadle.server.responses import Json
from treadle.server.translation import (
    Translation,
    enumerate_parts,
    image_part,
    refuse,
    text_part,
    unpack_reasoning,
)


def read_messages(chat: Translation, system: object, messages: list[Json]) -> None:
    """Add a conversation to `chat`. Neighbouring messages of one role make a single turn."""
    if not messages:
        refuse("messages", "must hold at least one message")
    if system:
        chat.add_message("system", list(_read_parts(system, "system")))
    for index, message in enumerate(messages):
        role, content = message.get("role"), message.get("content")
        field = f"messages[{index}].content"
        if role == "system":
            chat.add_message("system", list(_read_parts(content, field)))
        elif role in ("user", "assistant"):
            read_block = _read_user_block if role == "user" else _read_assistant_block
            for block_field, block in enumerate_parts(content, field, "text"):
                read_block(chat, block, block_field)
        else:
            refuse(f"messages[{index}].role", "must be user, assistant or system")
    chat.finish()
    if (last := chat.messages[-1])["role"] == "assistant":
        if last["content"] and not last["tool_calls"]:
            chat.continue_final_message = True
        elif last["tool_calls"] or last["reasoning_content"]:
            refuse("messages", "may end with the assistant only if it has text and no tool_use")
        else:
            chat.messages.pop()


def _read_user_block(chat: Translation, block: object, field: str) -> None:
    match block:
        case {"type": "tool_result", "tool_use_id": str(id), **rest}:
            parts = [text_part("Error:")] if rest.get("is_error") else []
            parts += _read_parts(rest.get("content") or "", f"{field}.content")
            chat.add_message("tool", parts, tool_call_id=id)
        case {"type": "tool_result"}:
            refuse(field, "must have a tool_use_id")
        case _:
            if not chat.messages or chat.messages[-1]["role"] != "user":
                chat.add_message("user", [])
            chat.messages[-1]["content"] += _read_part(block, field)


def _read_assistant_block(chat: Translation, block: object, field: str) -> None:
    match block:
        case {"type": "text", "text": str(text)}:
            chat.add_output(text=text)
        case {"type": "thinking", "thinking": str(text), **rest}:
            chat.add_output(reasoning=text or unpack_reasoning(rest.get("signature")))
        case {"type": "redacted_thinking"}:  # only the server that wrote it can read it
            chat.add_output()
        case {"type": "tool_use", "id": str(id), "name": str(name), "input": dict(arguments)}:
            chat.add_call(id, name, arguments)
        case {"type": str(kind)} if kind.endswith(("_tool_use", "_tool_result")):
            chat.left_out.append(kind)
            chat.add_output()
        case _:
            refuse(field, "must be text, thinking, or a tool_use with an id, a name and an input")


def _read_parts(content: object, field: str) -> Iterator[Json]:
    for block_field, block in enumerate_parts(content, field, "text"):
        yield from _read_part(block, block_field)


def _read_part(block: object, field: str) -> Iterator[Json]:
    """Yield the text and the images in a block. A document's title comes before its text."""
    match block:
        case {"type": "text", "text": str(text)}:
            yield text_part(text)
        case {"type": "tool_reference", "tool_name": str(name)}:
            yield text_part(name)
        case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
            yield image_part(f"data:{kind};base64,{data}", field)
        case {"type": "image", "source": {"url": str(url)}}:
            yield image_part(url, field)
        case {"type": "document", "source": {"type": "text", "data": content}, **labels}:
            yield from _read_labels(labels)
            yield from _read_parts(content, f"{field}.source.data")
        case {"type": "document", "source": {"type": "content", "content": content}, **labels}:
            yield from _read_labels(labels)
            yield from _read_parts(content, f"{field}.source.content")
        case {"type": "search_result", "content": content, **labels}:
            yield from _read_labels(labels)
            yield from _read_parts(content, f"{field}.content")
        case _:
            kinds = "text, an image in base64 or at a URL, a document of text, or a search_result"
            refuse(field, f"must be {kinds}")


def _read_labels(labels: dict[object, object]) -> Iterator[Json]:
    texts = map(labels.get, ("title", "source", "context"))
    return (text_part(text) for text in texts if isinstance(text, str))
