"""Translates a command line written for vLLM, llama.cpp or FastDeploy into Treadle's flags."""

import difflib
import json
import logging
import re
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from typer.core import TyperCommand, TyperOption

from treadle import logs
from treadle.cli import environment, foreign
from treadle.errors import TreadleError

log = logging.getLogger(__name__)

Options = Mapping[str, TyperOption]  # the command's options, under each of their spellings
Settings = Mapping[str, str]  # all of a line's values as text, by flag: see `_flag_settings`

BOOLEANS = {"1": True, "true": True, "0": False, "false": False}
LLAMA_CPP_FLAGS = "--ctx-size", "--parallel", "--alias", "--hf-file"
# These are expanded into Treadle's.
EXPANDED_FLAGS = "--config", "--kv-transfer-config", "--speculative-config", *LLAMA_CPP_FLAGS
NEVER_NULL = "--api-key", "--ssl-certfile", "--ssl-keyfile"  # their defaults leave a server open
NEVER_BLANK = *NEVER_NULL, "--host"  # a blank host is every address
NEVER_EMPTY_LIST = "--api-key", "--allowed-methods", "--allowed-headers"  # defaults allow more


class Flag(NamedTuple):
    """Holds one flag of a command line, with the values that follow it."""

    name: str
    values: list[str]
    keys: tuple[str, ...] = ()  # vLLM's --name.a.b sets one key of a JSON value


