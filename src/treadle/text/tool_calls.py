"""Separates a model's tool calls from its text, as they arrive."""

import json
import secrets
import string
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from treadle.text.markup import CallMarkup, OutputSpec
from treadle.text.scanner import Reading, Scanner

ID_LENGTH = 9  # Mistral's template takes no other
ARGUMENTS_KEYS = ("arguments", "parameters")


@dataclass(slots=True)
class ToolCall:
    """A call, or a later piece of its arguments, which has no id or name."""

    index: int
    arguments: str = ""
    id: str | None = None
    name: str | None = None


class ToolCallParser:
    """A call streams from the moment that its name is known. What looks like the start of a call,
    but turns out to be none, stays text."""

    def __init__(self, turn: OutputSpec) -> None:
        self._turn = turn
        self._scanner = Scanner()
        self._text: list[str] = []
        self._pieces: list[ToolCall] = []
        self._count = 0
        self._steps = self._read(turn.markup.calls) if turn.markup.calls else None

    def add(self, text: str, *, last: bool = False) -> tuple[str, list[ToolCall]]:
        """Returns the text and the pieces of calls that are now certain."""
        if not self._steps:
            return text, []
        self._scanner.add(text, last)
        next(self._steps, None)
        text, pieces, self._pieces = "".join(self._text), self._pieces, []
        self._text.clear()
        return text, [own for own in pieces if own.index == 0 or not self._turn.single_call]

    def _read(self, markup: CallMarkup) -> Reading[None]:
        scanner, openers = self._scanner, (markup.markers[0], *markup.other_tags[:1])
        if markup.bare:
            yield from self._read_run(markup, marked=False)
        while (yield from scanner.copy_until(openers, self._text.append)):
            start = scanner.position
            yield from scanner.take_spaced(*openers)
            if not (yield from self._read_run(markup, marked=True)):
                self._text.append(scanner.since(start))

    def _read_run(self, markup: CallMarkup, marked: bool) -> Reading[bool]:
        """Reads the calls that come next, and stays before whatever is not one."""
        scanner, before = self._scanner, self._count
        read = self._read_named if markup.name_between else self._read_object
        while True:
            start = scanner.position
            yield from scanner.take_spaced("[" if self._count == before else ",", ";")
            yield from scanner.skip()
            if not (yield from read(markup, marked)):
                scanner.position = start
                break
        if self._count == before:
            return False
        yield from scanner.take_spaced("]")
        yield from scanner.take_spaced(*markup.markers[1:2], *markup.other_tags[1:])
        yield from scanner.skip()
        return True

    def _read_named(self, markup: CallMarkup, marked: bool) -> Reading[bool]:
        assert markup.name_between
        scanner, (before, after) = self._scanner, markup.name_between
        if not (yield from scanner.take(before)):
            return False
        start = scanner.position
        while (yield from scanner.peek()) not in ("", "\n"):
            scanner.position += 1
        name = scanner.since(start).strip()
        yield from scanner.take_spaced(after.strip())
        yield from scanner.skip()
        if not name or (yield from scanner.peek()) not in ("{", "`"):
            return False
        if (yield from scanner.sees("{")):
            self._begin(name, "")
            yield from self._read_value(self._add_arguments)
        else:
            self._begin(name, "{}")
        for word in markup.tail.replace("<", " <").split():
            yield from scanner.take_spaced(word)
        return True

    def _read_object(self, markup: CallMarkup, marked: bool) -> Reading[bool]:
        scanner, start, before = self._scanner, self._scanner.position, self._count
        if not (yield from scanner.take("{")):
            return False
        while (character := (yield from scanner.peek())) not in ("", "}", "<"):
            head = {}
            if character == "{" and self._count == before:
                head = _parse(scanner.since(start) + "0}")
            if head and list(head)[-1] in ARGUMENTS_KEYS and (name := self._name(head, marked)):
                self._begin(name, "")
                yield from self._read_value(self._add_arguments)
            else:
                yield from self._read_value(lambda _: None)
        yield from scanner.take("}")
        if self._count == before:  # the name came last, or the arguments are no object
            whole = _parse(scanner.since(start))
            if not (name := self._name(whole, marked)):
                return False
            given: Any = next((whole[key] for key in ARGUMENTS_KEYS if whole.get(key)), {})
            is_json = isinstance(given, str) and _encodable(given)
            self._begin(name, given if is_json else json.dumps(given))
        return True

    def _read_value(self, write: Callable[[str], None]) -> Reading[None]:
        """A whole JSON string, object or list; or else one character. A tag cuts it short."""
        depth, quoted, escaped = 0, False, False
        while (character := (yield from self._scanner.peek())) and (quoted or character != "<"):
            self._scanner.position += 1
            write(character)
            if escaped:
                escaped = False
            elif quoted:
                escaped, quoted = character == "\\", character != '"'
            else:
                quoted = character == '"'
                depth += (character in "{[") - (character in "]}")
            if depth <= 0 and not quoted:
                return

    def _name(self, call: dict[str, Any], marked: bool) -> str | None:
        """Without a marker, only a tool's own name tells a call from an answer in JSON."""
        name = call.get("name")
        if not (isinstance(name, str) and _encodable(name)):
            return None
        return name if marked or any(tool.name == name for tool in self._turn.tools) else None

    def _begin(self, name: str, arguments: str) -> None:
        id = "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(ID_LENGTH))
        self._pieces.append(ToolCall(self._count, arguments, id, name))
        self._count += 1

    def _add_arguments(self, text: str) -> None:
        if not self._pieces:
            self._pieces.append(ToolCall(self._count - 1))
        self._pieces[-1].arguments += text


def _parse(text: str) -> dict[str, Any]:
    try:
        return dict(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _encodable(text: str) -> bool:
    """JSON's escapes can spell half of a surrogate pair."""
    return not any("\ud800" <= character <= "\udfff" for character in text)
