"""Finds a chat template's markup, by rendering known messages and seeing which parser reads them.

The same renderings show where the template looks for each part of a conversation.
"""

import json
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from treadle.text import markup
from treadle.text.history import HistoryAdapter, ReasoningPlace
from treadle.text.jinja import Render
from treadle.text.markup import Markup, OutputSpec, ReasoningFormat, Tool, ToolCallFormat
from treadle.text.messages import Message, normalize_messages
from treadle.text.reasoning import ReasoningParser, starts_in_reasoning
from treadle.text.tool_calls import ToolCallParser

NAME, PLACE = "known_function", "Known place"
ARGUMENTS = json.dumps({"days": 3, "place": PLACE})
PROPERTIES = {
    "days": {"type": "integer", "description": "A number."},
    "place": {"type": "string", "description": "A text."},
}
PARAMETERS = {"type": "object", "properties": PROPERTIES, "required": list(PROPERTIES)}
FUNCTION = {"name": NAME, "description": "A function.", "parameters": PARAMETERS}
TOOLS = [{"type": "function", "function": FUNCTION}]
THOUGHT, WORDS, RESULT, RULE = "Known thought.", "Known words.", "Known result", "Known rule"
QUESTION = {"role": "user", "content": "Known question?"}
ANSWER = {"role": "assistant", "content": WORDS}
SYSTEM = {"role": "system", "content": RULE}
REASONING_ON = {"enable_thinking": True, "thinking": True}

CALL_FORMATS = (
    *dict.fromkeys(filter(None, markup.TOOL_CALL_PARSERS.values())),
    markup.MISTRAL_NEMO,
    markup.MISTRAL_ARGS,
    markup.PLAIN_JSON,
)
REASONING_FORMATS = tuple(
    dict.fromkeys(tags for tags, _ in reversed(markup.REASONING_PARSERS.values()) if tags)
)
REASONING_PLACES: tuple[ReasoningPlace, ...] = ("reasoning_content", "thinking", "part")
# These families are told of no format: each learnt its own for tools that are listed in this way.
TOOL_LIST_OPENINGS = {"List of tools: ": markup.LFM, "<|tool|>": markup.PHI}
UNCHANGED = HistoryAdapter()


