"""Implements POST /v1/completions."""

from collections.abc import Iterator
from typing import Annotated, Any, cast

from msgspec import Meta, Raw

from treadle.errors import RequestError
from treadle.frontend import Frontend, Prompt
from treadle.server.field_limits import MAX_TOKEN_IDS, PromptText, TokenId, TokenIds, range_of
from treadle.server.openai.body import OpenAIBody
from treadle.server.openai.endpoint import OpenAIEndpoint
from treadle.server.openai.logprobs import to_json_logprob
from treadle.server.responses import Json, pre_encode
from treadle.text.choice import Choice, Delta, Token

PromptList = Annotated[list[PromptText | TokenId | TokenIds], Meta(max_length=MAX_TOKEN_IDS)]
Logprobs = dict[str, list[Any]]  # four parallel lists


class CompletionBody(OpenAIBody, kw_only=True):
    prompt: PromptText | PromptList
    max_tokens: Annotated[int, range_of("max_tokens")] | None = 16
    logprobs: Annotated[int, range_of("logprobs")] | None = None


class CompletionEndpoint(OpenAIEndpoint):
    """Serves one completions request: tokenizes its prompts, and formats their continuations."""

    body_type = CompletionBody
    id_prefix = "cmpl-"
    response_object = "text_completion"
    chunk_object = "text_completion"
    has_one_prompt = False

    def __init__(self, body: CompletionBody, frontend: Frontend, model_name: str) -> None:
        super().__init__(body, frontend, model_name)
        prompts = _list_prompts(body.prompt)
        add_special_tokens = body.add_special_tokens is not False

        def tokenize(frontend: Frontend) -> Iterator[Prompt]:
            return (frontend.text_prompt(p, add_special_tokens=add_special_tokens) for p in prompts)

        prompt_logprobs = body.prompt_logprobs
        if body.echo and body.logprobs is not None:
            prompt_logprobs = max(body.logprobs, prompt_logprobs or 0)
        self.prepare_choices(
            len(prompts), tokenize, max_tokens=body.max_tokens, prompt_logprobs=prompt_logprobs
        )
        self._echoes: dict[int, tuple[str, Logprobs]] = {}  # by the index of a first choice

    def format_answer(self, choice: Choice) -> Json:
        return self._format_text(choice, choice.answer, is_first=True)

    def format_delta(self, choice: Choice, delta: Delta, is_first: bool) -> Json | None:
        fields = self._format_text(choice, delta, is_first)
        return fields if fields["text"] or self.must_send(choice, delta, is_first) else None

    def _format_text(self, choice: Choice, delta: Delta, is_first: bool) -> Json:
        """Return a delta's `text` and `logprobs`. With `echo`, the first starts with the prompt."""
        echo_text, echo_logprobs = self._format_echo(choice) if self.body.echo else ("", {})
        logprobs = self._format_logprobs(delta.tokens, choice.params.logprobs, len(echo_text))
        if not is_first:
            return {"text": delta.text, "logprobs": logprobs or None}
        logprobs = {key: echo_logprobs.get(key, []) + values for key, values in logprobs.items()}
        return {"text": echo_text + delta.text, "logprobs": logprobs or None}

    def _format_echo(self, choice: Choice) -> tuple[str, Logprobs]:
        """Return the text and logprobs of a choice's prompt, which all its choices share."""
        first = self.first_choice_of_prompt(choice)
        if first.index not in self._echoes:
            echo = first.prompt_as_delta()
            logprobs = self._format_logprobs(echo.tokens, first.params.logprobs, 0)
            self._echoes[first.index] = echo.text, logprobs
        return self._echoes[first.index]

    def _format_logprobs(self, tokens: list[Token], num_top: int | None, offset: int) -> Logprobs:
        """Return the `logprobs` object of tokens whose text starts at `offset`, if asked for."""
        if num_top is None:
            return {}
        return {
            "tokens": [self.token_name(token.id) for token in tokens],
            "token_logprobs": [
                to_json_logprob(token.logprobs.logprob) if token.logprobs else None
                for token in tokens
            ],
            "top_logprobs": [self._encode_top_logprobs(token, num_top) for token in tokens],
            "text_offset": [offset + token.offset for token in tokens],
        }

    def _encode_top_logprobs(self, token: Token, num_top: int) -> Raw | None:
        """Return the logprobs of the likeliest tokens at a position and of the actual one, by text.

        Returns None for a token that has no logprobs, as is so for the first of a prompt.
        """
        if token.logprobs is None:
            return None
        by_text: dict[str, float] = {}
        likeliest = token.logprobs.top_logprobs[:num_top]
        for id, logprob in (*likeliest, (token.id, token.logprobs.logprob)):
            by_text.setdefault(self.token_name(id), to_json_logprob(logprob))
        return pre_encode(by_text)


def _list_prompts(prompt: str | list[str | int | list[int]]) -> list[str | list[int]]:
    """Return the `prompt` field as a list of prompts, each a text or a list of token ids."""
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [cast(str | list[int], prompt)]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
    return cast(list[str | list[int]], prompt)
