"""Turns prompts and messages into checked engine requests.

The server, the terminal chat and the Python API all go through it.
"""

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
from treadle.engine.images import Image
from treadle.engine.loading.checkpoint import Checkpoint
from treadle.engine.messages import GrammarMatcher, Request
from treadle.engine.options import EngineOptions
from treadle.errors import RequestError
from treadle.sampling_params import (
    SamplingParams,
    StructuredOutputsParams,
    check_integer,
    to_engine_params,
)
from treadle.text.chat_template import ChatTemplate
from treadle.text.choice import Choice
from treadle.text.markup import END_THINK, Markup, OutputSpec
from treadle.text.messages import Message, find_image_urls, normalize_messages
from treadle.text.reasoning import starts_in_reasoning
from treadle.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from treadle.media.images import ImageReader
    from treadle.text.grammar_compiler import GrammarCompiler

log = logging.getLogger(__name__)

GENERATION_CONFIG_KEYS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
PLAIN_TEXT = OutputSpec()
PIECE_LENGTH = 1 << 18  # characters that are tokenized at a time, to count them
MAX_TOKENS_PER_CUT = 64  # more than cutting a text in two can add


@dataclass(frozen=True)
class Prompt:
    """Holds a tokenized prompt, with its images and the markup to expect in its answer."""

    tokens: list[int]
    text: str | None
    field: str  # the request field that it came from, for errors
    images: tuple[Image, ...] = ()
    output_spec: OutputSpec = PLAIN_TEXT


