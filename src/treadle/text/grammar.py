"""Writes the llguidance grammar that forces a structured answer or a tool call."""

import json
from collections.abc import Iterator

import llguidance

from treadle.errors import RequestError
from treadle.sampling_params import StructuredOutputsParams
from treadle.text.argument_grammar import ArgumentGrammar
from treadle.text.lark import ANY_TEXT, Subgrammar, literal, text_without, with_json_style
from treadle.text.markup import CHANNELS, END_RESPONSE, RESPONSE, OutputSpec


def write_grammar(output_spec: OutputSpec, structure: StructuredOutputsParams | None) -> str:
    """Return the grammar of a constrained answer, as JSON text for a GrammarCompiler.

    Any reasoning is unconstrained. After it comes the structure, or tool calls, or either.
    """
    try:
        return json.dumps({"grammars": _grammars(output_spec, structure)})
    except RecursionError:
        raise RequestError("it is nested too deeply") from None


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
        schema = {"type": "object"} if structure.json is None else structure.json
        subgrammars.append({"name": "structure", "json_schema": with_json_style(schema)})
    return ["answer: @structure"]


def _call_rules(output_spec: OutputSpec, subgrammars: list[Subgrammar]) -> Iterator[str]:
    """Yield the Lark rules `call` and `calls`, and add the subgrammars of the tools' parameters."""
    call_format = output_spec.markup.tool_call_format
    assert call_format
    syntax = call_format.argument_syntax
    argument_grammar = ArgumentGrammar(syntax, subgrammars) if syntax else None
    calls = []
    for index, tool in enumerate(output_spec.tools):
        schema = tool.parameters or {"properties": {}, "additionalProperties": False}
        schema = {"type": "object", **schema}
        if argument_grammar:
            arguments = argument_grammar.add_tool(schema)
        else:
            subgrammars.append({"name": f"tool{index}", "json_schema": with_json_style(schema)})
            arguments = f"@tool{index}"
        prefix = literal(call_format.call_prefix(tool.name))
        calls.append(f"{prefix} {arguments} {literal(call_format.call_suffix)}")
    if argument_grammar:
        yield from argument_grammar.rules
    yield f"call: {' | '.join(calls)}"
    is_single = output_spec.single_call or not call_format.has_parallel_calls
    more_calls = "" if is_single else f"({literal(call_format.separator)} call)*"
    opening, closing = literal(call_format.opening), literal(call_format.closing)
    yield f"calls: {opening} call {more_calls} {closing}"
