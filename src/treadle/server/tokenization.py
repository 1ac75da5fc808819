"""Implements POST /tokenize and POST /detokenize, and the dialects' routes that count tokens."""

from dataclasses import replace

from treadle.errors import RequestError
from treadle.frontend import Frontend
from treadle.sampling_params import SamplingParams
from treadle.server.block_endpoint import TranslatedBody
from treadle.server.chat import without_billing_line
from treadle.server.field_limits import (
    Documents,
    Messages,
    Name,
    PromptText,
    TemplateVariables,
    TokenIds,
    Tools,
)
from treadle.server.foreign_fields import screen_foreign_fields
from treadle.server.request_body import RequestBody
from treadle.server.responses import Json
from treadle.text.chat_template import template_variables
from treadle.text.messages import find_image_urls


class TokenizeBody(RequestBody, kw_only=True):
    prompt: PromptText | None = None
    add_special_tokens: bool | None = None
    messages: Messages | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: TemplateVariables | None = None
    tools: Tools | None = None
    documents: Documents | None = None
    reasoning_effort: Name | None = None
    return_token_strs: bool | None = None

    @classmethod
    def normalize(cls, fields: Json) -> None:
        screen_foreign_fields(fields)

    def image_urls(self) -> list[str]:
        return list(find_image_urls(self.messages or ()).values())


class DetokenizeBody(RequestBody, kw_only=True):
    tokens: TokenIds


def tokenize(body: TokenizeBody, frontend: Frontend) -> Json:
    """Return the token ids of the body's prompt, or of its messages in the chat template.

    Clients count tokens to learn whether a text fits the context, so it need not fit.
    """
    if (body.prompt is None) == (body.messages is None):
        raise RequestError("Give either prompt or messages.", "prompt")
    max_model_len = frontend.max_model_len
    frontend = _for_counting(frontend)
    if body.messages is None:
        add_special_tokens = body.add_special_tokens is not False
        prompt = frontend.text_prompt(body.prompt or "", add_special_tokens=add_special_tokens)
    else:
        variables = template_variables(
            body.reasoning_effort, body.documents, body.chat_template_kwargs
        )
        prompt = frontend.chat_prompt(
            without_billing_line(body.messages),
            add_generation_prompt=body.add_generation_prompt is not False,
            continue_final_message=bool(body.continue_final_message),
            variables=variables | {"tools": body.tools or None},
            add_special_tokens=bool(body.add_special_tokens),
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


def count_tokens(body: TranslatedBody, frontend: Frontend) -> Json:
    """Return the length of the prompt that a request would have, which need not fit the context."""
    SamplingParams(**body.sampling_fields(max_tokens=None))  # to check them
    return {"input_tokens": len(body.chat.render(_for_counting(frontend)).tokens)}


def _for_counting(frontend: Frontend) -> Frontend:
    return replace(frontend.beyond_context(), needs_snapshots=False)


def detokenize(body: DetokenizeBody, frontend: Frontend) -> Json:
    """Return the text of the body's token ids, special tokens included."""
    tokens = frontend.beyond_context().check_tokens(body.tokens, "tokens")
    raw = b"".join(map(frontend.tokenizer.token_bytes, tokens))
    return {"prompt": raw.decode(errors="replace")}
