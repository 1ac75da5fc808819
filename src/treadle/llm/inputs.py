"""Defines the inputs of the Python API, and turns them into the frontend's prompts."""

import json
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from numbers import Integral
from pathlib import Path
from typing import Any, NotRequired, TypedDict, TypeVar, cast

from treadle.checkpoint.lora import parse_spec
from treadle.errors import RequestError
from treadle.frontend import Frontend, Prompt

T = TypeVar("T")
PromptInput = str | Sequence[int] | Mapping[str, Any]

# vLLM takes these beside a prompt. Dropping one would give an answer to some other prompt.
UNSUPPORTED_PROMPT_KEYS = ("multi_modal_data", "prompt_embeds", "encoder_prompt", "decoder_prompt")


class TextPrompt(TypedDict):
    """A prompt that is a text."""

    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    """A prompt that is already tokenized."""

    prompt_token_ids: list[int]
    cache_salt: NotRequired[str]


@dataclass(frozen=True)
class LoRARequest:
    """Selects an adapter by its name. One that the LLM lacks is loaded from `lora_path`."""

    lora_name: str
    lora_int_id: int
    lora_path: str = ""
    base_model_name: str | None = None  # only a label, as in vLLM


def list_prompts(prompts: PromptInput | Iterable[PromptInput]) -> list[PromptInput]:
    """Return one prompt, or several, as a list of them."""
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [cast(PromptInput, prompts)]
    items: list[Any] = list(prompts)
    return [items] if items and isinstance(items[0], Integral) else items


def list_conversations(messages: Sequence[Any]) -> tuple[list[Any], bool]:
    """Return one conversation, or several, as a list of them, and whether there were several."""
    is_batch = bool(messages) and isinstance(messages, Sequence)
    is_batch = is_batch and isinstance(messages[0], list | tuple)
    return list(messages) if is_batch else [messages], is_batch


def tokenize_prompt(frontend: Frontend, prompt: PromptInput) -> Prompt:
    """Tokenize or check one prompt, in any of the forms that `generate` takes."""
    cache_salt = ""
    if isinstance(prompt, Mapping):
        for key in UNSUPPORTED_PROMPT_KEYS:
            if prompt.get(key) is not None and len(prompt[key]):
                problem = f"{key} is not supported. To send images, use `chat` with image_url."
                raise RequestError(problem, key)
        cache_salt = str(prompt.get("cache_salt") or "")
        prompt = prompt.get("prompt_token_ids", prompt.get("prompt"))
    if not isinstance(prompt, Iterable) or isinstance(prompt, bytes):
        raise RequestError("A prompt must be a text or a list of token ids.", "prompt")
    tokenized = frontend.text_prompt(cast(str | Sequence[int], prompt))
    return replace(tokenized, cache_salt=cache_salt)


def one_for_each(name: str, value: object, item_type: type[T], count: int) -> list[T | None]:
    """Return an argument that is one value for all the prompts, or one for each, as a list."""
    values = list(value) if isinstance(value, Sequence) else [value] * count
    if not all(item is None or isinstance(item, item_type) for item in values):
        raise RequestError(f"{name} must be one {item_type.__name__}, or a list of them.", name)
    if len(values) != count:
        raise RequestError(f"There are {count} prompts, but {len(values)} {name}.", name)
    return cast(list[T | None], values)


def add_adapters(specs: list[str], requests: Iterable[LoRARequest | None]) -> list[str]:
    """Return these values of `lora_modules`, and after them the requests' other adapters."""
    paths = dict(map(parse_spec, specs))
    added = []
    for index, request in enumerate(requests):
        if not request:
            continue
        name, path = request.lora_name, os.fspath(request.lora_path)
        with blame_prompt(index):
            if name not in paths and not path:
                raise RequestError(f"No adapter is called {name!r}. Give its path.", "lora_request")
            if name not in paths:
                paths[name] = path
                added.append(json.dumps({"name": name, "path": path}))
            if path and path != paths[name] and Path(path).resolve() != Path(paths[name]).resolve():
                problem = f"The adapter {name!r} is {paths[name]}, so {path} needs another name."
                raise RequestError(problem, "lora_request")
    return specs + added


@contextmanager
def blame_prompt(index: int) -> Iterator[None]:
    """Start the message of any RequestError in the block with the index of its prompt."""
    try:
        yield
    except RequestError as error:
        error.args = (f"Prompt {index}: {error}",)
        raise
