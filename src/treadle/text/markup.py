"""How models mark their reasoning and their tool calls, and which way a chat template implies."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from treadle.errors import LoadError

THINK, END_THINK = "<think>", "</think>"
RESPONSE, END_RESPONSE = "<response>", "</response>"


@dataclass(frozen=True)
class CallMarkup:
    """A run of calls is `opening`, the calls with `separator` between them, and `closing`. A call
    is its head, its arguments and `tail`."""

    markers: tuple[str, ...]  # the first opens a run of calls. Any may be a special token
    opening: str = ""
    separator: str = ", "
    closing: str = ""
    tail: str = "}"
    arguments_key: str = "arguments"
    bare: bool = False  # an answer that is a call needs no marker
    other_tags: tuple[str, ...] = ()  # an opening and a closing one that are read too
    name_between: tuple[str, str] | None = None  # or else the name is in the JSON

    def head(self, name: str) -> str:
        if self.name_between:
            return name.join(self.name_between)
        return f'{{"name": {json.dumps(name, ensure_ascii=False)}, "{self.arguments_key}": '

    def write(self, calls: Iterable[tuple[str, str]]) -> str:
        """Takes names, each with its arguments as JSON."""
        written = (self.head(name) + arguments + self.tail for name, arguments in calls)
        return self.opening + self.separator.join(written) + self.closing


def _deepseek(word: str) -> str:
    return f"<\uff5ctool\u2581{word}\uff5c>".replace(" ", "\u2581")


HERMES = CallMarkup(
    ("<tool_call>", "</tool_call>"),
    "<tool_call>\n",
    "\n</tool_call>\n<tool_call>\n",
    "\n</tool_call>",
)
MISTRAL = CallMarkup(("[TOOL_CALLS]",), "[TOOL_CALLS] [", closing="]")
# Granite 3.1 is told to write the first marker, and often writes the other.
GRANITE = CallMarkup(("<|tool_call|>",), "<|tool_call|>[", closing="]", other_tags=HERMES.markers)
LLAMA = CallMarkup(("<|python_tag|>",), separator="; ", arguments_key="parameters", bare=True)
DEEPSEEK = CallMarkup(
    tuple(map(_deepseek, ("calls begin", "calls end", "call begin", "call end", "sep"))),
    _deepseek("calls begin"),
    "\n",
    _deepseek("calls end"),
    "\n```" + _deepseek("call end"),
    name_between=(f"{_deepseek('call begin')}function{_deepseek('sep')}", "\n```json\n"),
)
PLAIN_JSON = replace(LLAMA, arguments_key="arguments")  # for a template that shows no way

# Under vLLM's and FastDeploy's names.
CALL_PARSERS = {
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
# Whether the model reasons, and whether it then wraps its answer in response tags.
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
    reasons: bool = False
    wraps_answer: bool = False
    calls: CallMarkup | None = None

    @classmethod
    def detect(cls, template: str) -> "Markup":
        reasons = THINK in template or END_THINK in template
        known = (DEEPSEEK, MISTRAL, GRANITE, HERMES, LLAMA)
        calls = next((own for own in known if own.markers[0] in template), None)
        if not calls and '"parameters": ' in template:
            calls = LLAMA
        wraps = reasons and (RESPONSE in template or "think_mode" in template)
        return cls(reasons, wraps, calls)

    def overridden(self, reasoning_parser: str | None, tool_call_parser: str | None) -> "Markup":
        for flag, name, known in (
            ("--reasoning-parser", reasoning_parser, REASONING_PARSERS),
            ("--tool-call-parser", tool_call_parser, CALL_PARSERS),
        ):
            if name and name not in known:
                raise LoadError(
                    f"{flag} must be one of {', '.join(known)}, not {name!r}. "
                    "Without the flag, the chat template decides."
                )
        reasoning = REASONING_PARSERS.get(reasoning_parser or "", (self.reasons, self.wraps_answer))
        return Markup(*reasoning, CALL_PARSERS.get(tool_call_parser or "", self.calls))

    @property
    def markers(self) -> tuple[str, ...]:
        return (
            ((THINK, END_THINK) if self.reasons else ())
            + ((RESPONSE, END_RESPONSE) if self.wraps_answer else ())
            + (self.calls.markers if self.calls else ())
        )

    def describe(self) -> str:
        names = (name for name, own in CALL_PARSERS.items() if own is self.calls)
        return f"reasoning {'separated' if self.reasons else 'none'}, tool calls {next(names)}"


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any] | None  # a JSON schema


@dataclass(frozen=True)
class OutputSpec:
    """What to expect of one answer. The default is plain text."""

    markup: Markup = Markup()
    thinking: bool | None = False  # as the answer starts. None leaves it to the model
    tools: tuple[Tool, ...] = ()
    must_call: bool = False
    single_call: bool = False
