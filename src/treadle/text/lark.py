"""Writes the small parts of llguidance's grammars: literals, free text and JSON schemas."""

import json
from collections.abc import Iterable
from typing import Any

from treadle.errors import RequestError

# With no free whitespace, a model that has nothing to say cannot write it for ever.
JSON_STYLE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,  # where its branches may overlap, oneOf is read as anyOf
}
ANY_TEXT = "/(?s:.*)/"
# A schema or a user's grammar stays apart from the main one, to keep its own $refs and rule names.
Subgrammar = dict[str, object]


def with_json_style(schema: Any) -> dict[str, Any]:
    """Return a JSON schema as a dict with JSON_STYLE added. It may be given as JSON text."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"it is not valid JSON: {error}") from None
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise RequestError("a schema must be a JSON object")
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
