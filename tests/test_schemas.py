"""Checks that schemas are taken as programs write them, and enforced as far as can be."""

import enum
import json
import random
import re
import uuid
from itertools import permutations, product
from pathlib import Path
from typing import Annotated, Literal

import jsonschema
import llguidance
import pydantic
import pytest
from test_grammars import PLAIN, accepts

from treadle import LLM, RequestError, SamplingParams
from treadle import StructuredOutputsParams as Structure
from treadle.text import constraint, grammar_worker, patterns, schema_reduction
from treadle.text.constraint import MAX_PHRASES, compile_constraint
from treadle.text.grammar_compiler import GrammarCompiler
from treadle.text.markup import GEMMA, HERMES, PYTHONIC, QWEN_XML, Markup, OutputSpec, Tool
from treadle.text.tokenizer import Tokenizer

DRAFT_4, DRAFT_7 = (f"http://json-schema.org/draft-0{n}/schema#" for n in (4, 7))
UUID4 = "9f1c2d3e-0a1b-4c5d-8e9f-0123456789ab"


@pytest.fixture(scope="module")
def compiler():
    return GrammarCompiler(Tokenizer.bytewise(), (), ())


def compile_schema(compiler, schema, strict=False):
    return compile_constraint(compiler, PLAIN, Structure(json=schema), "answer", strict, None)


def compile_tools(compiler, call_format, **schemas):
    tools = tuple(Tool(name, schema, strict=True) for name, schema in schemas.items())
    spec = OutputSpec(Markup(tool_call_format=call_format), tools=tools, must_call=True)
    return compile_constraint(compiler, spec, None, "answer", True, None)


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Tree(pydantic.BaseModel):
    children: list["Tree"]


@pytest.mark.parametrize("call_format", [HERMES, QWEN_XML, GEMMA, PYTHONIC], ids=lambda f: f.name)
@pytest.mark.parametrize(
    ("annotation", "good", "bad", "lost"),
    [
        (Path, "/tmp/a b", None, ""),
        (bytes, "any", None, ""),
        (set[str], ["a", "b"], [1], "uniqueItems"),
        (set[Colour], ["blue", "red"], ["red", "red"], ""),
        (pydantic.UUID4, UUID4, str(uuid.NAMESPACE_DNS), ""),
        (pydantic.Base64Bytes, "aGk=", "aGk", ""),
        (dict[Literal["a", "b"], int], {"b": 1}, {"c": 1}, ""),
        (dict[Colour, int], {"red": 1, "blue": 2}, {"red": "1"}, ""),
        (dict[uuid.UUID, int], {UUID4: 1}, {"a": 1}, ""),
        (dict[Annotated[str, pydantic.Field(max_length=2)], int], {"ab": 1}, {"abc": 1}, ""),
        (Annotated[int, pydantic.Field(json_schema_extra={"not": {"enum": [1, 2]}})], 3, 2, ""),
        (Tree, {"children": [{"children": []}]}, {"children": [{}]}, ""),
    ],
)
def test_pydantics_types_work_in_every_syntax(compiler, call_format, annotation, good, bad, lost):
    schema = pydantic.create_model("Arguments", v=(annotation, ...)).model_json_schema()
    matcher, unenforced = compile_tools(compiler, call_format, f=schema)
    assert unenforced == ([f'{lost} at property "v" of tool "f"'] if lost else [])

    def is_allowed(value):
        """A value that the syntax has no rules for is written as JSON."""
        native = call_format.format_calls([("f", json.dumps({"v": value}))])
        marked = call_format.format_calls([("f", '{"v": 777}')])
        return accepts(matcher, native) or accepts(
            matcher, marked.replace("777", json.dumps(value))
        )

    assert is_allowed(good)
    assert bad is None or not is_allowed(bad)


