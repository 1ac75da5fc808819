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


TRUTH = {"1": True, "true": True, "0": False, "false": False}


class Flag(NamedTuple):
    name: str
    values: list[str]
    keys: tuple[str, ...] = ()  # vLLM's --name.a.b sets one key of a JSON value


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
    names = [*models, *(own for flag in flags if flag.name == "--model" for own in flag.values)]
    if len(models) > 1:
        raise TreadleError(f"Name one model, not {' and '.join(models)}.")
    if any(flag.name == "--tokenizer" and set(flag.values) - set(names) for flag in flags):
        raise TreadleError("--tokenizer is not supported: put its files in the model's folder.")
    own = [word for flag in _joined(flags) for word in _translate(flag, options)]
    return [*own, "--", *models]


def _split(words: list[str], options: Options) -> tuple[list[Flag], list[str]]:
    """Into flags and the other words."""
    flags: list[Flag] = []
    others: list[str] = []
    for word in words:
        if re.match(r"--?[A-Za-z]", word) and not _needs_value(flags, options):
            name, equals, value = word.partition("=")
            name, dot, keys = name.partition(".")
            name = "--optimization-level" if name[:2] == "-O" else name.replace("_", "-")
            name, *path = (foreign.RENAMED.get(name, name) + dot + keys).split(".")
            flags.append(Flag(name, [value] if equals else [], tuple(path)))
            if word[:2] == "-O" and word != "-O" and not (dot or equals):
                flags[-1].values.append(word[2:])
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
    if option.is_flag if option else flag.name in foreign.SWITCHES:
        return not flag.values and word.lower() in TRUTH
    return not flag.values or (option.multiple if option else flag.name in foreign.LISTS)


def _joined(flags: list[Flag]) -> list[Flag]:
    """With one JSON value for each flag that was given key by key."""
    whole: dict[str, Any] = {flag.name: {} for flag in flags if flag.keys}
    for name, values, keys in flags:
        if name in whole:
            if not values:
                raise TreadleError(f"{'.'.join([name, *keys])} needs a value.")
            whole[name] = _with_value(whole[name], keys, _json_or_text(values[0]))
    joined = [Flag(name, [json.dumps(value)]) for name, value in whole.items()]
    return [flag for flag in flags if flag.name not in whole] + joined


def _with_value(old: Any, keys: tuple[str, ...], value: Any) -> Any:
    old = old if isinstance(old, dict) else {}
    if keys:
        return old | {keys[0]: _with_value(old.get(keys[0]), keys[1:], value)}
    return old | value if isinstance(value, dict) else value


def _json_or_text(text: str) -> Any:
    try:
        return json.loads(text.lower() if text.lower() in TRUTH else text)
    except (ValueError, RecursionError):
        return text


def _translate(flag: Flag, options: Options) -> Iterator[str]:
    name, values, _ = flag
    if name == "--graph-optimization-config" and re.search(
        r'"use_cudagraph":\s*false', "".join(values)
    ):
        yield "--enforce-eager"
    elif name == "--kv-transfer-config":
        config = _json_or_text("".join(values))
        if not (isinstance(config, dict) and isinstance(role := config.get("kv_role"), str)):
            raise TreadleError(f"{name} must be a JSON object with a kv_role.")
        log.info("Of %s, only kv_role has a meaning in Treadle", name)
        yield from _translate(Flag("--kv-role", [role]), options)
    elif name == "--speculative-config":
        for own in _speculation_flags(_json_or_text("".join(values))):
            yield from _translate(own, options)
    elif not (option := options.get(name)):
        _pass_over(flag, options)
    elif option.is_flag:
        if (on := TRUTH.get(values[0].lower()) if values else True) is None:
            raise TreadleError(f"{name} takes true or false, not {values[0]!r}.")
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


def _speculation_flags(config: Any) -> Iterator[Flag]:
    """Lookups and prediction layers need no flag, and other kinds of drafter are not built."""
    if not isinstance(config, dict):
        raise TreadleError("--speculative-config must be a JSON object.")
    if (method := config.get("method") or "draft_model") == "draft_model" and config.get("model"):
        yield Flag("--speculative-model", [str(config["model"])])
    elif method != "draft_model" and not re.search("ngram|mtp", str(method)):
        log.warning("Treadle has no %s drafter, and drafts in its own ways", method)
    if most := config.get("num_speculative_tokens"):
        yield Flag("--num-speculative-tokens", [str(most)])
    yield Flag("--speculation", [])


def _listed(values: list[str]) -> list[str]:
    """vLLM takes some lists as JSON."""
    listed = _json_or_text(values[0]) if len(values) == 1 else None
    return list(map(str, listed)) if isinstance(listed, list) else values


def _pass_over(flag: Flag, options: Options) -> None:
    name = flag.name
    if name in foreign.REFUSED:
        raise TreadleError(
            f"{name} is not supported, and to ignore it would {foreign.REFUSED[name]}."
        )
    if name not in foreign.IGNORED:
        likely = difflib.get_close_matches(name, [*options, *foreign.IGNORED, "--config"], 1)
        hint = f"Did you mean {likely[0]}?" if likely else "--help lists the flags."
        raise TreadleError(f"There is no flag {name}. {hint}")
    log.warning("%s has no meaning in Treadle, and is ignored", name)


def _config_words(paths: list[str]) -> Iterator[str]:
    import yaml

    if not paths:
        raise TreadleError("--config needs a value.")
    try:
        source = read_text(Path(paths[0]).expanduser())
        settings, written = yaml.safe_load(source) or {}, yaml.load(source, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise TreadleError(
            f"{paths[0]} is not valid YAML: {' '.join(str(error).split())}"
        ) from None
    if not isinstance(settings, dict):
        raise TreadleError(f"{paths[0]} must map the names of flags to their values.")
    for name, value in settings.items():
        if isinstance(value, dict):
            yield f"--{name}={json.dumps(value, default=str)}"
        elif isinstance(value, bool | str):
            yield f"--{name}={value}"
        elif value is not None:  # as written: to YAML, the key 0123 is 83 and the tag 3.10 is 3.1
            text = written.get(name, value)
            yield f"--{name}={json.dumps(text, default=str) if isinstance(text, list) else text}"
