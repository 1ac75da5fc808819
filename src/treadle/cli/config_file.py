"""Reads the YAML file of `treadle serve --config`."""

from pathlib import Path
from typing import Any

import yaml

from treadle.checkpoint.files import read_text
from treadle.errors import TreadleError


def read_config(path: str) -> dict[str, Any]:
    """Return a file's settings by their keys, or raise TreadleError if it is malformed.

    A value is a text, a boolean, a list of texts, a mapping, or None if it is null or absent.
    Numbers stay as written, since YAML reads the API key 0123 as 83, and the tag 3.10 as 3.1.
    """
    try:
        source = read_text(Path(path).expanduser())
        settings, texts = yaml.safe_load(source) or {}, yaml.load(source, yaml.BaseLoader)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise TreadleError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(settings, dict):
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
