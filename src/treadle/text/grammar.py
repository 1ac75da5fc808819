"""Writes the llguidance grammar that forces a structured answer or a tool call."""

import json
from collections.abc import Iterator, Sequence

import llguidance
import msgspec

from treadle.errors import RequestError
from treadle.sampling_params import StructuredOutputsParams
from treadle.text.argument_grammar import ArgumentGrammar
from treadle.text.call_watcher import HARMONY_NAME_ENDS, CallOpenings
from treadle.text.lark import ANY_TEXT, Subgrammar, literal, one_of, text_without, with_json_style
from treadle.text.markup import (
    CALL_ID,
    CHANNELS,
    END_RESPONSE,
    HARMONY,
    MESSAGE,
    RESPONSE,
    OutputSpec,
    Tool,
    ToolCallFormat,
)
from treadle.text.schemas import Schema


def write_grammar(output_spec: OutputSpec, structure: StructuredOutputsParams | None) -> str:
    """Return the grammar of a constrained answer, as JSON text for a GrammarCompiler.

    Any reasoning is unconstrained. After it comes the structure, or tool calls, or either. If the
    answer is free but for its strict calls, the grammar is that of one call, and a line with their
    CallOpenings precedes it. Every schema must have been reduced.
    """
    if structure or output_spec.must_call:
        return json.dumps({"grammars": _grammars(output_spec, structure)})
    openings = msgspec.json.encode(CallOpenings.of(output_spec)).decode()
    return f"{openings}\n{json.dumps({'grammars': _strict_call_grammars(output_spec)})}"


def arguments_schema(tool: Tool) -> Schema:
    """Return the schema of a tool's arguments, which are an object even if it does not say so."""
    schema = tool.parameters or {"properties": {}, "additionalProperties": False}
    return {"type": "object", **schema}


def _grammars(
    output_spec: OutputSpec, structure: StructuredOutputsParams | None
) -> list[Subgrammar]:
    """Return the main grammar, and then those that it refers to."""
    markup, tags = output_spec.markup, output_spec.markup.reasoning_format
    may_reason = markup.has_reasoning and output_spec.thinking is not False
    subgrammars: list[Subgrammar] = []
    rules = []
    alternatives = []  # for what follows the reasoning
    if structure and not output_spec.must_call:
        rules += _answer_rules(structure, subgrammars)
        has_opening = may_reason and tags.answer_opening
        alternatives.append(f"{literal(tags.answer_opening)} answer" if has_opening else "answer")
        if markup.has_response_tags:
            tagged_answer = f'{literal(RESPONSE)} "\\n" answer "\\n" {literal(END_RESPONSE)}'
            alternatives.append(tagged_answer)
    if output_spec.tools:
        rules += _call_rules(output_spec, subgrammars)
        alternatives.append("calls")
    reasoning = ""
    if may_reason:
        if tags is CHANNELS:  # where any marker would start another message
            rules.append(f"THOUGHT: {text_without(tags.markers)} {literal(tags.closing)}")
            reasoning = "THOUGHT"
        else:
            rules.append(f"thought[lazy]: {ANY_TEXT} {literal(tags.closing)}")
            reasoning = r"thought /\n{1,3}/?"
        if not output_spec.thinking:
            reasoning = f"({literal(tags.opening)} {reasoning})?"
    lark = "\n".join([f"start: {reasoning} ({' | '.join(alternatives)})", *rules])
    return [{"name": "main", "lark_grammar": lark}, *subgrammars]


def _answer_rules(structure: StructuredOutputsParams, subgrammars: list[Subgrammar]) -> list[str]:
    """Return the Lark rule `answer` and what it needs, and add any schema or user's grammar."""
    if structure.regex is not None:
        if (len(structure.regex) - len(structure.regex.rstrip("\\"))) % 2:  # llguidance drops it
            raise RequestError("a regex is invalid: it ends with a lone backslash")
        regex = llguidance.regex_to_lark(structure.regex)
        return [f"answer: /{regex}/" if regex else 'answer: ""']
    if structure.choice is not None:
        if not structure.choice:
            raise RequestError("there is nothing to choose from")
        # As one terminal, the labels share a trie. As a rule, each would be an item of the parser.
        return ["answer: LABEL", f"LABEL: {'|'.join(map(literal, structure.choice))}"]
    if structure.grammar is not None:
        subgrammars.append({"name": "structure", "gbnf_or_lark": structure.grammar})
    else:
        schema = structure.json if isinstance(structure.json, dict) else {"type": "object"}
        subgrammars.append({"name": "structure", "json_schema": with_json_style(schema)})
    return ["answer: @structure"]