class TemplateProbe:
    """Renders small conversations with one template, to learn what it does with them."""

    def __init__(self, render: Render) -> None:
        self._render_context = render

    def find_history(self, call_format: ToolCallFormat | None) -> HistoryAdapter:
        """Return the adapter for this template, which holds its markup.

        `call_format` is the one to use unless the template shows both tools and readable calls.
        """
        if not (self._render([QUESTION]) or self._render([QUESTION], tools=None)):
            return HistoryAdapter(Markup(tool_call_format=call_format))  # it needs more variables
        places = (UNCHANGED, HistoryAdapter(tools_place="system"))
        showing = (place for place in places if NAME in self._render([QUESTION], place))
        history = self._with_system(next(showing, HistoryAdapter(tools_place="prompt")))
        return self._with_reasoning(self._with_calls(history, call_format))

    def has_switch(self) -> bool:
        """Return whether `enable_thinking` changes the prompt."""
        on, off = (self._render([QUESTION], enable_thinking=is_on) for is_on in (True, False))
        return on != off

    def _with_system(self, history: HistoryAdapter) -> HistoryAdapter:
        """Return the adapter with remedies for any system messages that the template loses."""
        ruled = [SYSTEM, SYSTEM, QUESTION, ANSWER, SYSTEM]
        if self._render(ruled, history).count(RULE) < ruled.count(SYSTEM):
            history = replace(history, takes_later_system_messages=False)
        if RULE not in self._render([SYSTEM, QUESTION], history):
            return replace(history, system_in_user_message="first")
        in_loop = self._render([SYSTEM, QUESTION, *_step(0)], history)
        is_lost = in_loop and RULE not in in_loop  # as under Mistral's older templates
        return replace(history, system_in_user_message="last") if is_lost else history

    def _with_calls(self, history: HistoryAdapter, named: ToolCallFormat | None) -> HistoryAdapter:
        """Return the adapter with the format of calls, and with how calls and results are given."""
        shows_tools = history.tools_place != "prompt"
        forms = [history, replace(history, takes_arguments_as_text=True)]
        for form in forms:
            call_format = _format_that_reads(self._turn(form, [QUESTION], _step(0)))
            if call_format and (shows_tools or not named or named.name == call_format.name):
                history = _with_format(form, call_format)
                return self._with_rendered_calls(replace(history, explains_calls=shows_tools))
        rendering = [form for form in forms if PLACE in self._turn(form, [QUESTION], _step(0))]
        if shows_tools and rendering:  # in a markup that no parser reads
            return _with_format(rendering[0], named)

        # The template renders no call, so only its instructions can show the model a format.
        told = shows_tools and (named or _format_told(self._render([QUESTION], history)))
        history = _with_format(history, told or named or markup.HERMES)
        history = replace(history, calls_in_content="all", explains_calls=bool(told))
        takes_results = shows_tools and RESULT in self._render([QUESTION, *_step(0)], history)
        return replace(history, takes_results=takes_results)

    def _with_rendered_calls(self, history: HistoryAdapter) -> HistoryAdapter:
        """Return the adapter for a template that renders calls, with remedies for what it loses."""
        call_format = history.markup.tool_call_format
        assert call_format
        both = self._turn(history, [QUESTION], _step(0, num_calls=2))
        between = self._turn(UNCHANGED, [QUESTION], [ANSWER, *_step(0)]).partition(WORDS)[2]
        history = replace(
            history,
            takes_parallel_calls=_count_calls(call_format, both) == 2,
            takes_results=RESULT in self._render([QUESTION, *_step(0)], history),
            joins_messages=between.startswith(call_format.opening),
        )
        if call_format is markup.GEMMA or call_format is markup.HARMONY:  # each has its own remedy
            return history
        candidates = (
            history,
            replace(history, calls_in_content="those with content"),
            replace(history, calls_in_content="all", takes_results=history.explains_calls),
        )
        return next(filter(self._keeps_steps, candidates), history)

    def _keeps_steps(self, history: HistoryAdapter) -> bool:
        """Return whether the words and the call of each step of a tool loop are read back."""
        call_format = history.markup.tool_call_format
        assert call_format
        messages: list[Message] = [QUESTION]
        for index, words in enumerate(("", "", WORDS)):
            written = self._turn(history, messages, step := _step(index, words))
            if _count_calls(call_format, written) != 1 or words not in written.partition(NAME)[0]:
                return False
            messages += step
        return bool(self._render([*messages, ANSWER, QUESTION], history))

    def _with_reasoning(self, history: HistoryAdapter) -> HistoryAdapter:
        """Return the adapter with the format of reasoning, and with its place in a message."""
        step = _step(0, reasoning_content=THOUGHT)
        answer = [ANSWER | {"reasoning_content": THOUGHT}]
        prompts = [
            self._render([QUESTION], tools=tools, enable_thinking=is_on, thinking=is_on)
            for tools in (TOOLS, None)
            for is_on in (True, False)
        ]
        shown = "".join([*prompts, self._turn(history, [QUESTION], [ANSWER])])

        def with_tags(tags: ReasoningFormat, place: ReasoningPlace) -> HistoryAdapter:
            has_response_tags = tags is markup.THINK_TAGS and markup.RESPONSE in shown
            found = Markup(True, has_response_tags, history.markup.tool_call_format, tags)
            return replace(history, markup=found, reasoning_place=place)

        for place in REASONING_PLACES:
            for turn in (step, answer):
                text = self._render([QUESTION, *turn], replace(history, reasoning_place=place))
                if tags := next((t for t in REASONING_FORMATS if _reads_thought(t, text)), None):
                    return with_tags(tags, "thinking" if self._reads_thinking(turn) else place)

        # The template renders no reasoning, but it may write the tags, or remove them.
        tags = next((t for t in REASONING_FORMATS if self._knows_tags(t, shown)), None)
        if history.markup.tool_call_format is markup.HARMONY:  # whose calls only channels carry
            return with_tags(markup.CHANNELS, "thinking")
        if not tags:
            return history
        is_opened = starts_in_reasoning(prompts[0], None, tags)
        inline = replace(with_tags(tags, "content"), after_reasoning="\n\n" if is_opened else "\n")
        text = self._render([QUESTION, *step], inline)
        is_kept = text.startswith(self._render([QUESTION], inline)) and _reads_thought(tags, text)
        return inline if is_kept else with_tags(tags, "reasoning_content")

    def _reads_thinking(self, turn: Sequence[Message]) -> bool:
        """Return whether a turn's reasoning is rendered from the field `thinking` alone."""
        message = {**turn[0], "thinking": THOUGHT, "reasoning_content": ""}
        return THOUGHT in self._render([QUESTION, message, *turn[1:]])

    def _knows_tags(self, tags: ReasoningFormat, shown: str) -> bool:
        """Return whether the template writes these tags, or cuts their block from an old answer."""
        if tags.opening in shown or (tags is not markup.CHANNELS and tags.closing in shown):
            return True
        old = ANSWER | {"content": f"{tags.opening}{THOUGHT}{tags.closing}{RESULT}"}
        text = self._render([QUESTION, old, QUESTION, ANSWER, QUESTION])
        return RESULT in text and THOUGHT not in text

    def _turn(
        self, history: HistoryAdapter, before: Sequence[Message], turn: Sequence[Message]
    ) -> str:
        """Return what the template writes for an assistant's turn, up to any result."""
        prompt = self._render(before, history).rstrip()
        text = self._render([*before, *turn], history)
        if prompt and text.startswith(prompt):
            written = text[len(prompt) :]
        else:
            written = text.partition(before[-1]["content"])[2]
        return written.partition(RESULT)[0]

    def _render(
        self, messages: Sequence[Message], history: HistoryAdapter = UNCHANGED, **variables: Any
    ) -> str:
        """Return the prompt, with TOOLS and reasoning unless told, or nothing if it is refused."""
        tools = variables.pop("tools", TOOLS)
        conversation, tools = history.adapt(normalize_messages(messages), tools)
        context = {"messages": conversation, "tools": tools, "add_generation_prompt": True}
        try:
            return self._render_context(context | REASONING_ON | variables)
        except Exception:  # a template is a program, and can fail in any way
            return ""


