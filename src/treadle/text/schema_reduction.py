"""Reduces a JSON schema to the keywords that llguidance has, and names what is lost on the way.

Every value that fits a schema fits its reduction. If nothing is lost, no other value does.
"""

import json
import sys
from collections.abc import Collection, Iterator
from functools import partial
from itertools import permutations
from typing import Any, NamedTuple

from treadle.errors import RequestError
from treadle.text import patterns, schemas
from treadle.text.schema_algebra import (
    BOUNDS,
    TYPE_OF_KEYWORD,
    UNIONS,
    Reduced,
    all_of,
    any_of,
    combine,
    is_exact_in_floats,
    is_small,
    is_writable_bound,
    violations,
    whole,
    widened_constant,
)
from treadle.text.schema_document import SchemaDocument
from treadle.text.schemas import FORMAT_PATTERNS, FORMATS, OBJECT_KEYWORDS, Schema

MAX_STEPS = 500_000  # schemas and listed values, in one request's reductions
MAX_PATH_LENGTH = 80  # characters
MAX_SET_SIZE = 4  # the values of a set whose every order is listed
DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
# llguidance takes these in some schemas and not in others, which only compiling tells apart.
DOUBTFUL = {"not", "if", "propertyNames", "patternProperties", "pattern", "multipleOf", *UNIONS}
DOUBTFUL |= {"minProperties", "maxProperties", "uniqueItems", *DEPENDENCIES, *BOUNDS}


class Use(NamedTuple):
    """Identifies a keyword at one place in a document."""

    keyword: str
    node_id: int


