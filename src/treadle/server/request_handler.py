"""Reads and checks HTTP requests within the server's limits, for every API dialect."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

from fastapi import Request, Response

from treadle.frontend import Frontend
from treadle.server.endpoint import Endpoint
from treadle.server.engine_client import EngineClient
from treadle.server.errors import HTTPStatusError
from treadle.server.generation_response import GenerationResponse
from treadle.server.limits import QueueLimit
from treadle.server.options import ServerOptions
from treadle.server.request_body import BodyT, decode_body
from treadle.server.responses import Json, json_response

MAX_BODY_BYTES = 32 << 20
MAX_TOTAL_BODY_BYTES = 256 << 20  # of all the requests in the server
READ_TIMEOUT_SECONDS = 60.0


class RequestHandler:
    """Takes a request from its first byte to its response, or refuses it if the server is full.

    Decoding, tokenizing and compiling grammars run on worker threads, off the event loop.
    """

    def __init__(
        self, frontend: Frontend, model_names: Sequence[str], options: ServerOptions
    ) -> None:
        self.frontend = frontend
        self.model_names = model_names
        self.choice_limit = QueueLimit(options.max_num_queued_reqs, "choices")
        self._token_limit = QueueLimit(options.max_num_queued_tokens, "prompt tokens")
        self._byte_limit = QueueLimit(MAX_TOTAL_BODY_BYTES, "bytes of bodies")
        # Grammars have their own threads, so that no number of schemas delays a plain request.
        self._grammar_executor = ThreadPoolExecutor(2, "grammar")
        # Creating the compiler holds the GIL, so do it before there are streams to hold up.
        self._grammar_executor.submit(frontend.grammar_compiler)

    def check_model_name(self, name: str | None) -> None:
        """Raise a 404 error if a request names a model that this server does not serve."""
        if name and name not in self.model_names:
            problem = f"This server's model is {self.model_names[0]!r}, not {name[:200]!r}."
            raise HTTPStatusError(404, problem, "model_not_found", "model")

    async def prepare_generation(
        self, request: Request, endpoint_type: type[Endpoint]
    ) -> GenerationResponse:
        """Read and check a request to generate text, and return the response that will run it.

        The request counts against the server's limits until that response has been sent.
        """
        engine_client: EngineClient = request.app.state.engine_client
        if error := engine_client.health_error():
            raise error
        with ExitStack() as reservations:
            with self.choice_limit.reserve(1):  # until the number of choices is known
                body = await self._read_body(request, endpoint_type.body_type, reservations)
                executor = self._grammar_executor if body.needs_grammar else None
                endpoint = await asyncio.get_running_loop().run_in_executor(
                    executor, endpoint_type, body, self.frontend, self.model_names[0]
                )
            num_prompt_tokens = sum(len(choice.request.prompt) for choice in endpoint.choices)
            reservations.enter_context(self.choice_limit.reserve(len(endpoint.choices)))
            reservations.enter_context(self._token_limit.reserve(num_prompt_tokens))
            return GenerationResponse(endpoint, engine_client, reservations.pop_all())

    async def run_in_thread(
        self, request: Request, body_type: type[BodyT], respond: Callable[[BodyT, Frontend], Json]
    ) -> Response:
        """Answer a request that needs no engine, by calling `respond` on a worker thread."""
        with ExitStack() as reservations:
            body = await self._read_body(request, body_type, reservations)
            return await asyncio.to_thread(lambda: json_response(respond(body, self.frontend)))

    async def _read_body(
        self, request: Request, body_type: type[BodyT], reservations: ExitStack
    ) -> BodyT:
        """Receive and decode a body within the limits on size and time, and check its model name.

        Its bytes count against the server's limit until `reservations` is closed.
        """
        too_large = HTTPStatusError(413, f"The body may be at most {MAX_BODY_BYTES >> 20} MiB.")
        if int(request.headers.get("content-length", 0)) > 2 * MAX_BODY_BYTES:
            raise too_large  # a smaller one is read, or its client might never see the response
        raw = bytearray()
        try:
            async with asyncio.timeout(READ_TIMEOUT_SECONDS):
                async for chunk in request.stream():
                    raw += chunk
                    if len(raw) > MAX_BODY_BYTES:
                        raise too_large
                    reservations.enter_context(self._byte_limit.reserve(len(chunk)))
        except TimeoutError:
            problem = f"The body took over {READ_TIMEOUT_SECONDS:.0f} s to come."
            raise HTTPStatusError(408, problem) from None
        body = await asyncio.to_thread(decode_body, bytes(raw), body_type)
        self.check_model_name(body.model)
        return body
