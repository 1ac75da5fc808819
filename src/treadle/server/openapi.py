"""Builds the server's OpenAPI document from the types that decode its request bodies."""

import re
from collections.abc import Iterable, Mapping

import msgspec

from treadle.server.responses import Json

RESPONSES = {
    "200": {"description": "The reply."},
    "default": {"description": "An error, in the shape of the route's API."},
}


def build_openapi_document(
    version: str,
    post_bodies: Mapping[str, type],
    get_paths: Iterable[str],
    delete_paths: Iterable[str],
) -> Json:
    """Return an OpenAPI 3.1 document for these paths. Those for POST have their body types."""
    schemas, components = msgspec.json.schema_components(
        post_bodies.values(), ref_template="#/components/schemas/{name}"
    )
    paths: Json = {}
    for method, method_paths in (("get", get_paths), ("delete", delete_paths)):
        for path in method_paths:
            parameters = [
                {"name": name, "in": "path", "required": True, "schema": {"type": "string"}}
                for name in re.findall(r"\{(\w+)\}", path)
            ]
            operation = {"parameters": parameters, "responses": RESPONSES}
            paths.setdefault(path, {})[method] = operation
    for path, schema in zip(post_bodies, schemas, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"requestBody": body, "responses": RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Treadle", "version": version},
        "paths": paths,
        "components": {"schemas": components},
    }
