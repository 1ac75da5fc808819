"""Follows one request's outputs from the engine, and makes them text."""

from dataclasses import dataclass, field
from typing import NamedTuple

from treadle.backends.base import Score
from treadle.engine.messages import FinishReason, Output, Request
from treadle.errors import TreadleError
from treadle.text.detokenizer import Detokenizer, StopStrings
from treadle.text.tokenizer import Tokenizer


class Token(NamedTuple):
    id: int
    offset: int  # in characters of the text
    score: Score | None
    visible: bool = True  # false for a stop token or a skipped special token


@dataclass(slots=True)
class Delta:
    """A piece of a choice's answer, or the whole of it."""

    text: str = ""
    tokens: list[Token] = field(default_factory=list)
    finish_reason: FinishReason | None = None
    stop_reason: str | int | None = None


class Choice:
    def __init__(
        self, index: int, request: Request, prompt_text: str | None, tokenizer: Tokenizer
    ) -> None:
        self.index = index  # among all the choices of a call: prompt by prompt, n for each
        self.request = request
        self.prompt_text = prompt_text
        self.prompt_scores: list[Score] = []
        self.num_cached_tokens = 0
        self.answer = Delta()

        params = request.params
        self._tokenizer = tokenizer
        self._detokenizer = Detokenizer(tokenizer, skip_special_tokens=params.skip_special_tokens)
        self._stops = StopStrings(params.stop or (), include_stop=params.include_stop_str_in_output)
        self._offset = 0

    def advance(self, output: Output) -> Delta:
        """A stop string can end the choice before the engine does. The caller then aborts it."""
        if output.error:
            raise TreadleError(output.error)
        self.prompt_scores += output.prompt_scores
        self.num_cached_tokens = output.num_cached_tokens
        delta = Delta(finish_reason=output.finish_reason)
        for i, token in enumerate(output.tokens):
            self._add(delta, token, output.scores[i] if output.scores else None)
            if delta.stop_reason is not None:
                delta.finish_reason = "stop"
                break
        if delta.finish_reason:
            delta.text += self._stops.flush()
        self.answer.text += delta.text
        self.answer.finish_reason, self.answer.stop_reason = delta.finish_reason, delta.stop_reason
        return delta

    def echo(self) -> Delta:
        """The prompt in the form of an answer."""
        detokenizer = Detokenizer(self._tokenizer, skip_special_tokens=False)
        scores: list[Score | None] = [None, *self.prompt_scores]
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

    def _add(self, delta: Delta, token: int, score: Score | None) -> None:
        params = self.request.params
        silent = token in self.request.stop_ids and not params.include_stop_str_in_output
        visible = not silent and not self._detokenizer.skips(token)
        entry = Token(token, self._offset, score, visible)
        delta.tokens.append(entry)
        self.answer.tokens.append(entry)

        piece = self._detokenizer.add(token) if visible else ""
        self._offset += len(piece)
        may_stop = len(self.answer.tokens) >= params.min_tokens
        text, delta.stop_reason = self._stops.add(piece, may_stop=may_stop)
        delta.text += text
        if delta.stop_reason is None and token in (params.stop_token_ids or ()):
            delta.stop_reason = token
