"""Writes tools and their results into ordinary messages, for a template with no place for them."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from treadle.text.markup import ToolCallFormat

Content = str | list[dict[str, str]]

RESULT_OPENING, RESULT_CLOSING = "<tool_response>", "</tool_response>"


def write_instructions(tools: object, call_format: ToolCallFormat) -> str:
    """Return the text that lists any tools, and tells the model how to call one."""
    # A small model may recite the example, so no parser must take it for a call.
    arguments = '{"KEY": "VALUE"}' if call_format.argument_syntax else "<JSON object>"
    example = call_format.format_calls([("<tool name>", arguments)])
    paragraphs = [
        f"To call a tool, answer in this form:\n{example}",
        "Its result will then be sent to you. If no tool is needed, answer as usual.",
    ]
    if isinstance(tools, list | tuple):
        functions = (t.get("function", t) if isinstance(t, dict) else t for t in tools)
        lines = (json.dumps(function, ensure_ascii=False, default=str) for function in functions)
        paragraphs.insert(0, "\n".join(["You can call these tools:", *lines]))
    return "\n\n".join(paragraphs)


def with_instructions(conversation: list[dict[str, Any]], text: str) -> list[dict[str, Any]]:
    """Add a text to the end of the system prompt, or make it the system prompt if there is none."""
    first, *others = conversation
    if first["role"] != "system":
        return [{"role": "system", "content": text}, *conversation]
    return [first | {"content": join_contents([first["content"], text], "\n\n")}, *others]


def with_results_as_user_messages(conversation: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Make one user's message of each run of results and of any user's messages beside them.

    Some templates refuse a conversation whose roles do not alternate.
    """
    messages = []
    for _, group in groupby(conversation, lambda message: message["role"] in ("user", "tool")):
        run = list(group)
        if any(message["role"] == "tool" for message in run):
            contents = [
                join_contents([RESULT_OPENING, message["content"], RESULT_CLOSING], "\n")
                if message["role"] == "tool"
                else message["content"]
                for message in run
            ]
            run = [{"role": "user", "content": join_contents(contents, "\n")}]
        messages += run
    return messages


def join_contents(contents: Sequence[Content], separator: str) -> Content:
    """Join those contents that are not empty, as one string or, with any image, as parts."""
    contents = list(filter(None, contents))
    if all(isinstance(content, str) for content in contents):
        return separator.join(map(str, contents))
    parts: list[dict[str, str]] = []
    for content in contents:
        if parts:
            parts.append({"type": "text", "text": separator})
        parts += [{"type": "text", "text": content}] if isinstance(content, str) else content
    return parts
