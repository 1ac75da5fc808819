"""Implements POST /v1/completions."""

from typing import cast

from treadle.errors import RequestError
from treadle.frontend import Frontend
from treadle.server.openai.body import OpenAIBody
from treadle.server.openai.endpoint import OpenAIEndpoint, to_json_logprob
from treadle.server.responses import Json
from treadle.text.choice import Choice, Delta, Token


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool | None = None


class CompletionEndpoint(OpenAIEndpoint):
    """Serves one completions request: tokenizes its prompts, and formats their continuations."""

    body_type = CompletionBody
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, frontend: Frontend, model_name: str) -> None:
        super().__init__(body, frontend, model_name)
        prompts = _list_prompts(body.prompt)
        params = self.build_sampling_params(
            len(prompts),
            max_tokens=body.max_tokens,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        if body.best_of not in (None, params.n):
            raise RequestError("best_of is supported only where it equals n.", "best_of")
        add_special_tokens = body.add_special_tokens is not False
        for text_or_tokens in prompts:
            prompt = frontend.text_prompt(text_or_tokens, add_special_tokens=add_special_tokens)
            self.add_choices(prompt, params)
        self._echo_lengths: dict[int, int] = {}  # in characters, by choice index

    def format_answer(self, choice: Choice) -> Json:
        return self._format_text(choice, choice.answer, is_first=True)

    def format_delta(self, choice: Choice, delta: Delta, is_first: bool) -> Json | None:
        fields = self._format_text(choice, delta, is_first)
        return fields if fields["text"] or fields["logprobs"] or delta.finish_reason else None

    def _format_text(self, choice: Choice, delta: Delta, is_first: bool) -> Json:
        """Return a delta's `text` and `logprobs`. With `echo`, the first starts with the prompt."""
        echo = choice.prompt_as_delta() if is_first and self.body.echo else Delta()
        echo_length = self._echo_lengths.setdefault(choice.index, len(echo.text))
        logprobs = None
        if choice.params.logprobs is not None:
            shifted = [token._replace(offset=token.offset + echo_length) for token in delta.tokens]
            logprobs = self._format_logprobs(echo.tokens + shifted)
        return {"text": echo.text + delta.text, "logprobs": logprobs}

    def _format_logprobs(self, tokens: list[Token]) -> Json:
        """Return the `logprobs` object of these tokens, which is four parallel lists."""
        return {
            "tokens": [self.frontend.tokenizer.token_text(token.id) for token in tokens],
            "token_logprobs": [
                to_json_logprob(token.logprobs.logprob) if token.logprobs else None
                for token in tokens
            ],
            "top_logprobs": [self._format_top_logprobs(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }

    def _format_top_logprobs(self, token: Token) -> dict[str, float] | None:
        """Return the logprobs of the likeliest tokens at a position and of the actual one, by text.

        Returns None for a token that has no logprobs, as is so for the first of a prompt.
        """
        if token.logprobs is None:
            return None
        by_text: dict[str, float] = {}
        for id, logprob in (*token.logprobs.top_logprobs, (token.id, token.logprobs.logprob)):
            by_text.setdefault(self.frontend.tokenizer.token_text(id), to_json_logprob(logprob))
        return by_text


def _list_prompts(prompt: str | list[str | int | list[int]]) -> list[str | list[int]]:
    """Return the `prompt` field as a list of prompts, each a text or a list of token ids."""
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [cast(str | list[int], prompt)]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
    return cast(list[str | list[int]], prompt)
