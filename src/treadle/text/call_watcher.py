"""Finds the place in an answer where a call names a strict tool, before its arguments begin."""

import msgspec

from treadle.text.argument_syntax import LiteralArguments, TaggedArguments
from treadle.text.markup import CHANNEL, END, HARMONY, MESSAGE, RESPONSE, START, OutputSpec
from treadle.text.scanner import WHITESPACE, ParseCoroutine, Scanner

HARMONY_NAME_ENDS = (*WHITESPACE, *"<{?,", "json", "commentary", "analysis")
ARGUMENTS_KEY_STARTS = ('"a', '"p', ' "a', ' "p')


class CallOpenings(msgspec.Struct, frozen=True):
    """Says how a call may start, in plain data that can go to a replica.

    Each text has one character for each byte, because a token may end within a character.
    """

    markers: list[str]  # each opens a list of calls
    answer_openings: list[str]  # after which a call needs no marker. "" is the start of the output
    before_name: str | None  # None if the name is in the call's JSON
    header_ends: list[str]  # if `before_name` may be anywhere in a header, as in harmony
    names: list[str]  # of all the tools
    strict_names: list[str]  # each followed by the start of its delimiter
    marked_names: list[str]  # the same, with whatever else ends a name that follows a marker
    quotes: list[str]  # of strings. There are none if the end of a call is not a bracket

    @classmethod
    def of(cls, output_spec: OutputSpec) -> "CallOpenings":
        """Describe the openings that the parsers take as calls to these tools."""
        markup, call_format = output_spec.markup, output_spec.markup.tool_call_format
        assert call_format
        markers = [call_format.markers[0], *call_format.alternative_tags[:1]]
        answer_openings = []
        if call_format.marker_is_optional:
            answer_openings += [] if output_spec.thinking else [""]
            answer_openings += [markup.reasoning_format.closing] * markup.has_reasoning
            answer_openings += [RESPONSE] * markup.has_response_tags
        before_name, header_ends = None, []
        ends = marked_ends = {'"'}
        if call_format is HARMONY:
            markers, answer_openings = [START, CHANNEL], [""] * (output_spec.thinking is None)
            before_name, header_ends = "to=", [MESSAGE, END]
            ends = marked_ends = set(HARMONY_NAME_ENDS)
        elif call_format.name_delimiters:
            before_name, after_name = call_format.name_delimiters
            first_of_markers = {marker[0] for marker in call_format.markers}
            ends = set(after_name.strip()[:1]) or first_of_markers
            marked_ends = {*ends, *WHITESPACE, *first_of_markers}
            ends |= {f" {end}" for end in ends if call_format.marker_is_optional}
        names = {tool.name for tool in output_spec.tools}
        strict = [tool.name for tool in output_spec.tools if tool.strict]
        syntax = call_format.argument_syntax
        quotes = [syntax.quote, '"'] if isinstance(syntax, LiteralArguments) else ['"']
        is_bracketed = not (isinstance(syntax, TaggedArguments) or header_ends)

        def ended(ends: set[str]) -> list[str]:
            texts = (name + end for name in strict for end in sorted(ends))
            return [_bytewise(text) for text in texts if text not in names]

        return cls(
            markers=list(map(_bytewise, markers)),
            answer_openings=list(map(_bytewise, answer_openings)),
            before_name=before_name and _bytewise(before_name),
            header_ends=header_ends,
            names=sorted(map(_bytewise, names)),
            strict_names=ended(ends),
            marked_names=ended(marked_ends),
            quotes=list(map(_bytewise, quotes)) if is_bracketed else [],
        )


def _bytewise(text: str) -> str:
    return text.encode().decode("latin-1")


