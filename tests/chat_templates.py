"""Finds the chat templates that tests use.

Those in data/templates/ are small ones of our own, one for each kind of markup, and have names in
snake case. Published ones, which are named after their models, are a further check. They are
read from the folder that CHAT_TEMPLATES names, or else from ../shared.
"""

import os
from pathlib import Path

from helpers import shared_file

FOLDER = Path(__file__).parent / "data" / "templates"


def template_path(name):
    """Return the path of a chat template. A published one skips the test if it is absent."""
    if name.islower() and "-" not in name:
        return FOLDER / f"{name}.jinja"
    if (folder := os.environ.get("CHAT_TEMPLATES")) and Path(folder, f"{name}.jinja").exists():
        return Path(folder, f"{name}.jinja")
    return shared_file(f"data/templates/{name}.jinja")
