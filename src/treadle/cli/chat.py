"""Defines `treadle chat`, a conversation with a model in the terminal."""

import contextlib
import io
import re
import sys
from typing import Annotated, Any

import typer

from treadle.cli.flags import ModelFlags, with_model_flags
from treadle.engine.engine import Engine
from treadle.errors import LoadError, RequestError
from treadle.llm import stream_choices
from treadle.sampling_params import SamplingParams
from treadle.text.choice import Choice

# A model's text must not be able to command the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


@with_model_flags
def chat(
    model: ModelFlags,
    system_prompt: Annotated[str | None, typer.Option(help="The system message.")] = None,
    temperature: Annotated[
        float | None,
        typer.Option(help="The sampling temperature; 0 is greedy. Default: the model's, or 0.7."),
    ] = None,
    max_tokens: Annotated[
        int | None, typer.Option(min=1, help="The most tokens in an answer. Default: no limit.")
    ] = None,
) -> None:
    """Talk to a model in the terminal."""
    frontend, engine = model.load()
    if frontend.template is None:
        raise LoadError("This model has no chat template. Give one with --chat-template.")
    settings: dict[str, Any] = {"temperature": 0.7, **frontend.sampling_defaults}
    if temperature is not None:
        settings["temperature"] = temperature
    params = SamplingParams(**settings, max_tokens=max_tokens)
    system_messages = [{"role": "system", "content": system_prompt}] if system_prompt else []

    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401 (gives input() editing and history)
        print("Ctrl-C stops an answer, /clear starts afresh, and Ctrl-D or /exit leaves.")
    history = system_messages
    while (line := _read_line("\n> " if interactive else "")) != "/exit":
        if line == "/clear":
            history = system_messages
        elif line:
            messages = [*history, {"role": "user", "content": line}]
            try:
                [choice] = frontend.create_choices(
                    [frontend.chat_prompt(messages, parse_reasoning=True)], params
                )
            except RequestError as error:
                print(f"Error: {error} /clear starts afresh.", file=sys.stderr)
                continue
            _print_answer(engine, choice)
            history = [*messages, {"role": "assistant", "content": choice.answer.text}]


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


def _print_answer(engine: Engine, choice: Choice) -> None:
    """Generate an answer, and print its reasoning and text as they stream. Ctrl-C stops it."""
    deltas = stream_choices(engine, [choice])
    with contextlib.suppress(KeyboardInterrupt), contextlib.closing(deltas):
        for delta in deltas:
            is_first_text = delta.text and delta.text == choice.answer.text
            gap = "\n\n" if is_first_text and choice.answer.reasoning else ""
            print(
                CONTROL_CHARACTERS.sub("", delta.reasoning + gap + delta.text), end="", flush=True
            )
    print(" [cut off at the length limit]" if choice.answer.finish_reason == "length" else "")
