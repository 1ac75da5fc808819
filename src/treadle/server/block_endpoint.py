"""Implements what the dialects share that answer a conversation with a sequence of blocks."""

from abc import abstractmethod
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property

from treadle.frontend import Frontend, Prompt
from treadle.server.blocks import BlockBuilder, BlockEvent
from treadle.server.endpoint import BYTES_PER_TOKEN, Endpoint, EndpointBody
from treadle.server.field_limits import TemplateVariables
from treadle.server.responses import Json, encode_named_event
from treadle.server.translation import Translation
from treadle.text.choice import Choice, Delta
from treadle.text.messages import find_image_urls


class TranslatedBody(EndpointBody, kw_only=True, dict=True):
    """The base class of the bodies that hold a conversation in another form than Chat's."""

    chat_template_kwargs: TemplateVariables | None = None

    def translate(self) -> Translation:
        """Return the conversation and its tools, or raise RequestError."""
        raise NotImplementedError

    @cached_property
    def chat(self) -> Translation:
        return self.translate()

    def image_urls(self) -> list[str]:
        return list(find_image_urls(self.chat.messages).values())


class BlockEndpoint(Endpoint):
    """Serves one answer to a TranslatedBody. A subclass formats its blocks and their events.

    A response that is not streamed is made of the same blocks as one that is.
    """

    def __init__(self, body: TranslatedBody, frontend: Frontend, model_name: str) -> None:
        super().__init__(body, frontend, model_name)
        self.left_out += body.chat.left_out
        self.unenforced += body.chat.unenforced
        self.prompt: Prompt = replace(body.chat.render(frontend), cache_salt=body.cache_salt or "")
        self._builder = BlockBuilder()
        self.blocks = self._builder.blocks

    @abstractmethod
    def format_event(self, event: BlockEvent) -> Iterator[Json]:
        """Yield the dialect's events for one event of a block."""

    def encode_events(self, events: Iterable[Json]) -> bytes:
        """Return the dialect's events as server-sent events."""
        return b"".join(map(encode_named_event, events))

    def record_delta(self, delta: Delta) -> None:
        deque(self._builder.add(delta), maxlen=0)

    def encode_delta(self, choice: Choice, delta: Delta) -> bytes:
        events = map(self.format_event, self._builder.add(delta))
        return b"".join(map(self.encode_events, events))

    def estimate_size(self, choice: Choice, delta: Delta) -> int:
        # The events that close a block may repeat all of it.
        tokens = choice.answer.tokens if self._builder.would_close(delta) else delta.tokens
        return len(tokens) * (1 + (choice.params.logprobs or 0)) * BYTES_PER_TOKEN

    @property
    def num_reasoning_tokens(self) -> int:
        return sum(len(block.tokens) for block in self.blocks if block.kind == "reasoning")
