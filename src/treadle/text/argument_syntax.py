"""Describes the ways, other than as a JSON object, in which models write a call's arguments."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

BARE_KEY = r"[A-Za-z0-9_$.\-]+"
GEMMA_QUOTE = '<|"|>'
DSML = "\uff5cDSML\uff5c"  # the token that DeepSeek-V3.2 puts in each of its tags


@dataclass(frozen=True)
class TaggedArguments:
    """Describes arguments that stand between tags: a string as it is, and other values as JSON.

    Without openings that name a value's kind, only the schema tells the string 12 from the number.
    """

    before_key: str
    after_key: str
    before_value: str
    after_value: str
    other_value_ends: tuple[str, ...] = ()  # for a model that leaves out `after_value`
    separator: str = ""
    sorts_keys: bool = False
    string_opening: str = ""
    json_opening: str = ""

    @property
    def value_ends(self) -> tuple[str, ...]:
        """Return the texts that end a value, which no value can therefore contain."""
        return (self.after_value.rstrip(), self.after_value.strip(), *self.other_value_ends)

    def format_key(self, key: str) -> str:
        """Return the text of an argument, up to where its value starts."""
        return self.before_key + key + self.after_key + self.before_value

    def format_value(self, value: Any) -> str:
        """Return the rest of an argument's text."""
        if isinstance(value, str):
            return self.string_opening + value + self.after_value
        return self.json_opening + json.dumps(value, ensure_ascii=False) + self.after_value


@dataclass(frozen=True)
class LiteralArguments:
    """Describes arguments as bare keys, with values whose spelling shows their type."""

    after_key: str
    separator: str
    quote: str
    constants: tuple[str, str, str] = ("true", "false", "null")
    has_escapes: bool = False
    has_json_objects: bool = False  # or else an object is written as the arguments are
    sorts_keys: bool = False

    def format_key(self, key: str) -> str:
        """Return the text of an argument, up to where its value starts."""
        return (key if re.fullmatch(BARE_KEY, key) else self.format_value(key)) + self.after_key

    def format_value(self, value: Any) -> str:
        """Return the rest of an argument's text."""
        if isinstance(value, str):
            if self.has_escapes:
                value = value.replace("\\", "\\\\").replace(self.quote, "\\" + self.quote)
            return f"{self.quote}{value}{self.quote}"
        if isinstance(value, list):
            return f"[{self.separator.join(map(self.format_value, value))}]"
        if isinstance(value, dict) and not self.has_json_objects:
            return f"{{{format_arguments(self, value)}}}"
        if value is None or isinstance(value, bool):
            return self.constants[[True, False, None].index(value)]
        return json.dumps(value, ensure_ascii=False)


ArgumentSyntax = TaggedArguments | LiteralArguments


def format_arguments(syntax: ArgumentSyntax, arguments: Mapping[str, Any]) -> str:
    """Return a call's arguments as the model would write them."""
    keys = sorted(arguments, key=str.lower) if syntax.sorts_keys else arguments
    return syntax.separator.join(
        syntax.format_key(key) + syntax.format_value(arguments[key]) for key in keys
    )


PARAMETER_TAGS = TaggedArguments(
    "<parameter=", ">", "\n", "\n</parameter>\n", ("\n<parameter=", "\n</function>\n</tool_call>")
)
ARG_TAGS = TaggedArguments("<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>")
ARG_TAG_LINES = TaggedArguments("<arg_key>", "</arg_key>", "\n<arg_value>", "</arg_value>\n")
DSML_TAGS = TaggedArguments(
    before_key=f'<{DSML}parameter name="',
    after_key='" string="',
    before_value="",
    after_value=f"</{DSML}parameter>\n",
    string_opening='true">',
    json_opening='false">',
)
GEMMA_LITERALS = LiteralArguments(":", ",", GEMMA_QUOTE, sorts_keys=True)
PYTHON_LITERALS = LiteralArguments(
    "=", ", ", "'", ("True", "False", "None"), has_escapes=True, has_json_objects=True
)