class LaunchCommand(TyperCommand):
    """A Typer command that also accepts the command lines of vLLM, llama.cpp and FastDeploy."""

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

    A --config file supplies the flags that the line itself lacks, and then the environment does.
    Raises TreadleError for a flag or variable that is unknown, refused or malformed.
    """
    flags, models = _parse_flags(args, options)
    if any(flag.name == "--help" for flag in flags):
        return ["--help"]
    empty_files = []
    for config in [flag for flag in flags if flag.name == "--config"]:
        flags.remove(config)
        already_set = {flag.name for flag in flags} | ({"--model"} if models else set())
        config_flags = _read_config_flags(config.values, options)
        empty_files += [] if config_flags else config.values
        flags = [flag for flag in config_flags if flag.name not in already_set] + flags
    if len(models) > 1:
        raise TreadleError(f"Name one model, not {' and '.join(models)}.")
    flags = _merge_dotted_flags(_expand_llama_cpp_flags(flags))
    settings = {"--revision": "main"} | ({"--model": models[0]} if models else {})
    for flag in flags:
        settings |= _flag_settings(flag)
    if settings.get("--log-format") in list(logs.LogFormat):  # now, since the translation logs
        logs.set_format(settings["--log-format"])
    for path in empty_files:  # as a failed export leaves them
        log.warning("%s sets no flag", path)
    environment.check_variables(settings)
    translated = [arg for flag in flags for arg in _translate_flag(flag, options, settings)]
    if "--api-key" not in settings:
        translated += [f"--api-key={key}" for key in environment.read_api_keys()]
    return [*translated, "--", *models]


def _parse_flags(args: list[str], options: Options) -> tuple[list[Flag], list[str]]:
    """Split a command line into its flags, each with its values, and its positional arguments."""
    flags: list[Flag] = []
    positionals: list[str] = []
    for index, arg in enumerate(args):
        if arg == "--":
            positionals += args[index + 1 :]
            break
        if _is_flag(arg, flags[-1] if flags else None, options):
            flags.append(_parse_flag(arg))
        elif flags and _accepts_value(flags[-1], arg, options):
            flags[-1].values.append(arg)
        else:
            positionals.append(arg)
    if not positionals and all(flag.name not in ("--model", "--config") for flag in flags):
        # The model's name may have come after a flag that takes any number of values.
        lists = [flag.values for flag in flags if len(flag.values) > 1]
        positionals = [lists[-1].pop()] if lists else []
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


def _is_flag(arg: str, previous: Flag | None, options: Options) -> bool:
    """Return whether an argument is a flag, and not a value that starts with a dash.

    A known flag is never a value: an unset shell variable before it must not swallow --api-key.
    """
    if not re.match(r"--?[A-Za-z]", arg):
        return False
    option = options.get(previous.name) if previous and not previous.values else None
    if not option or option.is_flag:
        return True
    name = _parse_flag(arg).name
    is_long = arg.startswith("--") or arg.partition("=")[0] in foreign.ALIASES
    return is_long and (name in options or name in foreign.FLAGS or name in EXPANDED_FLAGS)


def _accepts_value(flag: Flag, arg: str, options: Options) -> bool:
    """Return whether the next argument is a value of this flag. A switch takes only a boolean."""
    option = options.get(flag.name)
    is_switch = option.is_flag if option else flag.name in foreign.SWITCHES
    if is_switch:
        return not flag.values and arg.lower() in BOOLEANS
    is_list = option.multiple if option else flag.name in foreign.LISTS
    return not flag.values or is_list


def _expand_llama_cpp_flags(flags: list[Flag]) -> list[Flag]:
    """Replace those of llama.cpp's flags that need more than another name."""
    given = {flag.name: "".join(flag.values) for flag in flags}
    aliases = ",".join("".join(flag.values) for flag in flags if flag.name == "--alias")
    flags = [flag for flag in flags if flag.name not in LLAMA_CPP_FLAGS]
    numbers = []
    for name in ("--ctx-size", "--parallel"):
        if not re.fullmatch(r"-1|\d{1,10}", given.get(name, "0")):
            raise TreadleError(f"{name} takes a whole number, not {given[name]!r}.")
        numbers.append(max(int(given.get(name, 0)), 0))  # 0 and -1 leave the default
    context, num_slots = numbers
    for theirs, ours in {"--ctx-size": "--max-model-len", "--parallel": "--max-num-seqs"}.items():
        if theirs in given and ours in given:
            raise TreadleError(f"Give {theirs} or {ours}, not both.")
    if num_slots:
        flags.append(Flag("--max-num-seqs", [str(num_slots)]))
    if context:  # llama.cpp divides it among its slots, unless they share a cache
        is_shared = BOOLEANS.get(given.get("--kv-unified", "0").lower(), True)
        context = -(-context // (1 if is_shared else num_slots or 1))
        log.info("--ctx-size %s is taken as --max-model-len %d", given["--ctx-size"], context)
        flags.append(Flag("--max-model-len", [str(context)]))
    if "--alias" in given:
        names = [name.strip() for name in aliases.split(",") if name.strip()]
        if not names:
            raise TreadleError("--alias needs a value.")
        flags.append(Flag("--served-model-name", names))
    if "--hf-file" in given:
        if not (given["--hf-file"] and given.get("--model")):
            raise TreadleError("--hf-file needs a file's name, and --hf-repo.")
        flags.append(
            Flag("--model", [f"{given['--model'].partition(':')[0]}:{given['--hf-file']}"])
        )
    return flags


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
    if re.fullmatch(r"\.\d+", text):  # as in --temp .6
        return float(text)
    try:
        return json.loads(text.lower() if text.lower() in BOOLEANS else text)
    except (ValueError, RecursionError):
        return text


def _translate_flag(flag: Flag, options: Options, settings: Settings) -> Iterator[str]:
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
        yield from _translate_flag(Flag("--kv-role", [role]), options, settings)
    elif name == "--speculative-config":
        for expanded in _expand_speculative_config(_parse_json_or_text("".join(values))):
            yield from _translate_flag(expanded, options, settings)
    elif not option:
        yield from _translate_foreign_flag(flag, options, settings)
    elif option.is_flag:
        enabled = BOOLEANS.get(values[0].lower()) if values else True
        if enabled is None:
            raise TreadleError(f"{name} takes true or false, not {values[0]!r}.")
        opposite_names = option.secondary_opts if name in option.opts else option.opts
        yield from [name] if enabled else opposite_names[:1]
    elif not values:
        raise TreadleError(f"{name} needs a value.")
    else:
        values = _expand_json_list(name, values) if option.multiple else values
        is_blank = not all(map(str.strip, values))
        if (is_blank and name in NEVER_BLANK) or (not values and name in NEVER_EMPTY_LIST):
            raise TreadleError(f"{name} needs a value, and not an empty one.")
        for value in values:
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


def _expand_json_list(name: str, values: list[str]) -> list[str]:
    """Return the items if the only value is a JSON list, as vLLM allows, or else the values."""
    parsed = _parse_json_or_text(values[0]) if len(values) == 1 else None
    if not isinstance(parsed, list):
        return values
    if any(isinstance(item, list | dict | None) for item in parsed):
        raise TreadleError(f"Each item of {name} must be a text.")
    return list(map(str, parsed))


def _flag_settings(flag: Flag) -> dict[str, str]:
    """Return a flag's value as text, and that of each key of a JSON value under --name.key.

    A flag with no value is "true", and so is another engine's switch unless it is turned off.
    """
    name, text = flag.name, " ".join(flag.values) if flag.values else "true"
    if name in foreign.SWITCHES:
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
    if flag.name not in foreign.FLAGS:
        known = [*options, *foreign.FLAGS, *EXPANDED_FLAGS]
        matches = difflib.get_close_matches(flag.name, known, 1)
        hint = f"Did you mean {matches[0]}?" if matches else "--help lists the flags."
        raise TreadleError(f"There is no flag {flag.name}. {hint}")
    is_ignored = True
    for name, value in _flag_settings(flag).items():
        if own_flag := foreign.ALIASES.get(name):
            log.info("Of %s, only %s has a meaning in Treadle", *name.split("."))
            yield from _translate_flag(Flag(own_flag, [value]), options, settings)
        elif own_flag := foreign.EQUIVALENT_SWITCHES.get((name, value)):
            yield own_flag
        elif rule := foreign.REFUSED.get(name):
            rule.check(value, settings)
        is_ignored &= not own_flag and foreign.ALWAYS.get(name) != value
    if is_ignored:
        log.warning("%s has no meaning in Treadle, and is ignored", flag.name)


def _read_config_flags(paths: list[str], options: Options) -> list[Flag]:
    """Return a flag for each setting in the YAML file at `paths[0]`. A null leaves it out."""
    from treadle.cli.config_file import read_config

    if not paths:
        raise TreadleError("--config needs a value.")
    flags = []
    for key, value in read_config(paths[0]).items():
        flag = _parse_flag(f"--{key}")
        if problem := _find_config_problem(flag, value, options):
            raise TreadleError(f"In {paths[0]}, {key} {problem}.")
        if value is not None:
            text = json.dumps(value, default=str) if isinstance(value, list | dict) else str(value)
            flags.append(flag._replace(values=[text]))
    return flags


def _find_config_problem(flag: Flag, value: Any, options: Options) -> str | None:
    """Return what is wrong with one setting of a config file, if anything."""
    option = None if flag.keys else options.get(flag.name)
    if flag.values or not re.match("--[A-Za-z]", flag.name):
        return "must be a flag's name, with no dashes before it and a colon after it"
    if flag.name == "--config":
        return "cannot name another file"
    if value is None and flag.name in NEVER_NULL:
        return "has no value. Give it one, or remove it"
    if isinstance(value, bool) and option and not option.is_flag:
        return "is no switch. If its value is that word, put it in quotes"
    if isinstance(value, dict) and (flag.name in foreign.SWITCHES or (option and option.multiple)):
        return "cannot be a mapping. Check the indentation below it"
    if isinstance(value, list) and option and not option.multiple:
        return "takes one value, not a list"
    return None
