"""Finds where a JSON value or a quoted string ends, even if the model misplaced a quote."""

from collections.abc import Callable, Sequence

from treadle.text.scanner import WHITESPACE, ParseCoroutine, Scanner

Write = Callable[[str], None]

AFTER_STRING = tuple(":=,)]}")
CALL_PUNCTUATION = WHITESPACE + ")]},;`"  # what may stand between arguments and the next marker
NEXT_JSON_CALL = '{"name"'  # valid JSON never has this where a string is open


def copy_json_value(scanner: Scanner, markers: Sequence[str], write: Write) -> ParseCoroutine[bool]:
    """Pass the next JSON string, object or list to `write`, or else just one character.

    Return False if markup or the end of the text cuts it short. A quote that stands where JSON
    has none is passed on, but neither opens nor closes a string.
    """
    depth, previous = 0, ","
    while (character := (yield from scanner.peek())) not in ("", "<"):
        if depth and (yield from scanner.starts_with(*markers)):
            break
        scanner.position += 1
        write(character)
        is_string = character == '"' and previous in "{[,:"
        if is_string and not (yield from _copy_json_string(scanner, markers, write)):
            break
        depth += (character in "{[") - (character in "]}")
        if depth <= 0:
            return True
        previous = previous if character in WHITESPACE else character
    return False


def _copy_json_string(
    scanner: Scanner, markers: Sequence[str], write: Write
) -> ParseCoroutine[bool]:
    """Pass on the rest of a JSON string with its closing quote, and return whether it had one."""
    string = OpenString(scanner, '"', True, (*markers, NEXT_JSON_CALL))
    while (yield from string.copy(write)):
        start = scanner.position
        scanner.position += 1
        if is_escape := scanner.text_since(start) == "\\":
            scanner.position += len((yield from scanner.peek()))
        write(scanner.text_since(start))
        if not is_escape and (yield from scanner.peek_after_space()) in ("", *AFTER_STRING):
            return True
    return False


class OpenString:
    """Reads inside a quoted string, which ends at markup if the model lost its closing quote."""

    def __init__(
        self, scanner: Scanner, quote: str, has_escapes: bool, markers: Sequence[str]
    ) -> None:
        self._scanner = scanner
        self._quote = quote
        self._stops = [quote, "\\"] if has_escapes else [quote]
        self._markers = markers
        self._marker_starts = {"}", ")", *(marker[0] for marker in markers)}
        self._text_end = 0  # up to this position, there is no markup

    def copy(self, write: Write) -> ParseCoroutine[bool]:
        """Pass text to `write` up to a quote or an escape, and return whether one comes next."""
        scanner = self._scanner
        while not (yield from scanner.starts_with(*self._stops)):
            if not (character := (yield from scanner.peek())):
                return False
            is_doubtful = character in self._marker_starts and scanner.position >= self._text_end
            if is_doubtful and (yield from self._skip_to_markup()):
                return False
            scanner.position += 1
            write(character)
        return True

    def _skip_to_markup(self) -> ParseCoroutine[bool]:
        """Move to the marker that comes next, unless the string closes well after it."""
        scanner = self._scanner
        start = scanner.position
        yield from scanner.skip(CALL_PUNCTUATION)
        marker_start = scanner.position
        if (yield from scanner.starts_with(*self._markers)) and not (yield from self._closes()):
            scanner.position = marker_start
            return True
        self._text_end, scanner.position = scanner.position, start
        return False

    def _closes(self) -> ParseCoroutine[bool]:
        """Move past the next unescaped quote, and return whether punctuation follows it."""
        scanner = self._scanner
        while (yield from scanner.copy_verbatim(self._stops, lambda _: None)):
            if (yield from scanner.consume(self._quote)):
                return (yield from scanner.peek_after_space()) in AFTER_STRING
            scanner.position += 1
            scanner.position += len((yield from scanner.peek()))
        return False
