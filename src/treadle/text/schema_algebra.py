"""Builds the schemas that llguidance takes: unions, intersections, negations and numbers."""

from collections.abc import Callable, Iterable
from decimal import Decimal
from itertools import pairwise
from typing import Any

from treadle.text import patterns
from treadle.text.schemas import FORMATS, KEYWORDS_BY_TYPE, Schema, declared_types, types_of_value

Reduced = Schema | bool
UNIONS = ("$ref", "anyOf", "oneOf", "allOf")
BOUNDS = {"minimum": -1, "exclusiveMinimum": -1, "maximum": 1, "exclusiveMaximum": 1}  # outward
# Each bound with the one that negates it, and what that adds to its value.
OPPOSITES = {
    "minimum": ("exclusiveMaximum", 0),
    "maximum": ("exclusiveMinimum", 0),
    "exclusiveMinimum": ("maximum", 0),
    "exclusiveMaximum": ("minimum", 0),
} | {
    f"{bound}{count}": (f"{opposite}{count}", step)
    for count in ("Length", "Items", "Properties")
    for bound, opposite, step in (("min", "max", -1), ("max", "min", 1))
}
TYPE_OF_KEYWORD = {key: name for name, keys in KEYWORDS_BY_TYPE.items() for key in keys}


def any_of(options: Iterable[Reduced]) -> Reduced:
    """Return the schema of the values that fit any of these."""
    kept = [option for option in options if option is not False]
    if any(option is True for option in kept):
        return True
    return {"anyOf": kept} if len(kept) > 1 else bool(kept) and kept[0]


def all_of(parts: Iterable[Reduced]) -> Reduced:
    """Return the schema of the values that fit all of these."""
    kept = [part for part in parts if part is not True]
    if any(part is False for part in kept):
        return False
    return {"allOf": kept} if len(kept) > 1 else not kept or kept[0]


def combine(reduced: Schema, parts: list[Reduced], parts_first: bool) -> Reduced:
    """Return the schema of the values that fit `reduced` and all the parts."""
    rest = all_of(parts)
    if rest is True or rest is False:
        return rest and (reduced or True)
    if not reduced:
        return rest
    if len(rest) > 1 or not rest.keys() <= {*UNIONS, "pattern", "format"}:
        rest = {"allOf": [rest]}
    return rest | reduced if parts_first else reduced | rest


def whole(schema: Reduced) -> Reduced:
    """Return a schema with a keyword that changes nothing, but has it compiled in one piece.

    A branch that no value fits is then left out. As a definition or a subgrammar, it is an error.
    """
    return schema if isinstance(schema, bool) else {"minLength": 0, **schema}


def violations(keyword: str, value: Any, lose: Callable[[], None]) -> Reduced:
    """Return the schema of the values that a keyword refuses, without looking into subschemas.

    If it calls `lose`, other values fit that schema too.
    """
    typed = {"type": TYPE_OF_KEYWORD[keyword]} if keyword in TYPE_OF_KEYWORD else {}
    if keyword in OPPOSITES:
        opposite, step = OPPOSITES[keyword]
        return not (step and value + step < 0) and typed | {opposite: value + step}
    if keyword == "required":
        return any_of(typed | {"properties": {key: False}} for key in value)
    if keyword == "type":
        types = declared_types({"type": value})
        if "integer" in types and "number" not in types:
            lose()
        others = [name for name in KEYWORDS_BY_TYPE if name not in {*types, "integer"}]
        return bool(others) and {"type": others}
    if keyword in ("const", "enum"):
        return _other_values([value] if keyword == "const" else value, lose)
    allows_all = value is False if keyword == "uniqueItems" else value is True or value == {}
    if (allows_all and keyword != "contains") or (keyword == "format" and value not in FORMATS):
        return False
    lose()
    return typed or True


def _other_values(values: list[Any], lose: Callable[[], None]) -> Reduced:
    """Return the schema of every value but these."""
    words = [v for v in values if isinstance(v, str) and len(v) <= patterns.MAX_EXCLUDED_LENGTH]
    numbers = [v for v in values if "number" in types_of_value(v) and is_small(v)]
    constants = [v for v in values if v is None or isinstance(v, bool)]
    if len(words) + len(numbers) + len(constants) < len(values):
        lose()
    options: list[Reduced] = [{"type": ["array", "object"]}]
    options += ({"const": v} for v in (None, True, False) if v not in constants)
    options.append({"type": "string"} | ({"pattern": patterns.none_of(words)} if words else {}))
    for ends in pairwise([None, *sorted(set(numbers)), None]):
        bounds = zip(("exclusiveMinimum", "exclusiveMaximum"), ends, strict=True)
        options.append({"type": "number"} | {key: end for key, end in bounds if end is not None})
    return any_of(options)


def is_small(value: object) -> bool:
    """Return whether a value is null, or a number within the integers that floats have."""
    return value is None or (isinstance(value, int | float) and abs(value) <= 1 << 53)


def is_writable_bound(keyword: str, bound: float, schema: Schema) -> bool:
    """Return whether llguidance takes a bound. It reads a huge maximum of integers as 2**63 - 1."""
    is_integer_maximum = keyword == "maximum" and bound > 0 and schema.get("type") == "integer"
    return is_integer_maximum or abs(bound) <= (1 << 63) - 1024


def is_exact_in_floats(value: object) -> bool:
    """Return whether llguidance, which keeps every number as a float, would write this value."""
    if isinstance(value, list | dict):
        return all(map(is_exact_in_floats, value.values() if isinstance(value, dict) else value))
    if type(value) is not int:
        return True
    rounded = float(str(value))
    return bool(value == (rounded if abs(value) < 1 << 63 else Decimal(repr(rounded))))


def widened_constant(value: object) -> Schema:
    """Return the schema of one value, or of its whole type if llguidance cannot write it."""
    return {"const": value} if is_exact_in_floats(value) else {"type": min(types_of_value(value))}