CASES = [
    ({"type": "string", "not": {"enum": ["", "ab"]}}, ["a", "abc", "é"], ["", "ab"], []),
    ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a"], [1], []),
    ({"pattern": r"^(?=.*[A-Z])(?=.*\d).{3,}$"}, ["a1B"], ["abc", "aB!", "A1"], []),
    ({"pattern": r"^(?!\.)[\w-.]+$"}, ["a-.b", ".a"], ["a b"], ["a lookahead in pattern"]),
    ({"pattern": r"^(a|b)\1$"}, ["aa"], ["ca"], ["a backreference in pattern"]),
    ({"pattern": r"^[^]{a}[[&&]\-\/\Z"}, ["\n{a}&-/"], ["x{a}b-/"], []),
    ({"format": "time", "pattern": r"^\d\d:\d\d$"}, ["12:30"], ["12:30:00Z"], []),
    ({"format": "email", "pattern": "org$"}, ["a@b.org"], ["org"], []),
    ({"format": "base64url"}, ["a-_", "aQ=="], ["a+/="], []),
    ({"minimum": -1.7976931348623157e308, "maximum": 5}, [-3.5], [6], []),
    ({"minimum": 0, "maximum": 3.4e38}, [1.5], [-1], ["maximum"]),
    (
        {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        [-(2**63), 2**62],
        [2**64],
        ["minimum"],
    ),
    (
        {"enum": ["a", 2**53 + 1]},
        ["a", 2**53 + 1],
        ["b"],
        ["enum, which has an integer with too many digits"],
    ),
    ({"$schema": DRAFT_7, "items": [{"const": 1}], "additionalItems": False}, [[1]], [[1, 1]], []),
    ({"$schema": DRAFT_4, "minimum": 1, "exclusiveMinimum": True, "const": 9}, [2], [1], []),
    ({"items": {"$ref": "#a"}, "$defs": {"x": {"$anchor": "a", "const": 1}}}, [[1]], [[2]], []),
    ({"$id": "http://a/b", "$ref": "c", "$defs": {"x": {"$id": "c", "const": 1}}}, [1], [2], []),
    (
        {"anyOf": [{"const": 1}, {"type": "array", "items": {"$ref": "#/anyOf/0"}}]},
        [[1]],
        [[2]],
        [],
    ),
    ({"$ref": "http://127.0.0.1/other.json"}, [1], [], ["a $ref to another document"]),
    ({"properties": {"a": {}}, "unevaluatedProperties": False}, [{"a": 1}], [{"b": 1}], []),
    (
        {"properties": {"a": {"pattern": "^a"}, "b": {}}, "minProperties": 2},
        [{"a": "a", "b": 1}],
        [{"a": "b", "b": 1}],
        ["minProperties"],
    ),
    (
        {"patternProperties": {"^a": {"const": 1}, "b$": {}}, "additionalProperties": False},
        [{"ab": 1}],
        [],
        ["patternProperties"],
    ),
]


@pytest.mark.parametrize(("schema", "good", "bad", "lost"), CASES)
def test_a_schema_is_enforced_but_for_what_is_named(compiler, schema, good, bad, lost):
    matcher, unenforced = compile_schema(compiler, schema)
    texts = {json.dumps(value, ensure_ascii=False): value for value in good + bad}
    assert [value for text, value in texts.items() if accepts(matcher, text)] == good
    assert unenforced == [f"{what} in answer" for what in lost]
    if lost:
        with pytest.raises(RequestError, match="answer cannot be enforced"):
            compile_schema(compiler, schema, strict=True)
    else:
        assert compile_schema(compiler, schema, strict=True)[1] == []


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "text"},
        {"properties": {"a": 5}},
        {"required": "a"},
        {"not": {"minLength": "1"}},
        {"pattern": "("},
        {"pattern": "[a"},
        {"pattern": "a{2,1}"},
        {"$ref": "#/nowhere"},
        {"not": {}},
        {"type": "integer", "minimum": 2, "maximum": 1},
    ],
)
def test_a_schema_that_is_invalid_or_that_nothing_fits_is_refused(compiler, schema):
    with pytest.raises(RequestError, match="answer cannot be enforced"):
        compile_schema(compiler, schema)


