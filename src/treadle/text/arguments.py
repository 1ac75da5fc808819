"""Translates arguments that are not written as JSON into a JSON object, as they arrive."""

import json
import re
from collections.abc import Sequence
from typing import NoReturn

from treadle.text import schemas
from treadle.text.argument_syntax import LiteralArguments, TaggedArguments
from treadle.text.quoting import AFTER_STRING, OpenString, Write
from treadle.text.scanner import WHITESPACE, ParseCoroutine, Scanner
from treadle.text.schemas import Schema

CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
CLOSING_BRACKETS = (")", "]", "}")
JSON_BRACKETS = {"{": "{}", "[": "[]", "(": "[]"}
AFTER_KEY = (":", "=")
AFTER_VALUE = (",", *CLOSING_BRACKETS)


def copy_tagged_arguments(
    scanner: Scanner, syntax: TaggedArguments, parameters: Schema, write: Write
) -> ParseCoroutine[None]:
    """Pass the tagged arguments that come next to `write` as JSON, typed by `parameters`.

    If the text ends among them, the JSON stays incomplete.
    """
    write("{")
    separator = ""
    while (yield from scanner.consume_after_space(syntax.before_key)):
        key = yield from scanner.read_until([syntax.after_key, "\n"])
        yield from scanner.consume(syntax.after_key)
        if tag := syntax.before_value.strip():
            yield from scanner.consume_after_space(tag)
        else:
            yield from scanner.consume(syntax.before_value)
        write(f"{separator}{_to_json_string(key.strip())}: ")
        separator = ", "
        options = _alternatives_of_argument(key.strip(), parameters)
        is_string = bool(options) and all(map(_is_unquoted_string, options))
        is_json = False
        if syntax.json_opening and (yield from scanner.consume(syntax.json_opening)):
            is_string, is_json = False, True
        elif syntax.string_opening and (yield from scanner.consume(syntax.string_opening)):
            is_string = True
        if is_string:
            write('"')
            if not (yield from scanner.copy_verbatim(syntax.value_ends, _escaping(write))):
                return
            write('"')
        else:
            text = yield from scanner.read_until(syntax.value_ends)
            if not (yield from scanner.peek()):
                return
            write(_to_literal_json(text) if is_json else _to_typed_json(text, options))
        yield from scanner.consume_after_space(syntax.after_value.strip())
    if (yield from scanner.has_more_text()):
        write("}")


def _alternatives_of_argument(key: str, parameters: Schema) -> list[Schema]:
    """Return the alternatives of an argument's schema. An unknown argument may be anything."""
    found = []
    for option in schemas.alternatives(parameters, parameters):
        if option.get("type", "object") == "object":
            properties = option.get("properties")
            schema = option.get("additionalProperties") or True
            if isinstance(properties, dict):
                schema = properties.get(key, schema)
            found += schemas.alternatives(schema, parameters)
    return found


def _is_unquoted_string(schema: Schema) -> bool:
    """Return whether an alternative is a string that even a grammar writes without quotes."""
    is_listed = bool(schemas.listed_values(schema))
    return schemas.is_free_text(schema) or (
        is_listed and schemas.possible_types(schema) == {"string"}
    )


def _to_typed_json(text: str, options: list[Schema]) -> str:
    """Return a tagged value as JSON. It is a string unless it reads as a type that it may have."""
    if any(text in schemas.listed_values(option) for option in options):
        return _to_json_string(text)
    literal, types = _read_as_json(text)
    allowed = set().union(*map(schemas.possible_types, options))
    if "string" in types:  # a grammar has a string with a pattern or a format written as JSON
        is_json = "string" in allowed and not any(map(schemas.is_free_text, options))
    else:
        is_json = bool(types) and (bool(types & allowed) or "string" not in allowed)
    return literal if is_json else _to_json_string(text)


def _to_literal_json(text: str) -> str:
    """Return a text as the JSON that it spells, or else as a string."""
    literal, types = _read_as_json(text)
    return literal if types else _to_json_string(literal)


