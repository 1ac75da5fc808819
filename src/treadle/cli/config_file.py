"""Reads the YAML file of `treadle serve --config`."""

from pathlib import Path
from typing import Any

import yaml

from treadle.checkpoint.files import read_text
from treadle.errors import TreadleError


class _TextLoader(yaml.BaseLoader):
    """Loads every scalar as it is written, and refuses a key that is repeated or has no value."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        mapping: dict[Any, Any] = super().construct_mapping(node, deep)
        seen = set()
        for key, value in node.value:
            where = f"{key.value} on line {key.start_mark.line + 1}"
            if key.value in seen:
                raise TreadleError(f"In the config file, {where} is set twice.")
            if value.value == "" and not value.style:  # as opposed to ""
                raise TreadleError(f"In the config file, {where} has no value.")
            seen.add(key.value)
        return mapping


def read_config(path: str) -> dict[str, Any]:
    """Return a file's settings by their keys, or raise TreadleError if one of them has no value.

    A value is a text, a boolean, a list of texts, a mapping, or None for an explicit null. Numbers
    stay as they are written, since YAML reads the API key 0123 as 83, and the tag 3.10 as 3.1.
    """
    try:
        source = read_text(Path(path).expanduser())
        settings, texts = yaml.safe_load(source), yaml.load(source, _TextLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise TreadleError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):  # an empty file too, which a failed export leaves
        raise TreadleError(f"{path} must map the names of flags to their values.")
    result = {}
    for key, value in settings.items():
        text = texts.get(key, value)  # a key that was merged in with << has none
        if isinstance(value, list):
            if None in value:
                raise TreadleError(f"In {path}, an item of {key} has no value.")
            value = text
        elif not isinstance(value, bool | dict | None):
            value = str(text)
        result[str(key)] = value
    return result