@dataclass(frozen=True)
class Frontend:
    """Checks requests against a model, so that nothing invalid reaches its engine."""

    tokenizer: Tokenizer
    template: ChatTemplate | None
    vocab_size: int
    max_model_len: int
    eos_ids: frozenset[int]
    sampling_defaults: dict[str, Any]  # from the model's generation_config.json
    image_reader: "ImageReader | None"
    markup: Markup
    template_defaults: dict[str, Any]
    limit_name: str = "This model's maximum context length"  # what errors call `max_model_len`
    _request_ids: "itertools.count[int]" = field(default_factory=itertools.count)
    _compilers: list["GrammarCompiler"] = field(default_factory=list)  # one, once it is needed
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def text_prompt(
        self, prompt: str | Iterable[int], *, add_special_tokens: bool = True
    ) -> Prompt:
        """Tokenize a text, or check a list of token ids, without any chat template."""
        if isinstance(prompt, str):
            return self._encode(prompt, "prompt", add_special_tokens)
        return Prompt(self.check_tokens(prompt, "prompt"), None, "prompt")

    def check_tokens(self, tokens: Iterable[int], field: str) -> list[int]:
        """Return the ids as a list. Raises RequestError for an unknown one, or for too many."""
        token_ids = list(tokens)
        self._check_length(len(token_ids), field)
        return [check_integer(field, id, 0, self.vocab_size - 1) for id in token_ids]

    def chat_prompt(
        self,
        messages: Sequence[Message],
        *,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        variables: Mapping[str, Any] | None = None,
        parse_reasoning: bool = False,
    ) -> Prompt:
        """Render messages with the chat template, tokenize the result, and read its images.

        `variables` go to the template. With `parse_reasoning`, the answer's reasoning will be
        separated from its text.
        """
        if self.template is None:
            raise RequestError(
                "This model has no chat template, so it cannot take messages. "
                "Give one with --chat-template, or send a plain prompt.",
                "messages",
            )
        conversation = normalize_messages(messages)
        continued = conversation[-1]["content"] if continue_final_message else None
        if (urls := find_image_urls(messages)) and not self.image_reader:
            image_field = next(iter(urls))
            raise RequestError(
                f"{image_field} is an image, and this model reads only text.", image_field
            )
        variables = {**self.template_defaults, **(variables or {})}
        text = self.template.render(
            conversation,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=continue_final_message,
            variables=variables,
        )
        thinking = starts_in_reasoning(text, continued)
        if thinking and variables.get("enable_thinking") is False and not continue_final_message:
            text, thinking = f"{text}\n{END_THINK}\n\n", False  # the template has no such switch
        prompt = self._encode(text, "messages", False)  # a template writes its own BOS
        if parse_reasoning:
            prompt = replace(
                prompt,
                output_spec=OutputSpec(replace(self.markup, tool_call_format=None), thinking),
            )
        if not (urls and self.image_reader):
            return prompt
        tokens, images = self.image_reader.expand_placeholders(
            prompt.tokens, urls, self.max_model_len
        )
        return replace(prompt, tokens=tokens, images=images)

    def grammar_compiler(self) -> "GrammarCompiler":
        """Return this model's grammar compiler, creating it at the first call.

        That call indexes the vocabulary, and holds the GIL for a part of a second.
        """
        from treadle.text.grammar_compiler import GrammarCompiler

        with self._lock:
            if not self._compilers:
                markers = self.markup.markers
                self._compilers.append(GrammarCompiler(self.tokenizer, markers, self.eos_ids))
        return self._compilers[0]

    def compile_grammar(
        self, output_spec: OutputSpec, structure: StructuredOutputsParams | None, field: str
    ) -> GrammarMatcher | None:
        """Compile the grammar that forces a structure or a tool call, or return None for neither.

        It can take a second, without the GIL. An error names `field`, or else `tools`.
        """
        if not (structure or output_spec.must_call):
            return None
        from treadle.text.grammar import write_grammar

        is_json = output_spec.must_call or not (structure and (structure.regex or structure.choice))
        try:
            return self.grammar_compiler().compile(
                write_grammar(output_spec, structure), is_json=is_json
            )
        except (ValueError, TypeError) as error:
            if output_spec.tools and not output_spec.must_call:  # find the field at fault
                self.compile_grammar(replace(output_spec, tools=()), structure, field)
                field = "tools"
            raise RequestError(f"{field} cannot be enforced: {error}.", field) from None

    def create_choices(
        self,
        prompt: Prompt,
        params: SamplingParams,
        first_index: int = 0,
        cache_salt: str = "",
        matcher: GrammarMatcher | None = None,
    ) -> list[Choice]:
        """Check the params against the model, and return a Choice for each of the n completions.

        Each holds its engine request. Without a `matcher`, it compiles any grammar that is needed.
        """
        matcher = matcher or self.compile_grammar(
            prompt.output_spec, params.structured_outputs, "structured_outputs"
        )
        params = replace(params)  # a checked copy, whatever its owner does to it later
        for name in ("logit_bias", "stop_token_ids"):
            for token in getattr(params, name):
                check_integer(name, token, 0, self.vocab_size - 1)
        max_tokens = self._resolve_max_tokens(prompt, params)
        stop_ids = frozenset(params.stop_token_ids or ())
        if not params.ignore_eos:
            stop_ids |= self.eos_ids
        seed = secrets.randbits(63) if params.seed is None or params.seed == -1 else params.seed

        engine_params = to_engine_params(params)
        choices = []
        for index in range(params.n):
            id = next(self._request_ids)
            request = Request(
                id,
                prompt.tokens,
                engine_params,
                max_tokens,
                stop_ids,
                seed,
                index,
                cache_salt,
                prompt.images,
                matcher,
            )
            choices.append(
                Choice(
                    first_index + index,
                    request,
                    params,
                    prompt.text,
                    self.tokenizer,
                    prompt.output_spec,
                )
            )
        return choices

    def _encode(self, text: str, field: str, add_special_tokens: bool) -> Prompt:
        """Tokenize a text. One that is far over the context is refused before most of the work."""
        try:
            text.encode()
        except UnicodeError:
            raise RequestError(f"{field} holds half of a surrogate pair.", field) from None
        if len(text) > PIECE_LENGTH:  # tokenizing far too long a text whole would take gigabytes
            min_length = 0
            for start in range(0, len(text), PIECE_LENGTH):
                piece = text[start : start + PIECE_LENGTH]
                min_length += (
                    len(self.tokenizer.encode(piece, add_special_tokens=False)) - MAX_TOKENS_PER_CUT
                )
                self._check_length(min_length, field)
        tokens = self.tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if tokens and max(tokens) >= self.vocab_size:
            unknown = self.tokenizer.token_text(max(tokens))
            raise RequestError(f"{field} holds {unknown!r}, a token that the model lacks.", field)
        return Prompt(tokens, text, field)

    def _check_length(self, min_length: int, field: str) -> None:
        """Raise RequestError if a field that has at least this many tokens exceeds the context."""
        if min_length > self.max_model_len:
            context = f"{self.limit_name} is {self.max_model_len} tokens"
            raise RequestError(f"{context}, and {field} has at least {min_length}.", field)

    def _resolve_max_tokens(self, prompt: Prompt, params: SamplingParams) -> int:
        """Return how many tokens the answer may have, or raise if the context cannot hold them."""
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


def load_frontend(
    checkpoint: Checkpoint, options: EngineOptions, chat_template: str | None
) -> Frontend:
    """Load a checkpoint's tokenizer, chat template and generation settings.

    The result's `max_model_len` is the model's context. The caller lowers it to the engine's.
    """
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
    markup = markup.with_parsers(options.reasoning_parser, options.tool_call_parser)
    if markup.markers:
        log.info("Markup: %s", markup.describe())
    configs = config, config.section("text_config"), generation
    eos_ids = [id for source in configs for id in source.token_ids("eos_token_id")]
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
    """Return the default sampling settings, from the generation config that the options name."""
    if options.generation_config == "vllm":
        generation = Config({}, "--override-generation-config")
    elif options.generation_config != "auto":
        generation = Config.read(Path(options.generation_config) / "generation_config.json")
    generation = generation.with_overrides(options.override_generation_config)
    defaults = {
        key: generation.get(key, Any) for key in GENERATION_CONFIG_KEYS if generation.has(key)
    }
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise generation.error(str(error).rstrip(".")) from None
    if defaults:
        log.info("Sampling defaults from generation_config.json: %s", defaults)
    return defaults
