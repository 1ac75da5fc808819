"""Reads a launch line that was written for vLLM or FastDeploy."""

import difflib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from typer.core import TyperCommand, TyperOption

from treadle.checkpoint.files import read_text
from treadle.cli import foreign
from treadle.errors import TreadleError

log = logging.getLogger(__name__)

Options = Mapping[str, TyperOption]


class Flag(NamedTuple):
    name: str
    values: list[str]


class LaunchCommand(TyperCommand):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            name: option
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        return list(super().parse_args(ctx, translate(args, options)))


def translate(words: list[str], options: Options) -> list[str]:
    """The same line in our own flags, each with at most one value."""
    flags, models = _split(words, options)
    for config in [flag for flag in flags if flag.name == "--config"]:
        flags.remove(config)
        given = {flag.name for flag in flags} | ({"--model"} if models else set())
        stored = _split(list(_config_words(config.values)), options)[0]
        flags = [flag for flag in stored if flag.name not in given] + flags
    own = [word for flag in flags for word in _translate(flag, options)]
    return [*own, "--", *models]


def _split(words: list[str], options: Options) -> tuple[list[Flag], list[str]]:
    """Into flags and the other words."""
    flags: list[Flag] = []
    others: list[str] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word) and not _needs_value(flags, options):
            name, equals, value = word.partition("=")
            name = name.partition(".")[0].replace("_", "-")  # vLLM sets JSON keys with dots
            name = "--optimization-level" if name[:2] == "-O" else foreign.RENAMED.get(name, name)
            flags.append(Flag(name, [value] if equals else []))
        elif flags and _takes(flags[-1], word, options):
            flags[-1].values.append(word)
        elif word != "--":
            others.append(word)
    if not others and all(flag.name not in ("--model", "--config") for flag in flags):
        # The model's name came after a flag that takes any number of values.
        others += [flag.values.pop() for flag in flags[::-1] if len(flag.values) > 1][:1]
    return flags, others


def _needs_value(flags: list[Flag], options: Options) -> bool:
    option = options.get(flags[-1].name) if flags and not flags[-1].values else None
    return bool(option and not option.is_flag)


def _takes(flag: Flag, word: str, options: Options) -> bool:
    option = options.get(flag.name)
    if option.is_flag if option else foreign.is_switch(flag.name):
        return not flag.values and word.lower() in ("0", "1", "true", "false")
    return not flag.values or (option.multiple if option else flag.name in foreign.LISTS)


def _translate(flag: Flag, options: Options) -> Iterator[str]:
    name, values = flag
    if not (option := options.get(name)):
        _pass_over(flag, options)
    elif option.is_flag:
        on = not values or values[0].lower() in ("1", "true")
        opposite = option.secondary_opts if name in option.opts else option.opts
        yield from [name] if on else opposite[:1]
    elif not values:
        raise TreadleError(f"{name} needs a value.")
    else:
        for value in _listed(values) if option.multiple else values:
            if (ours := foreign.our_value(name, value)) != value:
                log.info("%s %s is taken as %s", name, value, ours or "the default")
            if ours is not None:
                yield f"{name}={ours}"


def _listed(values: list[str]) -> list[str]:
    """vLLM takes some lists as JSON."""
    try:
        listed = json.loads(values[0]) if len(values) == 1 else None
    except ValueError:
        listed = None
    return list(map(str, listed)) if isinstance(listed, list) else values


def _pass_over(flag: Flag, options: Options) -> None:
    name = flag.name
    if name in foreign.REFUSED:
        raise TreadleError(
            f"{name} is not supported, and to ignore it would {foreign.REFUSED[name]}."
        )
    if name not in foreign.IGNORED and name.replace("--no-", "--") not in foreign.IGNORED:
        likely = difflib.get_close_matches(name, [*options, *foreign.IGNORED, "--config"], 1)
        hint = f"Did you mean {likely[0]}?" if likely else "--help lists the flags."
        raise TreadleError(f"There is no flag {name}. {hint}")
    log.warning("%s has no meaning in Treadle, and is ignored", name)


def _config_words(paths: list[str]) -> Iterator[str]:
    import yaml

    if not paths:
        raise TreadleError("--config needs a value.")
    try:
        settings = yaml.safe_load(read_text(Path(paths[0]).expanduser())) or {}
    except yaml.YAMLError as error:
        raise TreadleError(
            f"{paths[0]} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(settings, dict):
        raise TreadleError(f"{paths[0]} must map the names of flags to their values.")
    for name, value in settings.items():
        if value is not None:
            text = json.dumps(value, default=str) if isinstance(value, dict | list) else value
            yield f"--{name}={text}"