def test_what_llguidance_refuses_costs_only_that_keyword(compiler):
    word = {"properties": {"w": {"pattern": "^a+$"}}}
    tree = {"properties": {"up": {"$ref": "#", "required": ["up"]}, **word["properties"]}}
    matcher, unenforced = compile_tools(compiler, HERMES, f=word, g=tree, h=word)
    assert unenforced == [
        f'the keywords beside $ref at property "{path}" of tool "g"' for path in ("up", "up.up")
    ]
    for name, value in product("fgh", "ab"):
        call = HERMES.format_calls([(name, json.dumps({"w": value}))])
        assert accepts(matcher, call) == (value == "a")


def test_the_search_for_refused_keywords_is_bounded(compiler, monkeypatch):
    monkeypatch.setattr(constraint, "MAX_RETRIES", 5)
    grammars, compile = [], compiler.compile
    monkeypatch.setattr(compiler, "compile", lambda g, **k: grammars.append(g) or compile(g, **k))
    refused = {"properties": {"a": {}, "b": {}}, "minProperties": 2}
    _, unenforced = compile_tools(compiler, HERMES, **{f"é\n{n}": refused for n in range(40)})
    assert len(grammars) == 2 + 5
    assert unenforced[MAX_PHRASES - 1 :] == ["25 more"]
    assert all(phrase.isascii() and phrase.isprintable() for phrase in unenforced)


def test_a_reduction_is_linear_and_bounded(compiler, monkeypatch):
    monkeypatch.setattr(schema_reduction, "MAX_STEPS", 2000)
    schema = {"type": "null"}
    for _ in range(40):
        schema = {"if": schema, "then": False}
    assert accepts(compile_schema(compiler, schema)[0], "null")
    keys = {"enum": list(map(str, range(100)))}
    maps = [{"propertyNames": {"$ref": "#/$defs/keys"}}] * 100
    with pytest.raises(RequestError, match="more than 2,000 parts"):
        compile_schema(compiler, {"prefixItems": maps, "$defs": {"keys": keys}})


def test_arguments_outside_json_name_what_constrains_them_as_a_whole(compiler):
    schema = {"properties": {"a": {"const": 1}}, "anyOf": [{"required": ["a"]}], "minProperties": 1}
    matcher, unenforced = compile_tools(compiler, QWEN_XML, f=schema)
    assert unenforced == ['anyOf in tool "f"', 'minProperties in tool "f"']
    calls = [QWEN_XML.format_calls([("f", json.dumps({"a": n}))]) for n in (1, 2)]
    assert [accepts(matcher, call) for call in calls] == [True, False]


def test_the_python_api_takes_such_a_schema(tiny):
    schema = {"enum": ["a", "b", 1], "not": {"const": "a"}, "format": "path", "type": "string"}
    params = SamplingParams(n=4, seed=0, structured_outputs=Structure(json=schema))
    [result] = LLM(str(tiny), threads=1, max_model_len=64).generate("Hi", params)
    assert {output.text for output in result.outputs} == {'"b"'}


