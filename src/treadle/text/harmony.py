"""Sorts the messages of gpt-oss's harmony format into reasoning and answer, as they arrive.

Each message is a header, MESSAGE and a body. The model garbles some headers, so one is only
searched for its channel and its recipient.
"""

import re
from collections.abc import Callable

from treadle.text.markup import CHANNEL, END, HARMONY, MESSAGE, START, OutputSpec
from treadle.text.scanner import ParseCoroutine, Scanner

MAX_HEADER_LENGTH = 400  # characters
BODY_ENDS = (END, START, CHANNEL)
RECIPIENT = re.compile(r"to=\s*(functions\.)?([^\s<{?,]+)")
HEADER_WORDS = re.compile(
    rf"(\s*(<\|\w+\|>|(assistant|analysis|commentary|final|json)\b|{RECIPIENT.pattern}))*\s*"
)
GLUED_WORDS = re.compile(r"(analysis|commentary|json)+$")


def parse_messages(
    scanner: Scanner,
    output_spec: OutputSpec,
    write_reasoning: Callable[[str], None],
    write_answer: Callable[[str], None],
) -> ParseCoroutine[None]:
    """Parse a whole output. A call joins the answer under the one header that HARMONY describes."""
    header = {True: "analysis", False: "final", None: None}[output_spec.thinking]
    has_written = set()
    while True:
        if header is None:
            header = yield from _read_header(scanner)
        name = _called_function(header, output_spec)
        if name:
            yield from scanner.skip()
        is_empty = not (yield from scanner.peek()) or (yield from scanner.starts_with(*BODY_ENDS))
        if name and (is_empty or (yield from scanner.starts_with("{"))):
            write_answer(HARMONY.opening + HARMONY.call_prefix(name))
            if is_empty:
                write_answer("{}")
            yield from scanner.copy_verbatim(BODY_ENDS, write_answer)
        elif not is_empty:
            is_reasoning = "analysis" in header and "final" not in header
            write = write_reasoning if is_reasoning else write_answer
            if is_reasoning in has_written:
                write("\n")
            has_written.add(is_reasoning)
            yield from scanner.copy_verbatim(BODY_ENDS, write)
        yield from scanner.consume(END)
        if not (yield from scanner.has_more_text()):
            return
        header = None


def _read_header(scanner: Scanner) -> ParseCoroutine[str]:
    """Consume the header that comes next, if one does, and return it.

    Without MESSAGE, it ends before the first word that does not belong in a header.
    """
    start = scanner.position
    if not (yield from scanner.consume_after_space(START, CHANNEL, "to=")):
        yield from scanner.consume_after_space(MESSAGE)
        return ""
    while scanner.position - start < MAX_HEADER_LENGTH and (yield from scanner.peek()):
        if (yield from scanner.consume(MESSAGE)):
            return scanner.text_since(start)
        if (yield from scanner.starts_with(END)):
            break
        scanner.position += 1
    words = HEADER_WORDS.match(scanner.text_since(start))
    assert words
    scanner.position = start + words.end()
    return words[0]


def _called_function(header: str, output_spec: OutputSpec) -> str | None:
    """Return the function that a header addresses, if calls are expected and it addresses one."""
    if output_spec.markup.tool_call_format is not HARMONY:
        return None
    known = {tool.name for tool in output_spec.tools}
    for namespace, name in RECIPIENT.findall(header):
        for candidate in (name, GLUED_WORDS.sub("", name)):
            if candidate in known:
                return str(candidate)
        if namespace:
            return str(name)
    return None
