"""Compiles a chat template in Jinja's sandbox, with what transformers adds to the language."""

import io
import json
from collections.abc import Callable, Iterable, Mapping
from datetime import datetime
from typing import Any, ClassVar, NoReturn

import jinja2
from jinja2.ext import Extension
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from treadle.errors import ContextLengthError, LoadError

MAX_PROMPT_LENGTH = 1 << 23  # characters; tokenizing takes about a hundred bytes for each

Render = Callable[[Mapping[str, Any]], str]  # from variables to text. It can fail in any way


def compile_template(source: str, named_tokens: Mapping[str, str]) -> Render:
    """Return the function that renders a template, or raise LoadError if its source is broken."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=["jinja2.ext.loopcontrols", _GenerationTag],
    )
    environment.filters |= {"tojson": _to_json, "from_json": json.loads}
    environment.globals |= {
        "raise_exception": _raise_exception,
        "strftime_now": _strftime_now,
        **named_tokens,
    }
    try:
        template = environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise LoadError(f"The chat template is broken at line {error.lineno}: {error}") from None
    return lambda variables: _join_within_limit(template.generate({"documents": None, **variables}))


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
