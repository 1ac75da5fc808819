"""Registers the routes of OpenAI's Responses API."""

from typing import Annotated, Literal

import msgspec
from fastapi import FastAPI, Request, Response

from treadle.errors import RequestError
from treadle.frontend import Frontend
from treadle.server.errors import HTTPStatusError
from treadle.server.openai_responses.body import InputTokensBody, ResponsesBody
from treadle.server.openai_responses.endpoint import ResponsesEndpoint
from treadle.server.openai_responses.store import (
    Item,
    ResponseStore,
    StoredResponse,
    describe_missing,
)
from treadle.server.request_body import convert_fields
from treadle.server.request_handler import RequestHandler
from treadle.server.responses import Json, json_response
from treadle.server.tokenization import count_tokens

POST_BODIES = {"/v1/responses": ResponsesBody, "/v1/responses/input_tokens": InputTokensBody}
GET_PATHS = ("/v1/responses/{id}", "/v1/responses/{id}/input_items")
DELETE_PATHS = ("/v1/responses/{id}",)


class PageQuery(msgspec.Struct):
    """Chooses a page of a list of items."""

    limit: Annotated[int, msgspec.Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"
    after: str | None = None


def add_routes(app: FastAPI, handler: RequestHandler) -> None:
    """Add the routes that create, read and delete responses, and the store that they share."""
    store = app.state.response_store = ResponseStore()

    def find(id: str) -> StoredResponse:
        if response := store.get(id):
            return response
        raise HTTPStatusError(404, describe_missing("Response", id))

    @app.post("/v1/responses")
    async def create_response(request: Request) -> Response:
        """Generate the assistant's next items in a conversation."""
        return await handler.prepare_generation(request, ResponsesEndpoint)

    @app.post("/v1/responses/input_tokens")
    async def count_input_tokens(request: Request) -> Response:
        """Answer with the number of tokens in a conversation's prompt."""
        return await handler.run_in_thread(request, InputTokensBody, _count_input_tokens)

    @app.get("/v1/responses/{id}")
    async def get_response(id: str, request: Request) -> Response:
        """Answer with a stored response."""
        if request.query_params.get("stream", "false") != "false":
            raise RequestError("A stored response cannot be streamed again.", "stream")
        return handler.send_stored(Response(find(id).json, media_type="application/json"))

    @app.delete("/v1/responses/{id}")
    async def delete_response(id: str) -> Response:
        """Drop a stored response."""
        find(id)
        store.delete(id)
        return json_response({"id": id, "object": "response", "deleted": True})

    @app.get("/v1/responses/{id}/input_items")
    async def list_input_items(id: str, request: Request) -> Response:
        """Answer with a page of the conversation that led to a stored response."""
        query = convert_fields(dict(request.query_params), PageQuery, strict=False)
        return handler.send_stored(json_response(_format_page(find(id).input, query)))


def _count_input_tokens(body: InputTokensBody, frontend: Frontend) -> Json:
    return {"object": "response.input_tokens", **count_tokens(body, frontend)}


def _format_page(items: list[Item], query: PageQuery) -> Json:
    if query.order == "desc":
        items = items[::-1]
    if query.after is not None:
        # An id may be there twice, and resuming at the first would never end.
        ends = {item.id: index + 1 for index, item in enumerate(items)}
        if query.after not in ends:
            raise RequestError("after is not the id of one of these items.", "after")
        items = items[ends[query.after] :]
    page = items[: query.limit]
    return {
        "object": "list",
        "data": [msgspec.Raw(item.json) for item in page],
        "first_id": page[0].id if page else "",
        "last_id": page[-1].id if page else "",
        "has_more": len(items) > len(page),
    }
