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


def write_grammar(output_spec: OutputSpec, structure: StructuredOutputsParams | None) -> str:
    """Return the grammar of a constrained answer, as JSON text for llguidance.

    Any reasoning is unconstrained. After it comes the structure, or tool calls, or either.
    """
    schemas: dict[str, object] = {}  # each a grammar of its own, so that its $refs keep their root
    rules = []
    alternatives = []  # for what follows the reasoning
    if structure and not output_spec.must_call:
        rules.append(f"answer: {_answer_expression(structure, schemas)}")
        alternatives.append("answer")
        if output_spec.markup.has_response_tags:
            tagged_answer = f'{_literal(RESPONSE)} "\\n" answer "\\n" {_literal(END_RESPONSE)}'
            alternatives.append(tagged_answer)
    if output_spec.tools:
        rules += _call_rules(output_spec, schemas)
        alternatives.append("calls")
    reasoning = ""
    if output_spec.markup.has_reasoning and output_spec.thinking is not False:
        rules.append(f"thought[lazy]: /(?s:.*)/ {_literal(END_THINK)}")
        reasoning = r"thought /\n{1,3}/?"
        if not output_spec.thinking:
            reasoning = f"({_literal(THINK)} {reasoning})?"
    lark = "\n".join([f"start: {reasoning} ({' | '.join(alternatives)})", *rules])
    subgrammars = [
        {"name": name, "json_schema": _with_json_style(schema)} for name, schema in schemas.items()
    ]
    return json.dumps({"grammars": [{"name": "main", "lark_grammar": lark}, *subgrammars]})


def _answer_expression(structure: StructuredOutputsParams, schemas: dict[str, object]) -> str:
    """Return the Lark expression for a regex, choice or JSON answer. Adds to `schemas` for JSON."""
    if structure.regex is not None:
        return f"/{llguidance.regex_to_lark(structure.regex)}/" if structure.regex else '""'
    if structure.choice is not None:
        return " | ".join(map(_literal, structure.choice))
    schemas["schema"] = {"type": "object"} if structure.json is None else structure.json
    return "@schema"


def _call_rules(output_spec: OutputSpec, schemas: dict[str, object]) -> Iterator[str]:
    """Yield the Lark rules `call` and `calls`, and add each tool's parameters to `schemas`."""
    call_format = output_spec.markup.tool_call_format
    assert call_format
    calls = []
    for index, tool in enumerate(output_spec.tools):
        schema = tool.parameters or {"properties": {}, "additionalProperties": False}
        schemas[f"tool{index}"] = {"type": "object", **schema}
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
