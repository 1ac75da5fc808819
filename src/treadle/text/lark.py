"""Writes the small parts of llguidance's grammars: literals, free text and JSON schemas."""

import json
from collections.abc import Iterable
from typing import Any

from treadle.errors import RequestError

MAX_GRAMMAR_LENGTH = 1 << 21  # characters
# With no free whitespace, a model that has nothing to say cannot write it for ever.
JSON_STYLE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
}
ANY_TEXT = "/(?s:.*)/"
# A schema or a user's grammar stays apart from the main one, to keep its own $refs and rule names.
Subgrammar = dict[str, object]


def check_length(length: int) -> None:
    """Raise RequestError if a grammar, or what it is written from, has too many characters."""
    if length > MAX_GRAMMAR_LENGTH:
        raise RequestError(f"it is longer than {MAX_GRAMMAR_LENGTH:,} characters")


def with_json_style(schema: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON schema with JSON_STYLE added."""
    return {**schema, "x-guidance": JSON_STYLE}


def literal(text: str) -> str:
    """Return the Lark string literal that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def one_of(texts: Iterable[str]) -> str:
    """Return the expression that matches exactly one of these texts."""
    return f"({' | '.join(map(literal, texts))})"


def text_without(words: Iterable[str], text: str = ANY_TEXT) -> str:
    """Return the expression for a terminal that matches `text` and holds none of the words."""
    return f"({text} & ~({ANY_TEXT} {one_of(words)} {ANY_TEXT}))"
