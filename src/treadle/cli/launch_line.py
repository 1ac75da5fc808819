"""Translates a command line that was written for vLLM or FastDeploy into Treadle's flags."""

import difflib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from typer.core import TyperCommand, TyperOption

from treadle import logs
from treadle.checkpoint.files import read_text
from treadle.cli import foreign
from treadle.errors import TreadleError

log = logging.getLogger(__name__)

Options = Mapping[str, TyperOption]  # the command's options, under each of their spellings

BOOLEANS = {"1": True, "true": True, "0": False, "false": False}


class Flag(NamedTuple):
    """Holds one flag of a command line, with the values that follow it."""

    name: str
    values: list[str]
    keys: tuple[str, ...] = ()  # vLLM's --name.a.b sets one key of a JSON value


class LaunchCommand(TyperCommand):
    """A Typer command that also accepts the command lines of vLLM and FastDeploy."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Translate the arguments into Treadle's flags, and then let Typer parse them."""
        options = {
            name: option
            for option in self.get_params(ctx)
            if isinstance(option, TyperOption)
            for name in (*option.opts, *option.secondary_opts)
        }
        return list(super().parse_args(ctx, translate_args(args, options)))


def translate_args(args: list[str], options: Options) -> list[str]:
    """Return the same command line in Treadle's flags, each with at most one value.

    A --config file supplies the flags that the line itself lacks. Raises TreadleError for a flag
    that is unknown, refused or malformed.
    """
    flags, models = _parse_flags(args, options)
    for config in [flag for flag in flags if flag.name == "--config"]:
        flags.remove(config)
        already_set = {flag.name for flag in flags} | ({"--model"} if models else set())
        config_flags, _ = _parse_flags(list(_read_config_args(config.values)), options)
        flags = [flag for flag in config_flags if flag.name not in already_set] + flags
    for flag in flags:  # now, because the translation itself logs
        if flag.name == "--log-format" and flag.values and flag.values[0] in list(logs.LogFormat):
            logs.set_format(flag.values[0])
    if len(models) > 1:
        raise TreadleError(f"Name one model, not {' and '.join(models)}.")
    model_names = {*models}.union(*(flag.values for flag in flags if flag.name == "--model"))
    if any(flag.name == "--tokenizer" and set(flag.values) - model_names for flag in flags):
        raise TreadleError("--tokenizer is not supported: put its files in the model's folder.")
    translated = [
        arg for flag in _merge_dotted_flags(flags) for arg in _translate_flag(flag, options)
    ]
    return [*translated, "--", *models]


def _parse_flags(args: list[str], options: Options) -> tuple[list[Flag], list[str]]:
    """Split a command line into its flags, each with its values, and its positional arguments."""
    flags: list[Flag] = []
    positionals: list[str] = []
    for arg in args:
        if re.match(r"--?[A-Za-z]", arg) and not (flags and _needs_value(flags[-1], options)):
            flags.append(_parse_flag(arg))
        elif flags and _accepts_value(flags[-1], arg, options):
            flags[-1].values.append(arg)
        elif arg != "--":
            positionals.append(arg)
    if not positionals and all(flag.name not in ("--model", "--config") for flag in flags):
        # The model's name may have come after a flag that takes any number of values.
        last_values = [flag.values.pop() for flag in flags if len(flag.values) > 1]
        positionals = last_values[-1:]
    return flags, positionals


def _parse_flag(arg: str) -> Flag:
    """Parse an argument such as -tp, --max_model_len=8, -cc.mode=3 or -O3 into its long flag."""
    name, equals, value = arg.partition("=")
    name, dot, dotted_keys = name.partition(".")
    name = "--optimization-level" if name.startswith("-O") else name.replace("_", "-")
    name, *keys = (foreign.ALIASES.get(name, name) + dot + dotted_keys).split(".")
    values = [value] if equals else []
    if arg.startswith("-O") and arg != "-O" and not (dot or equals):
        values.append(arg[2:])
    return Flag(name, values, tuple(keys))


def _needs_value(flag: Flag, options: Options) -> bool:
    """Return whether a flag of Treadle's still lacks its value, which may start with a dash."""
    option = options.get(flag.name)
    return bool(option and not option.is_flag and not flag.values)


def _accepts_value(flag: Flag, arg: str, options: Options) -> bool:
    """Return whether the next argument is a value of this flag. A switch takes only a boolean."""
    option = options.get(flag.name)
    is_switch = option.is_flag if option else flag.name in foreign.IGNORED_SWITCHES
    if is_switch:
        return not flag.values and arg.lower() in BOOLEANS
    is_list = option.multiple if option else flag.name in foreign.IGNORED_LISTS
    return not flag.values or is_list


def _merge_dotted_flags(flags: list[Flag]) -> list[Flag]:
    """Return the flags, with those set key by key (--name.a=1) merged into one JSON value each."""
    json_values: dict[str, Any] = {flag.name: {} for flag in flags if flag.keys}
    for name, values, keys in flags:
        if name in json_values:
            if not values:
                raise TreadleError(f"{'.'.join([name, *keys])} needs a value.")
            json_values[name] = _set_nested(json_values[name], keys, _parse_json_or_text(values[0]))
    merged = [Flag(name, [json.dumps(value)]) for name, value in json_values.items()]
    return [flag for flag in flags if flag.name not in json_values] + merged


