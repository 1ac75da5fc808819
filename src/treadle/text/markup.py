"""Describes how models mark reasoning and tool calls, for the parsers and the grammar alike."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import LoadError
from treadle.text import argument_syntax
from treadle.text.argument_syntax import DSML, GEMMA_QUOTE, ArgumentSyntax, format_arguments
from treadle.text.tokenizer import Tokenizer

THINK, END_THINK = "<think>", "</think>"
RESPONSE, END_RESPONSE = "<response>", "</response>"
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"  # harmony's
CALL_ID = "[CALL_ID]"  # Mistral Small 3.2 may write it, and an id, after a function's name


@dataclass(frozen=True)
class ReasoningFormat:
    """Describes how one family of models marks its reasoning, which precedes its answer."""

    markers: tuple[str, ...]  # any may be a special token
    opening: str
    closing: str
    answer_opening: str = ""  # of an answer that is not a call
    ignores_switch: bool = False  # the model may open a block even after its prompt closed one


THINK_TAGS = ReasoningFormat((THINK, END_THINK), THINK, END_THINK)
THINK_BRACKETS = ReasoningFormat(("[THINK]", "[/THINK]"), "[THINK]", "[/THINK]")
THOUGHT_CHANNEL = ReasoningFormat(
    ("<|channel>", "<channel|>"), "<|channel>thought", "<channel|>", ignores_switch=True
)
_PHRASES = ("Here is my thought process:", "Here is my response:")  # Granite 3.2's
THOUGHT_PHRASES = ReasoningFormat(_PHRASES, *_PHRASES)
CHANNELS = ReasoningFormat(
    markers=(START, CHANNEL, MESSAGE, END, "<|constrain|>"),
    opening=f"{CHANNEL}analysis{MESSAGE}",
    closing=f"{END}{START}assistant",
    answer_opening=f"{CHANNEL}final{MESSAGE}",
)


@dataclass(frozen=True)
class ToolCallFormat:
    """Describes how one family of models writes tool calls.

    A list of calls is `opening`, the calls with `separator` between them, and `closing`. Each call
    is its prefix, its arguments, and `call_suffix`.
    """

    name: str  # for --tool-call-parser. The variants of one family share it
    markers: tuple[str, ...]  # the first opens a list of calls. Any may be a special token
    opening: str = ""
    separator: str = ", "
    closing: str = ""
    call_suffix: str = "}"
    arguments_key: str = "arguments"
    marker_is_optional: bool = False  # for calls at the very start of an answer
    alternative_tags: tuple[str, ...] = ()  # an opening and a closing one that are parsed too
    name_delimiters: tuple[str, str] | None = None  # without them, the name is in the JSON
    argument_syntax: ArgumentSyntax | None = None  # without one, the arguments are a JSON object
    has_parallel_calls: bool = True
    stop_tokens: tuple[str, ...] = ()  # they end a turn, even if the checkpoint does not say so

    @property
    def openers(self) -> tuple[str, ...]:
        """Return the texts that open a list of calls."""
        return (self.markers[0], *self.alternative_tags[:1])

    @property
    def closers(self) -> tuple[str, ...]:
        """Return the texts that close a list of calls, of which there may be none."""
        return (*self.closing_markers, *self.alternative_tags[1:])

    @property
    def tags(self) -> tuple[str, ...]:
        """Return all the texts that are markup rather than part of an argument."""
        return (*self.markers, *self.alternative_tags)

    @property
    def closing_markers(self) -> tuple[str, ...]:
        """Return the marker that closes a list of calls, if there is one."""
        return tuple(marker for marker in self.markers[1:2] if marker in self.closing)

    def call_prefix(self, name: str) -> str:
        """Return the text of a call to this function, up to where its arguments start."""
        if self.name_delimiters:
            before, after = self.name_delimiters
            return before + name + after
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def format_calls(self, calls: Iterable[tuple[str, str]]) -> str:
        """Return calls as the model would write them. Each is a name and its arguments as JSON."""
        if syntax := self.argument_syntax:
            calls = ((name, format_arguments(syntax, json.loads(text))) for name, text in calls)
        texts = (self.call_prefix(name) + arguments + self.call_suffix for name, arguments in calls)
        return self.opening + self.separator.join(texts) + self.closing


def _deepseek_tag(words: str) -> str:
    """Return DeepSeek's token `<|tool WORDS|>`, with full-width bars and U+2581 for spaces."""
    return f"<\uff5ctool\u2581{words}\uff5c>".replace(" ", "\u2581")