class CallWatcher:
    """Reads one answer as its tokens arrive."""

    def __init__(self, openings: CallOpenings) -> None:
        self._openings = openings
        self._scanner = Scanner()
        self._answer = bytearray()
        self._awaited: list[str] | tuple[str, ...] = ()  # the texts that it looks for at the cursor
        self._call_start = b""
        self._coroutine = self._watch()

    def add(self, raw: bytes) -> bytes:
        """Take a token. If that begins a strict call, return the answer from the tool's name on."""
        self._call_start = b""
        self._answer += raw
        self._scanner.add(raw.decode("latin-1"), is_last=False)
        next(self._coroutine)
        return self._call_start

    def awaited(self) -> tuple[bytes, list[bytes], bool]:
        """Return a text under way, the endings that would decide it, and whether it is a name.

        If not, it is the key of arguments that would precede their tool's name.
        """
        if not self._answer:
            next(self._coroutine)
        if not self._awaited:
            return b"", [], False
        written = bytes(self._answer[self._scanner.position :])
        start = written.decode("latin-1")
        endings = {text[len(start) :] for text in self._awaited if text.startswith(start)}
        is_name = self._awaited is not ARGUMENTS_KEY_STARTS
        return written, [ending.encode("latin-1") for ending in endings], is_name

    def _watch(self) -> ParseCoroutine[None]:
        """Look for a call after each marker, and after each call of a list."""
        scanner, openings = self._scanner, self._openings
        answer_openings = list(filter(None, openings.answer_openings))
        # A tag of its own shows the next call of a list, whatever stands between them.
        call_tags = [tag for tag in [openings.before_name] if tag and tag.startswith("<")]
        is_in_call = "" in openings.answer_openings and (yield from self._is_call(False))
        has_called, depth, quote = is_in_call, 0, ""
        while True:
            if (yield from scanner.consume(*openings.markers)):
                begins = yield from self._is_call(is_marked=True)
            elif not has_called and (yield from scanner.consume(*answer_openings)):
                begins = yield from self._is_call(is_marked=False)
            elif has_called and (yield from scanner.starts_with(*call_tags)):
                begins = yield from self._is_call(is_marked=True)
                scanner.position += 1
            elif is_in_call and openings.quotes:
                depth, quote, has_ended = yield from self._step(depth, quote)
                is_in_call = not has_ended or (yield from self._is_call(False, True))
                continue
            else:
                yield from scanner.peek()
                scanner.position += 1
                continue
            if begins:
                has_called, is_in_call, depth, quote = True, True, 0, ""

    def _step(self, depth: int, quote: str) -> ParseCoroutine[tuple[int, str, bool]]:
        """Move on in a call. Return its depth of brackets, its open quote, and whether it ended."""
        scanner = self._scanner
        for candidate in [quote] if quote else self._openings.quotes:
            if (yield from scanner.consume(candidate)):
                return depth, "" if quote else candidate, False
        character = yield from scanner.peek()
        scanner.position += 1
        if quote:
            if character == "\\" and len(quote) == 1:
                yield from scanner.consume(quote, "\\")
            return depth, quote, False
        depth += (character in "{(") - (character in "})")
        return depth, quote, character in "})" and depth <= 0

    def _is_call(self, is_marked: bool, is_listed: bool = False) -> ParseCoroutine[bool]:
        """Return whether a call comes next, and note it if it is strict. The cursor stays."""
        scanner, openings = self._scanner, self._openings
        start = scanner.position
        is_punctuated = yield from scanner.consume_after_space("," if is_listed else "[", ";")
        yield from scanner.skip()
        if openings.before_name is None:
            is_object = yield from scanner.consume("{")
            is_call = is_object and (is_marked or is_listed)
            has_name = is_object and (yield from self._find_name_key(is_call))
            is_call = is_call and not (yield from scanner.starts_with("\\"))  # quoted in a string
        else:
            if openings.header_ends and is_marked:
                ends = [openings.before_name, *openings.header_ends, *openings.markers]
                yield from scanner.read_until(ends)
            has_name = yield from scanner.consume(openings.before_name)
            is_next = is_listed and (is_punctuated or bool(openings.before_name))
            is_call = has_name and (is_marked or is_next)
            if has_name and openings.header_ends:
                yield from scanner.skip()
                yield from scanner.consume("functions.")
        if has_name:
            self._awaited = openings.marked_names if is_marked else openings.strict_names
            yield from scanner.skip()
            if (yield from scanner.starts_with(*self._awaited)):
                self._call_start = bytes(self._answer[scanner.position :])
            self._awaited = ()
            is_call = is_call or (yield from scanner.starts_with(*openings.names))
        scanner.position = start
        return is_call

    def _find_name_key(self, is_call: bool) -> ParseCoroutine[bool]:
        """Move to the start of the `name` in a JSON object, past any keys with simple values."""
        scanner = self._scanner
        while True:
            self._awaited = ARGUMENTS_KEY_STARTS if is_call else ()
            yield from scanner.skip()
            yield from scanner.starts_with(*self._awaited)
            self._awaited = ()
            if not (yield from scanner.starts_with('"')):
                return False
            if (yield from scanner.consume('"name"')):
                yield from scanner.consume_after_space(":")
                return (yield from scanner.consume_after_space('"'))
            yield from scanner.read_until([*",{}", *self._openings.markers])
            if not (yield from scanner.consume(",")):
                return False
