"""Turns a flag of another engine's into Treadle's flags, by the rules in the tables."""

import difflib
import json
import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.foreign import tables

log = logging.getLogger(__name__)

BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
NEVER_BLANK = "--api-key", "--ssl-certfile", "--ssl-keyfile", "--host"  # or a server would be open
NEVER_EMPTY_LIST = "--api-key", "--allowed-methods", "--allowed-headers"  # defaults allow more


class Option(NamedTuple):
    """Says what follows one of Treadle's own flags."""

    is_flag: bool = False  # nothing, since it is a switch
    multiple: bool = False
    opposite: str | None = None  # the switch that undoes this one


Options = Mapping[str, Option]  # Treadle's flags, under each of their spellings
Settings = Mapping[str, str]  # all of a line's values as text, by flag: see `flag_settings`


class Flag(NamedTuple):
    """Holds one flag of a command line, with the values that follow it."""

    name: str
    values: list[str]
    keys: tuple[str, ...] = ()  # vLLM's --name.a.b sets one key of a JSON value


class UnknownFlagError(TreadleError):
    """Neither Treadle nor the tables know a flag."""

    def __init__(self, name: str) -> None:
        super().__init__(f"There is no flag {name}.")
        self.name = name


def parse_flag(arg: str) -> Flag:
    """Parse an argument such as -tp, --max_model_len=8, -cc.mode=3 or -O3 into its long flag."""
    name, equals, value = arg.partition("=")
    name, dot, dotted_keys = name.partition(".")
    name = "--optimization-level" if name.startswith("-O") else name.replace("_", "-")
    name, *keys = (tables.ALIASES.get(name, name) + dot + dotted_keys).split(".")
    values = [value] if equals else []
    if arg.startswith("-O") and arg != "-O" and not (dot or equals):
        values.append(arg[2:])
    return Flag(name, values, tuple(keys))


def merge_dotted_flags(flags: list[Flag]) -> list[Flag]:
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
    if re.fullmatch(r"\.\d+", text):  # as in --temp .6
        return float(text)
    try:
        return json.loads(text.lower() if text.lower() in BOOLEANS else text)
    except (ValueError, RecursionError):
        return text


def translate_flag(flag: Flag, options: Options, settings: Settings) -> Iterator[str]:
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
        yield from translate_flag(Flag("--kv-role", [role]), options, settings)
    elif name == "--speculative-config":
        for expanded in _expand_speculative_config(_parse_json_or_text("".join(values))):
            yield from translate_flag(expanded, options, settings)
    elif not option:
        yield from _translate_foreign_flag(flag, options, settings)
    elif option.is_flag:
        enabled = BOOLEANS.get(values[0].lower()) if values else True
        if enabled is None:
            raise TreadleError(f"{name} takes true or false, not {values[0]!r}.")
        yield from filter(None, [name if enabled else option.opposite])
    elif not values:
        raise TreadleError(f"{name} needs a value.")
    else:
        values = _expand_json_list(name, values) if option.multiple else values
        is_blank = not all(map(str.strip, values))
        if (is_blank and name in NEVER_BLANK) or (not values and name in NEVER_EMPTY_LIST):
            raise TreadleError(f"{name} needs a value, and not an empty one.")
        for value in values:
            translated = tables.translate_value(name, value)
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


def _expand_json_list(name: str, values: list[str]) -> list[str]:
    """Return the items if the only value is a JSON list, as vLLM allows, or else the values."""
    parsed = _parse_json_or_text(values[0]) if len(values) == 1 else None
    if not isinstance(parsed, list):
        return values
    if any(isinstance(item, list | dict | None) for item in parsed):
        raise TreadleError(f"Each item of {name} must be a text.")
    return list(map(str, parsed))


def flag_settings(flag: Flag) -> dict[str, str]:
    """Return a flag's value as text, and that of each key of a JSON value under --name.key.

    A flag with no value is "true", and so is another engine's switch unless it is turned off.
    """
    name, text = flag.name, " ".join(flag.values) if flag.values else "true"
    if name in tables.SWITCHES:
        is_on = BOOLEANS.get(text.lower(), True) != name.startswith("--no-")
        return {name.replace("--no-", "--"): json.dumps(is_on)}
    parsed = _parse_json_or_text(text)
    members = parsed.items() if isinstance(parsed, dict) else ()
    return {name: text} | {
        f"{name}.{key}": value if isinstance(value, str) else json.dumps(value)
        for key, value in members
    }


def _translate_foreign_flag(flag: Flag, options: Options, settings: Settings) -> Iterator[str]:
    """Refuse a flag that Treadle lacks, or warn that it is ignored, as foreign_flags.txt says.

    It yields arguments only for those keys of a JSON value that Treadle has a flag for.
    """
    if flag.name not in tables.FLAGS:
        raise UnknownFlagError(flag.name)
    is_ignored = True
    for name, value in flag_settings(flag).items():
        if own_flag := tables.ALIASES.get(name):
            log.info("Of %s, only %s has a meaning in Treadle", *name.split("."))
            yield from translate_flag(Flag(own_flag, [value]), options, settings)
        elif own_flag := tables.EQUIVALENT_SWITCHES.get((name, value)):
            yield own_flag
        elif rule := tables.REFUSED.get(name):
            rule.check(value, settings)
        is_ignored &= not own_flag and tables.ALWAYS.get(name) != value
    if is_ignored:
        log.warning("%s has no meaning in Treadle, and is ignored", flag.name)


def closest_flag(name: str, own_names: Iterable[str]) -> str | None:
    """Return the flag of Treadle's or of the tables that an unknown one most resembles, if any."""
    known = [*own_names, *tables.FLAGS, "--speculative-config"]
    return next(iter(difflib.get_close_matches(name, known, 1)), None)
