"""/v1/completions"""

from typing import cast

from treadle.errors import RequestError
from treadle.frontend import Frontend
from treadle.server.body import Body
from treadle.server.call import Call, finite
from treadle.server.wire import Json
from treadle.text.choice import Choice, Delta, Token


class CompletionBody(Body, kw_only=True):
    prompt: str | list[str | int | list[int]]
    max_tokens: int | None = 16
    logprobs: int | None = None
    best_of: int | None = None
    add_special_tokens: bool | None = None


class CompletionCall(Call):
    body_type = CompletionBody
    id_prefix = "cmpl-"
    reply_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionBody, frontend: Frontend, model: str) -> None:
        super().__init__(body, frontend, model)
        prompts = _prompts(body.prompt)
        params = self.sampling_params(
            len(prompts),
            max_tokens=body.max_tokens,
            prompt_logprobs=body.logprobs if body.echo else None,
        )
        if body.best_of not in (None, params.n):
            raise RequestError("best_of is supported only where it equals n.", "best_of")
        special = body.add_special_tokens is not False
        for prompt in prompts:
            self.add_choices(frontend.text_prompt(prompt, add_special_tokens=special), params)
        self._echoed: dict[int, int] = {}  # characters, by choice

    def write_answer(self, choice: Choice) -> Json:
        return self._write(choice, choice.answer, first=True)

    def write_delta(self, choice: Choice, delta: Delta, first: bool) -> Json | None:
        own = self._write(choice, delta, first)
        return own if own["text"] or own["logprobs"] or delta.finish_reason else None

    def _write(self, choice: Choice, delta: Delta, first: bool) -> Json:
        echo = choice.echo() if first and self.body.echo else Delta()
        shift = self._echoed.setdefault(choice.index, len(echo.text))
        logprobs = None
        if choice.params.logprobs is not None:
            shifted = [token._replace(offset=token.offset + shift) for token in delta.tokens]
            logprobs = self._logprobs(echo.tokens + shifted)
        return {"text": echo.text + delta.text, "logprobs": logprobs}

    def _logprobs(self, tokens: list[Token]) -> Json:
        name = self.frontend.tokenizer.token_text

        def rivals(token: Token) -> dict[str, float] | None:
            if token.logprobs is None:
                return None
            named: dict[str, float] = {}
            for id, logprob in (*token.logprobs.top_logprobs, (token.id, token.logprobs.logprob)):
                named.setdefault(name(id), finite(logprob))
            return named

        return {
            "tokens": [name(token.id) for token in tokens],
            "token_logprobs": [
                token.logprobs and finite(token.logprobs.logprob) for token in tokens
            ],
            "top_logprobs": [rivals(token) for token in tokens],
            "text_offset": [token.offset for token in tokens],
        }


def _prompts(prompt: str | list[str | int | list[int]]) -> list[str | list[int]]:
    if isinstance(prompt, str) or all(isinstance(item, int) for item in prompt):
        return [cast(str | list[int], prompt)]
    if any(isinstance(item, int) for item in prompt):
        raise RequestError("prompt mixes token ids with whole prompts.", "prompt")
    return cast(list[str | list[int]], prompt)
