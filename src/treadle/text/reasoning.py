"""Separates a model's reasoning from its answer, as the text arrives."""

from treadle.text.markup import END_RESPONSE, END_THINK, HERMES, RESPONSE, THINK, OutputSpec
from treadle.text.scanner import ParseCoroutine, Scanner


def starts_in_reasoning(prompt: str, continued_content: object) -> bool | None:
    """Return whether the answer starts inside a reasoning block, or None if the model decides.

    `continued_content` is that of the message which the answer continues, if any. Only the
    assistant's turn is examined, since a user's text may hold the tags too.
    """
    if isinstance(continued_content, str) and continued_content.strip():
        return continued_content.lstrip().startswith(THINK) and END_THINK not in continued_content
    ending = prompt[-100:].rstrip()
    return ending.endswith(THINK) if ending.endswith((THINK, END_THINK)) else None


class ReasoningParser:
    """Splits one streamed output into reasoning and answer, and removes the tags around them."""

    def __init__(self, output_spec: OutputSpec) -> None:
        self._output_spec = output_spec
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        self._coroutine = self._parse()

    def add(self, text: str, *, is_last: bool = False) -> tuple[str, str]:
        """Take more output, and return the new reasoning and the new answer text.

        Text that may be the start of a tag is held back, unless `is_last` is set.
        """
        if not self._output_spec.markup.has_reasoning:
            return "", text
        self._scanner.add(text, is_last)
        next(self._coroutine, None)
        reasoning, answer = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return reasoning, answer

    def _parse(self) -> ParseCoroutine[None]:
        """Parse the whole output: first any reasoning block, and then the answer."""
        scanner = self._scanner
        thinking = self._output_spec.thinking
        # A model may repeat the tag that its prompt ends with.
        if thinking is not False and ((yield from scanner.consume_after_space(THINK)) or thinking):
            yield from scanner.skip("\n")
            yield from scanner.copy_until([END_THINK], self._reasoning.append)
            yield from scanner.consume_after_space(END_THINK)
            yield from scanner.skip("\n")
        if not self._output_spec.markup.has_response_tags:
            yield from scanner.copy_until([], self._answer.append)
        elif (yield from scanner.consume_after_space(RESPONSE)):
            yield from scanner.skip("\n")
        while (yield from scanner.copy_until([RESPONSE, END_RESPONSE], self._answer.append)):
            yield from self._parse_response_tag()

    def _parse_response_tag(self) -> ParseCoroutine[None]:
        """Consume the <response> or </response> tag that comes next.

        A tag in the middle of a line, as in a JSON string, is kept as part of the answer.
        """
        scanner = self._scanner
        start = scanner.position
        starts_line = (yield from scanner.peek()) == "\n"
        is_opening = yield from scanner.consume_after_space(RESPONSE)
        if not is_opening:
            yield from scanner.consume_after_space(END_RESPONSE)
        ends_line = (yield from scanner.peek()) in ("", "\n")
        if not (starts_line or ends_line or (yield from scanner.starts_with(HERMES.markers[0]))):
            self._answer.append(scanner.text_since(start))
        elif is_opening:
            yield from scanner.skip("\n")
        elif not (yield from self._has_more_text()):
            yield from scanner.skip()

    def _has_more_text(self) -> ParseCoroutine[bool]:
        """Return whether anything but whitespace is still to come, without consuming it."""
        start = self._scanner.position
        yield from self._scanner.skip()
        next_character = yield from self._scanner.peek()
        self._scanner.position = start
        return bool(next_character)
