"""Assembles the chat page, whose styles and scripts are files of their own, as one document."""

import re
from importlib import resources


def render_page() -> str:
    """Return page.html, with each line that includes a file replaced by that file's text."""
    folder = resources.files(__package__)
    return re.sub(
        r"/\* include (\S+) \*/\n",
        lambda match: folder.joinpath(match[1]).read_text("utf-8"),
        folder.joinpath("page.html").read_text("utf-8"),
    )
