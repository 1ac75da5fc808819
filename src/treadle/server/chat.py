"""/v1/chat/completions"""

from dataclasses import replace

from treadle.backends.base import MAX_LOGPROBS
from treadle.errors import RequestError
from treadle.frontend import Frontend
from treadle.sampling_params import INT32_MAX, check_integer
from treadle.server.call import Call, finite
from treadle.server.tools import ToolsBody
from treadle.server.wire import Json
from treadle.text.choice import Choice, Delta
from treadle.text.messages import normalise
from treadle.text.tool_calls import ToolCall


class ChatBody(ToolsBody, kw_only=True):
    messages: list[Json]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool | None = None
    chat_template_kwargs: Json | None = None
    reasoning_effort: str | None = None


class ChatCall(Call):
    body_type = ChatBody
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, body: ChatBody, frontend: Frontend, model: str) -> None:
        super().__init__(body, frontend, model)
        if body.continue_final_message and body.add_generation_prompt:
            problem = "continue_final_message and add_generation_prompt cannot both be true."
            raise RequestError(problem, "continue_final_message")
        variables: Json = {"enable_thinking": False} if body.reasoning_effort == "none" else {}
        prompt = frontend.chat_prompt(
            body.messages,
            add_generation_prompt=body.add_generation_prompt is not False,
            continue_final_message=bool(body.continue_final_message),
            variables=variables | (body.chat_template_kwargs or {}) | body.template_tools(),
            parse_reasoning=True,
        )
        prompt = replace(
            prompt, output_spec=body.with_tools(prompt.output_spec, frontend.markup.calls)
        )
        cap = "max_tokens" if body.max_completion_tokens is None else "max_completion_tokens"
        if (max_tokens := getattr(body, cap)) is not None:
            check_integer(cap, max_tokens, 1, INT32_MAX)
        params = self.sampling_params(1, max_tokens=max_tokens, logprobs=_num_logprobs(body))
        try:
            self.add_choices(prompt, params)
        except RequestError as error:
            if error.field == "max_tokens":
                raise RequestError(str(error).replace("max_tokens", cap), cap) from None
            raise
        [last] = normalise(body.messages[-1:])
        echoed = body.echo and last["role"] == "assistant" and isinstance(last["content"], str)
        self._echo: str = last["content"] if echoed else ""

    def write_answer(self, choice: Choice) -> Json:
        answer = choice.answer
        content = self._echo + answer.text or (None if answer.calls else "")
        message: Json = {
            "role": "assistant",
            "content": content,
            "refusal": None,
            **_parsed(answer),
        }
        for call in message.get("tool_calls", ()):
            del call["index"]
        return {"message": message, "logprobs": self._logprobs(choice, answer)}

    def write_delta(self, choice: Choice, delta: Delta, first: bool) -> Json | None:
        message, logprobs = _parsed(delta), self._logprobs(choice, delta)
        if first:
            message |= {"role": "assistant", "content": self._echo + delta.text}
        elif delta.text or (not message and (logprobs or delta.finish_reason)):
            message["content"] = delta.text
        return {"delta": message, "logprobs": logprobs} if message else None

    def _logprobs(self, choice: Choice, delta: Delta) -> Json | None:
        if choice.params.logprobs is None:
            return None
        content = [
            self._entry(token.id, token.logprobs.logprob)
            | {"top_logprobs": [self._entry(*rival) for rival in token.logprobs.top_logprobs]}
            for token in delta.tokens
            if token.logprobs and token.visible
        ]
        return {"content": content, "refusal": None}

    def _entry(self, token: int, logprob: float) -> Json:
        tokenizer = self.frontend.tokenizer
        raw = list(tokenizer.token_bytes(token))
        return {"token": tokenizer.token_text(token), "logprob": finite(logprob), "bytes": raw}


def _parsed(delta: Delta) -> Json:
    fields = {"reasoning_content": delta.reasoning, "tool_calls": list(map(_call, delta.calls))}
    return {name: value for name, value in fields.items() if value}


def _call(call: ToolCall) -> Json:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {"index": call.index, "id": call.id, "type": "function", "function": function}


def _num_logprobs(body: ChatBody) -> int | None:
    count = check_integer("top_logprobs", body.top_logprobs or 0, 0, MAX_LOGPROBS)
    if count and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
    return count if body.logprobs else None
