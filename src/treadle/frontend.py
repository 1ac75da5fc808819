"""The one request path: the server, the terminal and the Python API all go through it."""

import itertools
import logging
import secrets
import threading
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from treadle.checkpoint.config import Config
from treadle.checkpoint.hub import has_tokenizer
from treadle.engine.checkpoint import Checkpoint
from treadle.engine.images import Image
from treadle.engine.messages import Guide, Request
from treadle.engine.options import EngineOptions
from treadle.engine.sampling import SamplingParams, StructuredOutputsParams, checked_integer
from treadle.errors import RequestError
from treadle.text.chat_template import ChatTemplate
from treadle.text.choice import Choice
from treadle.text.markup import END_THINK, Markup, Turn
from treadle.text.messages import Message, image_urls, normalise
from treadle.text.reasoning import starts_thinking
from treadle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from treadle.media.images import ImageReader
    from treadle.text.guide import GrammarCompiler

log = logging.getLogger(__name__)

PUBLISHED_DEFAULTS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
PLAIN_TEXT = Turn()
PIECE_LENGTH = 1 << 18  # characters that are tokenized at a time, to count them
CUT_TOKENS = 64  # more than cutting a text in two can add


@dataclass(frozen=True)
class Prompt:
    tokens: list[int]
    text: str | None
    field: str  # of the request, for errors
    images: tuple[Image, ...] = ()
    turn: Turn = PLAIN_TEXT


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
    markup: Markup
    template_defaults: dict[str, Any]
    limit_name: str = "This model's maximum context length"
    _request_ids: "itertools.count[int]" = field(default_factory=itertools.count)
    _compilers: list["GrammarCompiler"] = field(default_factory=list)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def prompt(self, prompt: str | Iterable[int], *, add_special_tokens: bool = True) -> Prompt:
        if isinstance(prompt, str):
            return self._encode(prompt, "prompt", add_special_tokens)
        return Prompt(self.checked_tokens(prompt, "prompt"), None, "prompt")

    def checked_tokens(self, tokens: Iterable[int], field: str) -> list[int]:
        listed = list(tokens)
        self._check_length(len(listed), field)
        return [checked_integer(field, id, 0, self.vocab_size - 1) for id in listed]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        parse: bool = False,
    ) -> Prompt:
        """With `parse`, reasoning is separated from the answer."""
        if self.template is None:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. "
                "Give one with --chat-template, or send a plain prompt.",
                "messages",
            )
        conversation = normalise(messages)
        continued = conversation[-1]["content"] if continue_final_message else None
        if (urls := image_urls(messages)) and not self.image_reader:
            where = next(iter(urls))
            raise RequestError(f"{where} is an image, and this model reads only text.", where)
        variables = {**self.template_defaults, **(variables or {})}
        text = self.template.render(
            conversation,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        thinking = starts_thinking(text, continued)
        if thinking and variables.get("enable_thinking") is False and not continue_final_message:
            text, thinking = f"{text}\n{END_THINK}\n\n", False  # the template has no such switch
        prompt = self._encode(text, "messages", False)  # a template writes its own BOS
        if parse:
            prompt = replace(prompt, turn=Turn(replace(self.markup, calls=None), thinking))
        if not (urls and self.image_reader):
            return prompt
        tokens, images = self.image_reader.insert(prompt.tokens, urls, self.max_model_len)
        return replace(prompt, tokens=tokens, images=images)

    def grammar_compiler(self) -> "GrammarCompiler":
        """The first call indexes the vocabulary, and holds the GIL for a part of a second."""
        from treadle.text.guide import GrammarCompiler

        with self._lock:
            if not self._compilers:
                markers = self.markup.markers
                self._compilers.append(GrammarCompiler(self.tokenizer, markers, self.eos_ids))
        return self._compilers[0]

    def guide(
        self, turn: Turn, structure: StructuredOutputsParams | None, field: str
    ) -> Guide | None:
        """Compiling can take a second, but holds up no other thread."""
        if not (structure or turn.must_call):
            return None
        from treadle.text.grammar import write_grammar

        json = turn.must_call or not (structure and (structure.regex or structure.choice))
        try:
            return self.grammar_compiler().compile(write_grammar(turn, structure), json=json)
        except (ValueError, TypeError) as error:
            if turn.tools and not turn.must_call:  # whose fault is it?
                self.guide(replace(turn, tools=()), structure, field)
                field = "tools"
            raise RequestError(f"{field} cannot be enforced: {error}.", field) from None

    def choices(
        self,
        prompt: Prompt,
        params: SamplingParams,
        first_index: int = 0,
        cache_salt: str = "",
        guide: Guide | None = None,
    ) -> list[Choice]:
        """Without a `guide`, compiles one if the request needs it."""
        guide = guide or self.guide(prompt.turn, params.structured_outputs, "structured_outputs")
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
                guide,
            )
            choices.append(
                Choice(first_index + index, request, prompt.text, self.tokenizer, prompt.turn)
            )
        return choices

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> Prompt:
        try:
            text.encode()
        except UnicodeError:
            raise RequestError(f"{field} holds half of a surrogate pair.", field) from None
        if len(text) > PIECE_LENGTH:  # tokenizing far too long a text whole would take gigabytes
            least = 0
            for start in range(0, len(text), PIECE_LENGTH):
                piece = text[start : start + PIECE_LENGTH]
                least += len(self.tokenizer.encode(piece, add_special_tokens=False)) - CUT_TOKENS
                self._check_length(least, field)
        tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if tokens and max(tokens) >= self.vocab_size:
            unknown = self.tokenizer.token_text(max(tokens))
            raise RequestError(f"{field} holds {unknown!r}, a token that the model lacks.", field)
        return Prompt(tokens, text, field)

    def _check_length(self, least: int, field: str) -> None:
        if least > self.max_model_len:
            context = f"{self.limit_name} is {self.max_model_len} tokens"
            raise RequestError(f"{context}, and {field} has at least {least}.", field)

    def _max_tokens(self, prompt: Prompt, params: SamplingParams) -> int:
        length, limit = len(prompt.tokens), self.max_model_len
        if not length:
            raise RequestError(f"{prompt.field} has no tokens.", prompt.field)
        room = limit - length
        context = f"{self.limit_name} is {limit} tokens"
        if room < (0 if params.max_tokens == 0 else 1):
            problem = f"{context}, and {prompt.field} has {length}, which leaves none to generate."
            raise RequestError(problem, prompt.field)
        for name in ("max_tokens", "min_tokens"):
            if (asked := getattr(params, name) or 0) > room:
                problem = f"so {name} can be at most {room}, not {asked}"
                raise RequestError(f"{context}. The prompt has {length}, {problem}.", name)
        return room if params.max_tokens is None else params.max_tokens


