"""Describes how models mark reasoning and tool calls, and detects that from a chat template."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import LoadError

THINK, END_THINK = "<think>", "</think>"
RESPONSE, END_RESPONSE = "<response>", "</response>"


@dataclass(frozen=True)
class ToolCallFormat:
    """Describes how one family of models writes tool calls.

    A list of calls is `opening`, the calls with `separator` between them, and `closing`. Each call
    is its prefix, its arguments as JSON, and `call_suffix`.
    """

    markers: tuple[str, ...]  # the first opens a list of calls. Any may be a special token
    opening: str = ""
    separator: str = ", "
    closing: str = ""
    call_suffix: str = "}"
    arguments_key: str = "arguments"
    marker_is_optional: bool = False  # for calls at the very start of an answer
    alternative_tags: tuple[str, ...] = ()  # an opening and a closing one that are parsed too
    name_delimiters: tuple[str, str] | None = None  # without them, the name is in the JSON

    def call_prefix(self, name: str) -> str:
        """Return the text of a call to this function, up to where its arguments start."""
        if self.name_delimiters:
            before, after = self.name_delimiters
            return before + name + after
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def format_calls(self, calls: Iterable[tuple[str, str]]) -> str:
        """Return calls as the model would write them. Each is a name and its arguments as JSON."""
        texts = (self.call_prefix(name) + arguments + self.call_suffix for name, arguments in calls)
        return self.opening + self.separator.join(texts) + self.closing


def _deepseek_tag(words: str) -> str:
    """Return DeepSeek's token `<|tool WORDS|>`, with full-width bars and U+2581 for spaces."""
    return f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")


HERMES = ToolCallFormat(
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
MISTRAL = ToolCallFormat(markers=("[TOOL_CALLS]",), opening="[TOOL_CALLS] [", closing="]")
# Granite 3.1 is told to write its own marker, and often writes Hermes's tags instead.
GRANITE = ToolCallFormat(
    markers=("<|tool_call|>",),
    opening="<|tool_call|>[",
    closing="]",
    alternative_tags=HERMES.markers,
)
LLAMA = ToolCallFormat(
    markers=("<|python_tag|>",), separator="; ", arguments_key="parameters", marker_is_optional=True
)
DEEPSEEK = ToolCallFormat(
    markers=tuple(
        map(_deepseek_tag, ("calls begin", "calls end", "call begin", "call end", "sep"))
    ),
    opening=_deepseek_tag("calls begin"),
    separator="\n",
    closing=_deepseek_tag("calls end"),
    call_suffix="\n```" + _deepseek_tag("call end"),
    name_delimiters=(f"{_deepseek_tag('call begin')}function{_deepseek_tag('sep')}", "\n```json\n"),
)
PLAIN_JSON = replace(LLAMA, arguments_key="arguments")  # for a template that shows no format

# The values of --tool-call-parser, which are vLLM's and FastDeploy's.
TOOL_CALL_PARSERS = {
    "none": None,
    "hermes": HERMES,
    "ernie45": HERMES,
    "ernie-45-vl-thinking": HERMES,
    "ernie_x1": HERMES,
    "mistral": MISTRAL,
    "granite": GRANITE,
    "llama3_json": LLAMA,
    "deepseek_v3": DEEPSEEK,
}
# The values of --reasoning-parser, each with Markup's has_reasoning and has_response_tags.
REASONING_PARSERS = {
    "none": (False, False),
    "deepseek_r1": (True, False),
    "deepseek_v3": (True, False),
    "qwen3": (True, False),
    "ernie45": (True, True),
    "ernie_x1": (True, True),
}


@dataclass(frozen=True)
class Markup:
    """Says how a model marks its reasoning, its answer and its tool calls, if it does."""

    has_reasoning: bool = False  # between THINK and END_THINK
    has_response_tags: bool = False  # it puts its answer between RESPONSE and END_RESPONSE
    tool_call_format: ToolCallFormat | None = None

    @classmethod
    def detect(cls, template: str) -> "Markup":
        """Infer a model's markup from the markers that appear in its chat template's source."""
        has_reasoning = THINK in template or END_THINK in template
        formats = (DEEPSEEK, MISTRAL, GRANITE, HERMES, LLAMA)
        call_format = next((format for format in formats if format.markers[0] in template), None)
        if not call_format and '"parameters": ' in template:
            call_format = LLAMA
        has_response_tags = has_reasoning and (RESPONSE in template or "think_mode" in template)
        return cls(has_reasoning, has_response_tags, call_format)

    def with_parsers(self, reasoning_parser: str | None, tool_call_parser: str | None) -> "Markup":
        """Return a copy that uses the parsers that are named. An unknown name is a LoadError."""
        for flag, name, parsers in (
            ("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
            ("--tool-call-parser", tool_call_parser, TOOL_CALL_PARSERS),
        ):
            if name and name not in parsers:
                raise LoadError(
                    f"{flag} must be one of {', '.join(parsers)}, not {name!r}. "
                    "Without the flag, the chat template decides."
                )
        has_reasoning, has_response_tags = REASONING_PARSERS.get(
            reasoning_parser or "", (self.has_reasoning, self.has_response_tags)
        )
        call_format = TOOL_CALL_PARSERS.get(tool_call_parser or "", self.tool_call_format)
        return Markup(has_reasoning, has_response_tags, call_format)

    @property
    def markers(self) -> tuple[str, ...]:
        """Return the tags that the parsers look for, which must stay in the detokenized text."""
        return (
            ((THINK, END_THINK) if self.has_reasoning else ())
            + ((RESPONSE, END_RESPONSE) if self.has_response_tags else ())
            + (self.tool_call_format.markers if self.tool_call_format else ())
        )

    def describe(self) -> str:
        """Return a line for the log that names the reasoning and tool-call parsers in use."""
        reasoning = "separated" if self.has_reasoning else "none"
        parser_name = next(
            name for name, format in TOOL_CALL_PARSERS.items() if format is self.tool_call_format
        )
        return f"reasoning {reasoning}, tool calls {parser_name}"


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: dict[str, Any] | None  # a JSON schema


@dataclass(frozen=True)
class OutputSpec:
    """Says which markup and tool calls to expect in one answer. The default is plain text."""

    markup: Markup = Markup()
    thinking: bool | None = False  # whether it starts inside reasoning; None if the model decides
    tools: tuple[Tool, ...] = ()
    must_call: bool = False  # a grammar forces a call to one of `tools`
    single_call: bool = False  # at most one call is returned
