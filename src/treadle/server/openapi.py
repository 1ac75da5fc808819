"""Builds the server's OpenAPI document from the types that decode its request bodies."""

from collections.abc import Iterable, Mapping

import msgspec

from treadle.server.responses import Json

RESPONSES = {
    "200": {"description": "The reply."},
    "default": {"description": "An error, in OpenAI's shape."},
}
NAME_PARAMETER = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}


def build_openapi_document(
    version: str, post_bodies: Mapping[str, type], get_paths: Iterable[str]
) -> Json:
    """Return an OpenAPI 3.1 document for these POST paths, with their body types, and GET paths.

    The only path parameter that it knows is `{name}`.
    """
    schemas, components = msgspec.json.schema_components(
        post_bodies.values(), ref_template="#/components/schemas/{name}"
    )
    paths: Json = {}
    for path in get_paths:
        parameters = [NAME_PARAMETER] if "{name}" in path else []
        paths[path] = {"get": {"parameters": parameters, "responses": RESPONSES}}
    for path, schema in zip(post_bodies, schemas, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"requestBody": body, "responses": RESPONSES}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Treadle", "version": version},
        "paths": paths,
        "components": {"schemas": components},
    }