def read_frontend(
    checkpoint: Checkpoint, options: EngineOptions, chat_template: str | None
) -> Frontend:
    """Its `max_model_len` is the model's context, until an engine has been sized."""
    folder, config, decoder = checkpoint.repository.folder, checkpoint.config, checkpoint.model
    generation = Config.read(folder / "generation_config.json", optional=True)
    defaults = _sampling_defaults(generation, options)
    if options.load_format == "dummy" and not has_tokenizer(folder):
        log.info("There is no tokenizer, so each byte is a token")
        tokenizer = Tokenizer.bytewise()
    else:
        tokenizer = Tokenizer.load(folder)
    template = ChatTemplate.load(folder, tokenizer, chat_template)
    markup = template.markup if template else Markup()
    markup = markup.overridden(options.reasoning_parser, options.tool_call_parser)
    if markup.markers:
        log.info("Markup: %s", markup.describe())
    configs = config, config.section("text_config"), generation
    eos_ids = [id for own in configs for id in own.token_ids("eos_token_id")]
    known_eos = frozenset(id for id in eos_ids + tokenizer.eos_ids if 0 <= id < decoder.vocab_size)
    image_reader = None
    if decoder.vision:
        from treadle.media.images import ImageReader

        image_reader = ImageReader(folder, decoder.vision, options)

    return Frontend(
        tokenizer,
        template,
        decoder.vocab_size,
        decoder.context_length,
        known_eos,
        defaults,
        image_reader,
        markup,
        options.default_chat_template_kwargs or {},
    )


def _sampling_defaults(generation: Config, options: EngineOptions) -> dict[str, Any]:
    if options.generation_config == "vllm":
        generation = Config({}, "--override-generation-config")
    elif options.generation_config != "auto":
        generation = Config.read(Path(options.generation_config) / "generation_config.json")
    generation = generation.overridden(options.override_generation_config)
    defaults = {key: generation.get(key, Any) for key in PUBLISHED_DEFAULTS if generation.has(key)}
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise generation.error(str(error).rstrip(".")) from None
    if defaults:
        log.info("Sampling defaults from generation_config.json: %s", defaults)
    return defaults
