"""Defines the requests of the Messages API, and translates their settings and tools."""

from bisect import bisect_right
from typing import Annotated, Literal

import msgspec

from treadle.sampling_params import INT32_MAX
from treadle.server.anthropic.messages import read_messages
from treadle.server.block_endpoint import TranslatedBody
from treadle.server.field_limits import (
    FREE_FORM,
    MAX_BODY_BYTES,
    Messages,
    Name,
    StopStrings,
    Tools,
    max_bytes,
    range_of,
)
from treadle.server.foreign_fields import FIELDS, refuse_fields
from treadle.server.responses import Json
from treadle.server.translation import Translation, refuse
from treadle.text.chat_template import template_variables

BUDGET_EFFORTS = ("low", "medium", "high")
BUDGET_THRESHOLDS = (4096, 16_384)  # the least `budget_tokens` of each effort but the first


class Thinking(msgspec.Struct):
    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: Annotated[int, msgspec.Meta(ge=0, le=INT32_MAX)] | None = None
    display: Name | None = None


class ToolChoice(msgspec.Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: Name | None = None
    disable_parallel_tool_use: bool | None = None


class OutputFormat(msgspec.Struct):
    type: Literal["json_schema"]
    schema: Json


class OutputConfig(msgspec.Struct):
    effort: Name | None = None
    format: OutputFormat | None = None


class CountTokensBody(TranslatedBody, kw_only=True):
    messages: Messages
    system: Annotated[str | list[Json] | None, max_bytes(MAX_BODY_BYTES)] = None
    tools: Tools | None = None
    tool_choice: Annotated[ToolChoice | None, FREE_FORM] = None
    thinking: Annotated[Thinking | None, FREE_FORM] = None
    output_config: Annotated[OutputConfig | None, FREE_FORM] = None
    output_format: Annotated[OutputFormat | None, FREE_FORM] = None  # its name while in beta

    @classmethod
    def normalize(cls, fields: Json) -> None:
        refuse_fields(fields, FIELDS.refused_in_messages)

    def translate(self) -> Translation:
        chat = Translation(messages_field="messages", variables=self._template_variables())
        read_messages(chat, self.system, self.messages)
        for index, tool in enumerate(self.tools or ()):
            _read_tool(chat, tool, f"tools[{index}]")
        if choice := self.tool_choice:
            chat.parallel_tool_calls = not choice.disable_parallel_tool_use
            named = {"type": "function", "function": {"name": choice.name}}
            mode = "required" if choice.type == "any" else choice.type
            chat.tool_choice = named if mode == "tool" else mode
        return chat

    def _template_variables(self) -> Json:
        """Return what `thinking` and the effort mean to a template, as `reasoning_effort` would."""
        effort = self.output_config.effort if self.output_config else None
        switch = {}
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif self.thinking:
            switch = {"enable_thinking": True}
            if not effort and (budget := self.thinking.budget_tokens) is not None:
                effort = BUDGET_EFFORTS[bisect_right(BUDGET_THRESHOLDS, budget)]
        return switch | template_variables(effort, None, self.chat_template_kwargs)


class MessagesBody(CountTokensBody, kw_only=True):
    max_tokens: Annotated[int, range_of("max_tokens")]
    stop_sequences: StopStrings | None = None

    def resolve_format(self) -> tuple[str, OutputFormat | None]:
        """Return the name of the field that gives the answer's schema, and its value."""
        if not (self.output_config and self.output_config.format):
            return "output_format", self.output_format
        if self.output_format:
            refuse("output_format", "is an older name for output_config.format, so give only one")
        return "output_config.format", self.output_config.format


def _read_tool(chat: Translation, tool: Json, field: str) -> None:
    """Offer a client's tool to the model, with its examples, or leave out a built-in one."""
    if tool.get("type") == "function":
        refuse(field, "is in OpenAI's form. Give its name and input_schema, and no type")
    if tool.get("type") not in (None, "custom"):
        chat.left_out.append(str(tool["type"]))
        return
    if not isinstance(tool.get("input_schema"), dict):
        refuse(field, "must have a name and an input_schema")
    if not isinstance(description := tool.get("description"), str | None):
        refuse(field, "must have a string as its description")
    if examples := tool.get("input_examples"):
        listed = msgspec.json.encode(examples).decode()
        description = f"{description or ''}\nExamples of its input: {listed}".lstrip()
    chat.add_tool(field, tool.get("name"), description, tool["input_schema"], tool.get("strict"))
