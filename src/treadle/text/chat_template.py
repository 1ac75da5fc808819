"""Renders a conversation with the model's Jinja template, as transformers does."""

import json
import os
import secrets
from collections.abc import Mapping
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.checkpoint.files import read_json, read_text
from treadle.errors import LoadError, RequestError
from treadle.text.markup import Markup
from treadle.text.messages import fit_calls
from treadle.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, source: str, named_tokens: Mapping[str, str]) -> None:
        self.markup = Markup.detect(source)
        self._writes_calls = "tool_calls" in source
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True,
            lstrip_blocks=True,
            extensions=["jinja2.ext.loopcontrols", _GenerationTag],
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _refuse, "strftime_now": _now, **named_tokens}
        try:
            self._template = environment.from_string(source)
        except jinja2.TemplateSyntaxError as error:
            raise LoadError(
                f"The chat template is broken at line {error.lineno}: {error}"
            ) from None

    @classmethod
    def load(
        cls, folder: Path, tokenizer: Tokenizer, override: str | None
    ) -> "ChatTemplate | None":
        """`override` is a template's path or its text."""
        source = tokenizer.settings.get("chat_template")
        if override is not None:
            # Path.is_file raises on a text that is too long for a file name.
            is_text = "{" in override and not os.path.isfile(override)  # noqa: PTH113
            source = override if is_text else read_text(Path(override).expanduser())
        elif (folder / "chat_template.jinja").exists():
            source = read_text(folder / "chat_template.jinja")
        elif (folder / "chat_template.json").exists():
            source = read_json(folder / "chat_template.json").get("chat_template")
        elif isinstance(source, list):
            named = (entry for entry in source if isinstance(entry, dict))
            source = {entry.get("name"): entry.get("template") for entry in named}.get("default")
        return cls(source, tokenizer.named_tokens) if isinstance(source, str) else None

    def render(
        self,
        conversation: list[dict[str, Any]],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """Takes what `normalise` returns, and may change it."""
        if self.markup.calls:
            for message in conversation:
                fit_calls(message, self.markup.calls, self._writes_calls)
        # A continued message ends where this mark appears, whatever the template writes after it.
        mark = secrets.token_hex(16)
        if continue_final_message:
            content = conversation[-1]["content"]
            content += mark if isinstance(content, str) else [{"type": "text", "text": mark}]
            conversation[-1]["content"] = content
        context = {
            "tools": None,
            "documents": None,
            **(variables or {}),
            "messages": conversation,
            "add_generation_prompt": add_generation_prompt and not continue_final_message,
        }
        try:
            text = self._template.render(context)
        except Exception as error:  # a template is a program, and can fail in any way
            problem = f"The chat template cannot render these messages: {error}"
            raise RequestError(problem, "messages") from None
        if not continue_final_message:
            return text
        if mark not in text:
            problem = "continue_final_message is set, but the template drops the final message."
            raise RequestError(problem, "continue_final_message")
        return text[: text.rindex(mark)]


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training. Here it is only its body."""

    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: object, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _now(pattern: str) -> str:
    return datetime.now().strftime(pattern)
