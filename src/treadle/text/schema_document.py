"""Reads a JSON schema of any draft: checks its keywords' types, and follows its references."""

import json
import reprlib
from typing import Any
from urllib.parse import unquote, urldefrag, urljoin

from treadle.errors import RequestError
from treadle.text.schemas import KEYWORDS, KEYWORDS_BY_TYPE, Schema, declared_types

MAX_ID_LENGTH = 2048  # characters
_SINCE_2020 = {"prefixItems", "$dynamicRef"}
_SINCE_2019 = _SINCE_2020 | {"dependentRequired", "dependentSchemas", "minContains", "maxContains"}
_SINCE_2019 |= {"unevaluatedItems", "unevaluatedProperties", "$recursiveRef"}
_SINCE_7 = _SINCE_2019 | {"if", "then", "else"}
# The keywords that each draft lacks, by a part of its `$schema`.
LACKING = {
    "draft-04": _SINCE_7 | {"const", "contains", "propertyNames"},
    "draft-06": _SINCE_7,
    "draft-07": _SINCE_2019,
    "2019-09": _SINCE_2020 | {"dependencies"},
    "2020-12": {"dependencies"},
}
_KINDS: dict[tuple[type, ...], str] = {
    (dict,): "properties patternProperties dependencies dependentRequired dependentSchemas",
    (list,): "required enum anyOf oneOf allOf prefixItems",
    (str,): "$ref pattern format",
    (bool,): "uniqueItems",
    (int, float): "minimum maximum multipleOf minLength maxLength minItems maxItems minProperties "
    "maxProperties minContains maxContains",
    (int, float, bool): "exclusiveMinimum exclusiveMaximum",
}
VALUE_TYPES = {keyword: kinds for kinds, words in _KINDS.items() for keyword in words.split()}


class SchemaDocument:
    """Holds one whole schema, which may be given as JSON text. An invalid one is a RequestError."""

    def __init__(self, schema: object) -> None:
        text = schema if isinstance(schema, str) else json.dumps(schema)
        try:
            root = json.loads(text)
        except ValueError as error:
            raise RequestError(f"it is not valid JSON: {error}") from None
        if root is not True and not isinstance(root, dict):
            raise RequestError("a schema must be a JSON object")
        self.root: Schema = {} if root is True else root
        self.length = len(text)
        self._draft = next((name for name in LACKING if name in str(self.root.get("$schema"))), "")
        self._keywords = KEYWORDS - LACKING.get(self._draft, set())
        self._targets: dict[str, object] = {"": self.root}  # by URI
        self._bases: dict[int, str] = {}  # the URI that each reference is relative to
        if '"$ref"' in text:
            self._index()

    def keywords(self, node: object) -> Schema:
        """Return the keywords that constrain a value, as the newest draft spells them."""
        if not isinstance(node, dict):
            raise RequestError(f"a schema must be an object or a boolean, not {reprlib.repr(node)}")
        own = {key: value for key, value in node.items() if key in self._keywords}
        for key, value in own.items():
            if key in VALUE_TYPES and type(value) not in VALUE_TYPES[key]:
                raise RequestError(f"{key} cannot be {reprlib.repr(value)}")
        if "$ref" in own and self._draft.startswith("draft-"):
            return {"$ref": own["$ref"]}
        types = declared_types(own)
        if not types <= KEYWORDS_BY_TYPE.keys():
            raise RequestError(f"type cannot be {reprlib.repr(own['type'])}")
        if not all(isinstance(key, str) for key in own.get("required", ())):
            raise RequestError("required may hold only strings")
        if isinstance(own.get("items"), list):
            own["prefixItems"], own["items"] = own["items"], own.pop("additionalItems", True)
        elif "prefixItems" not in own:
            own.pop("additionalItems", None)
        for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
            if isinstance(own.get(exclusive), bool) and own.pop(exclusive) and bound in own:
                own[exclusive] = own.pop(bound)
        return own

    def target(self, node: Schema) -> object | None:
        """Return the schema that a node's `$ref` names, or None if it is in another document."""
        uri = _join(self._bases.get(id(node), ""), node["$ref"])
        document, pointer = urldefrag(uri)
        if document not in self._targets:
            return None
        is_anchor = pointer and not pointer.startswith("/")
        target: Any = self._targets.get(uri if is_anchor else document)
        for step in unquote(pointer).split("/")[1:]:
            if isinstance(target, list) and step.isdecimal() and int(step) < len(target):
                target = target[int(step)]
            else:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.get(key) if isinstance(target, dict) else None
        if target is None:
            raise RequestError(f"the $ref {reprlib.repr(node['$ref'])} leads nowhere")
        found: object = target
        return found

    def _index(self) -> None:
        """Find the schemas that have an id or an anchor, and the base of each reference."""
        id_key = "id" if self._draft == "draft-04" else "$id"
        pending: list[tuple[object, str]] = [(self.root, "")]
        while pending:
            node, base = pending.pop()
            if isinstance(node, list):
                pending += ((child, base) for child in node)
            elif isinstance(node, dict):
                if isinstance(name := node.get(id_key), str):
                    uri = _join(base, name).removesuffix("#")
                    if len(uri) > MAX_ID_LENGTH:
                        raise RequestError(f"an $id is longer than {MAX_ID_LENGTH:,} characters")
                    self._targets.setdefault(uri, node)
                    base = urldefrag(uri).url
                for key in ("$anchor", "$dynamicAnchor"):
                    if isinstance(anchor := node.get(key), str):
                        self._targets.setdefault(f"{base}#{anchor}", node)
                if base and "$ref" in node:
                    self._bases[id(node)] = base
                pending += ((child, base) for child in node.values())


def _join(base: str, reference: str) -> str:
    """Return the URI of a reference. `urljoin` would lose a base such as `urn:a`."""
    return base + reference if reference.startswith("#") else urljoin(base, reference)
