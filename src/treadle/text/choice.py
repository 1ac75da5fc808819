"""Follows one request's outputs from the engine, and makes them text."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from treadle.backends.base import TokenLogprobs
from treadle.engine.messages import EngineOutput, FinishReason, KVTransferParams, Request
from treadle.sampling_params import SamplingParams
from treadle.text.detokenizer import Detokenizer, StopStrings
from treadle.text.markup import OutputSpec
from treadle.text.reasoning import ReasoningParser
from treadle.text.tokenizer import Tokenizer
from treadle.text.tool_calls import ToolCall, ToolCallParser


class Token(NamedTuple):
    id: int
    offset: int  # in characters of the text
    logprobs: TokenLogprobs | None
    visible: bool = True  # false for a stop token or a skipped special token


@dataclass(slots=True)
class Delta:
    """A piece of a choice's answer, or the whole of it."""

    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None
    reasoning: str = ""
    calls: list[ToolCall] = field(default_factory=list)

    def extend(self, later: "Delta") -> None:
        self.text += later.text
        self.reasoning += later.reasoning
        self.finish_reason, self.stop_reason = later.finish_reason, later.stop_reason
        for piece in later.calls:
            if self.calls and self.calls[-1].index == piece.index:
                self.calls[-1].arguments += piece.arguments
            else:
                self.calls.append(replace(piece))


class Choice:
    """Text passes the reasoning parser, then the tool-call parser, then the stop strings."""

    def __init__(
        self,
        index: int,
        request: Request,
        params: SamplingParams,
        prompt_text: str | None,
        tokenizer: Tokenizer,
        turn: OutputSpec,
    ) -> None:
        self.index = index  # among all the choices of a call: prompt by prompt, n for each
        self.request = request
        self.params = params
        self.prompt_text = prompt_text
        self.prompt_logprobs: list[TokenLogprobs] = []
        self.num_cached_tokens = 0
        self.kv_transfer_params: KVTransferParams | None = None  # for its prompt's blocks
        self.answer = Delta()

        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(
            tokenizer, skip_special_tokens=params.skip_special_tokens, kept=turn.markup.markers
        )
        self._reasoning, self._calls = ReasoningParser(turn), ToolCallParser(turn)
        self._stops = StopStrings(params.stop or (), include_stop=params.include_stop_str_in_output)
        self._offset = 0

    def advance(self, output: EngineOutput) -> Delta:
        """A stop string can end the choice before the engine does. The caller then aborts it."""
        self.prompt_logprobs += output.prompt_logprobs
        if not self.answer.tokens:
            self.num_cached_tokens, self.kv_transfer_params = (
                output.num_cached_tokens,
                output.kv_transfer_params,
            )
        delta = Delta(finish_reason=output.finish_reason)
        for i, token in enumerate(output.tokens):
            self._add(delta, token, output.logprobs[i] if output.logprobs else None)
            if delta.stop_reason is not None:
                delta.finish_reason = "stop"
                break
        if output.error and delta.stop_reason is None:
            raise output.error
        if delta.finish_reason and not isinstance(delta.stop_reason, str):
            self._parse(delta, "", last=True)
            delta.text += self._stops.flush()
        self.answer.extend(delta)
        return delta

    def echo(self) -> Delta:
        """The prompt in the form of an answer."""
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        scores: list[TokenLogprobs | None] = [None, *self.prompt_logprobs]
        pieces = [detokenizer.add(token) for token in self.request.prompt]
        text = "".join(pieces)
        # Tokenizing may have put a BOS or a space before the text that was given.
        given = text if self.prompt_text is None else self.prompt_text
        offset = -max(text.rfind(given), 0)
        tokens = []
        for i, (token, piece) in enumerate(zip(self.request.prompt, pieces, strict=True)):
            score = scores[i] if i < len(scores) else None
            tokens.append(Token(token, min(max(offset, 0), len(given)), score))
            offset += len(piece)
        return Delta(given, tokens)

    def _add(self, delta: Delta, token: int, score: TokenLogprobs | None) -> None:
        params = self.params
        silent = token in self.request.stop_ids and not params.include_stop_str_in_output
        visible = not silent and not self._detokenizer.skips(token)
        entry = Token(token, self._offset, score, visible)
        delta.tokens.append(entry)
        self.answer.tokens.append(entry)

        piece = self._detokenizer.add(token) if visible else ""
        self._offset += len(piece)
        self._parse(delta, piece, last=False)
        if delta.stop_reason is None and token in (params.stop_token_ids or ()):
            delta.stop_reason = token

    def _parse(self, delta: Delta, piece: str, last: bool) -> None:
        reasoning, answer = self._reasoning.add(piece, last=last)
        answer, calls = self._calls.add(answer, last=last)
        may_stop = len(self.answer.tokens) >= self.params.min_tokens
        text, stop = self._stops.add(answer, may_stop=may_stop)
        ending = (delta.finish_reason, delta.stop_reason) if stop is None else ("stop", stop)
        delta.extend(Delta(text, [], *ending, reasoning, calls))