def _call_rules(output_spec: OutputSpec, subgrammars: list[Subgrammar]) -> Iterator[str]:
    """Yield the Lark rules `call` and `calls`, and add the subgrammars of the tools' parameters."""
    call_format = output_spec.markup.tool_call_format
    assert call_format
    expressions, rules = _arguments(call_format, output_spec.tools, subgrammars)
    yield from rules
    suffix = literal(call_format.call_suffix)
    calls = (
        f"{literal(call_format.call_prefix(tool.name))} {arguments} {suffix}"
        for tool, arguments in zip(output_spec.tools, expressions, strict=True)
    )
    yield f"call: {' | '.join(calls)}"
    is_single = output_spec.single_call or not call_format.has_parallel_calls
    more_calls = "" if is_single else f"({literal(call_format.separator)} call)*"
    opening, closing = literal(call_format.opening), literal(call_format.closing)
    yield f"calls: {opening} call {more_calls} {closing}"


def _strict_call_grammars(output_spec: OutputSpec) -> list[Subgrammar]:
    """Return the grammars of a strict call from its name on, and of any text that follows it."""
    call_format = output_spec.markup.tool_call_format
    assert call_format
    tools = [tool for tool in output_spec.tools if tool.strict]
    subgrammars: list[Subgrammar] = []
    expressions, rules = _arguments(call_format, tools, subgrammars)
    rules.append(f"NAME_END: {_name_end(call_format)}")
    rules += (f"NAME{index}: {literal(tool.name)} NAME_END" for index, tool in enumerate(tools))
    calls = " | ".join(f"NAME{index} {arguments}" for index, arguments in enumerate(expressions))
    ending = call_format.call_suffix
    if call_format.argument_syntax and not ending:  # or it would seem to end after any argument
        ending = call_format.closing
    lark = "\n".join([f"start: ({calls}) {literal(ending)} {ANY_TEXT}", *rules])
    return [{"name": "main", "lark_grammar": lark}, *subgrammars]


def _name_end(call_format: ToolCallFormat) -> str:
    """Return the terminal for what stands between a tool's name and its arguments."""
    if call_format is HARMONY:  # whose header has its words in any order
        tag = one_of(marker for marker in call_format.markers if marker != MESSAGE)
        first = one_of(end for end in HARMONY_NAME_ENDS if end not in "<{")
        return f"(({first} | {tag}) (/[a-z ]/ | {tag}){{0,64}})? {literal(MESSAGE)}"
    after_name = literal(call_format.call_prefix("NAME").partition("NAME")[2])
    if CALL_ID in call_format.markers:
        return f"({literal(CALL_ID)} /[a-zA-Z0-9]{{1,64}}/)? {after_name}"
    may_pause = call_format.marker_is_optional and call_format.name_delimiters
    return f'" "? {after_name}' if may_pause else after_name


def _arguments(
    call_format: ToolCallFormat, tools: Sequence[Tool], subgrammars: list[Subgrammar]
) -> tuple[list[str], list[str]]:
    """Return the expression for each tool's arguments and the rules they need. Add subgrammars."""
    if syntax := call_format.argument_syntax:
        grammar = ArgumentGrammar(syntax, subgrammars)
        return [grammar.add_tool(arguments_schema(tool)) for tool in tools], grammar.rules
    for index, tool in enumerate(tools):
        schema = with_json_style(arguments_schema(tool))
        subgrammars.append({"name": f"tool{index}", "json_schema": schema})
    return [f"@tool{index}" for index in range(len(tools))], []
