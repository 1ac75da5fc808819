"""Renders a conversation with the model's Jinja template, as transformers does."""

import io
import json
import os
import secrets
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.checkpoint.files import read_json, read_text
from treadle.errors import ContextLengthError, LoadError, RequestError
from treadle.text.history import HistoryAdapter
from treadle.text.markup import CHANNELS, Markup
from treadle.text.tokenizer import Tokenizer

MAX_PROMPT_LENGTH = 1 << 23  # characters; tokenizing takes about a hundred bytes for each
EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")  # values of reasoning_effort


class ChatTemplate:
    """A model's chat template, compiled in Jinja's sandbox, with the markup that it implies."""

    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.markup = Markup.detect(source)
        self.renders_documents = "documents" in source
        self.renders_tools = "tools" in source
        self._history = HistoryAdapter(source, self.markup)
        # Whether the model opens its own reasoning block, and the template has no switch for that.
        self.always_reasons = (
            self.markup.has_reasoning
            and self._history.reads_thinking
            and "enable_thinking" not in source
        )
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {
            "raise_exception": _raise_exception,
            "strftime_now": _strftime_now,
            **named_tokens,
        }
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"The chat template is broken at line {error.lineno}: {error}"
            ) from None

    @classmethod
    def load(
        cls, folder: Path | None, tokenizer: Tokenizer, override: str | None
    ) -> "ChatTemplate | None":
        """Load a checkpoint's chat template, or return None if it has none.

        `override` is the path or the text of a template to use instead. GGUF has no `folder`.
        """
        source = tokenizer.settings.get("chat_template")
        if override is not None:
            # Path.is_file raises on a text that is too long for a file name.
            is_text = "{" in override and not os.path.isfile(override)  # noqa: PTH113
            source = override if is_text else read_text(Path(override).expanduser())
        elif folder and (folder / "chat_template.jinja").exists():
            source = read_text(folder / "chat_template.jinja")
        elif folder and (folder / "chat_template.json").exists():
            source = read_json(folder / "chat_template.json").get("chat_template")
        elif isinstance(source, list):
            entries = (entry for entry in source if isinstance(entry, dict))
            templates_by_name = {entry.get("name"): entry.get("template") for entry in entries}
            source = templates_by_name.get("default")
        return cls(source, tokenizer.named_tokens) if isinstance(source, str) else None

    def render(
        self,
        conversation: list[dict[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Return the prompt text for a conversation, or raise RequestError if the template fails.

        The conversation must come from `normalize_messages`, and may be changed in place.
        """
        variables = dict(variables or {})
        if variables.get("reasoning_effort") in EFFORTS:
            variables["reasoning_effort"] = self._nearest_effort(variables["reasoning_effort"])
        try:
            conversation, tools = self._history.adapt(conversation, variables.get("tools"))
        except RecursionError:
            raise RequestError("A call's arguments are nested too deeply.", "messages") from None
        # A continued message ends at this sentinel, whatever the template writes after it.
        sentinel = secrets.token_hex(16)
        if continue_final_message:
            content = conversation[-1]["content"]
            content += (
                sentinel if isinstance(content, str) else [{"type": "text", "text": sentinel}]
            )
            conversation[-1]["content"] = content
        context = {
            "documents": None,
            **variables,
            "tools": tools,
            "messages": conversation,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        try:
            text = _join_within_limit(self._template.generate(context))
        except ContextLengthError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"The chat template cannot render these messages: {error}"
            raise RequestError(problem, "messages") from None
        if not continue_final_message:
            return text
        if sentinel not in text:
            problem = "continue_final_message is set, but the template drops the final message."
            raise RequestError(problem, "continue_final_message")
        return text[: text.rindex(sentinel)]

    def _nearest_effort(self, effort: str) -> str:
        """Return the nearest of EFFORTS that the model knows, and of two such the greater."""
        return min(
            reversed(self._known_efforts or [effort]),
            key=lambda known: abs(EFFORTS.index(known) - EFFORTS.index(effort)),
        )

    @cached_property
    def _known_efforts(self) -> list[str]:
        """Return those of EFFORTS that the template does not refuse."""
        if self.markup.reasoning_format is CHANNELS:  # gpt-oss's would pass on any word
            return ["low", "medium", "high"]
        known = []
        for effort in EFFORTS:
            with suppress(Exception):
                messages = [{"role": "user", "content": "Hi"}]
                context = {"messages": messages, "tools": None, "reasoning_effort": effort}
                _join_within_limit(self._template.generate(context))
                known.append(effort)
        return known


def template_variables(
    reasoning_effort: str | None, documents: object, kwargs: Mapping[str, Any] | None
) -> dict[str, Any]:
    """Return the variables that these request fields give a template, of which `kwargs` win."""
    variables: dict[str, Any] = {"documents": documents} if documents else {}
    if reasoning_effort == "none":
        variables["enable_thinking"] = False
    elif reasoning_effort:
        variables["reasoning_effort"] = reasoning_effort
    return variables | dict(kwargs or {})


class _GenerationTag(Extension):
    """Accepts the {% generation %} tag, which marks the assistant's words for training."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        """Parse a {% generation %} block as its body alone, so that the tag has no effect."""
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    """Implement the `tojson` filter. Unlike Jinja's, it escapes no HTML and sorts no keys."""
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    if encoder.indent is None:
        return encoder.encode(value)
    return _join_within_limit(encoder.iterencode(value))  # indentation can grow it a hundredfold


def _join_within_limit(pieces: Iterable[str]) -> str:
    """Join the pieces of a prompt, and raise as soon as they exceed MAX_PROMPT_LENGTH."""
    text = io.StringIO()
    for piece in pieces:
        check_prompt_length(text.tell() + len(piece), "messages")
        text.write(piece)
    return text.getvalue()


def check_prompt_length(num_characters: int, field: str) -> None:
    """Raise ContextLengthError if a prompt of this length is too long to tokenize."""
    if num_characters > MAX_PROMPT_LENGTH:
        problem = f"A prompt may have at most {MAX_PROMPT_LENGTH:,} characters"
        raise ContextLengthError(f"{problem}, and {field} has more.", field)


def _raise_exception(message: str) -> NoReturn:
    """Implement `raise_exception`, with which a template refuses a conversation."""
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    """Implement `strftime_now`, which gives a template the local date and time."""
    return datetime.now().strftime(pattern)
