"""Turns the keywords of LLM into EngineOptions, as the command line does with its flags."""

import json
import logging
import os
from collections.abc import Mapping
from typing import Any, get_args, get_type_hints

import msgspec

from treadle.engine.options import EngineOptions, Json
from treadle.engine.options import flag as flag_name
from treadle.errors import LoadError, TreadleError
from treadle.foreign.translate import (
    Flag,
    Option,
    UnknownFlagError,
    closest_flag,
    flag_settings,
    merge_dotted_flags,
    parse_flag,
    translate_flag,
)

log = logging.getLogger(__name__)

TYPES = get_type_hints(EngineOptions)
# vLLM's LLM takes these flags of a server's, and does nothing with them.
SERVER_FLAGS = "--served-model-name", "--log-requests", "--no-log-requests"


def _describe(name: str) -> Option:
    """Return what the command line takes after the flag for a field of EngineOptions."""
    types = TYPES[name], *get_args(TYPES[name])
    return Option(bool in types, list[str] in types, flag_name(f"no_{name}"))


OPTIONS = {flag_name(name): _describe(name) for name in TYPES}


def read_keywords(model: str, keywords: Mapping[str, Any]) -> EngineOptions:
    """Return the options that these keywords ask for. None stands for a keyword's default.

    Those of other engines are translated, ignored with a warning, or refused with LoadError.
    """
    try:
        flags = _to_flags(keywords)
        settings = {"--revision": "main", "--model": model}
        for flag in flags:
            settings |= flag_settings(flag)
        args = [arg for flag in flags for arg in translate_flag(flag, OPTIONS, settings)]
    except UnknownFlagError as error:
        closest = closest_flag(error.name, OPTIONS)
        hint = f" Did you mean {_keyword(closest)}?" if closest else ""
        raise LoadError(f"LLM has no keyword {_keyword(error.name)}.{hint}") from None
    except TreadleError as error:
        raise LoadError(str(error)) from None
    lists = (_keyword(name) for name, option in OPTIONS.items() if option.multiple)
    values: dict[str, Any] = {name: [] for name in lists if _is_empty_list(keywords.get(name))}
    for arg in args:
        name, equals, text = arg.partition("=")
        if not equals:
            values[_keyword(name).removeprefix("no_")] = not name.startswith("--no-")
        elif OPTIONS[name].multiple:
            values.setdefault(_keyword(name), []).append(text)
        else:
            values[_keyword(name)] = _parse_value(_keyword(name), text)
    for name in values.keys() & keywords.keys():
        if isinstance(keywords[name], Mapping) and isinstance(values[name], dict):
            values[name] |= keywords[name]  # as they were given, since JSON cannot hold all objects
    return EngineOptions(**values)


def _to_flags(keywords: Mapping[str, Any]) -> list[Flag]:
    """Return the flags that a command line would have in place of these keywords."""
    flags = []
    for name, value in keywords.items():
        flag = parse_flag(flag_name(name))
        if flag.name in SERVER_FLAGS:
            log.warning("%s has no meaning without a server, and is ignored", name)
        elif name in ("data_parallel_size", "kv_transfer_config") and value not in (None, 1):
            raise LoadError(f"{name} needs a server: use `treadle serve {flag.name}`.")
        elif not (value is None or _is_empty_list(value) or name == "data_parallel_size"):
            flags.append(flag._replace(values=[_to_text(name, value)]))
    return merge_dotted_flags(flags)


def _to_text(name: str, value: Any) -> str:
    """Return a keyword's value as one would type it after its flag."""
    if callable(value) and name in TYPES:
        raise LoadError(f"{name} cannot be a function.")
    if isinstance(value, Mapping | list | tuple | set):
        return json.dumps(dict(value) if isinstance(value, Mapping) else [*value], default=str)
    if isinstance(value, os.PathLike):
        return os.fsdecode(value)
    return str(value).removeprefix("torch.") if name.endswith("dtype") else str(value)


def _parse_value(name: str, text: str) -> Any:
    """Convert a flag's text to the type of its field, or raise LoadError."""
    try:
        if TYPES[name] == Json | None:
            return msgspec.convert(json.loads(text), Json)
        return (
            text
            if TYPES[name] in (str, str | None)
            else msgspec.convert(text, TYPES[name], strict=False)
        )
    except ValueError as error:
        raise LoadError(f"{name} cannot be {text!r:.200}: {error}.") from None


def _keyword(flag: str) -> str:
    """Return the keyword for a flag, such as max_model_len for --max-model-len."""
    return flag.removeprefix("--").replace("-", "_")


def _is_empty_list(value: object) -> bool:
    """Return whether a value is an empty list, for which a command line has no argument."""
    return isinstance(value, list | tuple | set) and not value