def _read_as_json(text: str) -> tuple[str, set[str]]:
    """Return a text with any constant spelt as in JSON, and its types if it is then JSON."""
    literal = CONSTANTS.get(text.strip().lower(), text.strip())
    try:
        return literal, schemas.types_of_value(json.loads(literal, parse_constant=_refuse))
    except (ValueError, RecursionError):
        return literal, set()


def _refuse(constant: str) -> NoReturn:
    """Refuse NaN or Infinity, which Python reads and JSON lacks."""
    raise ValueError(constant)


def copy_literal_arguments(
    scanner: Scanner, syntax: LiteralArguments, markers: Sequence[str], write: Write
) -> ParseCoroutine[None]:
    """Pass the literals up to the call's closing bracket to `write`, as a JSON object.

    Values in JSON are read too, and a bare word is a string. Outside a string, any of `markers`
    closes the object. If the text ends first, the JSON stays incomplete.
    """
    markers = [marker for marker in markers if marker != syntax.quote]
    write("{")
    open_brackets = ["}"]  # what closes each
    separator = ""
    while True:
        yield from scanner.skip(WHITESPACE + ",")
        if not (character := (yield from scanner.peek())):
            return
        if character in CLOSING_BRACKETS or (yield from scanner.starts_with(*markers)):
            write(open_brackets.pop())
            if not open_brackets:
                return
            yield from scanner.consume(*CLOSING_BRACKETS)
            separator = ", "
            continue
        write(separator)
        separator = ", "
        if open_brackets[-1] == "}":
            if not (yield from _copy_string(scanner, syntax, markers, write)):
                key = yield from scanner.read_until([*AFTER_KEY, *AFTER_VALUE, *markers])
                write(_to_json_string(key.strip()))
            yield from scanner.consume_after_space(*AFTER_KEY)
            yield from scanner.skip()
            write(": ")
        if brackets := JSON_BRACKETS.get((yield from scanner.peek())):
            scanner.position += 1
            write(brackets[0])
            open_brackets.append(brackets[1])
            separator = ""
        elif not (yield from _copy_string(scanner, syntax, markers, write)):
            word = yield from scanner.read_until([*AFTER_VALUE, *markers])
            write(_to_literal_json(word))


def _copy_string(
    scanner: Scanner, syntax: LiteralArguments, markers: Sequence[str], write: Write
) -> ParseCoroutine[bool]:
    """Pass the quoted string that comes next to `write` as JSON. Return False if none does."""
    start = scanner.position
    if not (yield from scanner.consume(syntax.quote, '"', "'")):
        return False
    quote = scanner.text_since(start)
    string = OpenString(scanner, quote, syntax.has_escapes or quote != syntax.quote, markers)
    write('"')
    while (yield from string.copy(_escaping(write))):
        if not (yield from scanner.consume(quote)):
            write((yield from _read_escape(scanner)))
        # LFM2.5's template escapes no apostrophe, so only one before punctuation ends a string.
        elif quote == "'" and (yield from scanner.peek_after_space()) not in ("", *AFTER_STRING):
            write(quote)
        else:
            write('"')
            return True
    if (yield from scanner.peek()):  # markup has ended it
        write('"')
    return True


def _read_escape(scanner: Scanner) -> ParseCoroutine[str]:
    """Consume the backslash escape that comes next, and return it as JSON spells it.

    As in Python, a backslash that starts no escape stands for itself.
    """
    scanner.position += 1
    start = scanner.position
    if (yield from scanner.consume("'")):
        return "'"
    if (yield from scanner.consume(*'"\\/bfnrt')):
        return "\\" + scanner.text_since(start)
    if num_digits := {"x": 2, "u": 4}.get((yield from scanner.peek())):
        for _ in range(num_digits + 1):
            scanner.position += len((yield from scanner.peek()))
        if re.fullmatch(f"[0-9a-fA-F]{{{num_digits}}}", digits := scanner.text_since(start + 1)):
            return "\\u" + digits.zfill(4)
    scanner.position = start
    return "\\\\"


def _to_json_string(text: str) -> str:
    """Return a text as a JSON string."""
    return json.dumps(text, ensure_ascii=False)


def _escaping(write: Write) -> Write:
    """Return a function that passes text to `write` as the inside of a JSON string."""
    return lambda text: write(_to_json_string(text)[1:-1])
