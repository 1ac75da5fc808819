"""The one request path: the server, the terminal and the Python API all go through it."""

import itertools
import logging
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any

from treadle.checkpoint.config import Config
from treadle.checkpoint.hub import Repository, has_tokenizer
from treadle.engine.engine import Engine
from treadle.engine.images import Image
from treadle.engine.loader import load_engine
from treadle.engine.messages import Request
from treadle.engine.options import EngineOptions
from treadle.engine.sampling import SamplingParams, checked_integer
from treadle.errors import RequestError
from treadle.models import build_model
from treadle.text.chat_template import ChatTemplate
from treadle.text.choice import Choice
from treadle.text.messages import Message, image_urls, normalise
from treadle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from treadle.media.images import ImageReader

log = logging.getLogger(__name__)

PUBLISHED_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None
    field: str  # of the request, for errors
    images: tuple[Image, ...] = ()


@dataclass(frozen=True)
class Frontend:
    """Checks requests against a model, so that nothing invalid reaches its engine."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # the model's own, from generation_config.json
    image_reader: "ImageReader | None"
    _request_ids: "itertools.count[int]" = field(default_factory=itertools.count)

    def prompt(self, prompt: str | Iterable[int], *, add_special_tokens: bool = True) -> Prompt:
        if isinstance(prompt, str):
            return self._encode(prompt, "prompt", add_special_tokens)
        tokens = [checked_integer("prompt", id, 0, self.vocab_size - 1) for id in prompt]
        return Prompt(tokens, None, "prompt")

    def chat_prompt(self, messages: Sequence[Message], **options: Any) -> Prompt:
        """Takes the options of ChatTemplate.render."""
        if self.template is None:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. "
                "Give one with --chat-template, or send a plain prompt.",
                "messages",
            )
        normalise(messages)
        if (urls := image_urls(messages)) and not self.image_reader:
            where = next(iter(urls))
            raise RequestError(f"{where} is an image, and this model reads only text.", where)
        # A template writes its own BOS.
        prompt = self._encode(self.template.render(messages, **options), "messages", False)
        if not (urls and self.image_reader):
            return prompt
        tokens, images = self.image_reader.insert(prompt.tokens, urls, self.max_model_len)
        return replace(prompt, tokens=tokens, images=images)

    def choices(
        self, prompt: Prompt, params: SamplingParams, first_index: int = 0, cache_salt: str = ""
    ) -> list[Choice]:
        params = replace(params)  # a checked copy, whatever its owner does to it later
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(params, name):
                checked_integer(name, token, 0, self.vocab_size - 1)
        max_tokens = self._max_tokens(prompt, params)
        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self.eos_ids
        seed = secrets.randbits(63) if params.seed is None or params.seed == -1 else params.seed

        choices = []
        for index in range(params.n):
            id = next(self._request_ids)
            request = Request(
                id,
                prompt.tokens,
                params,
                max_tokens,
                stop_ids,
                seed,
                index,
                cache_salt,
                prompt.images,
            )
            choices.append(Choice(first_index + index, request, prompt.text, self.tokenizer))
        return choices

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> Prompt:
        try:
            text.encode()
        except UnicodeError:
            raise RequestError(f"{field} holds half of a surrogate pair.", field) from None
        tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if tokens and max(tokens) >= self.vocab_size:
            unknown = self.tokenizer.token_text(max(tokens))
            raise RequestError(f"{field} holds {unknown!r}, a token that the model lacks.", field)
        return Prompt(tokens, text, field)

    def _max_tokens(self, prompt: Prompt, params: SamplingParams) -> int:
        length, limit = len(prompt.tokens), self.max_model_len
        if not length:
            raise RequestError(f"{prompt.field} has no tokens.", prompt.field)
        room = limit - length
        context = f"This model's maximum context length is {limit} tokens"
        if room < (0 if params.max_tokens == 0 else 1):
            problem = f"{context}, and {prompt.field} has {length}, which leaves none to generate."
            raise RequestError(problem, prompt.field)
        for name in ("max_tokens", "min_tokens"):
            if (asked := getattr(params, name) or 0) > room:
                problem = f"so {name} can be at most {room}, not {asked}"
                raise RequestError(f"{context}. The prompt has {length}, {problem}.", name)
        return room if params.max_tokens is None else params.max_tokens


def load(
    model: str, options: EngineOptions, chat_template: str | None = None
) -> tuple[Frontend, Engine]:
    """Reads the small files first, so that a fault in one shows before the weights load."""
    repository = Repository(model)
    folder = repository.folder
    config = Config.read(folder / "config.json")
    decoder = build_model(config)
    generation = Config.read(folder / "generation_config.json", optional=True)
    defaults = _sampling_defaults(generation)
    if options.load_format == "dummy" and not has_tokenizer(folder):
        log.info("There is no tokenizer, so each byte is a token")
        tokenizer = Tokenizer.bytewise()
    else:
        tokenizer = Tokenizer.load(folder)
    template = ChatTemplate.load(folder, tokenizer, chat_template)
    configs = config, config.section("text_config"), generation
    eos_ids = [id for own in configs for id in own.token_ids("eos_token_id")]
    known_eos = frozenset(id for id in eos_ids + tokenizer.eos_ids if 0 <= id < decoder.vocab_size)
    image_reader = None
    if decoder.vision:
        from treadle.media.images import ImageReader

        image_reader = ImageReader(folder, decoder.vision, options)

    engine, max_model_len = load_engine(repository, config, decoder, options, tokenizer.size)
    frontend = Frontend(
        tokenizer, template, decoder.vocab_size, max_model_len, known_eos, defaults, image_reader
    )
    return frontend, engine


def _sampling_defaults(generation: Config) -> dict[str, Any]:
    defaults = {key: generation.get(key, Any) for key in PUBLISHED_DEFAULTS if generation.has(key)}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise generation.error(str(error).rstrip(".")) from None
    if defaults:
        log.info("Sampling defaults from generation_config.json: %s", defaults)
    return defaults
