"""Writes the grammar of arguments that are not written as a JSON object.

llguidance compiles schemas only to JSON. So strings, listed values and plain containers get rules
here, and any other value is left to it, as JSON, which the parsers of every syntax read too.
"""

import json
import re
from typing import Any

from treadle.errors import RequestError
from treadle.text import schemas
from treadle.text.argument_syntax import BARE_KEY, ArgumentSyntax, TaggedArguments
from treadle.text.lark import (
    ANY_TEXT,
    Subgrammar,
    check_length,
    literal,
    one_of,
    text_without,
    with_json_style,
)
from treadle.text.schemas import OBJECT_KEYWORDS, Schema

ESCAPED_CHARACTER = r"""[^'\\]|\\['"\\nrt]"""
REFERENCE = re.compile(r'"\$ref": "#/\$defs/(\d+)"')  # as a Reduction writes it
MAX_EXACT_LENGTH = 64  # llguidance cannot intersect a much longer bound with another regex
CONSTANTS: dict[str, list[Any]] = {"boolean": [True, False], "null": [None]}


class ArgumentGrammar:
    """Collects the Lark `rules` for the arguments of one request's tools."""

    def __init__(self, syntax: ArgumentSyntax, subgrammars: list[Subgrammar]) -> None:
        self.rules: list[str] = []
        self._syntax = syntax
        self._subgrammars = subgrammars
        self._root: Schema = {}
        self._value_rules: dict[int, str] = {}  # by the id of a schema within `_root`
        self._num_values = 0
        self._num_characters = 0  # in the subgrammars that repeat definitions
        self._names: dict[str, str] = {}  # of rules, terminals and subgrammars, by their text

    def add_tool(self, parameters: Schema) -> str:
        """Add the rules for one tool's reduced schema, and return their expression."""
        self._root, self._value_rules = parameters, {}
        options = schemas.alternatives(parameters, parameters)
        for option in options:
            if not schemas.is_simple(option, "object", *OBJECT_KEYWORDS):
                keywords = ", ".join(sorted(option.keys() - {"type", *OBJECT_KEYWORDS})) or "type"
                raise RequestError(f"this model's calls cannot follow {keywords} in parameters")
        return self._either([self._members(option) for option in options])

    def _members(self, schema: Schema) -> str:
        """Return the expression for an object's keys and values, in order and without brackets."""
        syntax = self._syntax
        properties, required = schema.get("properties", {}), schema.get("required", [])
        if not (isinstance(properties, dict) and isinstance(required, list)):
            raise RequestError("properties must be an object, and required a list")
        others = schema.get("additionalProperties", not properties)
        unlisted = schema.get("additionalProperties", True)
        members = {key: value for key, value in properties.items() if value is not False}
        members |= {key: properties.get(key, unlisted) for key in map(str, required)}
        separator = literal(syntax.separator)
        # `first` matches the members from some key on, and `rest` those after an earlier member.
        first = rest = '""'
        if others is not False:
            member = f"{self._other_key([*properties, *members])} {self._value(others)}"
            rest = self._rule(f"({separator} {member})*")
            first = self._rule(f"({member} {rest})?")
        keys = sorted(members, key=str.lower) if syntax.sorts_keys else list(members)
        required_keys = set(map(str, required))
        for key in reversed(keys):
            present = f"{literal(syntax.format_key(key))} {self._value(members[key])} {rest}"
            is_optional = key not in required_keys
            first = self._rule(present + f" | {first}" * is_optional)
            rest = self._rule(f"{separator} {present}" + f" | {rest}" * is_optional)
        return first

    def _other_key(self, listed: list[str]) -> str:
        """Return the terminal for a key that is not among those listed, with its delimiters."""
        before, _, after = self._syntax.format_key("KEY").partition("KEY")
        key = f"(/{BARE_KEY}/ & ~{one_of(listed)})" if listed else f"/{BARE_KEY}/"
        return self._terminal(f"{literal(before)} {key} {literal(after)}")

    def _value(self, schema: object) -> str:
        """Return the rule for a value that fits a schema, which may refer to itself."""
        if id(schema) not in self._value_rules:
            name = self._value_rules[id(schema)] = f"value{self._num_values}"
            self._num_values += 1
            options = schemas.alternatives(schema, self._root)
            self.rules.append(f"{name}: {self._either(list(map(self._alternative, options)))}")
        return self._value_rules[id(schema)]

    def _alternative(self, schema: Schema) -> str:
        """Return the expression for a value that fits one alternative of a schema."""
        syntax = self._syntax
        values = schemas.listed_values(schema)
        if schema.keys() == {"type"}:
            values = CONSTANTS.get(str(schema["type"]), [])
        if values:
            texts = list(map(syntax.format_value, values))
            # Qwen3.5's template writes True, not true.
            if isinstance(syntax, TaggedArguments) and not syntax.string_opening:
                texts += (syntax.format_value(str(v)) for v in values if isinstance(v, bool))
            return self._terminal(one_of(texts))
        if schemas.is_free_text(schema):
            return self._string(schema)
        if isinstance(syntax, TaggedArguments):
            opening, closing = literal(syntax.json_opening), literal(syntax.after_value)
            return f"{opening} {self._json(schema)} {closing}"
        if schemas.is_simple(schema, "object", *OBJECT_KEYWORDS) and not syntax.has_json_objects:
            return f'"{{" {self._members(schema)} "}}"'
        is_list = schemas.is_simple(schema, "array", "items", "minItems", "maxItems")
        items = schema.get("items", True)
        if is_list and (items is True or isinstance(items, dict)) and schema.get("maxItems") != 0:
            item = self._value(items)
            more = _repetition(schema, "minItems", "maxItems", num_taken=1)
            body = item if more == "{0,0}" else f"{item} ({literal(syntax.separator)} {item}){more}"
            return f'"[" ({body}){"" if schema.get("minItems") else "?"} "]"'
        return self._json(schema)

    def _string(self, schema: Schema) -> str:
        """Return the expression for a string that only its length may constrain."""
        syntax = self._syntax
        length = _repetition(schema, "minLength", "maxLength")
        if isinstance(syntax, TaggedArguments):
            opening, closing, ends = syntax.string_opening, syntax.after_value, syntax.value_ends
        elif syntax.has_escapes:
            quote = literal(syntax.quote)
            quoted = self._terminal(f"{quote} /({ESCAPED_CHARACTER}){length}/ {quote}")
            return f"{quoted} | {self._json(schema)}"  # Python takes either kind of quote
        else:
            opening, closing, ends = syntax.quote, syntax.quote, (syntax.quote,)
        text = f"/(?s:.{length})/"
        if schema.get("maxLength", 0) <= MAX_EXACT_LENGTH:
            text = f"{text_without(ends, text)} {literal(closing)}"
            return self._terminal(f"{literal(opening)} {text}")
        # A lazy rule stops at the first `closing`, so only one that comes too early is excluded.
        text = f"{text} {literal(closing)}"
        if minimum := schema.get("minLength"):
            text = f"({text}) & ~(/(?s:.{{0,{minimum - 1}}})/ {one_of(ends)} {ANY_TEXT})"
        terminal = self._terminal(f"{literal(opening)} ({text})")
        return self._rule(terminal, attributes="[lazy]")

    def _json(self, schema: Schema) -> str:
        """Return a reference to the subgrammar of a value in JSON, adding it if it is new."""
        text = json.dumps(schema)
        if '"$ref": "#' in text:
            text = json.dumps({**schema, "$defs": self._definitions(text)})
            self._num_characters += len(text)
            check_length(self._num_characters)
        if text not in self._names:
            name = self._names[text] = f"json{len(self._names)}"
            self._subgrammars.append(
                {"name": name, "json_schema": with_json_style(json.loads(text))}
            )
        return f"@{self._names[text]}"

    def _definitions(self, text: str) -> Schema:
        """Return the definitions that a schema's JSON refers to, directly or through others."""
        found: Schema = {}
        definitions, texts = self._root.get("$defs", {}), [text]
        while texts:
            for name in REFERENCE.findall(texts.pop()):
                if name in definitions and name not in found:
                    found[name] = definitions[name]
                    texts.append(json.dumps(found[name]))
        return found

    def _either(self, expressions: list[str]) -> str:
        """Return the expression that matches any of these, of which there must be one."""
        if not expressions:
            raise RequestError("no value fits a part of the schema")
        return f"({' | '.join(expressions)})"

    def _rule(self, expression: str, prefix: str = "rule", attributes: str = "") -> str:
        """Return the name of the rule for an expression, adding the rule if it is new."""
        if expression not in self._names:
            name = self._names[expression] = f"{prefix}{len(self._names)}"
            self.rules.append(f"{name}{attributes}: {expression}")
        return self._names[expression]

    def _terminal(self, expression: str) -> str:
        """Return the name of the terminal for an expression, adding the terminal if it is new."""
        return self._rule(expression, "TEXT")


def _repetition(schema: Schema, minimum_key: str, maximum_key: str, num_taken: int = 0) -> str:
    """Return the quantifier for a schema's bounds on a count, less `num_taken` that precede it."""
    minimum, maximum = schema.get(minimum_key, 0), schema.get(maximum_key)
    bounds = [0, minimum] if maximum is None else [0, minimum, maximum]
    if any(type(bound) is not int for bound in bounds) or bounds != sorted(bounds):
        raise RequestError(f"{minimum_key} and {maximum_key} must be counts, in that order")
    return f"{{{max(minimum - num_taken, 0)},{'' if maximum is None else maximum - num_taken}}}"
