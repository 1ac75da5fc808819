"""Reads text that arrives in pieces as if it were all there."""

from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]  # yields whenever it needs more text


class Scanner:
    """No method decides anything before the text that settles it has come. So a parser written
    with them gives the same result however the text is cut."""

    def __init__(self) -> None:
        self.text = ""
        self.position = 0
        self.ended = False

    def add(self, text: str, last: bool) -> None:
        self.text += text
        self.ended = last

    def forget(self) -> None:
        """Drops what has been read. Earlier positions lose their meaning."""
        self.text, self.position = self.text[self.position :], 0

    def since(self, start: int) -> str:
        return self.text[start : self.position]

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.position == len(self.text) and not self.ended:
            yield
        return self.text[self.position : self.position + 1]

    def skip(self, characters: str = " \t\r\n") -> Reading[None]:
        while (character := (yield from self.peek())) and character in characters:
            self.position += 1

    def sees(self, word: str) -> Reading[bool]:
        while not self.text.startswith(word, self.position):
            if self.ended or not word.startswith(self.text[self.position :]):
                return False
            yield
        return True

    def take(self, *words: str) -> Reading[bool]:
        """Passes over the first of the words that comes next, if one does."""
        for word in words:
            if (yield from self.sees(word)):
                self.position += len(word)
                return True
        return False

    def take_spaced(self, *words: str) -> Reading[bool]:
        """Likewise, with any space before the word."""
        start = self.position
        yield from self.skip()
        if not (found := (yield from self.take(*words))):
            self.position = start
        return found

    def copy_until(self, markers: Sequence[str], write: Callable[[str], None]) -> Reading[bool]:
        """Stops at the end, or before a marker and the newlines that lead up to it."""
        while True:
            start = self.position
            yield from self.skip("\n" if markers else "")
            for marker in markers:
                if (yield from self.sees(marker)):
                    self.position = start
                    return True
            if not (yield from self.peek()):
                write(self.since(start))
                return False
            self.position += 1
            write(self.since(start))
            self.forget()
