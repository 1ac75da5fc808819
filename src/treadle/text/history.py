"""Rewrites a conversation to suit its chat template, so that it renders as the model wrote it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from treadle.text import markup, plain_tools
from treadle.text.markup import Markup
from treadle.text.tool_calls import CALL_ID_LENGTH

Conversation = list[dict[str, Any]]
# A field of the message, a part of its content, or the content's text.
ReasoningPlace = Literal["reasoning_content", "thinking", "part", "content"]

PREAMBLE_HEADER = f"{markup.CHANNELS.closing}{markup.CHANNEL}commentary{markup.MESSAGE}"


@dataclass(frozen=True)
class HistoryAdapter:
    """Knows where one template looks for tools, past reasoning, past calls and their results.

    The defaults describe a template that takes OpenAI's messages as they are.
    """

    markup: Markup = field(default_factory=Markup)
    # The `tools` variable, a field of the system message, or else our own words in the prompt.
    tools_place: Literal["variable", "system", "prompt"] = "variable"
    explains_calls: bool = True  # or else we tell the model how to write one
    reasoning_place: ReasoningPlace = "reasoning_content"
    after_reasoning: str = "\n"  # if that goes in the content
    # Which messages have their calls written into their content.
    calls_in_content: Literal["none", "those with content", "all"] = "none"
    takes_arguments_as_text: bool = False
    takes_parallel_calls: bool = True
    takes_results: bool = True
    # Which user's message gets the system prompt of a tool loop, if the template would lose that.
    system_in_user_message: Literal["none", "first", "last"] = "none"
    takes_later_system_messages: bool = True
    joins_messages: bool = False  # consecutive ones of the assistant are one turn

    def adapt(self, conversation: Conversation, tools: Any) -> tuple[Conversation, Any]:
        """Return the messages and tools to render. Normalised messages may be changed in place."""
        call_format = self.markup.tool_call_format
        if not self.takes_later_system_messages:
            conversation = _with_one_system_message(conversation)
        in_last_turn = True
        for message in reversed(conversation):
            in_last_turn &= message["role"] != "user"
            self._adapt_calls(message)
            if message["role"] == "assistant":
                self._adapt_reasoning(message, in_last_turn)
        if call_format is markup.GEMMA:
            conversation = list(_with_content_before_calls(conversation, self.joins_messages))
        elif call_format is markup.HARMONY and isinstance(tools, list):
            tools = list(map(_with_description, tools))
        if not self.takes_parallel_calls:
            conversation = list(_with_one_call_each(conversation))
        if not self.takes_results:
            conversation = plain_tools.with_results_as_user_messages(conversation)
        if tools and call_format and not self.explains_calls:
            listed = tools if self.tools_place == "prompt" else None
            instructions = plain_tools.write_instructions(listed, call_format)
            conversation = plain_tools.with_instructions(conversation, instructions)
        if tools and self.system_in_user_message != "none":
            is_last = self.system_in_user_message == "last"
            conversation = _with_system_in_user_message(conversation, is_last)
        if tools and self.tools_place == "system":
            if conversation[0]["role"] != "system":
                conversation = [{"role": "system", "content": ""}, *conversation]
            conversation[0].setdefault("tools", json.dumps(tools, ensure_ascii=False))
        return conversation, None if self.tools_place == "prompt" else tools

    def _adapt_reasoning(self, message: dict[str, Any], in_last_turn: bool) -> None:
        """Put a message's `reasoning_content` where the template reads it, if that is elsewhere."""
        reasoning, content = message.get("reasoning_content"), message["content"]
        if not (reasoning and isinstance(reasoning, str) and isinstance(content, str)):
            return
        tags = self.markup.reasoning_format
        if self.reasoning_place == "content" and in_last_turn:
            block = f"{tags.opening}\n{reasoning}\n{tags.closing}"
            message["content"] = block + self.after_reasoning + content
        elif self.reasoning_place == "part":
            thinking = {"type": "thinking", "thinking": reasoning}
            message["content"] = [thinking, {"type": "text", "text": content}]
        elif tags is markup.CHANNELS and content and "tool_calls" in message:
            # The template has no place for words to the user before a call, and refuses both.
            message.update(thinking=reasoning + PREAMBLE_HEADER + content, content="")
        elif self.reasoning_place == "thinking":
            message["thinking"] = reasoning

    def _adapt_calls(self, message: dict[str, Any]) -> None:
        """Rewrite a message's tool calls and call ids in place."""
        call_format = self.markup.tool_call_format
        calls = message.get("tool_calls", [])
        functions = [call["function"] for call in calls]
        if call_format and call_format.name == markup.MISTRAL.name:  # it takes no other length
            for holder, key in [(message, "tool_call_id"), *((call, "id") for call in calls)]:
                if key in holder and len(id := str(holder[key])) != CALL_ID_LENGTH:
                    holder[key] = hashlib.sha256(ascii(id).encode()).hexdigest()[:CALL_ID_LENGTH]
        in_content = self.calls_in_content != "none" and (
            self.calls_in_content == "all" or message["content"]
        )
        needs_object = call_format and call_format.argument_syntax
        for function in functions:
            if needs_object and not isinstance(function["arguments"], dict):
                function["arguments"] = {}  # they were cut short, and only an object can be written
            is_text = isinstance(function["arguments"], str)
            if (in_content or self.takes_arguments_as_text) and not is_text:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)
        if calls and in_content and call_format:
            text = call_format.format_calls(
                (str(function.get("name")), function["arguments"]) for function in functions
            )
            gap = "\n" if call_format.opening.endswith("\n") else ""
            message["content"] = plain_tools.join_contents([message["content"], text], gap)
            del message["tool_calls"]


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


def _with_system_in_user_message(conversation: Conversation, is_last: bool) -> Conversation:
    """Move an opening system message to the start of the user's first message, or else the last."""
    system, *others = conversation
    questions = [message for message in others if message["role"] == "user"]
    if system["role"] != "system" or not questions:
        return conversation
    question = questions[-1 if is_last else 0]
    question["content"] = plain_tools.join_contents(
        [system["content"], question["content"]], "\n\n"
    )
    return others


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
    """Move each call but a message's first to just before its result, as gpt-oss makes them.

    Calls that have no result follow the others' results.
    """
    later_calls: dict[object, dict[str, Any]] = {}  # each in a message of its own
    for message in conversation:
        if message["role"] != "tool":
            yield from later_calls.values()
            later_calls = {}
        elif call_message := later_calls.pop(str(message.get("tool_call_id")), None):
            yield call_message
        for index, call in enumerate(message.get("tool_calls", [])[1:]):
            key = index if (id := str(call.get("id"))) in later_calls else id
            later_calls[key] = {"role": "assistant", "content": "", "tool_calls": [call]}
        del message.get("tool_calls", [])[1:]
        yield message
    yield from later_calls.values()


def _with_description(tool: Any) -> Any:
    """Return a tool with an empty description if it has none, which gpt-oss's template needs."""
    match tool:
        case {"function": dict(function)} if not function.get("description"):
            return {**tool, "function": function | {"description": ""}}
    return tool
