"""Implements POST /tokenize and POST /detokenize."""

from dataclasses import replace

from treadle.errors import RequestError
from treadle.frontend import Frontend
from treadle.server.request_body import RequestBody
from treadle.server.responses import Json

MAX_TOKENS = 1 << 20


class TokenizeBody(RequestBody, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    tools: list[Json] | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(RequestBody, kw_only=True):
    tokens: list[int]


def tokenize(body: TokenizeBody, frontend: Frontend) -> Json:
    """Return the token ids of the body's prompt, or of its messages in the chat template."""
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    max_model_len = frontend.max_model_len
    frontend = _lift_context_limit(frontend)
    if body.messages is None:
        add_special_tokens = body.add_special_tokens is not False
        prompt = frontend.text_prompt(body.prompt or "", add_special_tokens=add_special_tokens)
    else:
        prompt = frontend.chat_prompt(
            body.messages,
            add_generation_prompt=body.add_generation_prompt is not False,
            continue_final_message=bool(body.continue_final_message),
            variables=(body.chat_template_kwargs or {}) | {"tools": body.tools or None},
        )
    token_strs = None
    if body.return_token_strs:
        token_strs = [frontend.tokenizer.token_text(token) for token in prompt.tokens]
    return {
        "count": len(prompt.tokens),
        "max_model_len": max_model_len,
        "tokens": prompt.tokens,
        "token_strs": token_strs,
    }


def detokenize(body: DetokenizeBody, frontend: Frontend) -> Json:
    """Return the text of the body's token ids, special tokens included."""
    tokens = _lift_context_limit(frontend).check_tokens(body.tokens, "tokens")
    raw = b"".join(map(frontend.tokenizer.token_bytes, tokens))
    return {"prompt": raw.decode(errors="replace")}


def _lift_context_limit(frontend: Frontend) -> Frontend:
    """Return a copy of the frontend that accepts MAX_TOKENS tokens, even beyond the context.

    Clients count tokens to learn whether a text fits the context, so it need not fit.
    """
    limit = max(MAX_TOKENS, frontend.max_model_len)
    return replace(frontend, max_model_len=limit, limit_name="This route's limit")
