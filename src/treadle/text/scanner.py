"""Lets a parser read text that arrives in pieces as if all of it were there."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
# A generator that yields whenever it needs more text, and returns a T. Call it with `yield from`.
ParseCoroutine = Generator[None, None, T]


class Scanner:
    """A cursor in a growing text, whose methods suspend until there is enough text to decide.

    So a parser that is written with them gives the same result however the text is split.
    """

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def add(self, text: str, is_last: bool) -> None:
        """Append text to read. `is_last` says that no more will come."""
        self.text += text
        self.ended = is_last

    def discard_consumed(self) -> None:
        """Drop the text before the cursor. Positions that were saved earlier become invalid."""
        self.text, self.position = self.text[self.position :], 0

    def text_since(self, start: int) -> str:
        """Return the text from position `start` up to the cursor."""
        return self.text[start : self.position]

    def peek(self) -> ParseCoroutine[str]:
        """Return the next character without consuming it, or an empty string at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip(self, characters: str = " \t\r\n") -> ParseCoroutine[None]:
        """Move the cursor past any run of these characters, which by default are whitespace."""
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def starts_with(self, word: str) -> ParseCoroutine[bool]:
        """Return whether `word` comes next, without consuming it."""
        while not self.text.startswith(word, self.position):
            if self.ended or not word.startswith(self.text[self.position :]):
                return False
            yield
        return True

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

        The cursor stays before the marker and any newlines that lead up to it. Positions that were
        saved earlier become invalid.
        """
        while True:
            start = self.position
            yield from self.skip("\n" if markers else "")
            for marker in markers:
                if (yield from self.starts_with(marker)):
                    self.position = start
                    return True
            if not (yield from self.peek()):
                write(self.text_since(start))
                return False
            self.position += 1
            write(self.text_since(start))
            self.discard_consumed()
