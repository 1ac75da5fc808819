"""Registers the routes of Anthropic's Messages API."""

from fastapi import FastAPI, Request, Response

from treadle.server.anthropic.body import CountTokensBody, MessagesBody
from treadle.server.anthropic.endpoint import MessagesEndpoint
from treadle.server.request_handler import RequestHandler
from treadle.server.tokenization import count_tokens

POST_BODIES = {"/v1/messages": MessagesBody, "/v1/messages/count_tokens": CountTokensBody}
GET_PATHS = ()
DELETE_PATHS = ()


def add_routes(app: FastAPI, handler: RequestHandler) -> None:
    """Add the routes that create a message and that count a conversation's tokens."""

    @app.post("/v1/messages")
    async def create_message(request: Request) -> Response:
        """Generate the assistant's next message in a conversation."""
        return await handler.prepare_generation(request, MessagesEndpoint)

    @app.post("/v1/messages/count_tokens")
    async def count_message_tokens(request: Request) -> Response:
        """Answer with the number of tokens in a conversation's prompt."""
        return await handler.run_in_thread(request, CountTokensBody, count_tokens)
