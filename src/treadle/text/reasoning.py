"""Separates a model's reasoning from its answer, as the text arrives."""

from treadle.text.markup import END_RESPONSE, END_THINK, HERMES, RESPONSE, THINK, OutputSpec
from treadle.text.scanner import Reading, Scanner


def starts_in_reasoning(prompt: str, continued: object) -> bool | None:
    """A Turn's `thinking`, given the content of any message that the answer continues. It looks
    only at the assistant's own turn: a user's text may hold the tags too."""
    if isinstance(continued, str) and continued.strip():
        return continued.lstrip().startswith(THINK) and END_THINK not in continued
    ending = prompt[-100:].rstrip()
    return ending.endswith(THINK) if ending.endswith((THINK, END_THINK)) else None


class ReasoningParser:
    def __init__(self, turn: OutputSpec) -> None:
        self._turn = turn
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._steps = self._read()

    def add(self, text: str, *, last: bool = False) -> tuple[str, str]:
        """Returns the reasoning and the answer that are now certain."""
        if not self._turn.markup.reasons:
            return "", text
        self._scanner.add(text, last)
        next(self._steps, None)
        certain = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return certain

    def _read(self) -> Reading[None]:
        scanner, thinking = self._scanner, self._turn.thinking
        # A model may repeat the tag that its prompt ends with.
        if thinking is not False and ((yield from scanner.take_spaced(THINK)) or thinking):
            yield from scanner.skip("\n")
            yield from scanner.copy_until([END_THINK], self._reasoning.append)
            yield from scanner.take_spaced(END_THINK)
            yield from scanner.skip("\n")
        if not self._turn.markup.wraps_answer:
            yield from scanner.copy_until([], self._answer.append)
        elif (yield from scanner.take_spaced(RESPONSE)):
            yield from scanner.skip("\n")
        while (yield from scanner.copy_until([RESPONSE, END_RESPONSE], self._answer.append)):
            yield from self._read_tag()

    def _read_tag(self) -> Reading[None]:
        """A tag in the middle of a line is text, as in a JSON string."""
        scanner, start = self._scanner, self._scanner.position
        starts_line = (yield from scanner.peek()) == "\n"
        if not (opens := (yield from scanner.take_spaced(RESPONSE))):
            yield from scanner.take_spaced(END_RESPONSE)
        ends_line = (yield from scanner.peek()) in ("", "\n")
        if not (starts_line or ends_line or (yield from scanner.sees(HERMES.markers[0]))):
            self._answer.append(scanner.since(start))
        elif opens:
            yield from scanner.skip("\n")
        elif not (yield from self._more_than_space()):
            yield from scanner.skip()

    def _more_than_space(self) -> Reading[bool]:
        start = self._scanner.position
        yield from self._scanner.skip()
        more = yield from self._scanner.peek()
        self._scanner.position = start
        return bool(more)
