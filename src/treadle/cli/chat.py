"""Defines `treadle chat`, a conversation in the terminal with a local model or with a server."""

import contextlib
import io
import os
import re
import sys
from collections.abc import Callable, Generator
from functools import partial
from typing import Annotated, Any

import msgspec
import typer

from treadle.checkpoint.lora import parse_spec
from treadle.cli.flags import HELP, NAME_ONE_MODEL, ModelFlags, with_model_flags
from treadle.engine.options import flag
from treadle.errors import LoadError, RequestError, TreadleError
from treadle.llm.stepper import Stepper
from treadle.measure.client import Client, ServerError
from treadle.sampling_params import SamplingParams
from treadle.text.choice import Delta

# A model's text must not be able to command the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

Messages = list[dict[str, str]]
Responder = Callable[[Messages], Generator[Delta]]  # closing the generator stops the answer


@partial(with_model_flags, needs_model=False)
def chat(
    model: ModelFlags,
    context: typer.Context,
    url: Annotated[
        str | None,
        typer.Option(help="Talk to the server at this URL or port, and load no model."),
    ] = None,
    api_key: Annotated[
        str | None, typer.Option(help="The key to send to --url. Default: TREADLE_API_KEY.")
    ] = None,
    model_name: Annotated[
        str | None,
        typer.Option(help="The adapter to use, or the model to ask --url for. Default: the first."),
    ] = None,
    system_prompt: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[
        float | None,
        typer.Option(
            help="The sampling temperature; 0 is greedy. "
            "Default: the model's, or 0.7. With --url, the server's."
        ),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in an answer. Default: no limit.")
    ] = None,
) -> None:
    """Talk to a model in the terminal: one that it loads, or that of a running server."""
    given = {"temperature": temperature, "max_tokens": max_tokens}
    settings = {name: value for name, value in given.items() if value is not None}
    if url is None:
        if api_key:
            raise TreadleError("--api-key needs --url.")
        if not model.name:
            raise typer.BadParameter(f"{NAME_ONE_MODEL} Or give --url.", param_hint="MODEL")
        respond = _load_responder(model, model_name, settings)
    else:
        for name in ("chat_template", *HELP):
            source = context.get_parameter_source(name)
            if source and source.name == "COMMANDLINE":
                raise TreadleError(f"{flag(name)} is for loading a model, which --url does not do.")
        if model.name and model_name:
            raise TreadleError("Give MODEL or --model-name, not both.")
        api_key = api_key or next(iter(os.environ.get("TREADLE_API_KEY", "").split()), None)
        respond = _connect_responder(Client(url, api_key), model_name or model.name, settings)
    _converse(respond, [{"role": "system", "content": system_prompt}] if system_prompt else [])


def _load_responder(model: ModelFlags, adapter: str | None, settings: dict[str, Any]) -> Responder:
    """Load a model, and return the function that answers with it and this adapter, or its first."""
    names = [parse_spec(spec)[0] for spec in model.options.lora_modules or ()]
    if adapter and adapter not in names:
        raise TreadleError("--model-name needs --url, or must name one of --lora-modules.")
    frontend, engine = model.load()
    frontend = frontend.for_model(adapter or next(iter(names), None))
    if frontend.template is None:
        raise LoadError("This model has no chat template. Give one with --chat-template.")
    defaults: dict[str, Any] = {
        "temperature": 0.7,
        **frontend.sampling_defaults,
        "max_tokens": None,
    }
    params, stepper = SamplingParams(**defaults | settings), Stepper(engine)

    def respond(messages: Messages) -> Generator[Delta]:
        prompt = frontend.chat_prompt(messages, parse_reasoning=True)
        with contextlib.closing(
            stepper.stream(frontend.create_choices([prompt], params))
        ) as deltas:
            yield from (delta for _, delta in deltas)

    return respond


class _ChunkDelta(msgspec.Struct):
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None


class _ChunkChoice(msgspec.Struct):
    delta: _ChunkDelta | None = None
    finish_reason: Any = None


def _connect_responder(client: Client, name: str, settings: dict[str, Any]) -> Responder:
    """Check that a server has a model, or take its first, and return the function that asks it."""
    names = client.fetch_models()
    if name and name not in names:
        raise ServerError(f"{client.url} has no model {name!r}, only {names!r:.300}.")
    fields = {"model": name or names[0], **settings}

    def respond(messages: Messages) -> Generator[Delta]:
        has_ended = False
        events = client.stream("/chat/completions", fields | {"messages": messages})
        with contextlib.closing(events):
            for event in events:
                try:
                    choices = msgspec.convert(event.get("choices") or [], list[_ChunkChoice])
                except msgspec.ValidationError as error:
                    raise ServerError(f"{client.url} sent a malformed chunk: {error}.") from None
                for choice in choices:
                    delta = choice.delta or _ChunkDelta()
                    reasoning = delta.reasoning_content or delta.reasoning or ""
                    has_ended |= bool(choice.finish_reason)
                    yield Delta(delta.content or "", [], choice.finish_reason, reasoning=reasoning)
        if not has_ended:
            raise ServerError(f"{client.url} closed the connection in mid-answer.")

    return respond


def _converse(respond: Responder, system_messages: Messages) -> None:
    """Answer the user's lines until they end. If they are piped in, any failure exits with 1."""
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        print("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves.")
    history, has_failed = system_messages, False
    while (line := _read_line("\n> " if interactive else "")) != "/exit":
        if line == "/clear":
            history = system_messages
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                text = _print_answer(respond(messages))
            except (RequestError, ServerError) as error:
                is_refused = isinstance(error, RequestError) or error.status == 400
                hint = " /clear starts afresh." if is_refused else ""
                print(CONTROL_CHARACTERS.sub("", f"Error: {error}{hint}"), file=sys.stderr)
                has_failed = True
            else:
                history = [*messages, {"role": "assistant", "content": text}]
    if has_failed and not interactive:
        raise typer.Exit(1)


def _read_line(prompt: str) -> str:
    """Return the user's next line, or "/exit" at the end of the input.

    `prompt` is empty unless the input is a terminal. In a terminal Ctrl-C gives an empty line,
    and elsewhere it gives "/exit".
    """
    try:
        return input(prompt).strip()
    except (EOFError, KeyboardInterrupt) as error:
        if prompt:
            print()
        return "" if prompt and isinstance(error, KeyboardInterrupt) else "/exit"


def _print_answer(deltas: Generator[Delta]) -> str:
    """Print an answer's reasoning and text as they stream, and return the text. Ctrl-C stops it."""
    answer = Delta()
    try:
        with contextlib.suppress(KeyboardInterrupt), contextlib.closing(deltas):
            for delta in deltas:
                is_first_text = delta.text and not answer.text
                answer.extend(delta)
                gap = "\n\n" if is_first_text and answer.reasoning else ""
                shown = CONTROL_CHARACTERS.sub("", delta.reasoning + gap + delta.text)
                print(shown, end="", flush=True)
    except TreadleError:
        if answer.text or answer.reasoning:
            print(flush=True)
        raise
    print(" [cut off at the length limit]" if answer.finish_reason == "length" else "", flush=True)
    return answer.text
