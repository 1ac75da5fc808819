"""Rewrites a conversation to suit its chat template, so that it renders as the model wrote it."""

import hashlib
import json
import re
from collections.abc import Iterator
from typing import Any

from treadle.text import markup
from treadle.text.markup import END_THINK, THINK, Markup, ToolCallFormat
from treadle.text.tool_calls import CALL_ID_LENGTH

Conversation = list[dict[str, Any]]

PREAMBLE_HEADER = f"{markup.CHANNELS.closing}{markup.CHANNEL}commentary{markup.MESSAGE}"


class HistoryAdapter:
    """Knows where one template looks for tools, past reasoning and past calls."""

    def __init__(self, source: str, template_markup: Markup) -> None:
        self._markup = template_markup
        self._renders_calls = "tool_calls" in source
        self._keeps_reasoning_in_content = "xml_tools" in source  # which is SmolLM3's
        self._joins_messages = "continues_into_next" in source  # as Gemma 4's later ones do
        self._has_one_system_message = (
            template_markup.tool_call_format is markup.HARMONY
            or "System message must be at the beginning" in source
        )
        self.reads_thinking = bool(re.search(r"""\.thinking\b|\[['"]thinking['"]\]""", source))

    def adapt(self, conversation: Conversation, tools: Any) -> tuple[Conversation, Any]:
        """Return the messages and tools to render. Normalised messages may be changed in place."""
        call_format = self._markup.tool_call_format
        if self._has_one_system_message:
            conversation = _with_one_system_message(conversation)
        in_last_turn = True
        for message in reversed(conversation):
            in_last_turn &= message["role"] != "user"
            if message["role"] == "assistant":
                self._adapt_reasoning(message, in_last_turn)
            if call_format:
                _adapt_calls(message, call_format, self._renders_calls)
        if call_format is markup.GEMMA:
            conversation = list(_with_content_before_calls(conversation, self._joins_messages))
        elif call_format is markup.HARMONY:
            conversation = list(_with_one_call_each(conversation))
            tools = list(map(_with_description, tools)) if isinstance(tools, list) else tools
        elif call_format is markup.PHI and tools:
            if conversation[0]["role"] != "system":
                conversation = [{"role": "system", "content": ""}, *conversation]
            conversation[0].setdefault("tools", json.dumps(tools, ensure_ascii=False))
        return conversation, tools

    def _adapt_reasoning(self, message: dict[str, Any], in_last_turn: bool) -> None:
        """Put a message's `reasoning_content` where the template reads it, if that is elsewhere."""
        reasoning, content = message.get("reasoning_content"), message["content"]
        if not (reasoning and isinstance(reasoning, str) and isinstance(content, str)):
            return
        reasoning_format = self._markup.reasoning_format
        if self._keeps_reasoning_in_content and in_last_turn:
            message["content"] = f"{THINK}\n{reasoning}\n{END_THINK}\n{content}"
        elif self.reads_thinking and reasoning_format is markup.THINK_BRACKETS:
            thinking = {"type": "thinking", "thinking": reasoning}
            message["content"] = [thinking, {"type": "text", "text": content}]
        elif reasoning_format is markup.CHANNELS and content and "tool_calls" in message:
            # The template has no place for words to the user before a call, and refuses both.
            message.update(thinking=reasoning + PREAMBLE_HEADER + content, content="")
        elif self.reads_thinking:
            message["thinking"] = reasoning


def _adapt_calls(
    message: dict[str, Any], call_format: ToolCallFormat, template_renders_calls: bool
) -> None:
    """Rewrite a message's tool calls and call ids in place.

    Mistral's templates take only ids of nine characters, and DeepSeek's takes arguments as text.
    For a template that does not render calls, they are appended to the message's content.
    """
    calls = message.get("tool_calls", [])
    functions = [call["function"] for call in calls]
    if call_format.name == markup.MISTRAL.name:
        for holder, key in [(message, "tool_call_id"), *((call, "id") for call in calls)]:
            if key in holder and len(id := str(holder[key])) != CALL_ID_LENGTH:
                holder[key] = hashlib.sha256(ascii(id).encode()).hexdigest()[:CALL_ID_LENGTH]
    takes_text = call_format is markup.DEEPSEEK or not template_renders_calls
    for function in functions:
        if call_format.argument_syntax and not isinstance(function["arguments"], dict):
            function["arguments"] = {}  # they were cut short, and only an object can be written
        if takes_text and not isinstance(function["arguments"], str):
            function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
    if calls and not template_renders_calls and isinstance(message["content"], str):
        message["content"] += call_format.format_calls(
            (str(function.get("name")), function["arguments"]) for function in functions
        )


def _with_one_system_message(conversation: Conversation) -> Conversation:
    """Join the system messages that open a conversation, and give later ones the user's role."""
    opening = []
    for message in conversation:
        if message["role"] != "system" or not isinstance(message["content"], str):
            break
        opening.append(message["content"])
    if opening:
        joined = conversation[0] | {"content": "\n\n".join(opening)}
        conversation = [joined, *conversation[len(opening) :]]
    for message in conversation[1:]:
        if message["role"] == "system":
            message["role"] = "user"
    return conversation


def _with_content_before_calls(
    conversation: Conversation, template_joins_messages: bool
) -> Iterator[dict[str, Any]]:
    """Move the content of each message with calls to a message of its own, or to its reasoning.

    Gemma 4's template would put the content after the results, and end the turn that must resume.
    """
    for message in conversation:
        if not (message["content"] and "tool_calls" in message):
            yield message
        elif template_joins_messages:
            calls = message.pop("tool_calls")
            yield message
            yield {"role": message["role"], "content": "", "tool_calls": calls}
        else:
            thought = f"{message.get('reasoning_content', '')}\n{message['content']}".lstrip()
            yield message | {"content": "", "reasoning": thought, "reasoning_content": thought}


def _with_one_call_each(conversation: Conversation) -> Iterator[dict[str, Any]]:
    """Move each call but a message's first to just before its result, as gpt-oss makes them."""
    later_calls: dict[str, Any] = {}
    for message in conversation:
        if "tool_calls" in message:
            first, *others = message["tool_calls"]
            later_calls = {str(call.get("id")): call for call in others}
            message["tool_calls"] = [first]
        elif call := later_calls.pop(str(message.get("tool_call_id", "")), None):
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        yield message


def _with_description(tool: Any) -> Any:
    """Return a tool with an empty description if it has none, which gpt-oss's template needs."""
    match tool:
        case {"function": dict(function)} if not function.get("description"):
            return {**tool, "function": function | {"description": ""}}
    return tool