def _step(index: int, words: str = "", num_calls: int = 1, **fields: str) -> list[Message]:
    """Return an assistant's message that makes the known call, and then each call's result."""
    ids = [f"known{index}{number:03}" for number in range(num_calls)]
    calls = [{"id": id, "function": {"name": NAME, "arguments": ARGUMENTS}} for id in ids]
    results = ({"role": "tool", "tool_call_id": id, "content": f"{RESULT} {index}"} for id in ids)
    return [{"role": "assistant", "content": words, "tool_calls": calls, **fields}, *results]


def _with_format(history: HistoryAdapter, call_format: ToolCallFormat | None) -> HistoryAdapter:
    """Return the adapter with this format of calls."""
    return replace(history, markup=Markup(tool_call_format=call_format))


def _format_that_reads(written: str) -> ToolCallFormat | None:
    """Return the format that reads the known call back, and of several the nearest in spelling."""

    def nearness(call_format: ToolCallFormat) -> tuple[int, bool, bool]:
        whole = call_format.format_calls([(NAME, ARGUMENTS)])
        start = call_format.opening + call_format.call_prefix(NAME)
        return len(whole) * (whole in written), start in written, call_format.markers[0] in written

    if json.dumps(ARGUMENTS) in written:  # they are encoded twice, which a parser would forgive
        return None
    readers = (format for format in CALL_FORMATS if _count_calls(format, written))
    return max(readers, key=nearness, default=None)


def _format_told(prompt: str) -> ToolCallFormat | None:
    """Return the format whose tags a prompt shows, and of several the one that it shows most of."""
    for opening, call_format in TOOL_LIST_OPENINGS.items():
        if opening in prompt:
            return call_format

    def num_shown(call_format: ToolCallFormat) -> int:
        tags = {call_format.markers[0], (call_format.name_delimiters or ("",))[0]}
        if syntax := call_format.argument_syntax:
            tags.add(syntax.format_key("KEY").partition("KEY")[0])
        return len(tags - {""}) * all(tag in prompt for tag in tags)

    return max(filter(num_shown, CALL_FORMATS), key=num_shown, default=None)


def _count_calls(call_format: ToolCallFormat, written: str) -> int:
    """Return how many times this format's parser finds the known call in a text."""
    if not (call_format.marker_is_optional or any(map(written.__contains__, call_format.openers))):
        return 0
    found = Markup(call_format is markup.HARMONY, False, call_format, markup.CHANNELS)
    spec = OutputSpec(found, None, (Tool(NAME, PARAMETERS),))
    answer = ReasoningParser(spec).add(written, is_last=True)[1]
    calls = ToolCallParser(spec).add(answer, is_last=True)[1]
    return sum(call.name == NAME and _is_known(call.arguments) for call in calls)


def _is_known(arguments: str) -> bool:
    """Return whether these are the known call's arguments, however they are spaced."""
    try:
        return bool(json.loads(arguments) == json.loads(ARGUMENTS))
    except ValueError:
        return False


def _reads_thought(tags: ReasoningFormat, text: str) -> bool:
    """Return whether this format's parser finds the known reasoning in a text."""
    if (start := text.rfind(tags.opening, 0, max(text.find(THOUGHT), 0))) < 0:
        return False
    spec = OutputSpec(Markup(True, reasoning_format=tags), None)
    return ReasoningParser(spec).add(text[start:], is_last=True)[0].strip() == THOUGHT
