"""Writes what an answer must look like as a grammar for llguidance."""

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


def write_grammar(turn: OutputSpec, structure: StructuredOutputsParams | None) -> str:
    """Reasoning is free. After it comes the structure, or calls, or either."""
    schemas: dict[str, object] = {}  # each a grammar of its own, so that its $refs keep their root
    rules, endings = [], []
    if structure and not turn.must_call:
        rules.append(f"answer: {_answer(structure, schemas)}")
        endings.append("answer")
        if turn.markup.wraps_answer:
            endings.append(f'{_text(RESPONSE)} "\\n" answer "\\n" {_text(END_RESPONSE)}')
    if turn.tools:
        rules += _call_rules(turn, schemas)
        endings.append("calls")
    reasoning = ""
    if turn.markup.reasons and turn.thinking is not False:
        rules.append(f"thought[lazy]: /(?s:.*)/ {_text(END_THINK)}")
        reasoning = r"thought /\n{1,3}/?"
        if not turn.thinking:
            reasoning = f"({_text(THINK)} {reasoning})?"
    lark = "\n".join([f"start: {reasoning} ({' | '.join(endings)})", *rules])
    named = [{"name": name, "json_schema": _styled(schema)} for name, schema in schemas.items()]
    return json.dumps({"grammars": [{"name": "main", "lark_grammar": lark}, *named]})


def _answer(structure: StructuredOutputsParams, schemas: dict[str, object]) -> str:
    if structure.regex is not None:
        return f"/{llguidance.regex_to_lark(structure.regex)}/" if structure.regex else '""'
    if structure.choice is not None:
        return " | ".join(map(_text, structure.choice))
    schemas["schema"] = {"type": "object"} if structure.json is None else structure.json
    return "@schema"


def _call_rules(turn: OutputSpec, schemas: dict[str, object]) -> Iterator[str]:
    markup = turn.markup.calls
    assert markup
    calls = []
    for index, tool in enumerate(turn.tools):
        schema = tool.parameters or {"properties": {}, "additionalProperties": False}
        schemas[f"tool{index}"] = {"type": "object", **schema}
        calls.append(f"{_text(markup.head(tool.name))} @tool{index} {_text(markup.tail)}")
    yield f"call: {' | '.join(calls)}"
    more = "" if turn.single_call else f"({_text(markup.separator)} call)*"
    yield f"calls: {_text(markup.opening)} call {more} {_text(markup.closing)}"


def _styled(schema: Any) -> dict[str, Any]:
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


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")
