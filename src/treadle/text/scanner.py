"""Lets a parser read text that arrives in pieces as if all of it were there."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
# A generator that yields whenever it needs more text, and returns a T. Call it with `yield from`.
ParseCoroutine = Generator[None, None, T]

WHITESPACE = " \t\r\n"


class Scanner:
    """A cursor in a growing text, whose methods suspend until there is enough text to decide.

    So a parser that is written with them gives the same result however the text is split.
    """

    def __init__(self) -> None:
        self._characters: list[str] = []  # unlike a string, a list grows without being copied
        self.position = 0
        self.ended = False

    def add(self, text: str, is_last: bool) -> None:
        """Append text to read. `is_last` says that no more will come."""
        self._characters += text
        self.ended = is_last

    def text_since(self, start: int) -> str:
        """Return the text from position `start` up to the cursor."""
        return "".join(self._characters[start : self.position])

    def text_from(self, start: int) -> str:
        """Return all the text that has arrived from position `start` on."""
        return "".join(self._characters[start:])

    def peek(self) -> ParseCoroutine[str]:
        """Return the next character without consuming it, or an empty string at the end."""
        while self.position == len(self._characters) and not self.ended:
            yield
        return self._characters[self.position] if self.position < len(self._characters) else ""

    def skip(self, characters: str = WHITESPACE) -> ParseCoroutine[None]:
        """Move the cursor past any run of these characters, which by default are whitespace."""
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def peek_after_space(self) -> ParseCoroutine[str]:
        """Return the next character that is not whitespace, as `peek` does, and consume nothing."""
        start = self.position
        yield from self.skip()
        character = yield from self.peek()
        self.position = start
        return character

    def has_more_text(self) -> ParseCoroutine[bool]:
        """Return whether anything but whitespace is still to come, without consuming it."""
        return bool((yield from self.peek_after_space()))

    def starts_with(self, *words: str) -> ParseCoroutine[bool]:
        """Return whether any of the words comes next, without consuming it."""
        for word in words:
            for index, character in enumerate(word, self.position):
                while index == len(self._characters) and not self.ended:
                    yield
                if index == len(self._characters) or self._characters[index] != character:
                    break
            else:
                return True
        return False

    def consume(self, *words: str) -> ParseCoroutine[bool]:
        """Move the cursor past the first of the words that comes next. Return whether one did."""
        for word in words:
            if (yield from self.starts_with(word)):
                self.position += len(word)
                return True
        return False

    def consume_after_space(self, *words: str) -> ParseCoroutine[bool]:
        """Consume whitespace and then one of the words, and return True; or consume nothing."""
        start = self.position
        yield from self.skip()
        if not (found := (yield from self.consume(*words))):
            self.position = start
        return found

    def copy_until(
        self, markers: Sequence[str], write: Callable[[str], None]
    ) -> ParseCoroutine[bool]:
        """Pass text to `write` up to a marker or the end, and return whether a marker was found.

        The cursor stays before the marker and any newlines that lead up to it.
        """
        while True:
            start = self.position
            yield from self.skip("\n" if markers else "")
            if (yield from self.starts_with(*markers)):
                self.position = start
                return True
            if not (yield from self.peek()):
                write(self.text_since(start))
                return False
            self.position += 1
            write(self.text_since(start))

    def copy_verbatim(
        self, markers: Sequence[str], write: Callable[[str], None]
    ) -> ParseCoroutine[bool]:
        """Work as `copy_until` does, but pass on the newlines before the marker too."""
        while not (yield from self.starts_with(*markers)):
            if not (character := (yield from self.peek())):
                return False
            self.position += 1
            write(character)
        return True

    def read_until(self, markers: Sequence[str]) -> ParseCoroutine[str]:
        """Consume and return the text up to a marker or the end."""
        start = self.position
        yield from self.copy_verbatim(markers, lambda _: None)
        return self.text_since(start)