class Reduction:
    """Holds a document's reduced `schema`, the `doubtful` uses within that, and its `losses`.

    The uses in `dropped` are left out. With `is_flat`, so is whatever constrains the outermost
    object as a whole. `num_steps` is how much of MAX_STEPS the request's other schemas took.
    """

    def __init__(
        self, document: SchemaDocument, dropped: Collection[Use], is_flat: bool, num_steps: int = 0
    ) -> None:
        self.losses: dict[tuple[str, str], None] = {}  # each a property's path, and what it lacks
        self.doubtful: list[Use] = []
        self._document = document
        self._dropped = dropped
        self._is_flat = is_flat
        self.num_steps = num_steps
        self._names: dict[tuple[int, bool, bool], str] = {}
        self._referred: list[tuple[object, str, bool]] = []
        root = self._reduce(document.root, "")
        definitions = {  # the list grows meanwhile, so a chain of references needs no recursion
            str(index): (self._negate if is_negated else self._reduce)(node, path)
            for index, (node, path, is_negated) in enumerate(self._referred)
        }
        if root is False:
            raise RequestError("no value fits the schema")
        self.schema: Schema = {} if root is True else root
        if definitions:
            self.schema["$defs"] = definitions

    def _reduce(self, node: Any, path: str) -> Reduced:
        """Return the reduction of the schema of the property at `path`."""
        if isinstance(node, bool):
            return node
        own = self._kept_keywords(node, path)
        reduced: Schema = {}
        parts: list[Reduced] = []  # that a value must fit too
        for keyword, value in own.items():
            match keyword:
                case "$ref":
                    parts.append(self._follow(node, path))
                case "anyOf" | "oneOf":
                    parts.append(any_of([self._reduce(option, path) for option in value]))
                case "allOf":
                    parts += (self._reduce(part, path) for part in value)
                case "not":
                    parts.append(whole(self._negate(value, path)))
                case "if" if own.keys() & {"then", "else"}:
                    then, other = (
                        self._reduce(own.get(key, True), path) for key in ("then", "else")
                    )
                    parts.append(whole(self._conditional(value, then, other, path)))
                case "dependencies" | "dependentRequired" | "dependentSchemas":
                    parts += map(whole, self._dependencies(value, path))
                case "pattern" | "format":
                    parts += self._string_parts(keyword, own, path)
                case "properties":
                    reduced[keyword] = {
                        k: self._reduce(v, _join(path, k)) for k, v in value.items()
                    }
                case "prefixItems":
                    reduced[keyword] = [self._reduce(item, _join(path, "*")) for item in value]
                case "items":
                    reduced[keyword] = self._reduce(value, _join(path, "*"))
                case "const" | "enum" if not is_exact_in_floats(value):
                    self._lose(path, f"{keyword}, which has an integer with too many digits")
                    values = [value] if keyword == "const" else value
                    parts.append(any_of(map(widened_constant, values)))
                case _ if keyword in BOUNDS and not is_writable_bound(keyword, value, own):
                    if value * BOUNDS[keyword] < sys.float_info.max:  # or every float is within it
                        self._lose(path, keyword)
                case "contains" if own.get("minContains") == 0 and "maxContains" not in own:
                    pass
                case "contains" | "$dynamicRef" | "$recursiveRef":
                    self._lose(path, keyword)
                case "additionalItems" | "unevaluatedItems" | "unevaluatedProperties":
                    if value not in (True, {}):
                        self._lose(path, keyword)
                case "additionalProperties" | "patternProperties" | "propertyNames" | "uniqueItems":
                    pass  # they depend on the others
                case "if" | "then" | "else" | "minContains" | "maxContains":
                    pass
                case _:
                    reduced[keyword] = value
        self._add_unlisted_keys(own, reduced, path)
        if own.get("uniqueItems") and own.get("maxItems", 2) > 1:
            self._make_unique(own, reduced, path)
        # llguidance orders an object's keys as it meets them, and a base's come first.
        first_key = next((key for key in own if key in (*UNIONS, "properties")), None)
        return combine(reduced, parts, parts_first=first_key in ("$ref", "allOf"))

    def _kept_keywords(self, node: Schema, path: str) -> Schema:
        """Return the keywords of a schema that bear on its types, and that are not left out."""
        own = self._keywords(node)
        types = schemas.declared_types(own)
        types |= {"number"} if "integer" in types else set()
        own = {
            k: v for k, v in own.items() if k not in TYPE_OF_KEYWORD or TYPE_OF_KEYWORD[k] in types
        }
        if not own.keys() & {*UNIONS, "if", "dependencies", "dependentSchemas", "contains"}:
            for kind, plain in (("Items", "items"), ("Properties", "additionalProperties")):
                if f"unevaluated{kind}" in own:
                    own.setdefault(plain, own.pop(f"unevaluated{kind}"))
        is_union = len(own.keys() - {"type"}) == 1 and len(own.get("allOf", ())) < 2
        is_flat = self._is_flat and not path
        for keyword in list(own):
            is_lone_union = is_union and keyword in UNIONS
            if keyword not in own or (is_lone_union and (is_flat or len(own) == 1)):
                continue
            is_unwritable = is_flat and keyword not in ("type", "then", "else", *OBJECT_KEYWORDS)
            if keyword == "propertyNames" and own[keyword] in (True, {}, {"type": "string"}):
                del own[keyword]
            elif is_unwritable or Use(keyword, id(node)) in self._dropped:
                if keyword == "$ref" and not is_flat:
                    self._lose(path, "the keywords beside $ref")
                    return {keyword: own[keyword]}
                self._lose(path, keyword)
                del own[keyword]
                if keyword == "patternProperties":
                    own.pop("additionalProperties", None)
            elif keyword in DOUBTFUL:
                self.doubtful.append(Use(keyword, id(node)))
        return own

    def _negate(self, node: Any, path: str) -> Reduced:
        """Return the reduction of the schema for the values that do not fit a schema."""
        if isinstance(node, bool):
            return not node
        own = self._keywords(node)
        options: list[Reduced] = []
        for keyword, value in own.items():
            match keyword:
                case "$ref":
                    options.append(whole(self._follow(node, path, is_negated=True)))
                case "anyOf":
                    options.append(all_of([self._negate(option, path) for option in value]))
                case "allOf":
                    options += (self._negate(part, path) for part in value)
                case "not":
                    options.append(self._reduce(value, path))
                case "if":
                    then, other = (
                        self._negate(own.get(key, True), path) for key in ("then", "else")
                    )
                    options.append(self._conditional(value, then, other, path))
                case "properties":
                    for key, child in value.items():
                        wrong = {key: self._negate(child, _join(path, key))}
                        option = {"type": "object", "properties": wrong, "required": [key]}
                        options.append(wrong[key] is not False and option)
                case "contains" if not own.keys() & {"minContains", "maxContains"}:
                    options.append(
                        {"type": "array", "items": self._negate(value, _join(path, "*"))}
                    )
                case "then" | "else":
                    pass
                case _:
                    lose = partial(self._lose, path, f"the negation of {keyword}")
                    options.append(violations(keyword, value, lose))
        return any_of(options)

    def _conditional(self, condition: object, then: Reduced, other: Reduced, path: str) -> Reduced:
        """Return the schema that is `then` for what fits a condition, and `other` for the rest."""
        holds, fails = self._refer(condition, path), self._refer(condition, path, is_negated=True)
        return any_of([all_of([whole(holds), then]), all_of([whole(fails), other])])

    def _dependencies(self, dependencies: Schema, path: str) -> Iterator[Reduced]:
        """Yield, for each key that needs others, the schema in which it is absent or has them."""
        for key, needs in dependencies.items():
            met = {"required": needs} if isinstance(needs, list) else self._reduce(needs, path)
            yield any_of([{"properties": {key: False}}, met])

    def _string_parts(self, keyword: str, own: Schema, path: str) -> list[Reduced]:
        """Return the schemas that stand for a string's `pattern` or its `format`."""
        if keyword == "pattern":
            regexes, omitted = patterns.translate(own[keyword])
            for what in omitted:
                self._lose(path, f"{what} in pattern")
            return [{"pattern": regex} for regex in regexes]
        name = own[keyword]
        # Zod's pattern for a time may forbid the time zone that the format requires.
        if name not in FORMATS or (
            name in ("time", "date-time") and own.get("pattern", "")[-1:] == "$"
        ):
            return []
        return [{"pattern": FORMAT_PATTERNS[name]} if name in FORMAT_PATTERNS else {"format": name}]

    def _add_unlisted_keys(self, own: Schema, reduced: Schema, path: str) -> None:
        """Add what a schema says of the keys that `properties` does not list."""
        inner_path = _join(path, "*")
        others = own.get("additionalProperties", True)
        by_pattern: Schema = {}
        for pattern, child in own.get("patternProperties", {}).items():
            regexes, omitted = patterns.translate(pattern)
            if omitted or len(regexes) > 1:
                self._lose(path, "patternProperties")
                others = True
            else:
                regex, child = regexes[0], self._reduce(child, inner_path)
                by_pattern[regex] = all_of([by_pattern.get(regex, True), child])
        if by_pattern:
            reduced["patternProperties"] = by_pattern
        if (names := self._resolve(own.get("propertyNames", True))) not in ({}, {"type": "string"}):
            listed = reduced.get("properties", {})
            keys = schemas.listed_values({"type": "string", **names})
            if keys and not by_pattern:
                allowed = set(keys)
                value = others is not False and self._refer(others, inner_path)
                kept = {key: child for key, child in listed.items() if key in allowed}
                reduced["properties"] = kept | {key: value for key in keys if key not in kept}
                others = False
            elif not (listed or by_pattern) and (keys_regex := self._key_regex(names, path)):
                reduced["patternProperties"] = {keys_regex: self._reduce(others, inner_path)}
                others = False
            else:
                self._lose(path, "propertyNames")
        if others is not True or "additionalProperties" in own or "patternProperties" in own:
            reduced["additionalProperties"] = self._reduce(others, inner_path)

    def _key_regex(self, names: Schema, path: str) -> str | None:
        """Return a regex that the keys allowed by `propertyNames` match, if it implies one."""
        regexes, omitted = patterns.translate(names["pattern"]) if "pattern" in names else ([], [])
        format = names.get("format", "")
        if not regexes and (regex := FORMAT_PATTERNS.get(format)):
            regexes.append(regex)
        if names.keys() & {"minLength", "maxLength"}:
            bounds = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
            regexes.append(f"^{patterns.ANY_CHARACTER}{{{bounds}}}$")
        is_simple = schemas.is_simple(
            {"type": "string", **names}, "string", *schemas.KEYWORDS_BY_TYPE["string"]
        )
        has_format = format in FORMATS - FORMAT_PATTERNS.keys()
        if regexes and (omitted or len(regexes) > 1 or has_format or not is_simple):
            self._lose(path, "a part of propertyNames")
        return regexes[0] if regexes else "^" if is_simple and not has_format else None

    def _make_unique(self, own: Schema, reduced: Schema, path: str) -> None:
        """Enforce `uniqueItems` by listing the arrays, if their items have only a few values."""
        items = {} if "prefixItems" in own else self._resolve(own.get("items", True))
        values = [True, False] if items == {"type": "boolean"} else schemas.listed_values(items)
        is_listable = all(isinstance(value, str | bool) or is_small(value) for value in values)
        values = list({(v, isinstance(v, bool)): v for v in values}.values()) if is_listable else []
        if (
            not 0 < len(values) <= MAX_SET_SIZE
            or own.keys() & {"enum", "const"}
            or own.get("type") != "array"
        ):
            self._lose(path, "uniqueItems")
            if values:
                reduced["maxItems"] = min(len(values), own.get("maxItems", len(values)))
            return
        low, high = reduced.pop("minItems", 0), reduced.pop("maxItems", MAX_SET_SIZE)
        sizes = (size for size in range(len(values) + 1) if low <= size <= high)
        del reduced["items"]
        reduced["enum"] = [list(array) for size in sizes for array in permutations(values, size)]
        self._spend(len(reduced["enum"]) * len(json.dumps(values)) // 8)

    def _resolve(self, node: Any) -> Schema:
        """Return a schema's keywords, or its target's if it is only a reference."""
        if isinstance(node, dict) and self._keywords(node).keys() == {"$ref"}:
            target = self._document.target(node)
            node = node if target is None else target
        return {} if node is True else {"not": {}} if node is False else self._keywords(node)

    def _follow(self, node: Schema, path: str, is_negated: bool = False) -> Reduced:
        """Return the reduction of a schema's `$ref`, or of its negation."""
        if (target := self._document.target(node)) is None:
            self._lose(path, "a $ref to another document")
            return True
        return self._refer(target, path, is_negated)

    def _refer(self, node: object, path: str, is_negated: bool = False) -> Reduced:
        """Return a reference to the reduction of a schema or its negation, which is made once."""
        if isinstance(node, bool):
            return node != is_negated
        key = (id(node), is_negated, self._is_flat and not path)
        if key not in self._names:
            self._names[key] = f"#/$defs/{len(self._referred)}"
            self._referred.append((node, path, is_negated))
        return {"$ref": self._names[key]}

    def _keywords(self, node: object) -> Schema:
        own = self._document.keywords(node)
        self._spend(1 + sum(len(value) for value in own.values() if isinstance(value, list | dict)))
        self._spend(
            (len(own.get("pattern", "")) + len(json.dumps(own.get("const", own.get("enum"))))) // 16
        )
        return own

    def _spend(self, num_steps: int) -> None:
        self.num_steps += num_steps
        if self.num_steps > MAX_STEPS:
            raise RequestError(f"it has more than {MAX_STEPS:,} parts, once it is expanded")

    def _lose(self, path: str, what: str) -> None:
        self.losses[path, what] = None


def _join(path: str, key: str) -> str:
    """Return the path of a property within another, or only the end of a long one."""
    path = f"{path}.{key}" if path else key or "."
    return path if len(path) <= MAX_PATH_LENGTH else f"...{path[3 - MAX_PATH_LENGTH :]}"
