"""Arranges an answer as a sequence of blocks, each of which opens, grows and closes."""

import io
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import msgspec

from treadle.server.responses import Json
from treadle.text.choice import Delta, Token

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class Block:
    """Holds one stretch of reasoning or of text, or one tool call."""

    index: int
    kind: BlockKind
    call_id: str = ""
    name: str = ""  # of the tool
    tokens: list[Token] = field(default_factory=list)  # with the markup that came before it
    is_closed: bool = False
    is_cut_short: bool = False  # by the limit on tokens
    _text: io.StringIO = field(default_factory=io.StringIO)

    @property
    def text(self) -> str:
        """Return its text so far, which for a call is the arguments as JSON."""
        return self._text.getvalue()

    def append(self, text: str, tokens: list[Token]) -> None:
        self._text.write(text)
        self.tokens += tokens

    def arguments(self) -> Json:
        """Return a call's arguments, or none at all if they are not a whole JSON object."""
        try:
            return msgspec.json.decode(self.text, type=Json)
        except (msgspec.DecodeError, RecursionError):
            return {}


class BlockEvent(NamedTuple):
    """Says that a block has opened, has grown by some text and its tokens, or has closed."""

    action: Literal["open", "grow", "close"]
    block: Block
    text: str = ""
    tokens: tuple[Token, ...] = ()


class BlockBuilder:
    """Turns one choice's deltas into events. One block closes before the next opens."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self._calls: dict[int, Block] = {}  # by the index of the call
        self._tokens: list[Token] = []  # that have given no text yet

    def add(self, delta: Delta) -> Iterator[BlockEvent]:
        """Yield a delta's events, each while the blocks are as that event leaves them."""
        self._tokens += delta.tokens
        for piece in delta.tool_calls:
            if piece.name is None:  # the rest of a call comes before any text that follows it
                yield from self._grow(self._calls[piece.index], piece.arguments)
        if delta.reasoning:
            yield from self._continue("reasoning", delta.reasoning)
        if delta.text:
            yield from self._continue("text", delta.text)
        for piece in delta.tool_calls:
            if piece.name is not None:
                yield from self._open("call", piece.id or "", piece.name)
                self._calls[piece.index] = self.blocks[-1]
                yield from self._grow(self.blocks[-1], piece.arguments)
        if delta.finish_reason:
            if not self.blocks:  # clients read the first block without looking
                yield from self._open("text")
            self.blocks[-1].is_cut_short = delta.finish_reason == "length"
            yield from self._close()

    def would_close(self, delta: Delta) -> bool:
        """Return whether adding a delta would close a block."""
        if not self.blocks:
            return bool(delta.finish_reason)
        kind = self.blocks[-1].kind
        switches = (delta.reasoning and kind != "reasoning") or (delta.text and kind != "text")
        return bool(switches or delta.finish_reason or any(call.name for call in delta.tool_calls))

    def _continue(self, kind: BlockKind, text: str) -> Iterator[BlockEvent]:
        if not self.blocks or self.blocks[-1].kind != kind:
            yield from self._open(kind)
        yield from self._grow(self.blocks[-1], text)

    def _open(self, kind: BlockKind, call_id: str = "", name: str = "") -> Iterator[BlockEvent]:
        yield from self._close()
        self.blocks.append(Block(len(self.blocks), kind, call_id, name))
        yield BlockEvent("open", self.blocks[-1])

    def _grow(self, block: Block, text: str) -> Iterator[BlockEvent]:
        if text:
            tokens, self._tokens = self._tokens, []
            block.append(text, tokens)
            yield BlockEvent("grow", block, text, tuple(tokens))

    def _close(self) -> Iterator[BlockEvent]:
        if self.blocks:
            self.blocks[-1].is_closed = True
            yield BlockEvent("close", self.blocks[-1])
