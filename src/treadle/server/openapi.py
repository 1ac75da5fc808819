"""This server's own OpenAPI document, made from the types that decode its bodies."""

from collections.abc import Iterable, Mapping

import msgspec

from treadle.server.wire import Json


def describe(version: str, bodies: Mapping[str, type], plain_paths: Iterable[str]) -> Json:
    schemas, components = msgspec.json.schema_components(
        bodies.values(), ref_template="#/components/schemas/{name}"
    )
    responses = {
        "200": {"description": "The reply."},
        "default": {"description": "An error, in OpenAI's shape."},
    }
    paths: Json = {}
    for path in plain_paths:
        name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
        paths[path] = {"get": {"parameters": [name] * ("{name}" in path), "responses": responses}}
    for path, schema in zip(bodies, schemas, strict=True):
        body = {"required": True, "content": {"application/json": {"schema": schema}}}
        paths[path] = {"post": {"requestBody": body, "responses": responses}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Treadle", "version": version},
        "paths": paths,
        "components": {"schemas": components},
    }