SCALARS = [None, True, False, 0, 1, 2, -1, 1.5, "", "a", "b", "ab", "ba", "abc"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.randrange(4 if depth else 2)
    if kind < 2:
        return rng.choice(SCALARS)
    keys = rng.sample(["a", "b", "ab"], rng.randrange(3))
    members = {key: random_value(rng, depth - 1) for key in keys}
    return members if kind == 2 else list(members.values())


def random_schema(rng, depth):
    def child():
        return rng.random() < 0.7 if rng.random() < 0.1 else random_schema(rng, depth - 1)

    def keys():
        return rng.sample(["a", "b", "ab"], rng.randint(1, 2))

    regexes = ["^a", "b$", "^(?!ab)", "^(?=.*b)a", r"(.)\1", "(?<=a)b"]
    makers = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 3)]),
        "enum": lambda: [random_value(rng, rng.randrange(2)) for _ in range(3)],
        "const": lambda: rng.choice(SCALARS),
        "pattern": lambda: rng.choice(regexes),
        "required": keys,
        "uniqueItems": lambda: True,
        "multipleOf": lambda: 2,
        "dependentRequired": lambda: {"a": keys()},
    }
    bounds = "minimum exclusiveMaximum minLength maxLength minItems maxItems minProperties"
    makers |= dict.fromkeys(bounds.split(), lambda: rng.randrange(3))
    if depth:
        nested = "not if then else items contains additionalProperties propertyNames"
        makers |= dict.fromkeys([*nested.split(), "unevaluatedProperties"], child)
        makers |= dict.fromkeys(["anyOf", "allOf", "prefixItems"], lambda: [child(), child()])
        makers |= dict.fromkeys(
            ["properties", "dependentSchemas"], lambda: {k: child() for k in keys()}
        )
        makers["patternProperties"] = lambda: {rng.choice(regexes): child()}
        makers["$ref"] = lambda: "#/$defs/shared"
    chosen = rng.sample(list(makers), rng.randint(1, 3))
    chosen += rng.choice([[], [], ["not"], ["if", "then"], ["properties"]]) if depth else []
    return {keyword: makers[keyword]() for keyword in chosen}


def spellings(value):
    """Return a value's JSON with its keys in every order, of which a grammar allows only some."""
    if isinstance(value, list):
        return [f"[{', '.join(items)}]" for items in product(*map(spellings, value))]
    if not isinstance(value, dict):
        return [json.dumps(value)]
    members = [[f'"{key}": {text}' for text in spellings(v)] for key, v in value.items()]
    return [f"{{{', '.join(row)}}}" for order in permutations(members) for row in product(*order)]


def allows(ll_matcher, text):
    """Work as `accepts` does, without a message to another process for each byte."""
    ll_matcher = ll_matcher.deep_copy()
    return ll_matcher.consume_tokens(list(text.encode())) and ll_matcher.is_accepting()


@pytest.mark.parametrize("seed", range(4))
def test_every_valid_value_is_allowed_and_no_other_unless_something_is_named(compiler, seed):
    rng = random.Random(seed)
    num_exact = 0
    for _ in range(50):
        schema = random_schema(rng, 2) | {"$defs": {"shared": random_schema(rng, 0)}}
        validator = jsonschema.Draft202012Validator(schema)
        values = SCALARS + [random_value(rng) for _ in range(25)]
        try:
            matcher, unenforced = compile_schema(compiler, schema)
        except RequestError as error:
            assert re.search("nsatisfiable|no (value|text) fits", str(error)), schema
            assert not any(map(validator.is_valid, values)), schema
            continue
        local = grammar_worker._compile(matcher.grammar, llguidance.LLTokenizer("byte"))
        num_exact += not unenforced
        for value in values:
            if (is_valid := validator.is_valid(value)) or not unenforced:
                is_allowed = any(allows(local, text) for text in spellings(value))
                assert is_allowed == is_valid, (schema, value)
    assert num_exact >= 10, "too few schemas were exact"


def test_a_translated_pattern_matches_all_that_the_original_does():
    rng = random.Random(0)
    pieces = [*"ab.^$|*?()))", "(?=", "(?!", "(?:", "(?<!a)", r"\b", r"\1", "[^a]", "^(?=", "+?"]
    texts = ["".join(letters) for n in range(4) for letters in product("ab ", repeat=n)]
    num_checked = 0
    for _ in range(20_000):
        pattern = "".join(rng.choices(pieces, k=rng.randint(1, 7)))
        try:
            original = re.compile(pattern)
        except re.error:
            continue
        regexes, omitted = patterns.translate(pattern)
        num_checked += 1
        for text in texts:
            is_match = all(re.search(regex, text) for regex in regexes)
            assert is_match == bool(original.search(text)) or (is_match and omitted), pattern
    assert num_checked > 1000
