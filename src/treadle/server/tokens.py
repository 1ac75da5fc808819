"""/tokenize and /detokenize"""

from dataclasses import replace

from treadle.errors import RequestError
from treadle.frontend import Frontend
from treadle.server.wire import ForModel, Json

MAX_TOKENS = 1 << 20


class TokenizeBody(ForModel, kw_only=True):
    prompt: str | None = None
    add_special_tokens: bool | None = None
    messages: list[Json] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    tools: list[Json] | None = None
    return_token_strs: bool | None = None


class DetokenizeBody(ForModel, kw_only=True):
    tokens: list[int]


def tokenize(body: TokenizeBody, frontend: Frontend) -> Json:
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    context, frontend = frontend.max_model_len, _unbounded(frontend)
    if body.messages is None:
        special = body.add_special_tokens is not False
        prompt = frontend.text_prompt(body.prompt or "", add_special_tokens=special)
    else:
        prompt = frontend.chat_prompt(
            body.messages,
            add_generation_prompt=body.add_generation_prompt is not False,
            continue_final_message=bool(body.continue_final_message),
            variables=(body.chat_template_kwargs or {}) | {"tools": body.tools or None},
        )
    names = (
        list(map(frontend.tokenizer.token_text, prompt.tokens)) if body.return_token_strs else None
    )
    return {
        "count": len(prompt.tokens),
        "max_model_len": context,
        "tokens": prompt.tokens,
        "token_strs": names,
    }


def detokenize(body: DetokenizeBody, frontend: Frontend) -> Json:
    tokens = _unbounded(frontend).check_tokens(body.tokens, "tokens")
    raw = b"".join(map(frontend.tokenizer.token_bytes, tokens))
    return {"prompt": raw.decode(errors="replace")}


def _unbounded(frontend: Frontend) -> Frontend:
    """Clients count tokens to learn whether a text fits the context, so it need not."""
    most = max(MAX_TOKENS, frontend.max_model_len)
    return replace(frontend, max_model_len=most, limit_name="This route's limit")