def _set_nested(target: Any, keys: tuple[str, ...], value: Any) -> Any:
    """Return a copy of `target` with `value` at the path `keys`. A dict merges with one there."""
    target = target if isinstance(target, dict) else {}
    if keys:
        return target | {keys[0]: _set_nested(target.get(keys[0]), keys[1:], value)}
    return target | value if isinstance(value, dict) else value


def _parse_json_or_text(text: str) -> Any:
    """Parse text as JSON, with booleans in any case. Text that is not JSON is returned as it is."""
    try:
        return json.loads(text.lower() if text.lower() in BOOLEANS else text)
    except (ValueError, RecursionError):
        return text


def _translate_flag(flag: Flag, options: Options) -> Iterator[str]:
    """Yield the arguments that mean the same to Treadle as this flag. An ignored flag has none."""
    name, values, _ = flag
    option = options.get(name)
    if name == "--graph-optimization-config" and re.search(
        r'"use_cudagraph":\s*false', "".join(values)
    ):
        yield "--enforce-eager"
    elif name == "--kv-transfer-config":
        config = _parse_json_or_text("".join(values))
        role = config.get("kv_role") if isinstance(config, dict) else None
        if not isinstance(role, str):
            raise TreadleError(f"{name} must be a JSON object with a kv_role.")
        log.info("Of %s, only kv_role has a meaning in Treadle", name)
        yield from _translate_flag(Flag("--kv-role", [role]), options)
    elif name == "--speculative-config":
        for expanded in _expand_speculative_config(_parse_json_or_text("".join(values))):
            yield from _translate_flag(expanded, options)
    elif not option:
        _ignore_or_refuse(flag, options)
    elif option.is_flag:
        enabled = BOOLEANS.get(values[0].lower()) if values else True
        if enabled is None:
            raise TreadleError(f"{name} takes true or false, not {values[0]!r}.")
        opposite_names = option.secondary_opts if name in option.opts else option.opts
        yield from [name] if enabled else opposite_names[:1]
    elif not values:
        raise TreadleError(f"{name} needs a value.")
    else:
        for value in _expand_json_list(values) if option.multiple else values:
            translated = foreign.translate_value(name, value)
            if translated != value:
                log.info("%s %s is taken as %s", name, value, translated or "the default")
            if translated is not None:
                yield f"{name}={translated}"


def _expand_speculative_config(config: Any) -> Iterator[Flag]:
    """Yield Treadle's flags for the JSON value of vLLM's --speculative-config.

    The n-gram and MTP methods need only --speculation. A method that Treadle lacks gets a warning.
    """
    if not isinstance(config, dict):
        raise TreadleError("--speculative-config must be a JSON object.")
    method = config.get("method") or "draft_model"
    if method == "draft_model" and config.get("model"):
        yield Flag("--speculative-model", [str(config["model"])])
    elif method != "draft_model" and not re.search("ngram|mtp", str(method)):
        log.warning("Treadle has no %s drafter, and drafts in its own ways", method)
    if num_tokens := config.get("num_speculative_tokens"):
        yield Flag("--num-speculative-tokens", [str(num_tokens)])
    yield Flag("--speculation", [])


def _expand_json_list(values: list[str]) -> list[str]:
    """Return the items if the only value is a JSON list, as vLLM allows, or else the values."""
    parsed = _parse_json_or_text(values[0]) if len(values) == 1 else None
    return list(map(str, parsed)) if isinstance(parsed, list) else values


def _ignore_or_refuse(flag: Flag, options: Options) -> None:
    """Warn that a flag which Treadle lacks is ignored, or raise if it is refused or unknown."""
    name = flag.name
    if name in foreign.REFUSED:
        raise TreadleError(
            f"{name} is not supported, and to ignore it would {foreign.REFUSED[name]}."
        )
    if name not in foreign.IGNORED:
        matches = difflib.get_close_matches(name, [*options, *foreign.IGNORED, "--config"], 1)
        hint = f"Did you mean {matches[0]}?" if matches else "--help lists the flags."
        raise TreadleError(f"There is no flag {name}. {hint}")
    log.warning("%s has no meaning in Treadle, and is ignored", name)


def _read_config_args(paths: list[str]) -> Iterator[str]:
    """Yield a --name=value argument for each setting in the YAML file at `paths[0]`."""
    import yaml

    if not paths:
        raise TreadleError("--config needs a value.")
    try:
        source = read_text(Path(paths[0]).expanduser())
        settings = yaml.safe_load(source) or {}
        raw_settings = yaml.load(source, yaml.BaseLoader)  # with every scalar as a string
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
        elif value is not None:
            # Keep numbers as written: YAML reads the API key 0123 as 83, and the tag 3.10 as 3.1.
            text = raw_settings.get(name, value)
            yield f"--{name}={json.dumps(text, default=str) if isinstance(text, list) else text}"
