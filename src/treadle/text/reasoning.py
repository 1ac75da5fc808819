"""Separates a model's reasoning from its answer, as the text arrives."""

from treadle.text import harmony
from treadle.text.markup import (
    CHANNELS,
    END_RESPONSE,
    HERMES,
    RESPONSE,
    OutputSpec,
    ReasoningFormat,
    ToolCallFormat,
)
from treadle.text.scanner import ParseCoroutine, Scanner


def starts_in_reasoning(
    prompt: str, continued_content: object, reasoning_format: ReasoningFormat
) -> bool | None:
    """Return whether the answer starts inside a reasoning block, or None if the model decides.

    `continued_content` is that of the message which the answer continues, if any. Only the
    assistant's turn is examined, since a user's text may hold the tags too.
    """
    opening, closing = reasoning_format.opening, reasoning_format.closing
    if isinstance(continued_content, str) and continued_content.strip():
        return continued_content.lstrip().startswith(opening) and closing not in continued_content
    ending = prompt[-100:].rstrip()
    if ending.endswith(opening):
        return True
    return False if ending.endswith(reasoning_format.answer_opening or closing) else None


def skip_reasoning(
    prompt: str, thinking: bool | None, reasoning_format: ReasoningFormat, may_call: bool
) -> str:
    """Return a prompt that ends after an empty reasoning block, for a template with no switch.

    `thinking` is what `starts_in_reasoning` says of the prompt.
    """
    if thinking:
        return f"{prompt}\n{reasoning_format.closing}\n\n"
    prompt += reasoning_format.opening + reasoning_format.closing
    return prompt if may_call else prompt + reasoning_format.answer_opening


class ReasoningParser:
    """Splits one streamed output into reasoning and answer, and removes the tags around them."""

    def __init__(self, output_spec: OutputSpec) -> None:
        self._output_spec = output_spec
        self._scanner = Scanner()
        self._reasoning: list[str] = []
        self._answer: list[str] = []
        if output_spec.markup.reasoning_format is CHANNELS:
            self._coroutine = harmony.parse_messages(
                self._scanner, output_spec, self._reasoning.append, self._answer.append
            )
        else:
            self._coroutine = self._parse()

    def add(self, text: str, *, is_last: bool = False, is_cut: bool = False) -> tuple[str, str]:
        """Take more output, and return the new reasoning and the new answer text.

        Text that may be the start of a tag is held back, unless `is_last` is set. If a limit ended
        the output, `is_cut` is set too, and an unfinished header of gpt-oss is dropped.
        """
        markup = self._output_spec.markup
        if not markup.has_reasoning:
            return "", text
        self._scanner.add(text, is_last and not (is_cut and markup.reasoning_format is CHANNELS))
        next(self._coroutine, None)
        reasoning, answer = "".join(self._reasoning), "".join(self._answer)
        self._reasoning.clear()
        self._answer.clear()
        return reasoning, answer

    def _parse(self) -> ParseCoroutine[None]:
        """Parse the whole output: first any reasoning block, and then the answer."""
        scanner = self._scanner
        thinking = self._output_spec.thinking
        tags = self._output_spec.markup.reasoning_format
        may_open = thinking is not False or tags.ignores_switch
        # A model may repeat the tag that its prompt ends with.
        is_opened = may_open and (
            yield from scanner.consume_after_space(tags.opening, tags.markers[0])
        )
        if is_opened or thinking:
            yield from scanner.skip("\n")
            yield from self._parse_reasoning(tags.closing)
            yield from scanner.consume_after_space(tags.closing)
            yield from scanner.skip("\n")
        if not self._output_spec.markup.has_response_tags:
            yield from scanner.copy_until([], self._answer.append)
        elif (yield from scanner.consume_after_space(RESPONSE)):
            yield from scanner.skip("\n")
        while (yield from scanner.copy_until([RESPONSE, END_RESPONSE], self._answer.append)):
            yield from self._parse_response_tag()

    def _parse_reasoning(self, closing: str) -> ParseCoroutine[None]:
        """Pass on reasoning up to its closing tag, or up to tool calls that end the output.

        A model may call a tool without closing its reasoning, but it also drafts calls there.
        """
        scanner, spec = self._scanner, self._output_spec
        call_format = spec.markup.tool_call_format
        if not call_format or spec.must_call:
            yield from scanner.copy_until([closing], self._reasoning.append)
            return
        while (
            yield from scanner.copy_until([closing, *call_format.openers], self._reasoning.append)
        ):
            start = scanner.position
            is_closed = yield from scanner.consume_after_space(closing)
            if is_closed or (yield from self._skip_calls(call_format, closing)):
                scanner.position = start
                return
            self._reasoning.append(scanner.text_since(start))

    def _skip_calls(self, call_format: ToolCallFormat, closing: str) -> ParseCoroutine[bool]:
        """Move past what looks like tool calls, and return whether the output ends with them."""
        scanner = self._scanner
        openers, closers = call_format.openers, call_format.closers
        call_starts = ["{"]
        if delimiters := call_format.name_delimiters:
            call_starts = [delimiters[0] + tool.name for tool in self._output_spec.tools]
        while (yield from scanner.consume_after_space(*openers)):
            yield from scanner.consume_after_space("[")
            if not (yield from scanner.consume_after_space(*call_starts)):
                return False
            yield from scanner.read_until([*closers, *openers, closing])
            if (yield from scanner.starts_with(closing)):
                return False
            yield from scanner.consume(*closers)
        return not (yield from scanner.has_more_text())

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
        elif not (yield from scanner.has_more_text()):
            yield from scanner.skip()