HERMES = ToolCallFormat(
    "hermes",
    markers=("<tool_call>", "</tool_call>"),
    opening="<tool_call>\n",
    separator="\n</tool_call>\n<tool_call>\n",
    closing="\n</tool_call>",
)
QWEN_XML = replace(
    HERMES,
    name="qwen3_coder",
    call_suffix="</function>",
    name_delimiters=("<function=", ">\n"),
    argument_syntax=argument_syntax.PARAMETER_TAGS,
)
GLM_47 = ToolCallFormat(
    "glm47",
    markers=(*HERMES.markers, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"),
    opening="<tool_call>",
    separator="</tool_call><tool_call>",
    closing="</tool_call>",
    call_suffix="",
    name_delimiters=("", ""),
    argument_syntax=argument_syntax.ARG_TAGS,
    stop_tokens=("<|observation|>", "<|user|>"),
)
GLM_45 = replace(
    GLM_47,
    name="glm45",
    separator="</tool_call>\n<tool_call>",
    name_delimiters=("", "\n"),
    argument_syntax=argument_syntax.ARG_TAG_LINES,
)
GEMMA = ToolCallFormat(
    "gemma4",
    markers=("<|tool_call>", "<tool_call|>", GEMMA_QUOTE),
    opening="<|tool_call>",
    separator="<tool_call|><|tool_call>",
    closing="<tool_call|>",
    name_delimiters=("call:", "{"),
    argument_syntax=argument_syntax.GEMMA_LITERALS,
    stop_tokens=("<turn|>", "<|tool_response>"),
)
HARMONY = ToolCallFormat(
    "openai",
    markers=(CHANNEL, MESSAGE, "<|constrain|>"),
    opening=CHANNEL,
    call_suffix="",
    name_delimiters=("commentary to=functions.", f" <|constrain|>json{MESSAGE}"),
    has_parallel_calls=False,
    stop_tokens=("<|call|>", "<|return|>"),
)
LFM = ToolCallFormat(
    "lfm2",
    markers=("<|tool_call_start|>", "<|tool_call_end|>"),
    opening="<|tool_call_start|>[",
    closing="]<|tool_call_end|>",
    call_suffix=")",
    name_delimiters=("", "("),
    argument_syntax=argument_syntax.PYTHON_LITERALS,
)
PYTHONIC = replace(LFM, name="pythonic", opening="[", closing="]", marker_is_optional=True)
MISTRAL = ToolCallFormat("mistral", ("[TOOL_CALLS]",), opening="[TOOL_CALLS] [", closing="]")
MISTRAL_NEMO = replace(MISTRAL, opening="[TOOL_CALLS][")
MISTRAL_ARGS = ToolCallFormat(
    "mistral",
    markers=("[TOOL_CALLS]", "[ARGS]", CALL_ID),
    opening="[TOOL_CALLS]",
    separator="[TOOL_CALLS]",
    call_suffix="",
    name_delimiters=("", "[ARGS]"),
)
PHI = ToolCallFormat(
    "phi4_mini_json",
    markers=("<|tool_call|>", "<|/tool_call|>"),
    opening="<|tool_call|>[",
    closing="]<|/tool_call|>",
    marker_is_optional=True,
    alternative_tags=("functools",),
)
# Granite 3.1 is told to write its own marker, and often writes Hermes's tags instead.
GRANITE = ToolCallFormat(
    "granite",
    markers=("<|tool_call|>",),
    opening="<|tool_call|>[",
    closing="]",
    alternative_tags=HERMES.markers,
)
LLAMA = ToolCallFormat(
    "llama3_json",
    markers=("<|python_tag|>",),
    separator="; ",
    arguments_key="parameters",
    marker_is_optional=True,
)
DEEPSEEK = ToolCallFormat(
    "deepseek_v3",
    markers=tuple(
        map(_deepseek_tag, ("calls begin", "calls end", "call begin", "call end", "sep"))
    ),
    opening=_deepseek_tag("calls begin"),
    separator="\n",
    closing=_deepseek_tag("calls end"),
    call_suffix="\n```" + _deepseek_tag("call end"),
    name_delimiters=(f"{_deepseek_tag('call begin')}function{_deepseek_tag('sep')}", "\n```json\n"),
)
DEEPSEEK_31 = replace(
    DEEPSEEK,
    name="deepseek_v31",
    separator="",
    call_suffix=_deepseek_tag("call end"),
    name_delimiters=(_deepseek_tag("call begin"), _deepseek_tag("sep")),
)
DEEPSEEK_32 = ToolCallFormat(
    "deepseek_v32",
    markers=(f"<{DSML}function_calls>", f"</{DSML}function_calls>", DSML),
    opening=f"<{DSML}function_calls>\n",
    separator="\n",
    closing=f"\n</{DSML}function_calls>",
    call_suffix=f"</{DSML}invoke>",
    name_delimiters=(f'<{DSML}invoke name="', '">\n'),
    argument_syntax=argument_syntax.DSML_TAGS,
)
PLAIN_JSON = replace(LLAMA, arguments_key="arguments")  # also for a model with no known format

# The values of --tool-call-parser, which are vLLM's and FastDeploy's.
TOOL_CALL_PARSERS = {
    "none": None,
    "hermes": HERMES,
    "ernie45": HERMES,
    "ernie-45-vl-thinking": HERMES,
    "ernie-x1": HERMES,
    "ernie_x1": HERMES,
    "qwen3_json": HERMES,
    "mistral": MISTRAL,
    "granite": GRANITE,
    "llama3_json": LLAMA,
    "llama4_json": LLAMA,
    "deepseek_v3": DEEPSEEK,
    "deepseek_v31": DEEPSEEK_31,
    "deepseek_v32": DEEPSEEK_32,
    "granite4": HERMES,
    "granite_toolcall_parser": QWEN_XML,
    "qwen3_coder": QWEN_XML,
    "qwen3_xml": QWEN_XML,
    "glm45": GLM_45,
    "glm47": GLM_47,
    "gemma4": GEMMA,
    "openai": HARMONY,
    "lfm2": LFM,
    "pythonic": PYTHONIC,
    "phi4_mini_json": PHI,
}
# The values of --reasoning-parser, each with its format and Markup's has_response_tags.
REASONING_PARSERS = {
    "none": (None, False),
    "deepseek_r1": (THINK_TAGS, False),
    "deepseek_v3": (THINK_TAGS, False),
    "qwen3": (THINK_TAGS, False),
    "ernie45": (THINK_TAGS, True),
    "ernie-x1": (THINK_TAGS, True),
    "ernie_x1": (THINK_TAGS, True),
    "ernie-45-vl": (THINK_TAGS, False),
    "ernie-45-vl-thinking": (THINK_TAGS, False),
    "granite": (THOUGHT_PHRASES, False),
    "granite_thinking_parser": (THINK_TAGS, False),
    "glm45": (THINK_TAGS, False),
    "glm47": (THINK_TAGS, False),
    "mistral": (THINK_BRACKETS, False),
    "gemma4": (THOUGHT_CHANNEL, False),
    "openai_gptoss": (CHANNELS, False),
}


@dataclass(frozen=True)
class Markup:
    """Says how a model marks its reasoning, its answer and its tool calls, if it does."""

    has_reasoning: bool = False  # which is separated from the answer, by `reasoning_format`
    has_response_tags: bool = False  # it puts its answer between RESPONSE and END_RESPONSE
    tool_call_format: ToolCallFormat | None = None
    reasoning_format: ReasoningFormat = THINK_TAGS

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
        markup = self
        if reasoning_parser:
            reasoning, has_response_tags = REASONING_PARSERS[reasoning_parser]
            reasoning_format = reasoning or self.reasoning_format
            markup = Markup(
                bool(reasoning), has_response_tags, self.tool_call_format, reasoning_format
            )
        names = {tool_call_parser, self._tool_call_parser}
        keeps_variant = len(names) == 1 or names == {GLM_45.name, GLM_47.name}  # as one in vLLM
        if tool_call_parser and not keeps_variant:
            markup = replace(markup, tool_call_format=TOOL_CALL_PARSERS[tool_call_parser])
        return markup

    @property
    def _tool_call_parser(self) -> str:
        return self.tool_call_format.name if self.tool_call_format else "none"

    @property
    def markers(self) -> tuple[str, ...]:
        """Return the tags that the parsers look for, which must stay in the detokenized text."""
        return (
            (self.reasoning_format.markers if self.has_reasoning else ())
            + ((RESPONSE, END_RESPONSE) if self.has_response_tags else ())
            + (self.tool_call_format.markers if self.tool_call_format else ())
        )

    def end_of_turn_ids(self, eos_ids: Iterable[int], tokenizer: Tokenizer) -> set[int]:
        """Return the tokens that end a turn, given those that the checkpoint lists."""
        stop_tokens = self.tool_call_format.stop_tokens if self.tool_call_format else ()
        in_mid_turn = [END] if self.reasoning_format is CHANNELS else []
        return {*eos_ids, *tokenizer.token_ids(stop_tokens)} - tokenizer.token_ids(in_mid_turn)

    def describe(self) -> str:
        """Return a line for the log that names the reasoning and tool-call parsers in use."""
        reasoning = "separated" if self.has_reasoning else "none"
        return f"reasoning {reasoning}, tool calls {self._tool_call_parser}"


@dataclass(frozen=True)
class Tool:
    """A function that the model may call."""

    name: str
    parameters: dict[str, Any] | None  # a JSON schema
    strict: bool = False  # its arguments are enforced even where the model chooses to call it


@dataclass(frozen=True)
class OutputSpec:
    """Says which markup and tool calls to expect in one answer. The default is plain text."""

    markup: Markup = Markup()
    thinking: bool | None = False  # whether it starts inside reasoning; None if the model decides
    tools: tuple[Tool, ...] = ()
    must_call: bool = False  # a grammar forces a call to one of `tools`
    single_call: bool = False  # at most one call is returned

    @property
    def needs_grammar(self) -> bool:
        """Return whether its calls are constrained, even if the rest of the answer is not."""
        return self.must_call or any(tool.strict for tool in self.tools)
