"""Implements POST /v1/chat/completions."""

from dataclasses import replace
from typing import Annotated

from treadle.backends.base import MAX_LOGPROBS
from treadle.errors import RequestError
from treadle.frontend import Frontend, Prompt
from treadle.sampling_params import INT32_MAX, check_integer
from treadle.server.field_limits import Documents, Messages, Name, TemplateVariables, range_of
from treadle.server.openai.endpoint import OpenAIEndpoint, to_json_logprob
from treadle.server.openai.tools import ToolsBody
from treadle.server.responses import Json, pre_encode
from treadle.text.chat_template import template_variables
from treadle.text.choice import Choice, Delta
from treadle.text.messages import find_image_urls, normalize_messages
from treadle.text.tool_calls import ToolCall


class ChatBody(ToolsBody, kw_only=True):
    messages: Messages
    max_tokens: Annotated[int, range_of("max_tokens")] | None = None
    logprobs: bool | None = None
    top_logprobs: Annotated[int, range_of("logprobs")] | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: TemplateVariables | None = None
    documents: Documents | None = None
    reasoning_effort: Name | None = None
    include_reasoning: bool | None = None

    def image_urls(self) -> list[str]:
        return list(find_image_urls(self.messages).values())


class ChatEndpoint(OpenAIEndpoint):
    """Serves one chat request: renders its messages as a prompt, and formats the answers."""

    body_type = ChatBody
    id_prefix = "chatcmpl-"
    response_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    has_one_prompt = True

    def __init__(self, body: ChatBody, frontend: Frontend, model_name: str) -> None:
        super().__init__(body, frontend, model_name)
        if body.continue_final_message and body.add_generation_prompt:
            problem = "continue_final_message and add_generation_prompt cannot both be true."
            raise RequestError(problem, "continue_final_message")
        if body.max_tokens is not None and body.max_completion_tokens is None:
            check_integer("max_tokens", body.max_tokens, 1, INT32_MAX)
        self.prepare_choices(
            1,
            lambda frontend: [_render_prompt(body, frontend)],
            max_tokens=body.max_tokens,
            logprobs=_num_top_logprobs(body),
        )
        self._include_reasoning = body.include_reasoning is not False
        [last_message] = normalize_messages(body.messages[-1:])
        content = last_message["content"]
        echoes = body.echo and last_message["role"] == "assistant" and isinstance(content, str)
        self._echo_text: str = content if echoes else ""

    def format_answer(self, choice: Choice) -> Json:
        answer = choice.answer
        text = self._echo_text + answer.text
        message: Json = {
            "role": "assistant",
            "content": None if answer.tool_calls and not text else text,
            "refusal": None,
            **self._format_reasoning_and_calls(answer),
        }
        for call in message.get("tool_calls", ()):
            del call["index"]  # only streamed calls have one
        return {"message": message, "logprobs": self._format_logprobs(choice, answer)}

    def format_delta(self, choice: Choice, delta: Delta, is_first: bool) -> Json | None:
        message = self._format_reasoning_and_calls(delta)
        logprobs = self._format_logprobs(choice, delta)
        if is_first:
            message |= {"role": "assistant", "content": self._echo_text + delta.text}
        elif delta.text or (not message and self.must_send(choice, delta, is_first)):
            message["content"] = delta.text
        return {"delta": message, "logprobs": logprobs} if message else None

    def _format_logprobs(self, choice: Choice, delta: Delta) -> Json | None:
        """Return the `logprobs` object of a delta's visible tokens, or None if not asked for."""
        if choice.params.logprobs is None:
            return None
        content = []
        for token in delta.tokens:
            if token.logprobs and token.visible:
                entry = self._format_token_logprob(token.id, token.logprobs.logprob)
                entry["top_logprobs"] = [
                    self._format_token_logprob(id, logprob)
                    for id, logprob in token.logprobs.top_logprobs
                ]
                content.append(pre_encode(entry))
        return {"content": content, "refusal": None}

    def _format_token_logprob(self, token: int, logprob: float) -> Json:
        """Return one token's text, logprob and bytes, as an entry of a `logprobs` object."""
        return {
            "token": self.token_name(token),
            "logprob": to_json_logprob(logprob),
            "bytes": list(self.frontend.tokenizer.token_bytes(token)),
        }

    def _format_reasoning_and_calls(self, delta: Delta) -> Json:
        """Return a message's `reasoning_content` and `tool_calls`, leaving out an empty one."""
        fields: Json = {}
        if delta.reasoning and self._include_reasoning:
            fields["reasoning_content"] = delta.reasoning
        if delta.tool_calls:
            fields["tool_calls"] = [_format_tool_call(call) for call in delta.tool_calls]
        return fields


def _render_prompt(body: ChatBody, frontend: Frontend) -> Prompt:
    """Return the prompt of a request's messages, with the tools that its answer may call."""
    variables = template_variables(body.reasoning_effort, body.documents, body.chat_template_kwargs)
    prompt = frontend.chat_prompt(
        body.messages,
        add_generation_prompt=body.add_generation_prompt is not False,
        continue_final_message=bool(body.continue_final_message),
        variables=variables | body.tool_template_variables(),
        add_special_tokens=bool(body.add_special_tokens),
        parse_reasoning=True,
    )
    output_spec = body.apply_tool_choice(prompt.output_spec, frontend.markup.tool_call_format)
    if body.tool_template_variables() and not output_spec.tools:  # no call is forced or parsed
        frontend.check_renders_tools()
    return replace(prompt, output_spec=output_spec)


def _format_tool_call(call: ToolCall) -> Json:
    """Return an entry of `tool_calls`. A call's later pieces have only its index and arguments."""
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _num_top_logprobs(body: ChatBody) -> int | None:
    """Return how many of the likeliest tokens to report per position, or None for no logprobs."""
    num_top = check_integer("top_logprobs", body.top_logprobs or 0, 0, MAX_LOGPROBS)
    if num_top and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return num_top if body.logprobs else None
