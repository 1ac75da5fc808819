"""Separates a model's tool calls from its text, as they arrive."""

import json
import re
import secrets
import string
from dataclasses import dataclass
from typing import Any

from treadle.text.argument_syntax import LiteralArguments, TaggedArguments
from treadle.text.arguments import copy_literal_arguments, copy_tagged_arguments
from treadle.text.markup import CALL_ID, OutputSpec, ToolCallFormat
from treadle.text.quoting import Write, copy_json_value
from treadle.text.scanner import ParseCoroutine, Scanner

CALL_ID_LENGTH = 9  # Mistral's template takes no other
CALL_ID_ALPHABET = string.ascii_letters + string.digits
ARGUMENTS_KEYS = ("arguments", "parameters")
FUNCTION_NAME = re.compile(r"[\w.:/-]+")


@dataclass(slots=True)
class ToolCall:
    """Holds a tool call, or a later piece of a streamed call's arguments, with no id or name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class ToolCallParser:
    """Splits one streamed answer into plain text and tool calls.

    A call streams from the moment that its name is known. What looks like the start of a call, but
    turns out to be none, stays text.
    """

    def __init__(self, output_spec: OutputSpec) -> None:
        self._output_spec = output_spec
        self._scanner = Scanner()
        self._text: list[str] = []
        self._pieces: list[ToolCall] = []
        self._arguments: list[str] = []  # of the latest call, and not yet in `_pieces`
        self._ids: set[str] = set()
        self._num_calls = 0
        self._text_end: int | None = 0  # where the text that was passed on ends; None within markup
        call_format = output_spec.markup.tool_call_format
        self._coroutine = self._parse(call_format) if call_format else None

    def add(
        self, text: str, *, is_last: bool = False, is_cut: bool = False
    ) -> tuple[str, list[ToolCall]]:
        """Take more of the answer, and return the new plain text and the new pieces of calls.

        Text that may be the start of a call is held back, unless `is_last` is set. If a limit
        ended the answer, `is_cut` is set too, and unfinished markup is dropped.
        """
        if not self._coroutine:
            return text, []
        self._scanner.add(text, is_last and not is_cut)
        next(self._coroutine, None)
        if is_cut and not self._holds_markup():
            self._scanner.add("", True)
            next(self._coroutine, None)
        self._flush_arguments()
        text = "".join(self._text)
        pieces, self._pieces = self._pieces, []
        self._text.clear()
        if self._output_spec.single_call:
            pieces = [piece for piece in pieces if piece.index == 0]
        return text, pieces

    def _holds_markup(self) -> bool:
        """Return whether the text that is being held back is, as far as it goes, part of a call."""
        call_format = self._output_spec.markup.tool_call_format
        assert call_format
        if self._text_end is None:
            return True
        if not (held := "".join(self._scanner.text_from(self._text_end).split())):
            return False
        if any(opener.startswith(held) for opener in call_format.openers):
            return True
        # What is left has no marker, so it may as well be an answer in JSON.
        held = held.removeprefix("[")
        tools = self._output_spec.tools
        prefixes = ("".join(call_format.call_prefix(tool.name).split()) for tool in tools)
        return any(prefix.startswith(held) for prefix in prefixes) or any(
            f'"name":"{tool.name}"' in held for tool in tools
        )

    def _parse(self, call_format: ToolCallFormat) -> ParseCoroutine[None]:
        """Parse the whole answer, as plain text with lists of calls anywhere in it."""
        scanner = self._scanner
        if call_format.marker_is_optional:
            yield from self._parse_calls(call_format, after_marker=False)
        self._text_end = scanner.position
        while (yield from scanner.copy_until(call_format.openers, self._write_text)):
            start, self._text_end = scanner.position, None
            yield from scanner.consume_after_space(*call_format.openers)
            is_call = yield from self._parse_calls(call_format, after_marker=True)
            self._write_text("" if is_call else scanner.text_since(start))

    def _write_text(self, text: str) -> None:
        """Pass on the plain text that ends at the cursor."""
        self._text.append(text)
        self._text_end = self._scanner.position

    def _parse_calls(self, call_format: ToolCallFormat, after_marker: bool) -> ParseCoroutine[bool]:
        """Parse the calls that come next, and return whether there were any.

        The cursor stays before whatever is not a call.
        """
        scanner = self._scanner
        first_index = self._num_calls
        parse_call = (
            self._parse_delimited_call if call_format.name_delimiters else self._parse_json_call
        )
        while True:
            start = scanner.position
            punctuation = "[" if self._num_calls == first_index else ","
            yield from scanner.consume_after_space(punctuation, ";")
            yield from scanner.skip()
            if not (yield from parse_call(call_format, after_marker)):
                scanner.position = start
                break
        if self._num_calls == first_index:
            return False
        yield from scanner.consume_after_space("]")
        yield from scanner.consume_after_space(*call_format.closers)
        yield from scanner.skip()
        return True

    def _parse_delimited_call(
        self, call_format: ToolCallFormat, after_marker: bool
    ) -> ParseCoroutine[bool]:
        """Parse a call whose name precedes its arguments. Return False if none comes next."""
        assert call_format.name_delimiters
        scanner = self._scanner
        before_name, after_name = call_format.name_delimiters
        after_name = after_name.strip()
        tools = {tool.name: tool for tool in self._output_spec.tools}
        if not (yield from scanner.consume(before_name)):
            return False
        if not (after_marker or (yield from scanner.starts_with(*tools))):
            return False
        name_ends = [*filter(None, [after_name]), "\n", *call_format.markers]
        name = (yield from scanner.read_until(name_ends)).strip()
        id = (
            (yield from scanner.read_until(name_ends))
            if (yield from scanner.consume(CALL_ID))
            else ""
        )
        is_delimited = yield from scanner.consume_after_space(after_name)
        if not name:
            return False
        if syntax := call_format.argument_syntax:
            if not after_name:  # so only the markup that follows shows that this is a name
                is_delimited = yield from scanner.starts_with(*call_format.markers[1:])
            is_name = name in tools or (after_marker and FUNCTION_NAME.fullmatch(name))
            if not (is_delimited and is_name):
                return False
        else:
            yield from scanner.skip()
            if (yield from scanner.peek()) not in ("{", "`"):
                return False
        self._start_call(name, "", id)
        write = self._arguments.append
        if isinstance(syntax, TaggedArguments):
            parameters = tools[name].parameters if name in tools else None
            yield from copy_tagged_arguments(scanner, syntax, parameters or {}, write)
        elif isinstance(syntax, LiteralArguments):
            yield from copy_literal_arguments(scanner, syntax, call_format.markers, write)
        elif (yield from scanner.starts_with("{")):
            yield from copy_json_value(scanner, call_format.tags, write)
        else:
            write("{}")
        for word in call_format.call_suffix.replace("<", " <").split():
            yield from scanner.consume_after_space(word)
        return True

    def _parse_json_call(
        self, call_format: ToolCallFormat, after_marker: bool
    ) -> ParseCoroutine[bool]:
        """Parse a call that is one JSON object with a name and arguments. Return False if none."""
        scanner = self._scanner
        start = scanner.position
        first_index = self._num_calls
        if not (yield from scanner.consume("{")):
            return False
        write: Write
        while (character := (yield from scanner.peek())) not in ("", "}", "<"):
            partial_call = {}
            if character == "{" and self._num_calls == first_index:
                # A dummy value closes the object, so that its keys so far can be parsed.
                partial_call = _load_json_object(scanner.text_since(start) + "0}")
            at_arguments = partial_call and list(partial_call)[-1] in ARGUMENTS_KEYS
            if at_arguments and (name := self._function_name(partial_call, after_marker)):
                self._start_call(name, "")
                write = self._arguments.append
            else:
                write = _discard
            if not (yield from copy_json_value(scanner, call_format.tags, write)):
                break
        yield from scanner.consume("}")
        if self._num_calls == first_index:  # the name came last, or the arguments are no object
            call = _load_json_object(scanner.text_since(start))
            if not (name := self._function_name(call, after_marker)):
                return False
            arguments: Any = next((call[key] for key in ARGUMENTS_KEYS if call.get(key)), {})
            is_json = isinstance(arguments, str) and _is_valid_unicode(arguments)
            self._start_call(name, arguments if is_json else json.dumps(arguments))
        return True

    def _function_name(self, call: dict[str, Any], after_marker: bool) -> str | None:
        """Return the function that a JSON object calls, or None if the object is no call.

        Without a marker before it, only a known tool's name tells a call from an answer in JSON.
        """
        name = call.get("name")
        if not (isinstance(name, str) and _is_valid_unicode(name)):
            return None
        is_known = any(tool.name == name for tool in self._output_spec.tools)
        return name if after_marker or is_known else None

    def _start_call(self, name: str, arguments: str, id: str = "") -> None:
        """Emit the first piece of a new call. Its id is random, unless the model's own will do."""
        self._flush_arguments()
        if len(id) != CALL_ID_LENGTH or id.strip(CALL_ID_ALPHABET) or id in self._ids:
            id = "".join(secrets.choice(CALL_ID_ALPHABET) for _ in range(CALL_ID_LENGTH))
        self._ids.add(id)
        self._pieces.append(ToolCall(self._num_calls, arguments, id, name))
        self._num_calls += 1
        self._text_end = None

    def _flush_arguments(self) -> None:
        """Emit what has been read of the latest call's arguments."""
        if text := "".join(self._arguments):
            if not self._pieces:
                self._pieces.append(ToolCall(self._num_calls - 1))
            self._pieces[-1].arguments += text
        self._arguments.clear()


def _discard(text: str) -> None:
    """Do nothing with a text."""


def _load_json_object(text: str) -> dict[str, Any]:
    """Parse the text of a JSON object, or return an empty dict if it is invalid."""
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _is_valid_unicode(text: str) -> bool:
    """Return whether the text has no lone surrogate, which JSON's escapes can produce."""
    return not any("\ud800" <= character <= "\udfff" for character in text)
