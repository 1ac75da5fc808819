"""Splits a JSON schema into simple alternatives, to type and to enforce arguments outside JSON."""

from typing import Any

Schema = dict[str, Any]

_BOUNDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
KEYWORDS_BY_TYPE = {
    "string": {"minLength", "maxLength", "pattern", "format"},
    "integer": _BOUNDS,
    "number": _BOUNDS,
    "boolean": set(),
    "null": set(),
    "array": {"items", "minItems", "maxItems", "prefixItems", "additionalItems", "uniqueItems"}
    | {"contains", "minContains", "maxContains", "unevaluatedItems"},
    "object": {"properties", "required", "additionalProperties", "patternProperties"}
    | {"propertyNames", "minProperties", "maxProperties", "unevaluatedProperties"}
    | {"dependencies", "dependentRequired", "dependentSchemas"},
}
UNTYPED_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", "then", "else", "enum", "const"}
UNTYPED_KEYWORDS |= {"$dynamicRef", "$recursiveRef"}
OBJECT_KEYWORDS = ("properties", "required", "additionalProperties")  # which any syntax can follow
KEYWORDS = UNTYPED_KEYWORDS.union({"type"}, *KEYWORDS_BY_TYPE.values())  # the rest only annotate
_UUID = "^H{8}-H{4}-%sH{3}-%sH{3}-H{12}$".replace("H", "[0-9a-fA-F]")
_BASE64 = "^(?:C{4})*(?:C{2}==|C{3}=)?$".replace("C", "[A-Za-z0-9+/]")
FORMAT_PATTERNS = {f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)} | {
    "uuid": _UUID % ("[0-9a-fA-F]", "[0-9a-fA-F]"),
    "base64": _BASE64,
    "byte": _BASE64,
    "base64url": "^(?:C{4})*(?:C{2}(?:==)?|C{3}=?)?$".replace("C", "[A-Za-z0-9_-]"),
}
# llguidance has the formats without a pattern here. Any other format only annotates.
FORMATS = {"date-time", "date", "time", "duration", "email", "hostname", "ipv4", "ipv6", "uri"}
FORMATS |= FORMAT_PATTERNS.keys()
_PYTHON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", list: "array"}


def alternatives(schema: object, root: Schema) -> list[Schema]:
    """Return schemas, without annotations, such that a value fits `schema` if it fits any of them.

    References into `root` and unions are followed, and each result has one type, unless it has one
    of UNTYPED_KEYWORDS. What is not a schema allows any value.
    """
    found: list[Schema] = []
    pending: list[tuple[object, object]] = [(schema, None)]  # each with its parent's type
    seen = set()
    while pending:
        node, outer_type = pending.pop()
        if node is False or id(node) in seen:
            continue
        seen.add(id(node))
        own = {k: v for k, v in node.items() if k in KEYWORDS} if isinstance(node, dict) else {}
        if str(own.get("format")) not in FORMATS:
            own.pop("format", None)
        if outer_type:
            own["type"] = _common_types(own, {"type": outer_type})
            if not own["type"]:
                continue
        if children := _children(own, root):
            pending += ((child, own.get("type")) for child in reversed(children))
        elif own.keys() & UNTYPED_KEYWORDS or not declared_types(own) <= KEYWORDS_BY_TYPE.keys():
            found.append(own)
        else:
            found += (
                {key: own[key] for key in own if key in keywords} | {"type": name}
                for name, keywords in KEYWORDS_BY_TYPE.items()
                if name in declared_types(own)
            )
    return found


def _children(schema: Schema, root: Schema) -> list[object]:
    """Return the schemas that a reference or a union stands for, if nothing else constrains it."""
    if len(schema.keys() - {"type"}) != 1:
        return []
    match schema:
        case {"anyOf": [*children]} | {"oneOf": [*children]}:
            return children
        case {"allOf": [child]}:
            return [child]
        case {"$ref": str(reference)} if reference == "#" or reference.startswith("#/"):
            target: object = root
            for step in reference.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.get(key) if isinstance(target, dict) else None
            return [] if target is None else [target]
    return []


def _common_types(first: Schema, second: Schema) -> str | list[str]:
    """Return the `type` of the values whose type both schemas allow."""
    types = [declared_types(first), declared_types(second)]
    common = set.intersection(*(t | {"integer"} if "number" in t else t for t in types))
    names = sorted(common - {"integer"} if "number" in common else common)
    return names[0] if len(names) == 1 else names


def declared_types(schema: Schema) -> set[str]:
    """Return the types that a schema's `type` names, which without one are all of them."""
    declared = schema.get("type", list(KEYWORDS_BY_TYPE))
    return set(map(str, declared if isinstance(declared, list) else [declared]))


def types_of_value(value: object) -> set[str]:
    """Return the names of the types that a JSON value belongs to."""
    name = "null" if value is None else _PYTHON_TYPES.get(type(value), "object")
    return {name, "number"} if name == "integer" else {name}


def listed_values(schema: Schema) -> list[Any]:
    """Return the values of an alternative that is only an `enum` or a `const`, or else none."""
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if len(schema.keys() - {"type"}) != 1 or not isinstance(values, list):
        return []
    types = declared_types(schema)
    return [value for value in values if types_of_value(value) & types]


def possible_types(schema: Schema) -> set[str]:
    """Return the types that an alternative's values may have."""
    return set().union(*map(types_of_value, listed_values(schema))) or declared_types(schema)


def is_simple(schema: Schema, type_name: str, *keywords: str) -> bool:
    """Return whether an alternative has this type, and no constraints but these keywords."""
    return schema.get("type") == type_name and schema.keys() <= {"type", *keywords}


def is_free_text(schema: Schema) -> bool:
    """Return whether an alternative is a string that only its length may constrain."""
    return is_simple(schema, "string", "minLength", "maxLength")
