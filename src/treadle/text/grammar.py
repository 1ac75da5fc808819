"""Writes the llguidance grammar that forces a structured answer or a tool call."""

import json
from collections.abc import Iterator
from typing import Any

import llguidance

from treadle.errors import RequestError
from treadle.sampling_params import StructuredOutputsParams
from treadle.text.markup import END_RESPONSE, END_THINK, RESPONSE, THINK, OutputSpec

# With no free whitespace, a model that has nothing to say cannot write it for ever.
JSON_STYLE = {
    "whitespace_flexible": False,
    "whitespace_pattern": None,
    "item_separator": ", ",
    "key_separator": ": ",
    "coerce_one_of": True,  # where its branches may overlap, oneOf is read as anyOf
}
# A schema or a user's grammar stays apart from the main one, to keep its own $refs and rule names.
Subgrammar = dict[str, object]


def write_grammar(output_spec: OutputSpec, structure: StructuredOutputsParams | None) -> str:
    """Return the grammar of a constrained answer, as JSON text for a GrammarCompiler.

    Any reasoning is unconstrained. After it comes the structure, or tool calls, or either.
    """
    subgrammars: list[Subgrammar] = []
    rules = []
    alternatives = []  # for what follows the reasoning
    if structure and not output_spec.must_call:
        rules += _answer_rules(structure, subgrammars)
        alternatives.append("answer")
        if output_spec.markup.has_response_tags:
            tagged_answer = f'{_literal(RESPONSE)} "\\n" answer "\\n" {_literal(END_RESPONSE)}'
            alternatives.append(tagged_answer)
    if output_spec.tools:
        rules += _call_rules(output_spec, subgrammars)
        alternatives.append("calls")
    reasoning = ""
    if output_spec.markup.has_reasoning and output_spec.thinking is not False:
        rules.append(f"thought[lazy]: /(?s:.*)/ {_literal(END_THINK)}")
        reasoning = r"thought /\n{1,3}/?"
        if not output_spec.thinking:
            reasoning = f"({_literal(THINK)} {reasoning})?"
    lark = "\n".join([f"start: {reasoning} ({' | '.join(alternatives)})", *rules])
    try:
        return json.dumps({"grammars": [{"name": "main", "lark_grammar": lark}, *subgrammars]})
    except RecursionError:
        raise RequestError("it is nested too deeply") from None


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
        return ["answer: LABEL", f"LABEL: {'|'.join(map(_literal, structure.choice))}"]
    if structure.grammar is not None:
        subgrammars.append({"name": "structure", "gbnf_or_lark": structure.grammar})
    else:
        schema = {"type": "object"} if structure.json is None else structure.json
        subgrammars.append({"name": "structure", "json_schema": _with_json_style(schema)})
    return ["answer: @structure"]


def _call_rules(output_spec: OutputSpec, subgrammars: list[Subgrammar]) -> Iterator[str]:
    """Yield the Lark rules `call` and `calls`, and add each tool's parameters as a subgrammar."""
    call_format = output_spec.markup.tool_call_format
    assert call_format
    calls = []
    for index, tool in enumerate(output_spec.tools):
        schema = tool.parameters or {"properties": {}, "additionalProperties": False}
        schema = _with_json_style({"type": "object", **schema})
        subgrammars.append({"name": f"tool{index}", "json_schema": schema})
        prefix = _literal(call_format.call_prefix(tool.name))
        calls.append(f"{prefix} @tool{index} {_literal(call_format.call_suffix)}")
    yield f"call: {' | '.join(calls)}"
    more_calls = "" if output_spec.single_call else f"({_literal(call_format.separator)} call)*"
    opening, closing = _literal(call_format.opening), _literal(call_format.closing)
    yield f"calls: {opening} call {more_calls} {closing}"


def _with_json_style(schema: Any) -> dict[str, Any]:
    """Return a JSON schema as a dict with JSON_STYLE added. It may be given as JSON text."""
    if isinstance(schema, str):
        try:
            schema = json.loads(schema)
        except (ValueError, RecursionError) as error:
            raise RequestError(f"it is not valid JSON: {error}") from None
    if schema is True:
        schema = {}
    if not isinstance(schema, dict):
        raise RequestError("a schema must be a JSON object")
    return {**schema, "x-guidance": JSON_STYLE}


def _literal(text: str) -> str:
    """Return the Lark string literal that matches exactly this text."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
