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
KEYWORDS = UNTYPED_KEYWORDS.union({"type"}, *KEYWORDS_BY_TYPE.values())  # the rest only annotate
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
        if outer_type:
            own.setdefault("type", outer_type)
        if children := _children(own, root):
            pending += ((child, own.get("type")) for child in reversed(children))
        elif own.keys() & UNTYPED_KEYWORDS or not _declared_types(own) <= KEYWORDS_BY_TYPE.keys():
            found.append(own)
        else:
            found += (
                {key: own[key] for key in own if key in keywords} | {"type": name}
                for name, keywords in KEYWORDS_BY_TYPE.items()
                if name in _declared_types(own)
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


def _declared_types(schema: Schema) -> set[str]:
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
    types = _declared_types(schema)
    return [value for value in values if types_of_value(value) & types]


def possible_types(schema: Schema) -> set[str]:
    """Return the types that an alternative's values may have."""
    return set().union(*map(types_of_value, listed_values(schema))) or _declared_types(schema)


def is_simple(schema: Schema, type_name: str, *keywords: str) -> bool:
    """Return whether an alternative has this type, and no constraints but these keywords."""
    return schema.get("type") == type_name and schema.keys() <= {"type", *keywords}


def is_free_text(schema: Schema) -> bool:
    """Return whether an alternative is a string that only its length may constrain."""
    return is_simple(schema, "string", "minLength", "maxLength")
